#include "base.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

unsigned cp_generation;
static _Thread_local char message[CP_MESSAGE_BYTES];
static atomic_long failure_countdown;
static atomic_bool failure_lasts;

static void after_fork(void) { cp_generation++; }

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, after_fork); }

cp_status cp_fail(cp_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return status;
}

cp_status cp_fail_forked(void) {
    return cp_fail(CP_FORKED, "CUDA cannot be used in a process that was forked after CUDA started. Start workers "
                              "with the 'spawn' method: multiprocessing.get_context('spawn')");
}

const char *cp_error(void) { return message; }

void cp_save_error(char text[CP_MESSAGE_BYTES]) { memcpy(text, message, CP_MESSAGE_BYTES); }

void cp_fail_host_allocation(long nth, bool forever) {
    failure_lasts = forever;
    failure_countdown = nth;
}

static bool told_to_fail(void) {
    if (failure_countdown <= 0) return false;
    return (failure_lasts && failure_countdown == 1) || --failure_countdown == 0;
}

void *cp_new(size_t size) {
    bool huge = size == CP_PAGE;
    void *memory = told_to_fail() ? NULL : aligned_alloc(huge ? size : 128, cp_round_up(size, 128));
    if (memory && huge) madvise(memory, size, MADV_HUGEPAGE); /* only advice */
    if (memory) return memset(memory, 0, size);
    cp_fail(CP_NO_HOST_MEMORY, "out of host memory for cupool's own records (%zu bytes)", size);
    return NULL;
}

cp_thread_info *cp_this_thread(void) {
    static atomic_uint count;
    static _Thread_local cp_thread_info thread;
    if (!thread.serial) thread.serial = ++count;
    return &thread;
}
