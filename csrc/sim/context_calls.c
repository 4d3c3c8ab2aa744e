/* The calls that start and end contexts, wait for them, and open them to each other. */
#include "memory.h"
#include "work.h"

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
    sim_set_context(&sim_contexts[device]);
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
    if (context == sim_contexts + MAX_CONTEXTS) return CUDA_ERROR_OUT_OF_MEMORY;
    context->device = device;
    TRY(activate(context));
    if (context == sim_contexts_end) sim_contexts_end++;
    if (!sim_push_context(context)) {
        deactivate(context);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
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
    if (sim_top_context() == context) sim_pop_context();
    return CUDA_SUCCESS;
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

static CUresult set_peer_access(CUcontext peer_context, bool enable) {
    CUcontext context;
    TRY(sim_need_context(&context));
    REQUIRE(peer_context && peer_context != context, CUDA_ERROR_INVALID_CONTEXT, "the peer is not another context");
    TRY(sim_find_context(&peer_context));
    int device = sim_device_of(context), peer = sim_device_of(peer_context);
    unsigned bit = 1u << peer;
    if (enable && !sim_can_be_peers(device, peer)) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    if (enable == ((context->enabled_peers & bit) != 0))
        return enable ? CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED : CUDA_ERROR_PEER_ACCESS_NOT_ENABLED;
    if (enable) TRY(sim_link_peer(device, peer));
    if (!enable) sim_unlink_peers(device, bit);
    context->enabled_peers ^= bit;
    return CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
    ENTER(cuCtxEnablePeerAccess);
    REQUIRE_VALUE(flags == 0, "flags must be 0");
    return set_peer_access(peer, true);
}

CUresult cuCtxDisablePeerAccess(CUcontext peer) {
    ENTER(cuCtxDisablePeerAccess);
    return set_peer_access(peer, false);
}
