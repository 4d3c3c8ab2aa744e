/* Everything that only reads a pool: counters and listings. */
#include "trim.h"

cp_status cp_pool_counters(cp_pool *pool, cp_counters *counters) {
    CP_TRY(cp_pool_lock(pool));
    const cp_space *space = cp_space_of(pool);
    const cp_backing *backing = &space->backing;
    *counters = (cp_counters){
        .live_bytes = pool->placer.live,
        .held_bytes = backing->held,
        .peak_live_bytes = pool->peak_live,
        .peak_held_bytes = backing->peak_held,
        .limit = space->limit,
        .overflow = pool->placer.policy.overflow,
        .always_compact = pool->always_compact,
        .hits = pool->hits,
        .misses = pool->misses,
        .mappings = backing->mappings,
        .waits = pool->waits,
        .host_bytes = backing->host_held,
        .copied_bytes = pool->copied_bytes,
        .overflowed_bytes = pool->placer.overflowed_bytes,
        .refused_peers = backing->refused_peers,
        .driver_seconds = (double)backing->nanoseconds / 1e9,
        .backend = backing->kind,
        .needs_repair = backing->needs_repair,
    };
    cp_pool_unlock(pool);
    return CP_OK;
}

static cp_status ask_device(cp_pool *pool, cp_survey *survey) {
    size_t available, total;
    survey->device_total_bytes = cp_backing_of(pool)->total;
    survey->device_free_bytes = cp_excess(survey->device_total_bytes, cp_backing_of(pool)->held);
    if (pool->device < 0 || cp_pool_check_context(pool)) return CP_OK;
    CP_ENTER(pool->device);
    CP_TRY(CU(MemGetInfo, &available, &total));
    survey->device_free_bytes = available;
    survey->device_total_bytes = total;
    return CP_OK;
}

/* The device's chunks that lie wholly between the two addresses. */
static uint64_t bytes_of_chunks(const cp_backing *backing, uint64_t start, uint64_t end) {
    uint64_t bytes = 0;
    const cp_chunk *chunk = cp_chunk_from(backing, start);
    for (; chunk && cp_chunk_end(chunk) <= end; chunk = cp_chunk_from(backing, cp_chunk_end(chunk)))
        bytes += chunk->size;
    return bytes;
}

cp_status cp_pool_survey(cp_pool *pool, cp_survey *survey) {
    CP_TRY(cp_pool_lock(pool));
    cp_space *space = cp_space_of(pool);
    *survey = (cp_survey){0};
    cp_status status = ask_device(pool, survey);
    cp_order_collect_graphs(&pool->order);
    uint64_t run = 0, longest = 0, releasable = 0;
    CP_FOR_EACH_SPAN (span, &space->heap) {
        bool reclaimable = cp_is_reclaimable(pool, span);
        bool is_live = cp_is_taken(span) && span->block->state == CP_LIVE;
        if (!reclaimable && !is_live && !span->is_edge && !cp_is_hole(space, span)) survey->graph_bytes += span->size;
        if (reclaimable && !cp_is_reclaimable(pool, span->previous)) survey->free_ranges++;
        run = reclaimable && span->zone != CP_ON_HOST ? run + span->size : 0;
        longest = CP_MAX(longest, run);
        if (run && (!cp_is_reclaimable(pool, span->next) || span->next->zone == CP_ON_HOST))
            releasable += bytes_of_chunks(&space->backing, cp_end(span) - run, cp_end(span));
    }
    uint64_t kept = space->backing.held - releasable;
    uint64_t fresh = cp_round_down(survey->device_free_bytes + releasable, space->backing.page);
    if (space->limit) fresh = CP_MIN(fresh, cp_round_down(cp_excess(space->limit, kept), CP_ALIGNMENT));
    survey->available_bytes = pool->lost ? 0 : CP_MAX(fresh, longest);
    cp_pool_unlock(pool);
    return status;
}

void cp_pool_visit(cp_pool *pool, void (*visit)(const cp_event *, void *), void *context) {
    if (cp_pool_lock(pool)) return;
    const cp_backing *backing = cp_backing_of(pool);
    CP_FOR_EACH_SPAN (span, &cp_space_of(pool)->heap) {
        const cp_block *block = cp_block_starting_with(span);
        if (!block || block->state != CP_LIVE) continue;
        const cp_stream *stream = block->owner->stream;
        uintptr_t handle = stream && stream->handle != CU_STREAM_LEGACY_HANDLE ? stream->handle : 0;
        cp_block_info info = {block->address, block->size - block->padding, handle, block->site};
        visit(&(cp_event){CP_ALLOCATED, pool, pool->device, info, backing->held, backing->host_held}, context);
    }
    visit(NULL, context);
    cp_pool_unlock(pool);
}

typedef struct {
    cp_block_info *blocks;
    size_t room, count;
} listing;

static void list_block(const cp_event *event, void *context) {
    listing *list = context;
    if (!event) return;
    if (list->count < list->room) list->blocks[list->count] = event->block;
    list->count++;
}

size_t cp_pool_blocks(cp_pool *pool, cp_block_info *blocks, size_t room) {
    listing list = {blocks, room, 0};
    cp_pool_visit(pool, list_block, &list);
    return list.count;
}
