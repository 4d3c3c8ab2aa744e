/* Runs a launch that computes, and turns its faults into violations.
 * A library's work is launched like a kernel, but Python does it, on copies of the device's bytes. */
#include "compute.h"
#include "memory.h"
#include "work.h"

#include <errno.h>
#include <setjmp.h>
#include <signal.h>

enum { ARGUMENT_ALIGNMENT = 16, SIGNAL_STACK = 256 << 10 };

static const unsigned key_size = sizeof(uint64_t);
static const struct cusim_kernel library_kernel = {.count = 1, .sizes = &key_size};
static cusim_library_server serve;

/* The task that this thread is running. */
static _Thread_local struct {
    const struct task *task;
    uint64_t launched;
    bool in_kernel;
} current;

static const int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP};
static struct sigaction usual_actions[NSIG];
static sigjmp_buf escape;
static struct {
    int signal;
    void *address;
    const char *why;
} fault;

int cusim_start_computing(cusim_library_server server) {
    BARE_LOCK_SCOPE;
    const struct span *window = sim_make_stacks() ? sim_open_window() : NULL;
    if (!window) return errno;
    sim_move_device_addresses(window->start, window->size);
    serve = server;
    sim_computing = true;
    return 0;
}

void *cusim_function(const void *kernel) {
    BARE_LOCK_SCOPE;
    return (void *)sim_open(KIND_FUNCTION, (void *)(kernel ? kernel : &library_kernel));
}

struct task *sim_new_task(const struct cusim_kernel *kernel, void **arguments) {
    size_t offset = round_up(sizeof(struct task) + kernel->count * sizeof(void *), ARGUMENT_ALIGNMENT);
    size_t size = offset;
    for (unsigned i = 0; i < kernel->count; i++) size += round_up(kernel->sizes[i], ARGUMENT_ALIGNMENT);
    struct task *task = malloc(size);
    if (!task) return NULL;
    task->kernel = kernel;
    for (unsigned i = 0; i < kernel->count; i++) {
        task->arguments[i] = memcpy((char *)task + offset, arguments[i], kernel->sizes[i]);
        offset += round_up(kernel->sizes[i], ARGUMENT_ALIGNMENT);
    }
    return task;
}

static void on_signal(int number, siginfo_t *info, void *context) {
    (void)context;
    if (!current.in_kernel) {
        /* Another thread's fault. It happens again on return, and goes where it would have gone. */
        sigaction(number, &usual_actions[number], NULL);
        return;
    }
    if (number == SIGSEGV) {
        bool already_shown = fault.address && info->si_addr == fault.address;
        fault.address = info->si_addr;
        fault.why = already_shown ? "the device may only read" : sim_reveal((uintptr_t)fault.address);
        if (!fault.why) return;
    }
    fault.signal = number;
    siglongjmp(escape, 1);
}

static void report_fault(const char *name) {
    if (fault.signal == SIGSEGV)
        sim_late_violation(CALL_cuLaunchKernel, "kernel %.100s touched %#llx, which %s", name,
                           (unsigned long long)(uintptr_t)fault.address, fault.why);
    else if (fault.signal == SIGFPE)
        sim_late_violation(CALL_cuLaunchKernel, "kernel %.100s divided an integer by zero, or overflowed", name);
    else if (fault.signal == SIGBUS)
        sim_late_violation(CALL_cuLaunchKernel, "kernel %.100s met a bus error: the host may be out of memory", name);
    else
        sim_late_violation(CALL_cuLaunchKernel, "kernel %.100s failed an assertion, or trapped", name);
    sim_task_failed = true;
}

static void run_until_fault(struct task *task) {
    if (sigsetjmp(escape, 0)) {
        sim_abandon_grid();
        report_fault(task->kernel->name);
    } else {
        sim_run_grid(task);
    }
}

/* The handlers are in place only while a kernel runs, so the program keeps its own. */
static void run_kernel(struct task *task) {
    static char signal_stack[SIGNAL_STACK];
    stack_t usual_stack;
    sigaltstack(&(stack_t){.ss_sp = signal_stack, .ss_size = sizeof signal_stack}, &usual_stack);
    struct sigaction action = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK};
    size_t count = sizeof SIGNALS / sizeof *SIGNALS;
    for (size_t i = 0; i < count; i++) sigaction(SIGNALS[i], &action, &usual_actions[SIGNALS[i]]);

    sim_prepare_window(task, current.launched);
    fault.address = NULL;
    current.in_kernel = true;
    run_until_fault(task);
    current.in_kernel = false;

    for (size_t i = 0; i < count; i++) sigaction(SIGNALS[i], &usual_actions[SIGNALS[i]], NULL);
    sigaltstack(&usual_stack, NULL);
}

static void run_library_work(const struct task *task) {
    enum cusim_outcome outcome = CUSIM_INTERRUPTED;
    /* Skipped after a failure, so that Ctrl-C need not stop each queued call in turn. */
    if (sim_task_failed) return;
    sim_begin_callback();
    serve(*(const uint64_t *)task->arguments[0], current.launched != 0, &outcome);
    sim_end_callback();
    if (outcome != CUSIM_DONE) sim_fail_task("a library call failed or was interrupted, and left no result");
    /* Python drops an exception that leaves a callback, so it is told again. */
    if (outcome == CUSIM_INTERRUPTED) raise(SIGINT);
}

void sim_run_task(struct task *task, uint64_t launched) {
    current.task = task;
    current.launched = launched;
    if (task->kernel == &library_kernel)
        run_library_work(task);
    else
        run_kernel(task);
}

void sim_fail_task(const char *why) {
    sim_late_violation(CALL_cuLaunchKernel, "%s", why);
    sim_task_failed = true;
}

CUresult sim_check_results(void) { return sim_task_failed ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS; }

int cusim_library_copy(uint64_t address, void *buffer, size_t size, int to_device) {
    BARE_LOCK_SCOPE;
    struct side device = {.address = address, .device = current.task->device, .tracked = true};
    struct side host = {.address = (uintptr_t)buffer};
    return sim_run_transfer(&(struct transfer){.to = to_device ? device : host,
                                               .from = to_device ? host : device,
                                               .width = size,
                                               .height = 1,
                                               .stamp = current.task->issued,
                                               .launched = current.launched,
                                               .call = CALL_cuLaunchKernel,
                                               .by_library = true});
}
