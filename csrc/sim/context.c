/* Contexts, and each thread's stack of them. */
#include "memory.h"
#include "work.h"

enum { MAX_DEPTH = 64 };

struct CUctx_st sim_contexts[MAX_CONTEXTS];
CUcontext sim_contexts_end = sim_contexts + CUSIM_MAX_DEVICES;

static _Thread_local struct {
    int depth;
    CUcontext entries[MAX_DEPTH];
} stack;

bool sim_is_context(CUcontext context) {
    uintptr_t offset = (uintptr_t)context - (uintptr_t)sim_contexts;
    return offset < sizeof sim_contexts && offset % sizeof *context == 0;
}

CUcontext sim_top_context(void) { return stack.depth ? stack.entries[stack.depth - 1] : NULL; }

CUresult sim_need_context(CUcontext *context) {
    *context = sim_top_context();
    REQUIRE(*context, CUDA_ERROR_INVALID_CONTEXT, "the calling thread has no current context");
    REQUIRE((*context)->id, CUDA_ERROR_CONTEXT_IS_DESTROYED, "the current context has been reset or released");
    return CUDA_SUCCESS;
}

CUresult sim_check_alive(CUcontext context) {
    REQUIRE(sim_is_context(context), CUDA_ERROR_INVALID_CONTEXT, "%p is not a context", (void *)context);
    if (context->id) return CUDA_SUCCESS;
    REQUIRE(context->retains || context == sim_top_context(), CUDA_ERROR_CONTEXT_IS_DESTROYED,
            "context %p was destroyed or released, so any call on it is undefined", (void *)context);
    return CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

CUresult sim_find_context(CUcontext *context) {
    if (!*context) return sim_need_context(context);
    REQUIRE(sim_is_context(*context), CUDA_ERROR_INVALID_CONTEXT, "%p is not a context", (void *)*context);
    REQUIRE((*context)->id, CUDA_ERROR_CONTEXT_IS_DESTROYED, "context %p was destroyed, reset or released",
            (void *)*context);
    return CUDA_SUCCESS;
}

static void drop_own_streams(CUcontext context) {
    sim_drop_stream(context->legacy);
    sim_drop_stream(context->summary);
    sim_drop_stream(context->gate);
    context->legacy = context->summary = context->gate = NULL;
}

static CUresult activate(CUcontext context) {
    if (context->id) return CUDA_SUCCESS;
    if (!sim_has_room(sim_device_of(context), sim_options.context_bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
    context->legacy = sim_new_stream(context, 0);
    context->summary = sim_new_stream(context, CU_STREAM_NON_BLOCKING);
    context->gate = sim_new_stream(context, CU_STREAM_NON_BLOCKING);
    if (!context->legacy || !context->summary || !context->gate) {
        drop_own_streams(context);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    context->id = sim_new_id();
    return CUDA_SUCCESS;
}

static void deactivate(CUcontext context) {
    sim_stats.waits += context->id != 0;
    sim_finish_context(context);
    if (!context->id) return;
    sim_destroy_events(context);
    sim_destroy_streams(context);
    sim_destroy_memory(context);
    drop_own_streams(context);
    sim_unlink_peers(sim_device_of(context), context->enabled_peers);
    context->enabled_peers = 0;
    context->id = 0;
}

static void set_current(CUcontext context) {
    if (stack.depth) stack.depth--;
    if (context) stack.entries[stack.depth++] = context;
}

CUresult sim_retain_for_runtime(int device) {
    static bool retained[CUSIM_MAX_DEVICES];
    LOCK_SCOPE;
    TRY(sim_check_device(device));
    CUcontext context = &sim_contexts[device];
    TRY(activate(context));
    context->retains += !retained[device] || !context->retains;
    retained[device] = true;
    return CUDA_SUCCESS;
}

CUresult sim_bind(int device) {
    TRY(sim_retain_for_runtime(device));
    set_current(&sim_contexts[device]);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ENTER(cuDevicePrimaryCtxRetain);
    TRY(sim_check_device(device));
    TRY(activate(&sim_contexts[device]));
    *context = &sim_contexts[device];
    (*context)->retains++;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
    ENTER(cuDevicePrimaryCtxRelease);
    /* A context may outlive a configuration that had its device. */
    if (device < 0 || device >= CUSIM_MAX_DEVICES) return CUDA_ERROR_INVALID_DEVICE;
    CUcontext context = &sim_contexts[device];
    REQUIRE(context->retains, CUDA_ERROR_INVALID_CONTEXT, "device %d's context is not retained", device);
    if (!--context->retains) deactivate(context);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxReset_v2(CUdevice device) {
    ENTER(cuDevicePrimaryCtxReset);
    TRY(sim_check_device(device));
    deactivate(&sim_contexts[device]);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    ENTER(cuDevicePrimaryCtxGetState);
    TRY(sim_check_device(device));
    *flags = 0;
    *active = sim_contexts[device].id != 0;
    return CUDA_SUCCESS;
}

CUresult cuCtxCreate_v2(CUcontext *created, unsigned flags, CUdevice device) {
    ENTER(cuCtxCreate);
    (void)flags;
    TRY(sim_check_device(device));
    CUcontext context = sim_contexts + CUSIM_MAX_DEVICES;
    while (context < sim_contexts_end && context->id) context++;
    if (context == sim_contexts + MAX_CONTEXTS || stack.depth == MAX_DEPTH) return CUDA_ERROR_OUT_OF_MEMORY;
    context->device = device;
    TRY(activate(context));
    if (context == sim_contexts_end) sim_contexts_end++;
    stack.entries[stack.depth++] = context;
    *created = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxCreate_v3(CUcontext *created, CUexecAffinityParam *affinities, int count, unsigned flags,
                        CUdevice device) {
    if (affinities && count) return sim_unsupported("cuCtxCreate with an affinity");
    return cuCtxCreate_v2(created, flags, device);
}

CUresult cuCtxCreate_v4(CUcontext *created, CUctxCreateParams *parameters, unsigned flags, CUdevice device) {
    (void)parameters;
    TRY(sim_need_version(12050));
    return cuCtxCreate_v2(created, flags, device);
}

CUresult cuCtxDestroy_v2(CUcontext context) {
    ENTER(cuCtxDestroy);
    REQUIRE(sim_is_context(context) && !sim_is_primary(context) && context->id, CUDA_ERROR_INVALID_CONTEXT,
            "%p is not a live context from cuCtxCreate", (void *)context);
    deactivate(context);
    if (sim_top_context() == context) stack.depth--;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    ENTER_UNLOCKED(cuCtxGetCurrent);
    *context = sim_top_context();
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    ENTER(cuCtxSetCurrent);
    if (context) TRY(sim_check_alive(context));
    set_current(context);
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
    ENTER_UNLOCKED(cuCtxPushCurrent);
    TRY(sim_check_alive(context));
    REQUIRE(stack.depth < MAX_DEPTH, CUDA_ERROR_OUT_OF_MEMORY, "%d contexts were pushed and not popped", MAX_DEPTH);
    stack.entries[stack.depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext *context) {
    ENTER_UNLOCKED(cuCtxPopCurrent);
    REQUIRE(stack.depth, CUDA_ERROR_INVALID_CONTEXT, "the calling thread has no current context");
    if (context) *context = sim_top_context();
    stack.depth--;
    return CUDA_SUCCESS;
}

/* cuCtxGetDevice and cuCtxGetId are how a thread asks whether it has a context, so having none is no violation. */
static CUresult ask_about(CUcontext *context) {
    if (!*context) *context = sim_top_context();
    return *context ? sim_check_alive(*context) : CUDA_ERROR_INVALID_CONTEXT;
}

static CUresult get_device(CUdevice *device, CUcontext context) {
    ENTER_UNLOCKED(cuCtxGetDevice);
    TRY(ask_about(&context));
    *device = sim_device_of(context);
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) { return get_device(device, NULL); }

CUresult cuCtxGetDevice_v2(CUdevice *device, CUcontext context) {
    TRY(sim_need_version(13000));
    return get_device(device, context);
}

CUresult cuCtxGetId(CUcontext context, unsigned long long *id) {
    ENTER_UNLOCKED(cuCtxGetId);
    TRY(ask_about(&context));
    *id = atomic_load_explicit(&context->id, memory_order_relaxed);
    return *id ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED; /* another thread may just have reset it */
}

static CUresult synchronize(CUcontext context) {
    ENTER(cuCtxSynchronize);
    TRY(sim_find_context(&context));
    TRY(sim_check_not_capturing(context));
    TRY(sim_check_unsafe());
    sim_stats.waits++;
    sim_finish_context(context);
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) { return synchronize(NULL); }

CUresult cuCtxSynchronize_v2(CUcontext context) {
    TRY(sim_need_version(13000));
    return synchronize(context);
}
