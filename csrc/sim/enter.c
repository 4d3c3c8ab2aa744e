/* The way into every call: it is counted, and may be made to fail. */
#include "sim.h"

static const int first_versions[CALL_COUNT] = {
#define CALL(name, suffix, since, ...) since,
#define ALSO(...)
#include "calls.inc"
};

struct fault {
    uint64_t countdown; /* 0 when none is set */
    bool forever;
    CUresult error;
};

static _Atomic uint64_t counts[CALL_COUNT];
static struct fault faults[CALL_COUNT], any_fault;
static atomic_bool faults_set;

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

static bool is_too_new(enum call call) {
    /* Older drivers have these two in another form, which the runtime would use. */
    return first_versions[call] > sim_driver_version() && call != CALL_cuMemAdvise && call != CALL_cuMemPrefetchAsync;
}

CUresult sim_enter(enum call call) {
    atomic_fetch_add_explicit(&counts[call], 1, memory_order_relaxed);
    if (sim_thread.in_callback) {
        sim_late_violation(call, "called from a host callback or a user object's destructor");
        return CUDA_ERROR_NOT_PERMITTED;
    }
    sim_thread.call = call;
    bool ready = atomic_load_explicit(&sim_initialised, memory_order_relaxed);
    if (sim_forked || (!ready && call != CALL_cuInit && call != CALL_cuDriverGetVersion))
        return CUDA_ERROR_NOT_INITIALIZED;
    if (is_too_new(call)) return CUDA_ERROR_NOT_SUPPORTED;
    if (!atomic_load_explicit(&faults_set, memory_order_relaxed)) return CUDA_SUCCESS;
    sim_lock_reports();
    CUresult named = count_down(&faults[call], call), any = count_down(&any_fault, call);
    sim_unlock_reports();
    return named ? named : any;
}

const char *cusim_call_name(int call) { return call >= 0 && call < CALL_COUNT ? sim_call_names[call] : NULL; }

uint64_t cusim_call_count(int call) { return cusim_call_name(call) ? counts[call] : 0; }

int cusim_fail(const char *name, uint64_t nth, int forever, int error) {
    struct fault *fault = name ? NULL : &any_fault;
    for (int call = 0; call < CALL_COUNT && !fault; call++)
        if (!strcmp(name, sim_call_names[call])) fault = &faults[call];
    if (!fault) return CUDA_ERROR_NOT_FOUND;
    sim_lock_reports();
    *fault = (struct fault){nth, forever, (CUresult)error};
    faults_set = true;
    sim_unlock_reports();
    return CUDA_SUCCESS;
}

void sim_forget_calls(void) {
    for (int call = 0; call < CALL_COUNT; call++) counts[call] = 0;
    sim_lock_reports();
    memset(faults, 0, sizeof faults);
    any_fault.countdown = 0;
    faults_set = false;
    sim_unlock_reports();
}
