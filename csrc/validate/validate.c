/* Checks every invariant of a heap and a pool. Only tests call it. */
#include "validate.h"

#include "../core/state.h"

/* The heap */

const char *cp_heap_check(const cp_heap *heap) {
    uint64_t expected = 0, end = 0;
    for (const cp_span *span = heap->ring.next;; span = span->next) {
        if (span->previous->next != span) return "the ring is broken";
        if (span->state == CP_EDGE) {
            if (expected != end) return "the spans do not fill their segment";
            if (span == &heap->ring) return NULL;
            expected = span->address;
            end = cp_end(span);
            continue;
        }
        if (span->address != expected) return "spans overlap or leave a gap";
        if (!span->size || (span->address | span->size) % CP_ALIGNMENT) return "a span is empty or misaligned";
        if (span->home_zone != span->previous->home_zone) return "a span does not have its segment's home zone";
        expected = cp_end(span);
        if (span->state != CP_FREE) continue;
        if (cp_may_merge(span, span->next)) return "two neighbours on one list are not merged";
        if (cp_list_find(span->list, span->zone, span->size, span->address) != span)
            return "a free range is missing from its list";
    }
}

const char *cp_list_check(const cp_free_list *list) {
    uint64_t bytes = 0;
    for (int zone = 0; zone < CP_ZONES; zone++) {
        const struct cp_index *index = &list->zones[zone];
        for (unsigned bin = 0; bin < CP_ROWS * CP_COLUMNS; bin++) {
            uint32_t columns = index->columns[bin / CP_COLUMNS];
            bool column_set = columns >> bin % CP_COLUMNS & 1, row_set = index->rows >> bin / CP_COLUMNS & 1;
            if (column_set != (index->classes[bin] != NULL) || row_set != (columns != 0))
                return "a bitmap disagrees with its classes";
        }
        for (const cp_span *range = cp_list_find(list, zone, 0, 0); range; range = cp_list_after(range)) {
            if (!cp_is_on(range, list) || range->zone != zone) return "a list holds a span that is not its own";
            bytes += range->size;
        }
    }
    return bytes == list->bytes ? NULL : "a list's bytes are miscounted";
}

/* The pool */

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
