/* The rules that callers have broken, and the calls that could not be simulated. */
#include "sim.h"

#include <stdarg.h>
#include <stdio.h>

enum { MAX_VIOLATIONS = 1000, MESSAGE_SIZE = 256 };

atomic_bool sim_task_failed;

static char violations[MAX_VIOLATIONS][MESSAGE_SIZE];
static size_t recorded, taken;
static _Thread_local const char *unsupported;

static void record(enum call call, const char *format, va_list arguments) {
    sim_lock_reports();
    if (recorded < MAX_VIOLATIONS) {
        char *message = violations[recorded++];
        int prefix = snprintf(message, MESSAGE_SIZE, "%s: ", sim_call_names[call]);
        vsnprintf(message + prefix, (size_t)(MESSAGE_SIZE - prefix), format, arguments);
    }
    sim_unlock_reports();
}

CUresult sim_violation(CUresult error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    record(sim_thread.call, format, arguments);
    va_end(arguments);
    return error;
}

void sim_late_violation(enum call call, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    record(call, format, arguments);
    va_end(arguments);
}

int cusim_take_violation(char *buffer, size_t size) {
    sim_lock_reports();
    bool found = taken < recorded;
    if (found) snprintf(buffer, size, "%s", violations[taken++]);
    if (taken == recorded) taken = recorded = 0;
    if (found) sim_task_failed = false;
    sim_unlock_reports();
    return found;
}

void sim_forget_violations(void) {
    sim_lock_reports();
    recorded = taken = 0;
    sim_task_failed = false;
    sim_unlock_reports();
}

CUresult sim_unsupported(const char *name) {
    unsupported = name;
    return CUDA_ERROR_NOT_SUPPORTED;
}

const char *cusim_take_unsupported(void) {
    const char *name = unsupported;
    unsupported = NULL;
    return name;
}
