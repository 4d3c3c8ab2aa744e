#include "space.h"

static cp_status check_limit(const cp_space *space, uint64_t more) {
    return more <= cp_space_room(space) ? CP_OK : cp_fail(CP_NO_MEMORY, "the pool's limit was reached");
}

static void note_held(cp_space *space) { space->peak_held = CP_MAX(space->peak_held, space->backing->held); }

/* Takes free addresses out of use until the latest deferred unmap, which is theirs, has been carried out. */
static cp_span *make_stale(cp_space *space, cp_span *from, uint64_t address, uint64_t size) {
    cp_span *span = cp_heap_take(space->heap, from, address, size);
    span->state = CP_STALE;
    space->backing->last_deferred->stale = span;
    return span;
}

static cp_span *relabel(cp_space *space, cp_span *from, uint64_t address, uint64_t size, int zone, cp_free_list *list,
                        uint64_t freed_at) {
    cp_span *span = cp_heap_take(space->heap, from, address, size);
    span->zone = zone;
    return cp_heap_put(space->heap, span, list, freed_at);
}

/* Getting memory */

cp_status cp_space_find_hole(cp_space *space, uint64_t size, cp_span **hole) {
    int zone = cp_policy_zone(space->policy, size);
    *hole = cp_list_find(&space->holes, zone, size, 0);
    if (*hole) return CP_OK;
    if (!cp_heap_reserve(space->heap, 2)) return CP_NO_HOST_MEMORY;
    uint64_t address, wish = cp_policy_reservation(space->policy, size, space->backing->reserved);
    CP_TRY(cp_backing_reserve(space->backing, size, wish, &address, &size));
    *hole = cp_heap_add(space->heap, address, size, zone, &space->holes);
    return CP_OK;
}

/* A mapping that could not be given access is still there. */
static void retire_failed_mapping(cp_space *space, size_t deferred_before, cp_span *hole) {
    const cp_deferred *entry = space->backing->last_deferred;
    if (space->backing->deferred_count > deferred_before && entry->address)
        make_stale(space, hole, entry->address, entry->size);
}

cp_status cp_space_create(cp_space *space, cp_span **span, uint64_t address, uint64_t size, int zone) {
    if (zone != CP_ON_HOST) CP_TRY(check_limit(space, size));
    if (!cp_heap_reserve(space->heap, 2)) return CP_NO_HOST_MEMORY;
    size_t deferred = space->backing->deferred_count;
    cp_status status = cp_backing_create(space->backing, address, size, zone == CP_ON_HOST);
    note_held(space);
    if (status)
        retire_failed_mapping(space, deferred, *span);
    else
        *span = relabel(space, *span, address, size, zone, &space->order->idle, 0);
    return status;
}

cp_status cp_space_move(cp_space *space, cp_span **span, uint64_t address, int zone, cp_chunk *chunk, cp_span *from,
                        cp_free_list *list) {
    if (!cp_heap_reserve(space->heap, 4)) return CP_NO_HOST_MEMORY;
    size_t deferred = space->backing->deferred_count;
    uint64_t old_address = chunk->extent.address, size = chunk->extent.size;
    cp_status status = cp_backing_move(space->backing, chunk, address);
    if (status) {
        retire_failed_mapping(space, deferred, *span);
        return status;
    }
    uint64_t freed_at = make_stale(space, from, old_address, size)->freed_at;
    *span = relabel(space, *span, address, size, zone, list, freed_at);
    return CP_OK;
}

cp_status cp_space_allocate(cp_space *space, uint64_t size, int zone, cp_span **span) {
    uint64_t address;
    CP_TRY(check_limit(space, size));
    if (!cp_heap_reserve(space->heap, 2)) return CP_NO_HOST_MEMORY;
    CP_TRY(cp_backing_allocate(space->backing, size, &address));
    note_held(space);
    *span = cp_heap_add(space->heap, address, size, zone, &space->order->idle);
    return CP_OK;
}

/* Moves the first device chunk's part of the range to its home zone. False if there is none. */
static bool sort_range(cp_space *space, cp_span *range) {
    for (uint64_t at = range->address; at < cp_end(range);) {
        const cp_chunk *chunk = cp_chunk_at(space->backing, at);
        uint64_t end = CP_MIN(cp_end(&chunk->extent), cp_end(range));
        if (!chunk->on_host) {
            if (!cp_heap_reserve(space->heap, 2)) return false;
            relabel(space, range, at, end - at, range->home_zone, range->list, range->freed_at);
            return true;
        }
        at = end;
    }
    return false;
}

static void sort_list(cp_space *space, cp_free_list *list) {
    cp_span *range = cp_list_find(list, CP_ON_HOST, 0, 0);
    while (range) range = sort_range(space, range) ? cp_list_find(list, CP_ON_HOST, 0, 0) : cp_list_after(range);
}

void cp_space_sort_host_zone(cp_space *space, cp_owner *owner) {
    sort_list(space, &space->order->idle);
    if (owner) sort_list(space, &owner->free_list);
}

/* Deferred unmaps */

cp_span *cp_space_make_hole(cp_space *space, cp_span *span) {
    span->zone = span->home_zone;
    span->seam = false;
    return cp_heap_put(space->heap, span, &space->holes, 0);
}

void cp_space_note_wait(cp_space *space) { space->safe_unmaps = space->backing->deferred_count; }

static cp_status undo(cp_space *space, cp_deferred *previous) {
    cp_span *stale;
    CP_TRY(cp_backing_undo(space->backing, previous, &stale));
    space->safe_unmaps--;
    if (stale) cp_space_make_hole(space, stale);
    return CP_OK;
}

cp_status cp_space_unmap_deferred(cp_space *space, size_t most) {
    for (; most && space->safe_unmaps; most--) CP_TRY(undo(space, NULL));
    return CP_OK;
}

/* A chunk's memory goes back to the device only with its last mapping. */
static cp_status unmap_old_places(cp_space *space, const cp_chunk *chunk) {
    cp_deferred *previous = NULL;
    for (cp_deferred *entry = space->backing->deferred_unmaps, *next; entry; entry = next) {
        next = entry->next;
        if (entry->owns_handle || entry->handle == chunk->handle)
            CP_TRY(undo(space, previous));
        else
            previous = entry;
    }
    return CP_OK;
}

/* Releasing */

static bool is_idle_to(const cp_space *space, const cp_span *span, uint64_t end) {
    while (cp_is_idle(space, span) && cp_end(span) < end) span = span->next;
    return cp_is_idle(space, span);
}

/* Removes a taken span that is a whole segment, and returns the span before it. */
static cp_span *remove_segment(cp_space *space, cp_span *span) {
    cp_span *before = span->previous->previous;
    cp_heap_remove(space->heap, span);
    return before;
}

/* Releases the first wholly idle chunk that starts in `*span`, which becomes the span to go on from. */
static cp_status release_in(cp_space *space, cp_span **span, bool device_only) {
    cp_chunk *chunk = cp_chunk_from(space->backing, (*span)->address);
    while (chunk && device_only && chunk->on_host && chunk->extent.address < cp_end(*span))
        chunk = cp_chunk_from(space->backing, cp_end(&chunk->extent));
    if (!chunk || chunk->extent.address >= cp_end(*span) || !is_idle_to(space, *span, cp_end(&chunk->extent)))
        return CP_OK;
    cp_chunk released = *chunk;
    if (!cp_heap_reserve(space->heap, 2)) return CP_NO_HOST_MEMORY;
    CP_TRY(unmap_old_places(space, chunk));
    CP_TRY(cp_backing_release(space->backing, chunk));
    cp_span *taken = cp_heap_take(space->heap, *span, released.extent.address, released.extent.size);
    *span = released.base ? remove_segment(space, taken) : cp_space_make_hole(space, taken);
    return CP_OK;
}

cp_status cp_space_release(cp_space *space, uint64_t keep, bool device_only) {
    cp_backing *backing = space->backing;
    cp_space_note_wait(space);
    if (!keep) CP_TRY(cp_space_unmap_deferred(space, SIZE_MAX));
    CP_FOR_EACH_SPAN (span, space->heap) {
        bool over = backing->held + (device_only ? 0 : backing->host_held) > keep;
        if (over && cp_is_idle(space, span)) CP_TRY(release_in(space, &span, device_only));
        if (!cp_is_hole(space, span) || !cp_is_whole_segment(span)) continue;
        CP_TRY(cp_backing_unreserve(backing, span->address, span->size));
        span = remove_segment(space, cp_heap_take(space->heap, span, span->address, span->size));
    }
    return CP_OK;
}

bool cp_is_reclaimable(const cp_space *space, const cp_span *span) {
    return span->state != CP_LIVE && cp_is_mapped(space, span) && !cp_order_keeps_for_graph(space->order, span);
}

uint64_t cp_releasable_around(const cp_space *space, cp_span **span, bool device_only) {
    const cp_span *first = *span;
    if (!cp_is_reclaimable(space, first)) return 0;
    while (cp_is_reclaimable(space, first->previous)) first = first->previous;
    while (cp_is_reclaimable(space, (*span)->next)) *span = (*span)->next;
    uint64_t bytes = 0;
    const cp_chunk *chunk = cp_chunk_from(space->backing, first->address);
    for (; chunk && cp_end(&chunk->extent) <= cp_end(*span);
         chunk = cp_chunk_from(space->backing, cp_end(&chunk->extent)))
        if (!device_only || !chunk->on_host) bytes += chunk->extent.size;
    return bytes;
}

uint64_t cp_releasable(const cp_space *space, bool device_only) {
    uint64_t bytes = 0;
    CP_FOR_EACH_SPAN (span, space->heap) bytes += cp_releasable_around(space, &span, device_only);
    return bytes;
}
