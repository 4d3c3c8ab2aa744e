#include "order.h"

cp_status cp_order_init(cp_order *order, cp_space *space, bool on_host) {
    order->space = space;
    order->on_host = on_host;
    CP_TRY(cp_owners_get_special(&order->owners, 0, &order->any_stream));
    return cp_owners_get_special(&order->owners, 1, &order->untracked);
}

void cp_order_destroy(cp_order *order) {
    cp_fence_drop(&order->fence);
    cp_owners_destroy(&order->owners);
}

/* Freeing */

/* Ends the block. Its memory goes on the list of `heir`, or is idle if that is NULL. */
static void put(cp_order *order, cp_block *block, cp_owner *heir) {
    cp_uses_clear(block);
    block->owner->references--;
    if (block->capture) block->capture->references--;
    if (heir) heir->last_free = CP_MAX(heir->last_free, block->freed_at);
    cp_space_put(order->space, block, heir ? &heir->list : &order->space->idle);
}

static void put_back(cp_order *order, cp_block *block) { put(order, block, order->on_host ? NULL : block->owner); }

static void enqueue(cp_owner *owner, cp_block *block) {
    block->state = CP_PENDING;
    block->next = NULL;
    *(owner->first_pending ? &owner->last_pending->next : &owner->first_pending) = block;
    owner->last_pending = block;
    owner->pending_bytes += block->size;
}

static cp_block *dequeue(cp_owner *owner) {
    cp_block *block = owner->first_pending;
    owner->first_pending = block->next;
    owner->pending_bytes -= block->size;
    return block;
}

static bool is_foreign(const cp_owner *owner) { return owner->stream && owner->stream->foreign; }

static void dispose_of(cp_order *order, cp_block *block) {
    if (cp_uses_have_graph(block, NULL)) {
        block->state = CP_CAPTURED;
        block->next = order->captured;
        order->captured = block;
    } else if (is_foreign(block->owner)) {
        put_back(order, block); /* no event can be recorded in its context, so it gets what CuPy's pool gives */
    } else if (block->untracked && (order->on_host || block->owner != order->any_stream)) {
        put(order, block, order->untracked);
    } else if (block->uses && (order->on_host || block->owner->stream)) {
        enqueue(block->owner, block);
    } else {
        put_back(order, block);
    }
}

void cp_order_free(cp_order *order, cp_block *block) {
    block->freed_at = ++order->tick;
    block->owner->live_bytes -= block->size;
    for (const cp_use *use = block->uses; use; use = use->next)
        if (use->stream) order->devices |= cp_bit(use->stream->device);
    if (block->is_scratch && cp_is_living_graph(block->capture))
        put(order, block, block->capture);
    else
        dispose_of(order, block);
}

/* Graphs */

/* The driver tells of a graph's end only after its launches have finished, so its scratch memory is idle at once. */
bool cp_order_collect_graphs(cp_order *order) {
    unsigned deaths = cp_graph_deaths;
    if (deaths == order->graph_deaths) return false;
    order->graph_deaths = deaths;
    cp_block *block = order->captured, *next;
    for (order->captured = NULL; block; block = next) {
        next = block->next;
        dispose_of(order, block);
    }
    CP_FOR_EACH_OWNER (owner, &order->owners) {
        if (!owner->graph || owner->graph->living) continue;
        cp_free_list *list = owner->unordered ? &order->untracked->list : &order->space->idle;
        cp_heap_transfer(&order->space->heap, &owner->list, UINT64_MAX, list);
    }
    return true;
}

void cp_order_settle_group(cp_order *order, cp_owner *group) {
    for (cp_block **link = &order->captured; *link;) {
        cp_block *block = *link;
        if (block->capture == group && block->freed_at <= order->done && !cp_uses_have_graph(block, group->graph)) {
            *link = block->next;
            put(order, block, group);
        } else {
            link = &block->next;
        }
    }
}

/* Pending blocks */

bool cp_order_poll(cp_order *order, cp_owner *owner, const cp_stream *caller) {
    uint64_t before = owner->pending_bytes;
    while (owner->first_pending && cp_uses_poll(owner->first_pending, caller) && !owner->first_pending->uses)
        put_back(order, dequeue(owner));
    return owner->pending_bytes < before;
}

cp_status cp_order_follow(cp_order *order, cp_owner *owner) {
    cp_block *block = owner->first_pending;
    if (!cp_uses_poll(block, owner->stream) || (order->on_host && block->uses)) {
        put(order, dequeue(owner), order->untracked);
        return CP_OK;
    }
    for (const cp_use *use = block->uses; use; use = use->next) CP_TRY(cp_stream_follow(owner->stream, use->marker));
    put_back(order, dequeue(owner));
    return CP_OK;
}

/* With a `follower`, it is enough that this can be made to wait for the stream's work. */
static bool has_finished(cp_stream *destroyed, cp_stream *follower) {
    cp_marker *marker = NULL;
    bool finished = cp_stream_cover(destroyed, UINT64_MAX, false, &marker) &&
                    (!marker || cp_marker_is_complete(marker) || (follower && !cp_stream_follow(follower, marker)));
    cp_marker_drop(marker);
    return finished;
}

static void inherit_pending(cp_order *order, cp_owner *owner, cp_owner *old) {
    while (old->first_pending) {
        cp_block *block = dequeue(old);
        old->references--;
        owner->references++;
        block->owner = owner;
        enqueue(owner, block);
    }
    while (owner->first_pending && cp_order_follow(order, owner) == CP_OK) continue;
}

/* CuPy's pool gives a new stream this memory at once. Without it, a program that makes a stream for each task would
 * strand each task's memory until much of it lay idle. */
bool cp_order_inherit(cp_order *order, cp_owner *owner, bool may_follow) {
    uint64_t before = owner->list.bytes;
    for (cp_owner *old = cp_owners_predecessor(&order->owners, owner); old;) {
        if (!old->stream->destroyed || old->stream->foreign || old->epoch < cp_graph_horizon()) break;
        bool finished = has_finished(old->stream, may_follow ? owner->stream : NULL);
        if (finished) inherit_pending(order, owner, old);
        if (may_follow) owner->last_free = CP_MAX(owner->last_free, old->last_free);
        if (!finished && !old->stream->marked && old->list.bytes) cp_order_fence_up_to(order, old->last_free);
        cp_heap_transfer(&order->space->heap, &old->list, finished ? UINT64_MAX : order->done, &owner->list);
        if (old->list.bytes || old->first_pending) break;
        cp_owners_forget_if_unused(&order->owners, old);
        old = cp_owners_predecessor(&order->owners, owner);
    }
    return owner->list.bytes > before;
}

/* Changing stream */

cp_status cp_order_record_fence(cp_order *order) {
    CP_TRY(cp_fence_record(&order->fence));
    order->fence_tick = order->tick;
    return CP_OK;
}

void cp_order_advance(cp_order *order, uint64_t tick) {
    order->done = CP_MAX(order->done, tick);
    if (order->fence_tick <= order->done) cp_fence_drop(&order->fence);
}

void cp_order_poll_fence(cp_order *order) {
    if (order->fence.devices && cp_fence_is_complete(&order->fence)) cp_order_advance(order, order->fence_tick);
}

void cp_order_fence_up_to(cp_order *order, uint64_t tick) {
    if (order->done < tick) cp_order_poll_fence(order);
    if (order->done < tick && !order->fence.devices && cp_order_record_fence(order) == CP_OK)
        cp_order_poll_fence(order);
}

/* A fence covers only the primary contexts. And a graph may use an array that was freed after its capture. CuPy's pool
 * leaves that memory with its stream, so the streams that a living graph may know of keep theirs. */
static bool may_give_up(const cp_owner *owner, const cp_owner *except, uint64_t horizon) {
    return owner != except && !owner->graph && !is_foreign(owner) && (!owner->stream || owner->epoch >= horizon);
}

uint64_t cp_order_waiting_bytes(const cp_order *order, const cp_owner *except, uint64_t horizon) {
    uint64_t bytes = 0;
    CP_FOR_EACH_OWNER (owner, &order->owners)
        if (may_give_up(owner, except, horizon)) bytes += owner->list.bytes + owner->pending_bytes;
    return bytes;
}

void cp_order_set_aside(cp_order *order, const cp_owner *only) {
    CP_FOR_EACH_OWNER (owner, &order->owners) {
        if (!may_give_up(owner, order->untracked, 0) || (only && owner != only)) continue;
        while (owner->first_pending) put(order, dequeue(owner), order->untracked);
        cp_heap_transfer(&order->space->heap, &owner->list, UINT64_MAX, &order->untracked->list);
    }
}

void cp_order_settle(cp_order *order) {
    CP_FOR_EACH_OWNER (owner, &order->owners) {
        cp_block *block = owner->first_pending, *next;
        owner->pending_bytes = 0;
        for (owner->first_pending = NULL; block; block = next) {
            next = block->next;
            if (block->freed_at <= order->done)
                put_back(order, block);
            else
                enqueue(owner, block);
        }
    }
}

void cp_order_hand_over(cp_order *order, const cp_owner *except, uint64_t horizon) {
    cp_free_list *idle = &order->space->idle;
    cp_order_settle(order);
    CP_FOR_EACH_OWNER (owner, &order->owners)
        if (may_give_up(owner, except, horizon)) cp_heap_transfer(&order->space->heap, &owner->list, order->done, idle);
    order->handed_over = order->done;
    cp_owners_sweep(&order->owners);
}
