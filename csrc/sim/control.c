/* The controls that set the options, read the counters, and run or reset everything. */
#include "cost.h"
#include "work.h"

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
    sim_set_options(options);
    return CUDA_SUCCESS;
}

void cusim_get_stats(struct cusim_stats *stats) {
    LOCK_SCOPE;
    *stats = sim_stats;
    for (CUcontext context = sim_contexts; context < sim_contexts_end; context++)
        stats->active_contexts |= (uint64_t)(context->id != 0) << sim_device_of(context);
    stats->streams = sim_open_count(KIND_STREAM);
    stats->events = sim_open_count(KIND_EVENT);
    stats->graphs = sim_open_count(KIND_GRAPH) + sim_open_count(KIND_EXECUTABLE);
    stats->user_objects = sim_open_count(KIND_USER_OBJECT);
}

void cusim_drain(void) {
    LOCK_SCOPE;
    if (!sim_forked) sim_finish_device(ANY_DEVICE);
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
    sim_stats.waits = sim_stats.moved = 0;
    sim_reset_costs();
    sim_kernels_launched = false;
    sim_forget_syncs();
    sim_forget_calls();
    sim_forget_violations();
}
