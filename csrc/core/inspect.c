/* Everything that only reads a pool: counters, listings and the validator. */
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

/* The validator */

static const char *check_chunks(const cp_space *space) {
    const cp_backing *backing = space->backing;
    uint64_t held[2] = {0}, in_chunks = 0, mapped = 0;
    size_t chunks = 0, stale = 0;
    CP_FOR_EACH_CHUNK (chunk, backing) {
        held[chunk->on_host] += chunk->extent.size;
        in_chunks += chunk->extent.size;
        chunks++;
    }
    if (chunks != backing->chunk_count) return "chunks overlap or are out of order";
    for (const cp_deferred *entry = backing->deferred_unmaps; entry; entry = entry->next) {
        if (entry->owns_handle) held[entry->on_host] += entry->size;
        stale += entry->stale != NULL;
    }
    if (held[0] != backing->held || held[1] != backing->host_held) return "the bytes held are not those of the chunks";
    CP_FOR_EACH_SPAN (span, space->heap) {
        stale -= span->state == CP_STALE;
        if (!cp_is_mapped(space, span)) continue;
        mapped += span->size;
        for (uint64_t at = span->address; at < cp_end(span);) {
            const cp_chunk *chunk = cp_chunk_at(backing, at);
            if (!chunk) return "a span in use has no chunk under it";
            if (chunk->on_host && span->zone != CP_ON_HOST) return "host memory lies outside the host zone";
            at = cp_end(&chunk->extent);
        }
    }
    if (stale) return "the stale addresses are not those of the deferred unmaps";
    return mapped == in_chunks ? NULL : "a chunk lies under addresses that are out of use";
}

static const char *check_blocks(const cp_pool *pool, size_t references) {
    const cp_order *order = &pool->order;
    uint64_t live = 0, any_stream = 0, pending = 0;
    size_t listed = 0, uses = pool->legacy != NULL;
    for (const cp_span *block = order->pending; block; block = block->next_pending, listed++) {
        if (block->state != CP_PENDING) return "the pending list holds a span that is not pending";
        pending += block->size;
    }
    for (const cp_span *block = order->captured; block; block = block->next_pending) listed++;
    CP_FOR_EACH_SPAN (span, &pool->heap) {
        if (span->state != CP_LIVE && span->state != CP_PENDING) continue;
        if (span->state == CP_LIVE) live += span->size;
        if (span->state == CP_PENDING && span->any_stream) any_stream += span->size;
        listed -= span->state == CP_PENDING;
        CP_FOR_EACH_USE (use, span) uses++;
    }
    if (listed) return "a pending block is missing from the list";
    if (references != uses && !pool->waiting) return "the owners' counts of references are wrong";
    if (pending != order->pending_bytes || any_stream != order->any_stream_bytes)
        return "the pending bytes are miscounted";
    return live == pool->counters.live_bytes ? NULL : "the live bytes are not those of the live blocks";
}

static const char *check_owners(const cp_pool *pool) {
    const cp_owners *owners = &pool->order.owners;
    size_t count = 0, references = 0;
    for (const cp_owner *owner = owners->all; owner; owner = owner->next, count++) {
        const char *fault = cp_list_check(&owner->free_list);
        if (fault) return fault;
        for (int zone = 0; zone < CP_ZONES; zone++)
            for (const cp_span *range = cp_list_find(&owner->free_list, zone, 0, 0); range;
                 range = cp_list_after(range))
                if (range->freed_at > owner->last_free) return "a range is newer than its owner's last free";
        references += owner->references;
    }
    return count == owners->count ? check_blocks(pool, references) : "the count of owners is wrong";
}

const char *cp_pool_check(cp_pool *pool) {
    if (cp_pool_lock(pool)) return cp_error();
    const char *fault = cp_heap_check(&pool->heap);
    if (!fault) fault = cp_list_check(&pool->order.idle);
    if (!fault) fault = cp_list_check(&pool->space.holes);
    if (!fault) fault = check_chunks(&pool->space);
    if (!fault) fault = check_owners(pool);
    cp_pool_unlock(pool);
    return fault;
}
