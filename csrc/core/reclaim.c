/* How freed memory that waits for the GPU becomes usable again. See order.h. */
#include "../platform/devices.h"
#include "order.h"

static bool has_waiting_ranges(const cp_owner *owner, const cp_owner *requester) {
    return owner != requester && !cp_is_graph(owner) && owner->free_list.bytes;
}

uint64_t cp_order_waiting_bytes(const cp_order *order, const cp_owner *requester) {
    uint64_t bytes = order->pending_bytes;
    for (const cp_owner *owner = order->owners.all; owner; owner = owner->next)
        if (has_waiting_ranges(owner, requester)) bytes += owner->free_list.bytes;
    return bytes;
}

/* Making memory idle */

static void settle_finished(cp_order *order, cp_span *block) {
    cp_owner *group = cp_order_group_of(order, block);
    cp_order_settle(order, block, group ? &group->free_list : &order->idle);
}

/* A destroyed graph's scratch is idle at once. Its other blocks were used outside it too, so they may have to wait. */
static void reclaim_from_graphs(cp_order *order) {
    bool any_destroyed = false;
    for (cp_owner *owner = order->owners.all; owner; owner = owner->next) {
        if (!cp_is_graph(owner) || owner->graphs) continue;
        any_destroyed = true;
        cp_heap_transfer(order->heap, &owner->free_list, UINT64_MAX, &order->idle, false);
    }
    for (cp_span **link = &order->captured; any_destroyed && *link;) {
        cp_span *block = *link;
        if (cp_order_keeps_for_graph(order, block)) {
            link = &block->next_pending;
            continue;
        }
        *link = block->next_pending;
        if (block->any_stream) order->any_stream_bytes -= block->size;
        bool finished = block->freed_at <= order->timeline.done;
        order->tick++;
        cp_order_hold(order, block);
        if (!finished) continue;
        order->pending = block->next_pending;
        settle_finished(order, block);
    }
}

static bool has_finished(const cp_order *order, const cp_span *block) {
    if (block->freed_at <= order->timeline.done) return true;
    if (order->device >= 0 || block->any_stream) return false;
    CP_FOR_EACH_USE (use, block) {
        if (!cp_is_graph(use->owner) && use->owner->timeline.done < block->freed_at) return false;
    }
    return true;
}

/* Each list is searched once for each advance of the timeline, so a GPU that stands still costs a miss nothing. */
static void reclaim_finished(cp_order *order, const cp_owner *except, const cp_owner *only) {
    uint64_t done = order->timeline.done;
    for (cp_owner *owner = order->owners.all; owner; owner = owner->next) {
        if (!has_waiting_ranges(owner, except) || owner->reclaimed > done || (only && owner != only)) continue;
        cp_heap_transfer(order->heap, &owner->free_list, done, &order->idle, false);
        owner->reclaimed = done + 1;
    }
    if (order->device >= 0 && order->settled == done) return;
    order->settled = done;
    for (cp_span **link = &order->pending; *link;) {
        cp_span *block = *link;
        if (has_finished(order, block)) {
            *link = block->next_pending;
            settle_finished(order, block);
        } else {
            link = &block->next_pending;
        }
    }
}

void cp_order_synced(cp_order *order, uint64_t tick, const cp_owner *only) {
    cp_timeline_advance(&order->timeline, tick);
    for (cp_owner *owner = order->owners.all; owner; owner = owner->next) cp_timeline_advance(&owner->timeline, tick);
    reclaim_from_graphs(order);
    reclaim_finished(order, NULL, only);
}

/* Fences */

cp_status cp_order_find_devices(const cp_order *order, int device, uint64_t *devices) {
    *devices = 0;
    if (order->any_stream_bytes)
        CP_TRY(cp_find_active_devices(devices));
    else if (device >= 0)
        CP_TRY(cp_find_devices_in_use(device, devices));
    *devices |= order->devices;
    return CP_OK;
}

static bool needs_fence(const cp_order *order, const cp_owner *requester) {
    uint64_t covered = cp_timeline_covered(&order->timeline);
    for (const cp_owner *owner = order->owners.all; owner; owner = owner->next)
        if (has_waiting_ranges(owner, requester) && owner->last_free > covered) return true;
    return order->pending && order->pending->freed_at > covered;
}

/* An event for a whole context spoils any capture that is open in it. Asking every stream would make a miss slow, so
 * beyond the announced captures only the likeliest streams are asked. */
static void record_fence(cp_order *order, const cp_caller *caller) {
    uint64_t devices;
    if ((caller && caller->capturing) || cp_open_captures || cp_has_extra_context(order->device)) return;
    if (cp_owners_check_no_capture(&order->owners, true) || cp_order_find_devices(order, order->device, &devices))
        return;
    cp_timeline_record(&order->timeline, order->tick, devices, CP_ALL_STREAMS);
}

static void poll_each_stream(cp_order *order, const cp_caller *caller) {
    for (cp_owner *owner = order->owners.all; owner && order->pending; owner = owner->next) {
        if (!owner->references) continue;
        if (owner->kind != CP_BORROWED_STREAM || (caller && owner == caller->stream)) cp_order_mark(order, owner);
        cp_timeline_poll(&owner->timeline);
    }
}

void cp_order_poll(cp_order *order, const cp_caller *caller, const cp_owner *requester) {
    reclaim_from_graphs(order);
    if (order->device < 0) {
        poll_each_stream(order, caller);
    } else {
        if (needs_fence(order, requester)) record_fence(order, caller);
        cp_timeline_poll(&order->timeline);
    }
    reclaim_finished(order, requester, NULL);
    cp_owners_sweep(&order->owners, false);
}

cp_status cp_order_follow(cp_order *order, cp_owner *stream, const cp_fence *fence, bool own_only) {
    if (stream->follows < fence->tick) CP_TRY(cp_fence_precede(fence, stream->handle, stream->device));
    stream->follows = CP_MAX(stream->follows, fence->tick);
    stream->last_free = CP_MAX(stream->last_free, fence->tick);
    for (cp_owner *owner = order->owners.all; owner && !own_only; owner = owner->next)
        if (has_waiting_ranges(owner, stream))
            cp_heap_transfer(order->heap, &owner->free_list, fence->tick, &stream->free_list, true);
    for (cp_span **link = &order->pending; *link;) {
        cp_span *block = *link;
        bool wanted = own_only ? block->owner == stream : !cp_order_group_of(order, block);
        if (wanted && block->freed_at <= fence->tick) {
            *link = block->next_pending;
            cp_order_settle(order, block, &stream->free_list);
        } else {
            link = &block->next_pending;
        }
    }
    stream->reclaimed = 0;
    return CP_OK;
}

cp_timeline *cp_order_oldest_timeline(cp_order *order) {
    cp_timeline *oldest = order->timeline.count ? &order->timeline : NULL;
    for (cp_owner *owner = order->owners.all; owner; owner = owner->next) {
        cp_timeline *timeline = &owner->timeline;
        if (timeline->count && (!oldest || timeline->fences[0].tick < oldest->fences[0].tick)) oldest = timeline;
    }
    return oldest;
}
