/* Copies and memsets. Their addresses are checked twice: when they are issued, and again when they run. */
#include "compute.h"
#include "history.h"
#include "uploads.h"
#include "work.h"

enum { MEMCPY_DEFAULT = 4, WRONG_BYTE = 0xdb, LARGEST_PROBE = 4096 };

_Thread_local uint64_t sim_probing_since;

static void (*_Atomic read_observer)(size_t);

static uint64_t extent(const struct transfer *transfer, const struct side *side) {
    return (transfer->height - 1) * side->pitch + transfer->width;
}

/* Why this end of the transfer may not be touched, or NULL. */
static const char *objection(const struct transfer *transfer, const struct side *side) {
    if (!side->tracked) return sim_is_host_range(side->address, 1) ? NULL : "is not mapped";
    for (uint64_t at = side->address, left = extent(transfer, side);;) {
        const struct region *region = sim_region_at(at);
        if (!region) return "is not mapped";
        uint64_t here = span_end(&region->span) - at;
        if (!sim_is_same_memory(region, at, left < here ? left : here, transfer->stamp, transfer->launched))
            return "was unmapped or freed, and now holds other memory";
        unsigned allowed = side == &transfer->to ? region->writers : region->readers;
        if (region->type == REGION_MAPPED && !(allowed >> side->device & 1))
            return "has no access right for the device";
        /* The driver stages a copy between devices that are not peers, but not a memset. */
        if (region->type == REGION_ALLOCATED && transfer->fill && region->device != side->device &&
            !sim_peer_is_enabled(side->device, region->device))
            return "is on a device to which peer access is not enabled";
        if (left <= here) return NULL;
        if (region->type != REGION_MAPPED) return "runs past the end of its allocation";
        at += here;
        left -= here;
    }
}

/* The part of a mapping that a range of addresses covers, from its start on. */
struct piece {
    const struct chunk *chunk; /* NULL for memory that can have no alias */
    uint64_t base;             /* the address of the mapping */
    uint64_t start, end;       /* in the chunk */
};

static struct piece piece_at(uint64_t address, uint64_t end) {
    const struct region *region = sim_region_at(address);
    if (!region || region->type != REGION_MAPPED) return (struct piece){.start = address, .end = end};
    if (end > span_end(&region->span)) end = span_end(&region->span);
    return (struct piece){region->chunk, region->span.start, address - region->span.start, end - region->span.start};
}

static bool has_alias_in(struct piece piece, uint64_t start, uint64_t size) {
    for (uint64_t at = start; at < start + size;) {
        struct piece other = piece_at(at, start + size);
        bool is_alias = other.chunk == piece.chunk && other.base != piece.base;
        if (is_alias && other.start < piece.end && piece.start < other.end) return true;
        at = other.base + other.end;
    }
    return false;
}

/* Aliases agree only from one operation to the next. So a copy races with itself if it writes a byte that it also
 * reads, or writes, at another address. */
static bool races_with_itself(const struct transfer *copy) {
    if (copy->fill || copy->by_library || copy->height != 1) return false;
    uint64_t end = copy->to.address + copy->width;
    for (uint64_t at = copy->to.address; at < end;) {
        struct piece written = piece_at(at, end);
        at = written.base + written.end;
        if (!written.chunk || written.chunk->mappings == 1) continue;
        if (has_alias_in(written, copy->from.address, copy->width) || has_alias_in(written, at, end - at)) return true;
    }
    return false;
}

static bool check(const struct transfer *transfer, const char *when) {
    const struct side *side = &transfer->to;
    const char *why = objection(transfer, side);
    if (!why && !transfer->fill) why = objection(transfer, side = &transfer->from);
    if (!why && races_with_itself(transfer)) {
        side = &transfer->to;
        why = "holds bytes that the same copy also reaches through an alias";
    }
    if (why)
        sim_late_violation(transfer->call, "%sthe %s, %llu bytes at %#llx, %s", when,
                           side == &transfer->to ? "destination" : "source", (unsigned long long)extent(transfer, side),
                           (unsigned long long)side->address, why);
    return !why;
}

/* The host bytes behind an address, cutting *size to those that are contiguous.
 * NULL stands for zeros, or for bytes that are not kept. */
static unsigned char *locate(const struct transfer *transfer, uint64_t address, uint64_t *size, bool create) {
    const struct region *region = sim_region_at(address);
    if (!region) return (unsigned char *)(uintptr_t)address;
    if (*size > span_end(&region->span) - address) *size = span_end(&region->span) - address;
    bool kept = sim_options.data || transfer->probes;
    if (!kept && (region->chunk || region->type == REGION_MANAGED)) return NULL;
    if (!region->chunk) return (unsigned char *)(uintptr_t)address;
    unsigned char *bytes = create ? sim_chunk_bytes(region->chunk) : region->chunk->bytes;
    if (create && !bytes) sim_violation(CUDA_ERROR_OUT_OF_MEMORY, "the host has no memory for the simulated data");
    return bytes ? bytes + region->offset + (address - region->span.start) : NULL;
}

static bool in_host_chunk(uint64_t address) {
    const struct region *region = sim_region_at(address);
    return region && region->chunk && region->chunk->on_host;
}

/* Whether the configured fault spoils the piece of this copy that goes between these two addresses. */
static bool goes_wrong(const struct transfer *copy, uint64_t to, uint64_t from) {
    if (copy->by_library) return false;
    if (sim_options.host_chunks == CUSIM_HOST_BAD_KINDS)
        return copy->names_direction && (in_host_chunk(to) || in_host_chunk(from));
    if (sim_options.host_chunks == CUSIM_HOST_BAD_SEAMS)
        return in_host_chunk(to) != in_host_chunk(copy->to.address) ||
               in_host_chunk(from) != in_host_chunk(copy->from.address);
    return false;
}

/* These two do as much of `size` as is contiguous on the host, and return how much that was. */
static uint64_t fill_piece(const struct transfer *transfer, uint64_t to, unsigned char value, uint64_t size) {
    unsigned char *target = locate(transfer, to, &size, value != 0);
    if (target) memset(target, value, size);
    return size;
}

static uint64_t copy_piece(const struct transfer *copy, uint64_t to, uint64_t from, uint64_t size) {
    const unsigned char *source = locate(copy, from, &size, false);
    if (goes_wrong(copy, to, from)) return fill_piece(copy, to, WRONG_BYTE, size);
    if (!source) return fill_piece(copy, to, 0, size);
    unsigned char *target = locate(copy, to, &size, true);
    if (target) memmove(target, source, size);
    return size;
}

static void note_copy(uint64_t to, uint64_t from, uint64_t size) {
    const struct region *target = sim_region_at(to), *source = sim_region_at(from);
    if (target && source) sim_history_see_copy(target, to, source, from, size);
}

bool sim_run_transfer(const struct transfer *transfer) {
    if (!check(transfer, "by the time the queued work ran, ")) return false;
    for (uint64_t row = 0; row < transfer->height; row++) {
        uint64_t to = transfer->to.address + row * transfer->to.pitch;
        uint64_t from = transfer->from.address + row * transfer->from.pitch;
        for (uint64_t done = 0; done < transfer->width;) {
            uint64_t left = transfer->width - done;
            uint64_t size = transfer->fill ? fill_piece(transfer, to + done, transfer->value, left)
                                           : copy_piece(transfer, to + done, from + done, left);
            if (!transfer->fill) note_copy(to + done, from + done, size);
            done += size;
        }
    }
    if (!transfer->fill && !transfer->by_library) sim_stats.copied += transfer->width * transfer->height;
    return true;
}

/* The caller may reuse a pageable source as soon as the call returns. */
static CUresult stage(struct transfer *transfer) {
    if (!sim_options.data && sim_is_device_address(transfer->to.address)) {
        transfer->from = transfer->to; /* nothing is kept, so only the destination's check matters */
        return CUDA_SUCCESS;
    }
    uint64_t size = extent(transfer, &transfer->from);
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

/* A pool tries chunks on the host by small, synchronous copies in memory that it has just mapped. No other work can
 * have touched that memory, so these copies are exact in every mode, and are not among the program's reads. */
static bool is_probe(const struct transfer *copy, bool async) {
    if (!sim_probing_since || async || copy->fill || copy->height != 1 || copy->width > LARGEST_PROBE) return false;
    return is_host_or_new(&copy->to) && is_host_or_new(&copy->from);
}

static bool crosses_seam(const struct transfer *copy, const struct side *side) {
    uint64_t end = side->address + extent(copy, side);
    for (uint64_t at = side->address; side->tracked && at < end; at = span_end(&sim_region_at(at)->span))
        if (in_host_chunk(at) != in_host_chunk(side->address)) return true;
    return false;
}

/* The driver's fault, and so no violation. */
static bool is_refused(const struct transfer *transfer) {
    if (sim_options.host_chunks != CUSIM_HOST_REFUSED_SEAMS || transfer->fill) return false;
    return crosses_seam(transfer, &transfer->to) || crosses_seam(transfer, &transfer->from);
}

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
    if (!check(&transfer, "") || is_refused(&transfer)) return CUDA_ERROR_INVALID_VALUE;

    bool from_device = transfer.fill || on_device(&transfer.from), to_device = on_device(&transfer.to);
    bool blocks = !stream->capture && (async ? !transfer.to.tracked : !(from_device && to_device));
    transfer.probes = is_probe(&transfer, async);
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
    transfer.call = sim_current_call();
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
