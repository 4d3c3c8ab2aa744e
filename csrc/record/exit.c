/* Python's own exit handlers cannot see the status that the process is about to end with. C's can. */
#include "api.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static struct {
    pid_t owner, reporter;
    int ledger, gate;
} report;

static void release_reporter(void) {
    /* The exit status is settled. An interrupt now ends only the reporter, which may be gone already. */
    signal(SIGINT, SIG_IGN);
    signal(SIGQUIT, SIG_IGN);
    signal(SIGPIPE, SIG_IGN);
    dprintf(report.gate, "\n");
    close(report.gate);
    while (waitpid(report.reporter, NULL, 0) < 0 && errno == EINTR) continue;
}

static void report_status(int status, void *unused) {
    (void)unused;
    if (getpid() != report.owner) return;
    if (status & 0xff) dprintf(report.ledger, "%d\tearly\t0\texit status %d\n", report.owner, status & 0xff);
    if (report.reporter) release_reporter();
}

int cp_report_exit(int ledger, int reporter, int gate) {
    report.owner = getpid();
    report.ledger = ledger;
    report.reporter = reporter;
    report.gate = gate;
    return on_exit(report_status, NULL) ? ENOMEM : 0;
}
