#include "order.h"

_Static_assert(sizeof(cp_use) <= sizeof(cp_span), "a use takes a span's record");

/* A block that cannot be tied to its graph is lost for good, so each step towards that gets a second try. */
#define FAILS_TWICE(call) ((call) && (call))

static bool is_host(const cp_order *order) { return order->device < 0; }

/* Owners */

static cp_status add_owner(cp_order *order, cp_span *block, cp_owner *owner) {
    if (!owner) return CP_OK;
    CP_FOR_EACH_USE (use, block) {
        if (use->owner == owner) return CP_OK;
    }
    order->devices |= cp_bit(owner->device);
    if (!block->owner) {
        cp_set_first_owner(block, owner);
        return CP_OK;
    }
    if (!cp_heap_reserve(order->heap, 1)) return CP_NO_HOST_MEMORY;
    cp_use *use = cp_heap_new_record(order->heap);
    *use = (cp_use){owner, block->uses};
    block->uses = use;
    owner->references++;
    return CP_OK;
}

static void remove_owners(cp_order *order, cp_span *block) {
    if (block->owner) block->owner->references--;
    for (cp_use *use = block->uses, *next; use; use = next) {
        next = use->next;
        use->owner->references--;
        cp_heap_drop_record(order->heap, use);
    }
}

static cp_span *free_live_block(cp_order *order, cp_span *block, cp_free_list *list, uint64_t freed_at) {
    if (block->owner) block->owner->live_bytes -= block->size;
    remove_owners(order, block);
    return cp_heap_put(order->heap, block, list, freed_at);
}

void cp_order_discard(cp_order *order, cp_span *block) { free_live_block(order, block, &order->idle, 0); }

/* Captures */

static bool is_in_capture(const cp_span *block, uint64_t id) {
    CP_FOR_EACH_USE (use, block) {
        if (cp_is_graph(use->owner) && use->owner->capture_id == id) return true;
    }
    return false;
}

static cp_status join_capture(cp_order *order, cp_span *block, const cp_capture *capture) {
    cp_owner *graph;
    if (capture->stream == CU_STREAM_PER_THREAD_HANDLE && capture->thread != cp_thread())
        graph = cp_owners_per_thread_graph(&order->owners, capture->device, capture->thread);
    else
        CP_TRY(cp_owners_graph(&order->owners, capture->stream, capture->device, &graph));
    return !graph || is_in_capture(block, graph->capture_id) ? CP_OK : add_owner(order, block, graph);
}

void cp_order_watch_own_capture(cp_order *order) {
    cp_owner *graph;
    for (const cp_capture *capture = cp_captures_hold(); capture; capture = capture->next)
        if (capture->stream == CU_STREAM_PER_THREAD_HANDLE && capture->thread == cp_thread())
            cp_owners_graph(&order->owners, capture->stream, capture->device, &graph);
    cp_captures_let_go();
}

/* A capturing thread can put a block in its graph while another stream is current, and the garbage collector can free
 * that block from any thread. */
static bool may_be_in(const cp_span *block, const cp_capture *capture) {
    CP_FOR_EACH_USE (use, block) {
        bool same_thread = capture->stream != CU_STREAM_PER_THREAD_HANDLE || use->owner->id == capture->thread;
        if (use->owner->handle == capture->stream && same_thread) return true;
    }
    return capture->thread == cp_thread() || capture->thread % (1u << CP_THREAD_BITS) == block->thread;
}

static cp_status join_announced_captures(cp_order *order, cp_span *block) {
    if (!cp_open_captures) return CP_OK;
    cp_status status = CP_OK;
    for (const cp_capture *capture = cp_captures_hold(); capture && !status; capture = capture->next)
        if (may_be_in(block, capture)) status = join_capture(order, block, capture);
    cp_captures_let_go();
    return status;
}

/* The streams that used the block earlier may have begun to capture since. */
static void join_captures_of_owners(cp_order *order, cp_span *block, const cp_owner *already_asked) {
    CP_FOR_EACH_USE (use, block) {
        cp_owner *owner = use->owner;
        if (owner->kind != CP_OWNED_STREAM || owner == already_asked) continue;
        int capturing = 0;
        cp_scope scope;
        bool failed = cp_enter(&scope, owner->device) || cp_cu.StreamIsCapturing(owner->handle, &capturing);
        cp_leave(&scope);
        if (failed) block->any_stream = true;
        cp_capture capture = {.stream = owner->handle, .device = owner->device};
        if (capturing && FAILS_TWICE(join_capture(order, block, &capture))) block->forever = true;
    }
}

static bool is_in_live_graph(const cp_order *order, const cp_span *block) {
    CP_FOR_EACH_USE (use, block) {
        if (cp_is_live_graph(use->owner) && use->owner != cp_order_group_of(order, block)) return true;
    }
    return block->forever;
}

bool cp_order_keeps_for_graph(const cp_order *order, const cp_span *span) {
    if (span->state != CP_FREE) return is_in_live_graph(order, span);
    return span->list != &order->idle && cp_is_live_graph(cp_owner_of(span->list));
}

/* Allocating */

cp_status cp_order_use(cp_order *order, cp_span *block, const cp_caller *caller) {
    if (caller->capturing && !caller->stream) block->any_stream = true;
    CP_TRY(add_owner(order, block, caller->graph));
    return add_owner(order, block, caller->stream);
}

cp_status cp_order_begin(cp_order *order, cp_span *block, const cp_caller *caller, bool any_stream) {
    block->any_stream = any_stream;
    cp_status status = cp_order_use(order, block, caller);
    if (!status) status = join_announced_captures(order, block);
    if (!status) return CP_OK;
    /* The range may have come from the caller's own free list, so that is where it is safe. */
    cp_owner *owner = caller->capturing ? caller->graph : caller->stream;
    if (!owner || is_host(order)) {
        cp_order_discard(order, block);
    } else {
        owner->last_free = ++order->tick;
        free_live_block(order, block, &owner->free_list, order->tick);
    }
    return status;
}

/* Freeing */

void cp_order_hold(cp_order *order, cp_span *block) {
    bool captured = is_in_live_graph(order, block);
    cp_span **list = captured ? &order->captured : &order->pending;
    block->state = CP_PENDING;
    block->next_pending = *list;
    *list = block;
    block->freed_at = order->tick;
    if (block->any_stream) order->any_stream_bytes += block->size;
    if (captured) return;
    order->pending_bytes += block->size;
    if (block->owner) block->owner->pending_bytes += block->size;
    CP_FOR_EACH_USE (use, block) use->owner->last_free = order->tick;
}

cp_span *cp_order_settle(cp_order *order, cp_span *block, cp_free_list *list) {
    order->pending_bytes -= block->size;
    if (block->any_stream) order->any_stream_bytes -= block->size;
    if (block->owner) block->owner->pending_bytes -= block->size;
    remove_owners(order, block);
    return cp_heap_put(order->heap, block, list, list == &order->idle ? 0 : block->freed_at);
}

void cp_order_mark(cp_order *order, cp_owner *stream) {
    if (!is_host(order) || cp_is_graph(stream) || stream->last_free <= order->timeline.done) return;
    cp_timeline_record(&stream->timeline, stream->last_free, cp_bit(stream->device), stream->handle);
}

static cp_status identify_afresh(cp_order *order, cp_stream *stream, cp_caller *caller) {
    cp_caller_leave(caller);
    return cp_caller_identify(&order->owners, stream, caller);
}

static void add_freeing_owners(cp_order *order, cp_span *block, const cp_caller *caller) {
    if (FAILS_TWICE(add_owner(order, block, caller->graph))) block->forever = true;
    if (cp_order_use(order, block, caller)) block->any_stream = true;
}

/* Within a capture, only what one stream both allocated and freed is ordered before that stream's later nodes. */
static bool is_scratch(const cp_span *block, const cp_caller *caller) {
    const cp_use *use = block->uses;
    return caller->graph && block->owner == caller->graph && (!use || (use->owner == caller->stream && !use->next));
}

static bool has_one_stream(const cp_span *block) {
    return block->owner && !cp_is_graph(block->owner) && !block->uses && !block->any_stream && !block->forever;
}

static cp_span *free_to_owner(cp_order *order, cp_span *block) {
    block->owner->last_free = order->tick;
    return free_live_block(order, block, &block->owner->free_list, order->tick);
}

static cp_span *end(cp_order *order, cp_span *block, const cp_caller *callers, int count, bool hold) {
    bool reusable = !hold && !is_host(order);
    if (reusable && count == 1 && is_scratch(block, callers)) return free_to_owner(order, block);
    for (int i = 0; i < count; i++) add_freeing_owners(order, block, &callers[i]);
    join_captures_of_owners(order, block, callers[0].stream);
    if (FAILS_TWICE(join_announced_captures(order, block))) block->forever = true;
    if (reusable && has_one_stream(block)) return free_to_owner(order, block);
    if (!block->owner && !block->any_stream && !block->forever) return free_live_block(order, block, &order->idle, 0);
    if (block->owner) block->owner->live_bytes -= block->size;
    cp_order_hold(order, block);
    /* A borrowed stream that is not one of this call's may have been destroyed. */
    CP_FOR_EACH_USE (use, block) {
        bool supplied = use->owner == callers[0].stream || use->owner == callers[1].stream;
        if (supplied || use->owner->kind != CP_BORROWED_STREAM) cp_order_mark(order, use->owner);
    }
    return block;
}

cp_span *cp_order_end(cp_order *order, cp_span *block, cp_stream *streams, int count, bool hold) {
    if (block->watched && (!block->owner || has_one_stream(block)))
        return free_live_block(order, block, &order->idle, 0);
    cp_caller callers[2] = {0};
    order->tick++;
    for (int i = 0; i < count; i++) {
        if (!FAILS_TWICE(identify_afresh(order, &streams[i], &callers[i])) && !streams[i].any_stream) continue;
        block->any_stream = true;
        if (callers[i].capturing && !callers[i].graph) block->forever = true;
    }
    cp_span *span = end(order, block, callers, count, hold);
    for (int i = 0; i < count; i++) cp_caller_leave(&callers[i]);
    return span;
}
