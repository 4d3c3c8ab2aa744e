/* The options, the counters, the locks, and what each thread is doing. */
#include "sim.h"

#include <pthread.h>

enum { NEWEST_VERSION = 13000 };

struct cusim_options sim_options = {.capacity = (uint64_t)80 << 30, .devices = 1, .peers = 1, .vmm = 1, .data = 1};
struct cusim_stats sim_stats;
bool sim_computing;
atomic_bool sim_initialised, sim_forked;
_Thread_local struct sim_thread sim_thread;

const char *const sim_call_names[CALL_COUNT] = {
#define CALL(name, ...) #name,
#define ALSO(...)
#include "calls.inc"
    "cuMemcpy2D",
    "cuMemcpy2DAsync",
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER, report_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t callback_returned = PTHREAD_COND_INITIALIZER;
static atomic_int driver_version = NEWEST_VERSION;

void sim_set_options(const struct cusim_options *options) {
    sim_options = *options;
    driver_version = options->driver_version ? options->driver_version : NEWEST_VERSION;
}

int sim_driver_version(void) { return atomic_load_explicit(&driver_version, memory_order_relaxed); }

uint64_t sim_new_id(void) {
    static uint64_t last;
    return ++last;
}

int sim_lock(void) { return pthread_mutex_lock(&lock); }

void sim_unlock(int *scope) {
    (void)scope;
    pthread_mutex_unlock(&lock);
}

void sim_lock_reports(void) { pthread_mutex_lock(&report_lock); }

void sim_unlock_reports(void) { pthread_mutex_unlock(&report_lock); }

void sim_await_callback(void) { pthread_cond_wait(&callback_returned, &lock); }

void sim_begin_callback(void) {
    sim_thread.in_callback = true;
    pthread_mutex_unlock(&lock);
}

void sim_end_callback(void) {
    pthread_mutex_lock(&lock);
    sim_thread.in_callback = false;
    pthread_cond_broadcast(&callback_returned);
}

static void before_fork(void) {
    pthread_mutex_lock(&lock);
    pthread_mutex_lock(&report_lock);
}

static void after_fork(void) {
    pthread_mutex_unlock(&report_lock);
    pthread_mutex_unlock(&lock);
}

static void in_child(void) {
    sim_forked = sim_initialised;
    after_fork();
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(before_fork, after_fork, in_child); }
