/* The calls that issue copies and memsets. */
#include "compute.h"
#include "memory.h"
#include "uploads.h"
#include "work.h"

enum { MEMCPY_DEFAULT = 4, LARGEST_PROBE = 4096 };

static void (*_Atomic read_observer)(size_t);

/* The caller may reuse a pageable source as soon as the call returns. */
static CUresult stage(struct transfer *transfer) {
    if (!sim_options.data && !transfer->probes && sim_is_device_address(transfer->to.address)) {
        transfer->from = transfer->to; /* nothing is kept, so only the destination's check matters */
        return CUDA_SUCCESS;
    }
    uint64_t size = sim_extent(transfer, &transfer->from);
    transfer->staging = malloc(size);
    if (!transfer->staging) return CUDA_ERROR_OUT_OF_MEMORY;
    memcpy(transfer->staging, (void *)(uintptr_t)transfer->from.address, size);
    transfer->from.address = (uintptr_t)transfer->staging;
    return CUDA_SUCCESS;
}

static bool on_device(const struct side *side) {
    const struct region *region = sim_region_at(side->address);
    return region && (region->chunk || region->type == REGION_MANAGED);
}

static void resolve(struct side *side, const struct stream *stream) {
    side->tracked = sim_region_at(side->address) != NULL;
    if (side->device < 0) side->device = sim_device_of(stream->context);
}

static bool is_host_or_new(const struct side *side) {
    return !side->tracked || sim_region_at(side->address)->id > sim_probing_since;
}

/* A pool tries chunks on the host by small copies in memory that it has just mapped. No other work can
 * have touched that memory, so these copies are exact in every mode, and are not among the program's reads. */
static bool is_probe(const struct transfer *copy) {
    if (!sim_probing_since || copy->fill || copy->height != 1 || copy->width > LARGEST_PROBE) return false;
    return is_host_or_new(&copy->to) && is_host_or_new(&copy->from);
}

static bool always_waits(const struct side *side) { return side->tracked && sim_region_at(side->address)->sync_memops; }

static CUresult issue_locked(struct transfer transfer, CUstream handle, bool async, bool *untrusted_read) {
    LOCK_SCOPE;
    CUcontext context;
    struct stream *stream;
    TRY(sim_need_context(&context));
    TRY(sim_use_stream(handle, &stream));
    if (!transfer.width || !transfer.height) return CUDA_SUCCESS;
    transfer.stamp = sim_new_id();
    resolve(&transfer.to, stream);
    resolve(&transfer.from, stream);
    REQUIRE_VALUE(!transfer.fill || transfer.to.tracked, "%#llx is not mapped",
                  (unsigned long long)transfer.to.address);
    if (!sim_accepts_transfer(&transfer)) return CUDA_ERROR_INVALID_VALUE;

    bool from_device = transfer.fill || on_device(&transfer.from), to_device = on_device(&transfer.to);
    bool sync_blocks = !(from_device && to_device) || always_waits(&transfer.to) || always_waits(&transfer.from);
    bool blocks = !stream->capture && (async ? !transfer.to.tracked : sync_blocks);
    transfer.probes = is_probe(&transfer);
    bool exact = transfer.probes || (sim_options.data && !sim_kernels_launched);
    *untrusted_read = !transfer.fill && from_device && !to_device && !exact;
    if (!stream->capture && !transfer.probes) sim_uploads_see_transfer(&transfer);
    if (!blocks && !stream->capture && !transfer.fill && !transfer.from.tracked) TRY(stage(&transfer));
    if (blocks) TRY(sim_check_unsafe());
    CUresult result = sim_submit(stream, &(struct op){.type = OP_TRANSFER, .transfer = transfer});
    if (result) free(transfer.staging);
    if (result) return result;
    if (blocks) TRY(sim_wait_for_stream(stream));
    return from_device && !to_device ? sim_check_results() : CUDA_SUCCESS;
}

static CUresult issue_entered(struct transfer transfer, CUstream stream, bool async) {
    transfer.call = sim_thread.call;
    bool untrusted_read = false;
    TRY(issue_locked(transfer, stream, async, &untrusted_read));
    if (untrusted_read && sim_uploads_serve(&transfer)) return CUDA_SUCCESS;
    void (*observer)(size_t) = read_observer;
    if (untrusted_read && observer) observer(transfer.width * transfer.height);
    return CUDA_SUCCESS;
}

static CUresult issue(enum call call, struct transfer transfer, CUstream stream, bool async) {
    TRY(sim_enter(call));
    return issue_entered(transfer, stream, async);
}

void cusim_observe_reads(void (*observer)(size_t)) { read_observer = observer; }

static struct transfer copy(uint64_t to, uint64_t from, size_t size) {
    return (struct transfer){
        .to = {.address = to, .device = -1}, .from = {.address = from, .device = -1}, .width = size, .height = 1};
}

static struct transfer directed_copy(uint64_t to, uint64_t from, size_t size) {
    struct transfer transfer = copy(to, from, size);
    transfer.names_direction = true;
    return transfer;
}

static struct transfer fill(uint64_t to, unsigned char value, size_t size) {
    struct transfer transfer = copy(to, 0, size);
    transfer.fill = true;
    transfer.value = value;
    return transfer;
}

/* Each end is reached through its own device, so this needs no peer access. */
static CUresult issue_between(enum call call, struct transfer transfer, CUcontext to, CUcontext from, CUstream stream) {
    TRY(sim_enter(call));
    TRY(sim_find_context(&to));
    TRY(sim_find_context(&from));
    transfer.to.device = sim_device_of(to);
    transfer.from.device = sim_device_of(from);
    return issue_entered(transfer, stream, call == CALL_cuMemcpyPeerAsync);
}

CUresult sim_copy(void *to, const void *from, size_t size, int kind, CUstream stream, bool async) {
    struct transfer transfer = copy((uintptr_t)to, (uintptr_t)from, size);
    transfer.names_direction = kind != MEMCPY_DEFAULT;
    return issue(async ? CALL_cuMemcpyAsync : CALL_cuMemcpy, transfer, stream, async);
}

CUresult sim_copy_2d(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width, size_t height,
                     int kind, CUstream stream, bool async) {
    if (width > to_pitch || width > from_pitch) return CUDA_ERROR_INVALID_VALUE;
    struct transfer transfer = copy((uintptr_t)to, (uintptr_t)from, width);
    transfer.to.pitch = to_pitch;
    transfer.from.pitch = from_pitch;
    transfer.height = height;
    transfer.names_direction = kind != MEMCPY_DEFAULT;
    return issue(async ? CALL_cuMemcpy2DAsync : CALL_cuMemcpy2D, transfer, stream, async);
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size) {
    return issue(CALL_cuMemcpy, copy(to, from, size), NULL, false);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    return issue(CALL_cuMemcpyAsync, copy(to, from, size), stream, true);
}

CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t size) {
    return issue(CALL_cuMemcpyHtoD, directed_copy(to, (uintptr_t)from, size), NULL, false);
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
    return issue(CALL_cuMemcpyHtoDAsync, directed_copy(to, (uintptr_t)from, size), stream, true);
}

CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t size) {
    return issue(CALL_cuMemcpyDtoH, directed_copy((uintptr_t)to, from, size), NULL, false);
}

CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t size, CUstream stream) {
    return issue(CALL_cuMemcpyDtoHAsync, directed_copy((uintptr_t)to, from, size), stream, true);
}

CUresult cuMemcpyDtoD_v2(CUdeviceptr to, CUdeviceptr from, size_t size) {
    return issue(CALL_cuMemcpyDtoD, directed_copy(to, from, size), NULL, false);
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    return issue(CALL_cuMemcpyDtoDAsync, directed_copy(to, from, size), stream, true);
}

CUresult cuMemcpyPeer(CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context, size_t size) {
    return issue_between(CALL_cuMemcpyPeer, copy(to, from, size), to_context, from_context, NULL);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context, size_t size,
                           CUstream stream) {
    return issue_between(CALL_cuMemcpyPeerAsync, copy(to, from, size), to_context, from_context, stream);
}

CUresult cuMemsetD8_v2(CUdeviceptr to, unsigned char value, size_t size) {
    return issue(CALL_cuMemsetD8, fill(to, value, size), NULL, false);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
    return issue(CALL_cuMemsetD8Async, fill(to, value, size), stream, true);
}
