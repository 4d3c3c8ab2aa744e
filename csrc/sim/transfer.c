/* Checks and runs a copy or a memset. */
#include "history.h"
#include "work.h"

enum { WRONG_BYTE = 0xdb };

/* Why this end of the transfer may not be touched, or NULL. */
static const char *objection(const struct transfer *transfer, const struct side *side) {
    if (!side->tracked) return sim_is_host_range(side->address, 1) ? NULL : "is not mapped";
    for (uint64_t at = side->address, left = sim_extent(transfer, side);;) {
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
                           side == &transfer->to ? "destination" : "source",
                           (unsigned long long)sim_extent(transfer, side), (unsigned long long)side->address, why);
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

static bool crosses_seam(const struct transfer *copy, const struct side *side) {
    uint64_t end = side->address + sim_extent(copy, side);
    for (uint64_t at = side->address; side->tracked && at < end; at = span_end(&sim_region_at(at)->span))
        if (in_host_chunk(at) != in_host_chunk(side->address)) return true;
    return false;
}

/* The driver's fault, and so no violation. */
static bool is_refused(const struct transfer *transfer) {
    if (sim_options.host_chunks != CUSIM_HOST_REFUSED_SEAMS || transfer->fill) return false;
    return crosses_seam(transfer, &transfer->to) || crosses_seam(transfer, &transfer->from);
}

bool sim_accepts_transfer(const struct transfer *transfer) { return check(transfer, "") && !is_refused(transfer); }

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
    return true;
}
