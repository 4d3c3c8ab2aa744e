/* Moves live memory and keeps its addresses: compaction, offloading and restoring.
 *
 * All three give the pages that are in use new chunks, on the device or on the host, copy the bytes, and swap the
 * mappings. No swap is atomic, so work that is queued meanwhile faults or is lost. */
#include "api.h"

#include "../core/host_chunks.h"
#include "../core/state.h"
#include "../platform/devices.h"
#include "../platform/system.h"

#include <stdlib.h>

/* Rebuilding one chunk */

/* The pages from `host_start` to `host_end` belong on the host, and all others on the device. */
typedef struct {
    uint64_t host_start, host_end;
    bool all_on_host; /* for now, because the device has no room */
} layout;

/* Live, or a graph's. A graph can be destroyed at any moment, and the answer must not change while memory moves. So
 * what a graph held counts until the pool has taken it back. */
static bool is_in_use(const cp_space *space, const cp_span *span) {
    if (!cp_is_mapped(space, span) || cp_is_idle(space, span)) return false;
    if (span->state == CP_FREE) return cp_is_graph(cp_owner_of(span->list));
    CP_FOR_EACH_USE (use, span) {
        if (cp_is_graph(use->owner)) return true;
    }
    return span->state == CP_LIVE || span->forever;
}

static cp_span *span_at(cp_span *near, uint64_t address) {
    while (near->address > address) near = near->previous;
    while (cp_end(near) <= address) near = near->next;
    return near;
}

/* The size of the first run of pages in use from `*start` to `end`, or 0. It moves `*start` to that run. */
static uint64_t next_run(const cp_space *space, cp_span **near, uint64_t *start, uint64_t end) {
    uint64_t page = space->backing->page, run_end = 0;
    if (*start >= end) return 0;
    *near = span_at(*near, *start);
    for (const cp_span *span = *near; span->state != CP_EDGE && span->address < end; span = span->next) {
        if (run_end && span->address >= run_end + page) break;
        if (!is_in_use(space, span)) continue;
        if (!run_end) *start = CP_MAX(*start, cp_round_down(span->address, page));
        run_end = CP_MIN(end, cp_round_up(cp_end(span), page));
    }
    return cp_excess(run_end, *start);
}

static uint64_t bytes_in_use(const cp_space *space, const cp_chunk *chunk, cp_span *near) {
    uint64_t bytes = 0;
    for (uint64_t at = chunk->extent.address, size = 1; size; at += size) {
        size = next_run(space, &near, &at, cp_end(&chunk->extent));
        bytes += size;
    }
    return bytes;
}

/* Makes the new chunks at spare addresses, `*offset` bytes before their final ones, and queues the copies. */
static cp_status stage(cp_space *space, const cp_chunk *old, cp_span *used, layout plan, cp_chunk **pieces,
                       uint64_t *offset) {
    cp_span *spare;
    CP_TRY(cp_space_find_hole(space, old->extent.size, &spare));
    *offset = old->extent.address - spare->address;
    uint64_t host_room = plan.all_on_host || plan.host_end ? cp_host_memory_left(space->backing->host_held) : 0;
    for (uint64_t at = old->extent.address;;) {
        cp_span *near = used; /* idle spans may merge as chunks are made, but this one stays */
        uint64_t size = next_run(space, &near, &at, cp_end(&old->extent));
        if (!size) return CP_OK;
        bool inside = at >= plan.host_start && at < plan.host_end, on_host = inside || plan.all_on_host;
        uint64_t border = inside ? plan.host_end : at < plan.host_start ? plan.host_start : UINT64_MAX;
        size = CP_MIN(CP_MIN(size, border - at), cp_policy_standard_chunk(space->policy));
        if (on_host && size > host_room)
            return cp_fail(CP_NO_HOST_MEMORY, "the host, or its container, has too little free memory");
        host_room -= on_host ? size : 0;
        if (!cp_heap_reserve(space->heap, 4)) return CP_NO_HOST_MEMORY;
        CP_TRY(cp_space_create(space, &spare, at - *offset, size, on_host ? CP_ON_HOST : spare->home_zone));
        cp_chunk *piece = cp_chunk_at(space->backing, at - *offset);
        piece->span = cp_heap_take(space->heap, spare, at - *offset, size);
        piece->next = NULL;
        *pieces = piece;
        pieces = &piece->next;
        spare = piece->span->next;
        CP_TRY(CU(MemcpyDtoD, at - *offset, at, size));
        at += size;
    }
}

/* After the swap: the spare addresses are stale, and the old chunk's pages that were not in use are holes. */
static void finish_swap(cp_space *space, cp_span extent, cp_span *used, cp_chunk *pieces) {
    cp_deferred *entry = space->backing->deferred_unmaps; /* the old chunk's, followed by one for each piece */
    uint64_t at = extent.address;
    for (cp_chunk *piece = pieces;; piece = piece->next) {
        uint64_t end = piece ? piece->extent.address : cp_end(&extent);
        if (at < end) used = cp_space_make_hole(space, cp_heap_take(space->heap, span_at(used, at), at, end - at));
        if (!piece) return;
        entry = entry->next;
        entry->stale = piece->span;
        piece->span->state = CP_STALE;
        space->copied_bytes += piece->extent.size;
        at = cp_end(&piece->extent);
    }
}

/* `used` is a span in use that lies in the chunk, at least in part. Nothing may be deferred beforehand. */
static cp_status rebuild(cp_space *space, cp_chunk *old, cp_span *used, layout plan) {
    cp_chunk *pieces = NULL;
    cp_span extent = old->extent;
    uint64_t offset = 0;
    cp_status status = stage(space, old, used, plan, &pieces, &offset);
    cp_status copied = cp_wait_for(cp_bit(space->backing->device));
    if (!status) status = copied;
    if (!status && !cp_heap_reserve(space->heap, extent.size / space->backing->page + 2)) status = CP_NO_HOST_MEMORY;
    if (!status) status = cp_backing_swap(space->backing, old, pieces, offset);
    if (!status) {
        finish_swap(space, extent, used, pieces);
        cp_space_note_wait(space);
        /* The old chunk is gone, so no caller may take a failure here for a shortage and try it again. */
        return cp_space_unmap_deferred(space, SIZE_MAX) ? CP_DRIVER_ERROR : CP_OK;
    }
    /* If the copies may still be running, the pieces have to wait like any freed block. */
    space->order->tick++;
    for (cp_chunk *piece = pieces; piece; piece = piece->next) {
        if (copied)
            cp_order_hold(space->order, piece->span);
        else
            cp_order_discard(space->order, piece->span);
    }
    if (copied) return CP_DRIVER_ERROR;
    CP_TRY(cp_space_release(space, 0, false));
    return status;
}

/* Brings back the host chunks from `start` to `end`, but for those that `plan` keeps on the host. */
static cp_status bring_back(cp_space *space, cp_span *used, uint64_t start, uint64_t end, layout plan) {
    for (uint64_t at = start; at < end;) {
        cp_chunk *chunk = cp_chunk_at(space->backing, at);
        if (!chunk) chunk = cp_chunk_from(space->backing, at);
        if (!chunk || chunk->extent.address >= end) break;
        at = cp_end(&chunk->extent);
        if (!chunk->on_host || (chunk->extent.address >= plan.host_start && at <= plan.host_end)) continue;
        used = span_at(used, chunk->extent.address);
        while (!is_in_use(space, used)) used = used->next;
        CP_TRY(rebuild(space, chunk, used, (layout){0}));
    }
    return CP_OK;
}

/* A full device has no room for a device chunk's new pieces beside it. Then they go by way of the host, where they
 * are still readable if the second step fails. */
static cp_status rebuild_device_chunk(cp_space *space, cp_chunk *chunk, cp_span *used, layout plan) {
    cp_span extent = chunk->extent;
    cp_status status = rebuild(space, chunk, used, plan);
    if (status != CP_NO_MEMORY) return status;
    cp_status supported = cp_space_test_host_chunks(space);
    CP_TRY(cp_space_release(space, 0, false));
    if (supported) return cp_fail(CP_NO_MEMORY, "the device has no room for the copy");
    plan.all_on_host = true;
    CP_TRY(rebuild(space, chunk, used, plan));
    return bring_back(space, used, extent.address, cp_end(&extent), plan);
}

/* Compaction */

typedef struct {
    cp_chunk *chunk;
    cp_span *used;
    uint64_t kept;
} candidate;

/* Lists the device chunks that have unused pages, if `list` is not NULL, and returns their number. */
static size_t find_candidates(const cp_space *space, candidate *list, uint64_t *gain) {
    size_t count = 0;
    const cp_chunk *last = NULL;
    CP_FOR_EACH_SPAN (span, space->heap) {
        /* Only a span's first and last chunk can reach past it. */
        for (int side = 0; side < 2 && is_in_use(space, span); side++) {
            cp_chunk *chunk = cp_chunk_at(space->backing, side ? cp_end(span) - 1 : span->address);
            if (chunk == last || !chunk->handle || chunk->on_host) continue;
            last = chunk;
            uint64_t kept = bytes_in_use(space, chunk, span);
            if (kept == chunk->extent.size) continue;
            if (list) list[count] = (candidate){chunk, span, kept};
            count++;
            *gain += chunk->extent.size - kept;
        }
    }
    return count;
}

uint64_t cp_pool_compactable(cp_pool *pool) {
    uint64_t gain = 0;
    if (cp_pool_lock(pool)) return 0;
    find_candidates(&pool->space, NULL, &gain);
    cp_pool_unlock(pool);
    return gain;
}

static int by_share_kept(const void *first, const void *second) {
    const candidate *a = first, *b = second;
    double difference =
        (double)a->kept / (double)a->chunk->extent.size - (double)b->kept / (double)b->chunk->extent.size;
    return (difference > 0) - (difference < 0);
}

/* The chunks that gain the most for each byte copied go first. */
static cp_status compact(cp_space *space, uint64_t keep) {
    uint64_t gain = 0;
    size_t count = find_candidates(space, NULL, &gain);
    candidate *list = cp_new((count + 1) * sizeof *list);
    if (!list) return CP_NO_HOST_MEMORY;
    find_candidates(space, list, &gain);
    qsort(list, count, sizeof *list, by_share_kept);
    cp_status status = CP_OK;
    for (size_t i = 0; i < count && space->backing->held > keep && !status; i++) {
        uint64_t on_host = space->backing->host_held;
        status = rebuild_device_chunk(space, list[i].chunk, list[i].used, (layout){0});
        if (status == CP_NO_MEMORY && space->backing->host_held <= on_host) status = CP_OK; /* a smaller one may fit */
    }
    free(list);
    return status;
}

/* Offloading and restoring */

/* Offloads the first `size` bytes of the span. */
static cp_status offload_span(cp_space *space, cp_span *used, uint64_t size, bool with_neighbours) {
    uint64_t page = space->backing->page;
    layout plan = {cp_round_down(used->address, page), cp_round_up(used->address + size, page), false};
    if (with_neighbours) plan = (layout){0, UINT64_MAX, false};
    for (uint64_t at = used->address; at < used->address + size;) {
        cp_chunk *chunk = cp_chunk_at(space->backing, at);
        at = cp_end(&chunk->extent);
        if (chunk->handle && !chunk->on_host) CP_TRY(rebuild_device_chunk(space, chunk, used, plan));
    }
    return CP_OK;
}

static cp_status move_span(cp_space *space, cp_span *used, bool to_host, bool with_neighbours) {
    return to_host ? offload_span(space, used, used->size, with_neighbours)
                   : bring_back(space, used, used->address, cp_end(used), (layout){0});
}

static cp_status move_blocks(cp_pool *pool, const uint64_t *addresses, size_t count, bool to_host) {
    cp_space *space = &pool->space;
    cp_span *block = NULL;
    for (size_t i = 0; i < count; i++) CP_TRY(cp_pool_find_block(pool, addresses[i], &block));
    cp_status status = to_host ? cp_space_test_host_chunks(space) : CP_OK;
    CP_TRY(cp_space_release(space, 0, false));
    CP_TRY(status);
    for (size_t i = 0; i < count; i++) {
        CP_TRY(cp_pool_find_block(pool, addresses[i], &block));
        CP_TRY(move_span(space, block, to_host, false));
    }
    CP_FOR_EACH_SPAN (span, space->heap)
        if (!count && is_in_use(space, span)) CP_TRY(move_span(space, span, to_host, true));
    return CP_OK;
}

/* A job that filled the device block by block has left no room for kernels by the time it first overflows. */
static cp_status make_headroom(cp_space *space) {
    cp_backing *backing = space->backing;
    uint64_t headroom = cp_round_up(cp_policy_headroom(space->policy), backing->page);
    CP_FOR_EACH_SPAN (span, space->heap) {
        if (!is_in_use(space, span) || span->home_zone == CP_SMALL) continue;
        uint64_t lacking = cp_round_up(cp_excess(headroom, cp_backing_device_free(backing)), backing->page);
        if (!lacking || backing->host_held + lacking > space->overflow) break;
        CP_TRY(cp_space_test_host_chunks(space));
        CP_TRY(cp_space_release(space, 0, false));
        CP_TRY(offload_span(space, span, CP_MIN(lacking, span->size), false));
    }
    return CP_OK;
}

/* What they all share */

static bool touches_host(const cp_space *space, const cp_span *span) {
    for (uint64_t at = span->address; at < cp_end(span);) {
        const cp_chunk *chunk = cp_chunk_at(space->backing, at);
        if (chunk->on_host) return true;
        at = cp_end(&chunk->extent);
    }
    return false;
}

static void update_zones(cp_space *space) {
    CP_FOR_EACH_SPAN (span, space->heap) {
        if (!cp_is_mapped(space, span) || touches_host(space, span) == (span->zone == CP_ON_HOST)) continue;
        int zone = span->zone == CP_ON_HOST ? span->home_zone : CP_ON_HOST;
        cp_free_list *list = span->state == CP_FREE ? span->list : NULL;
        if (list) span = cp_heap_take(space->heap, span, span->address, span->size);
        span->zone = zone;
        if (list) span = cp_heap_put(space->heap, span, list, span->freed_at);
    }
}

typedef struct {
    enum { COMPACT, OFFLOAD, RESTORE, MAKE_HEADROOM } kind;
    const uint64_t *addresses;
    size_t count;
    uint64_t wanted, gained;
} task;

/* The rebuilding takes every span that is not in use for idle, so no block may have been freed since the wait. */
static cp_status wait_until_still(cp_pool *pool) {
    uint64_t active;
    CP_TRY(cp_find_active_devices(&active));
    do CP_TRY(cp_pool_wait_for(pool, active, NULL)); /* no other thread is at work, so no device can hang on one */
    while (cp_order_waiting_bytes(&pool->order, NULL));
    return CP_OK;
}

static cp_status run(cp_pool *pool, task *job) {
    cp_space *space = &pool->space;
    uint64_t held = pool->backing.held;
    CP_TRY(wait_until_still(pool));
    /* A pool that is over its limit may still shrink, by way of copies that fit in what it holds. */
    uint64_t limit = space->limit;
    if (limit && job->kind != RESTORE) space->limit = CP_MAX(limit, held);
    cp_status status = cp_captures_hold() ? CP_CAPTURING : cp_space_release(space, 0, false);
    if (!status && job->kind == COMPACT) status = compact(space, cp_excess(held, job->wanted));
    if (!status && job->kind == MAKE_HEADROOM) status = make_headroom(space);
    if (!status && (job->kind == OFFLOAD || job->kind == RESTORE))
        status = move_blocks(pool, job->addresses, job->count, job->kind == OFFLOAD);
    space->limit = limit;
    update_zones(space);
    if (!status) status = cp_space_release(space, 0, false); /* the spare addresses */
    cp_captures_let_go();
    job->gained = cp_excess(held, pool->backing.held);
    return status;
}

static cp_status run_locked(cp_pool *pool, task *job) {
    CP_TRY(cp_pool_lock_to_change(pool));
    cp_scope scope;
    cp_status status = cp_enter(&scope, pool->device);
    if (!status) status = run(pool, job);
    cp_leave(&scope);
    cp_pool_unlock(pool);
    return status == CP_CAPTURING ? cp_fail(status, "live memory cannot move while a stream is capturing") : status;
}

cp_status cp_pool_compact(cp_pool *pool, uint64_t wanted, uint64_t *gained) {
    task job = {COMPACT, .wanted = wanted};
    cp_status status = run_locked(pool, &job);
    *gained = job.gained;
    return status;
}

cp_status cp_pool_offload(cp_pool *pool, const uint64_t *addresses, size_t count) {
    return run_locked(pool, &(task){OFFLOAD, .addresses = addresses, .count = count});
}

cp_status cp_pool_restore(cp_pool *pool, const uint64_t *addresses, size_t count) {
    return run_locked(pool, &(task){RESTORE, .addresses = addresses, .count = count});
}

cp_status cp_pool_make_headroom(cp_pool *pool) { return run_locked(pool, &(task){.kind = MAKE_HEADROOM}); }
