/* Moves live memory and keeps its addresses: compaction, offloading and restoring.
 *
 * All three give the pages that are in use new chunks, on the device or on the host, copy the bytes, and swap the
 * mappings. No swap is atomic, so work that is queued meanwhile faults or is lost. */
#include "api.h"

#include "../core/trim.h"
#include "rebuild.h"

#include <stdlib.h>

/* Brings back the host chunks from `start` to `end`, but for those that `plan` keeps on the host. */
static cp_status bring_back(cp_pool *pool, cp_span *used, uint64_t start, uint64_t end, cp_layout plan) {
    const cp_backing *backing = cp_backing_of(pool);
    for (uint64_t at = start; at < end;) {
        cp_chunk *chunk = cp_chunk_at(backing, at);
        if (!chunk) chunk = cp_chunk_from(backing, at);
        if (!chunk || chunk->address >= end) break;
        at = cp_chunk_end(chunk);
        if (!cp_is_on_host(chunk) || (chunk->address >= plan.host_start && at <= plan.host_end)) continue;
        CP_TRY(cp_rebuild(pool, chunk, used, (cp_layout){0}));
    }
    return CP_OK;
}

/* A full device has no room for a device chunk's new pieces beside it. Then they go by way of the host, where they
 * are still readable if the second step fails. */
static cp_status rebuild_device_chunk(cp_pool *pool, cp_chunk *chunk, cp_span *used, cp_layout plan) {
    uint64_t start = chunk->address, end = cp_chunk_end(chunk);
    cp_status status = cp_rebuild(pool, chunk, used, plan);
    if (status != CP_NO_MEMORY) return status;
    if (cp_host_chunks_test(&pool->placer.host, cp_space_of(pool), true))
        return cp_fail(CP_NO_MEMORY, "the device has no room for the copy");
    CP_TRY(cp_rebuild(pool, chunk, used, (cp_layout){0, UINT64_MAX}));
    return bring_back(pool, used, start, end, plan);
}

/* Compaction */

typedef struct {
    cp_chunk *chunk;
    cp_span *used;
    uint64_t kept;
} candidate;

/* Lists the device chunks that have unused pages, if `list` is not NULL, and returns their number. */
static size_t find_candidates(cp_pool *pool, candidate *list, uint64_t *gain) {
    size_t count = 0;
    const cp_chunk *last = NULL;
    CP_FOR_EACH_SPAN (span, &cp_space_of(pool)->heap) {
        /* Only a span's first and last chunk can reach past it. */
        for (int side = 0; side < 2 && cp_is_in_use(pool, span); side++) {
            cp_chunk *chunk = cp_chunk_at(cp_backing_of(pool), side ? cp_end(span) - 1 : span->address);
            if (chunk == last || !chunk->handle || cp_is_on_host(chunk)) continue;
            last = chunk;
            uint64_t kept = cp_bytes_in_use(pool, chunk, span);
            if (kept == chunk->size) continue;
            if (list) list[count] = (candidate){chunk, span, kept};
            count++;
            *gain += chunk->size - kept;
        }
    }
    return count;
}

uint64_t cp_pool_compactable(cp_pool *pool) {
    uint64_t gain = 0;
    if (cp_pool_lock(pool)) return 0;
    find_candidates(pool, NULL, &gain);
    cp_pool_unlock(pool);
    return gain;
}

static int by_share_kept(const void *first, const void *second) {
    const candidate *a = first, *b = second;
    double difference = (double)a->kept / (double)a->chunk->size - (double)b->kept / (double)b->chunk->size;
    return (difference > 0) - (difference < 0);
}

/* The chunks that gain the most for each byte copied go first. */
static cp_status compact(cp_pool *pool, uint64_t keep) {
    const cp_backing *backing = cp_backing_of(pool);
    uint64_t gain = 0;
    size_t count = find_candidates(pool, NULL, &gain);
    candidate *list = cp_new((count + 1) * sizeof *list);
    if (!list) return CP_NO_HOST_MEMORY;
    find_candidates(pool, list, &gain);
    qsort(list, count, sizeof *list, by_share_kept);
    cp_status status = CP_OK;
    for (size_t i = 0; i < count && backing->held > keep && !status; i++) {
        uint64_t on_host = backing->host_held;
        status = rebuild_device_chunk(pool, list[i].chunk, list[i].used, (cp_layout){0});
        if (status == CP_NO_MEMORY && backing->host_held <= on_host) status = CP_OK; /* a smaller one may fit */
    }
    free(list);
    return status;
}

/* Offloading and restoring */

/* Offloads the first `size` bytes of the span. */
static cp_status offload_span(cp_pool *pool, cp_span *used, uint64_t size, bool with_neighbours) {
    uint64_t page = cp_backing_of(pool)->page, end = used->address + size;
    cp_layout plan = {cp_round_down(used->address, page), cp_round_up(end, page)};
    if (with_neighbours) plan = (cp_layout){0, UINT64_MAX};
    for (uint64_t at = used->address; at < end;) {
        cp_chunk *chunk = cp_chunk_at(cp_backing_of(pool), at);
        at = cp_chunk_end(chunk);
        if (chunk->handle && !cp_is_on_host(chunk)) CP_TRY(rebuild_device_chunk(pool, chunk, used, plan));
    }
    return CP_OK;
}

static cp_status move_span(cp_pool *pool, cp_span *used, bool to_host, bool with_neighbours) {
    return to_host ? offload_span(pool, used, used->size, with_neighbours)
                   : bring_back(pool, used, used->address, cp_end(used), (cp_layout){0});
}

static cp_status move_blocks(cp_pool *pool, const uint64_t *addresses, size_t count, bool to_host) {
    cp_block *block = NULL;
    for (size_t i = 0; i < count; i++) CP_TRY(cp_pool_find_block(pool, addresses[i], &block));
    if (to_host) CP_TRY(cp_host_chunks_test(&pool->placer.host, cp_space_of(pool), true));
    for (size_t i = 0; i < count; i++) {
        CP_TRY(cp_pool_find_block(pool, addresses[i], &block));
        for (cp_span *piece = block->pieces; piece; piece = piece->next_piece)
            CP_TRY(move_span(pool, piece, to_host, false));
    }
    CP_FOR_EACH_SPAN (span, &cp_space_of(pool)->heap)
        if (!count && cp_is_in_use(pool, span)) CP_TRY(move_span(pool, span, to_host, true));
    return CP_OK;
}

/* A job that filled the device block by block has left no room for kernels by the time it first overflows. */
static cp_status make_headroom(cp_pool *pool) {
    cp_space *space = cp_space_of(pool);
    cp_backing *backing = &space->backing;
    uint64_t headroom = cp_round_up(cp_policy_headroom(space), backing->page);
    CP_FOR_EACH_SPAN (span, &space->heap) {
        if (!cp_is_in_use(pool, span) || span->zone != CP_LARGE) continue;
        uint64_t lacking = cp_round_up(cp_excess(headroom, cp_backing_device_free(backing)), backing->page);
        if (!lacking || backing->host_held + lacking > pool->placer.policy.overflow) break;
        CP_TRY(cp_host_chunks_test(&pool->placer.host, space, true));
        CP_TRY(offload_span(pool, span, CP_MIN(lacking, span->size), false));
    }
    return CP_OK;
}

/* What they all share */

typedef struct {
    enum { COMPACT, OFFLOAD, RESTORE, MAKE_HEADROOM } kind;
    const uint64_t *addresses;
    size_t count;
    uint64_t wanted, gained;
} task;

/* The rebuilding takes every span that is not in use for idle, so no block may have been freed since the wait. No other
 * thread is at work, so no device can hang on one. */
static cp_status wait_until_still(cp_pool *pool) {
    uint64_t active;
    CP_TRY(cp_find_active_devices(&active));
    do CP_TRY(cp_pool_wait_for(pool, active));
    while (pool->order.done != pool->order.tick);
    cp_lanes_evict(&cp_space_of(pool)->lanes, pool->order.done, cp_graph_horizon(), false);
    return cp_pool_release(pool, 0, pool->order.done, NULL);
}

/* A graph's free scratch memory must move too. So it is taken for the while, as blocks that are linked by `next`. */
static cp_status take_scratch(cp_pool *pool, cp_block **blocks) {
    cp_heap *heap = &cp_space_of(pool)->heap;
    CP_FOR_EACH_SPAN (span, heap) {
        if (!span->list || !cp_is_in_use(pool, span)) continue;
        CP_TRY(cp_heap_reserve(heap, 2));
        cp_block *block = cp_heap_new_record(heap);
        *block =
            (cp_block){.size = span->size, .owner = cp_owner_of(span->list), .state = CP_CAPTURED, .next = *blocks};
        *blocks = block;
        span = block->pieces = cp_heap_take(heap, span, span->address, span->size);
        span->block = block;
    }
    return CP_OK;
}

static cp_status move(cp_pool *pool, const task *job, uint64_t held) {
    switch (job->kind) {
    case COMPACT: return compact(pool, cp_excess(held, job->wanted));
    case MAKE_HEADROOM: return make_headroom(pool);
    default: return move_blocks(pool, job->addresses, job->count, job->kind == OFFLOAD);
    }
}

static cp_status run(cp_pool *pool, task *job) {
    cp_space *space = cp_space_of(pool);
    CP_ENTER(pool->device);
    CP_TRY(cp_backing_repair(&space->backing));
    uint64_t held = space->backing.held;
    CP_TRY(wait_until_still(pool));
    /* A pool that is over its limit may still shrink, by way of copies that fit in what it holds. */
    uint64_t limit = space->limit;
    if (limit && job->kind != RESTORE) space->limit = CP_MAX(limit, held);
    cp_block *scratch = NULL;
    cp_status status = take_scratch(pool, &scratch);
    if (!status) status = move(pool, job, held);
    space->limit = limit;
    for (cp_block *block = scratch, *next; block; block = next) {
        next = block->next;
        cp_space_put(space, block, &block->owner->list);
    }
    job->gained = cp_excess(held, space->backing.held);
    return status;
}

static cp_status run_locked(cp_pool *pool, task *job) {
    CP_TRY(cp_pool_lock_to_change(pool));
    pool->in_driver++;
    cp_status status = run(pool, job);
    pool->in_driver--;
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
