/* Everything that only reads a pool: counters and listings. */
#include "pool.h"

cp_status cp_pool_counters(cp_pool *pool, cp_counters *counters) {
    CP_TRY(cp_pool_lock(pool));
    const cp_backing *backing = &pool->backing;
    const cp_space *space = &pool->space;
    *counters = pool->counters;
    counters->held_bytes = backing->held;
    counters->host_bytes = backing->host_held;
    counters->mappings = backing->mappings;
    counters->backend = backing->kind;
    counters->refused_peers = backing->refused_peers;
    counters->driver_seconds = (double)backing->nanoseconds / 1e9;
    counters->limit = space->limit;
    counters->peak_held_bytes = space->peak_held;
    counters->copied_bytes = space->copied_bytes;
    counters->overflowed_bytes = space->overflowed_bytes;
    cp_pool_unlock(pool);
    return CP_OK;
}

static cp_status ask_device(const cp_pool *pool, cp_survey *survey) {
    size_t available = cp_excess(pool->backing.total, pool->backing.held), total = pool->backing.total;
    cp_scope scope;
    cp_status status = cp_enter(&scope, pool->lost ? -1 : pool->device);
    if (!status && pool->device >= 0 && !pool->lost) status = CU(MemGetInfo, &available, &total);
    cp_leave(&scope);
    survey->device_free_bytes = available;
    survey->device_total_bytes = total;
    return status;
}

cp_status cp_pool_survey(cp_pool *pool, cp_survey *survey) {
    CP_TRY(cp_pool_lock(pool));
    const cp_space *space = &pool->space;
    *survey = (cp_survey){0};
    cp_status status = ask_device(pool, survey);
    uint64_t run = 0, longest = 0;
    CP_FOR_EACH_SPAN (span, &pool->heap) {
        bool reclaimable = cp_is_reclaimable(space, span);
        if (reclaimable && !cp_is_reclaimable(space, span->previous)) survey->free_ranges++;
        run = reclaimable && span->zone != CP_ON_HOST ? run + span->size : 0;
        longest = CP_MAX(longest, run);
        if (!reclaimable && span->state != CP_LIVE && cp_is_mapped(space, span)) survey->graph_bytes += span->size;
    }
    uint64_t releasable = cp_releasable(space, true), kept = pool->backing.held - releasable;
    uint64_t fresh = cp_round_down(survey->device_free_bytes + releasable, pool->backing.page);
    if (space->limit) fresh = CP_MIN(fresh, cp_round_down(cp_excess(space->limit, kept), CP_ALIGNMENT));
    survey->available_bytes = pool->lost ? 0 : CP_MAX(fresh, longest);
    cp_pool_unlock(pool);
    return status;
}

void cp_pool_visit(cp_pool *pool, void (*visit)(const cp_event *, void *), void *context) {
    if (cp_pool_lock(pool)) return;
    CP_FOR_EACH_SPAN (span, &pool->heap) {
        if (span->state != CP_LIVE) continue;
        const cp_owner *owner = span->owner;
        uintptr_t stream = !owner || owner->kind == CP_LEGACY_STREAM ? 0 : owner->handle;
        if (owner && cp_is_graph(owner)) stream = owner->captured_on;
        cp_block_info block = {span->address, span->size - span->padding, stream, span->site};
        visit(&(cp_event){CP_ALLOCATED, pool, pool->device, block, pool->backing.held, pool->backing.host_held},
              context);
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
