/* The lock, the way into every call, and the controls that count, fail and report calls. */
#include "cost.h"
#include "compute.h"
#include "work.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>

enum { MAX_VIOLATIONS = 1000, MESSAGE_SIZE = 256, NEWEST_VERSION = 13000 };

struct cusim_options sim_options = {.capacity = (uint64_t)80 << 30, .devices = 1, .peers = 1, .vmm = 1, .data = 1};
struct cusim_stats sim_stats;

static const char *const names[CALL_COUNT] = {
#define CALL(name, ...) #name,
#define ALSO(...)
#include "calls.inc"
    "cuMemcpy2D",
    "cuMemcpy2DAsync",
};

static const int first_versions[CALL_COUNT] = {
#undef CALL
#define CALL(name, suffix, since, ...) since,
#include "calls.inc"
};

struct fault {
    uint64_t countdown; /* 0 when none is set */
    bool forever;
    CUresult error;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t callback_returned = PTHREAD_COND_INITIALIZER;
static _Atomic uint64_t counts[CALL_COUNT];
static atomic_int driver_version = NEWEST_VERSION;
static atomic_bool initialised, forked, faults_set;

/* Taken after `lock`, or alone by the calls that run without it. Guards the faults and the violations. */
static pthread_mutex_t report_lock = PTHREAD_MUTEX_INITIALIZER;
static struct fault faults[CALL_COUNT], any_fault;
static char violations[MAX_VIOLATIONS][MESSAGE_SIZE];
static size_t recorded, taken;

static _Thread_local struct {
    enum call call;
    bool in_callback;
} thread;

int sim_lock(void) { return pthread_mutex_lock(&lock); }

void sim_leave(int *scope) {
    (void)scope;
    if (!thread.in_callback) {
        if (sim_options.streams == CUSIM_EAGER) sim_run_ready();
        sim_run_destructors();
    }
    pthread_mutex_unlock(&lock);
}

void sim_await_callback(void) { pthread_cond_wait(&callback_returned, &lock); }

void sim_begin_callback(void) {
    thread.in_callback = true;
    pthread_mutex_unlock(&lock);
}

void sim_end_callback(void) {
    pthread_mutex_lock(&lock);
    thread.in_callback = false;
    pthread_cond_broadcast(&callback_returned);
}

enum call sim_current_call(void) { return thread.call; }

uint64_t sim_new_id(void) {
    static uint64_t last;
    return ++last;
}

static void record(enum call call, const char *format, va_list arguments) {
    pthread_mutex_lock(&report_lock);
    if (recorded < MAX_VIOLATIONS) {
        char *message = violations[recorded++];
        int prefix = snprintf(message, MESSAGE_SIZE, "%s: ", names[call]);
        vsnprintf(message + prefix, (size_t)(MESSAGE_SIZE - prefix), format, arguments);
    }
    pthread_mutex_unlock(&report_lock);
}

CUresult sim_violation(CUresult error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    record(thread.call, format, arguments);
    va_end(arguments);
    return error;
}

void sim_late_violation(enum call call, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    record(call, format, arguments);
    va_end(arguments);
}

static CUresult usual_error(enum call call) {
    bool allocates = call == CALL_cuMemAlloc || call == CALL_cuMemAllocManaged || call == CALL_cuMemHostAlloc ||
                     call == CALL_cuMemCreate || call == CALL_cuMemAddressReserve;
    return allocates ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_UNKNOWN;
}

static CUresult count_down(struct fault *fault, enum call call) {
    if (!fault->countdown || --fault->countdown) return CUDA_SUCCESS;
    fault->countdown = fault->forever;
    return fault->error ? fault->error : usual_error(call);
}

int sim_driver_version(void) { return atomic_load_explicit(&driver_version, memory_order_relaxed); }

static bool is_too_new(enum call call) {
    /* Older drivers have these two in another form, which the runtime would use. */
    return first_versions[call] > sim_driver_version() && call != CALL_cuMemAdvise && call != CALL_cuMemPrefetchAsync;
}

CUresult sim_enter(enum call call) {
    atomic_fetch_add_explicit(&counts[call], 1, memory_order_relaxed);
    if (thread.in_callback) {
        sim_late_violation(call, "called from a host callback or a user object's destructor");
        return CUDA_ERROR_NOT_PERMITTED;
    }
    thread.call = call;
    bool ready = atomic_load_explicit(&initialised, memory_order_relaxed);
    if (forked || (!ready && call != CALL_cuInit && call != CALL_cuDriverGetVersion)) return CUDA_ERROR_NOT_INITIALIZED;
    if (is_too_new(call)) return CUDA_ERROR_NOT_SUPPORTED;
    if (!atomic_load_explicit(&faults_set, memory_order_relaxed)) return CUDA_SUCCESS;
    pthread_mutex_lock(&report_lock);
    CUresult named = count_down(&faults[call], call), any = count_down(&any_fault, call);
    pthread_mutex_unlock(&report_lock);
    return named ? named : any;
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
    forked = initialised;
    after_fork();
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(before_fork, after_fork, in_child); }

CUresult cuInit(unsigned flags) {
    ENTER(cuInit);
    REQUIRE_VALUE(flags == 0, "flags must be 0");
    if (!sim_options.devices) return CUDA_ERROR_NO_DEVICE;
    initialised = true;
    return CUDA_SUCCESS;
}

void cusim_get_options(struct cusim_options *options) {
    LOCK_SCOPE;
    *options = sim_options;
}

int cusim_configure(const struct cusim_options *options) {
    if (options->devices < 0 || options->devices > CUSIM_MAX_DEVICES) return CUDA_ERROR_INVALID_VALUE;
    if (options->streams < CUSIM_LAZY || options->streams > CUSIM_BUSY) return CUDA_ERROR_INVALID_VALUE;
    if (options->costs < CUSIM_FREE || options->costs > CUSIM_BLOCKING) return CUDA_ERROR_INVALID_VALUE;
    if (options->host_chunks < CUSIM_HOST_WORKS || options->host_chunks > CUSIM_HOST_REFUSED_SEAMS)
        return CUDA_ERROR_INVALID_VALUE;
    if (options->host_nodes < 0 || options->host_nodes > CUSIM_MAX_NODES) return CUDA_ERROR_INVALID_VALUE;
    if (options->fresh_fences < CUSIM_FENCES_COMPLETE || options->fresh_fences > CUSIM_FENCES_PENDING)
        return CUDA_ERROR_INVALID_VALUE;
    if (options->driver_version < 0) return CUDA_ERROR_INVALID_VALUE;
    LOCK_SCOPE;
    if (options->streams == CUSIM_BUSY && sim_options.streams != CUSIM_BUSY) sim_forget_syncs();
    sim_options = *options;
    driver_version = options->driver_version ? options->driver_version : NEWEST_VERSION;
    return CUDA_SUCCESS;
}

void cusim_get_stats(struct cusim_stats *stats) {
    LOCK_SCOPE;
    *stats = sim_stats;
    for (CUcontext context = sim_contexts; context < sim_contexts_end; context++)
        stats->active_contexts |= (uint64_t)(context->id != 0) << sim_device_of(context);
    stats->streams = sim_open_count(KIND_STREAM);
    stats->events = sim_open_count(KIND_EVENT);
    stats->handles = sim_open_count(KIND_CHUNK);
    stats->graphs = sim_open_count(KIND_GRAPH) + sim_open_count(KIND_EXECUTABLE);
    stats->user_objects = sim_open_count(KIND_USER_OBJECT);
}

void cusim_drain(void) {
    LOCK_SCOPE;
    if (!forked) sim_finish_device(ANY_DEVICE);
}

void cusim_reset_peak(void) {
    LOCK_SCOPE;
    memcpy(sim_stats.peak, sim_stats.held, sizeof sim_stats.peak);
    sim_stats.host_peak = sim_stats.host;
}

void cusim_reset(void) {
    cusim_drain();
    cusim_reset_peak();
    LOCK_SCOPE;
    sim_stats.waits = sim_stats.moved = sim_stats.copied = 0;
    sim_reset_costs();
    sim_kernels_launched = false;
    sim_task_failed = false;
    sim_forget_syncs();
    for (int call = 0; call < CALL_COUNT; call++) counts[call] = 0;
    pthread_mutex_lock(&report_lock);
    memset(faults, 0, sizeof faults);
    any_fault.countdown = recorded = taken = 0;
    faults_set = false;
    pthread_mutex_unlock(&report_lock);
}

const char *cusim_call_name(int call) { return call >= 0 && call < CALL_COUNT ? names[call] : NULL; }

uint64_t cusim_call_count(int call) { return cusim_call_name(call) ? counts[call] : 0; }

int cusim_fail(const char *name, uint64_t nth, int forever, int error) {
    struct fault *fault = name ? NULL : &any_fault;
    for (int call = 0; call < CALL_COUNT && !fault; call++)
        if (!strcmp(name, names[call])) fault = &faults[call];
    if (!fault) return CUDA_ERROR_NOT_FOUND;
    pthread_mutex_lock(&report_lock);
    *fault = (struct fault){nth, forever, (CUresult)error};
    faults_set = true;
    pthread_mutex_unlock(&report_lock);
    return CUDA_SUCCESS;
}

int cusim_take_violation(char *buffer, size_t size) {
    pthread_mutex_lock(&report_lock);
    bool found = taken < recorded;
    if (found) snprintf(buffer, size, "%s", violations[taken++]);
    if (taken == recorded) taken = recorded = 0;
    if (found) sim_task_failed = false;
    pthread_mutex_unlock(&report_lock);
    return found;
}
