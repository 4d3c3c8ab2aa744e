/* Python's own exit handlers cannot see the status that the process is about to end with. C's can. */
#include "api.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int ledger;
static pid_t owner;

static void report_status(int status, void *command) {
    if (getpid() != owner) return;
    if (status & 0xff) dprintf(ledger, "%d\tearly\t0\texit status %d\n", owner, status & 0xff);
    if (*(char *)command && system(command) < 0 && errno != ECHILD) perror("cupool: cannot print the summary");
    free(command);
}

int cp_report_exit(int descriptor, const char *command) {
    char *copy = strdup(command);
    ledger = descriptor;
    owner = getpid();
    if (copy && !on_exit(report_status, copy)) return 0;
    free(copy);
    return ENOMEM;
}
