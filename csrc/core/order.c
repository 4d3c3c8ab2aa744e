#include "order.h"

_Static_assert(sizeof(cp_use) <= sizeof(cp_span), "a use borrows a span's record");

/* Walks a block's users. The first one is kept in the span itself, so that the usual block needs no list. */
#define FOR_EACH_USE(use, block)                                                                                       \
    for (cp_use first_ = {cp_user_of((block)->shelf), (block)->uses}, *use = &first_; use; use = use->next)

static cp_status add_user(cp_order *order, cp_span *block, cp_user *user) {
    if (!user) return CP_OK;
    FOR_EACH_USE (use, block) {
        if (use->user == user) return CP_OK;
    }
    if (block->shelf == &order->idle.shelf) {
        block->shelf = &user->shelf;
    } else {
        if (!cp_heap_reserve(&order->heap, 1)) return CP_NO_HOST_MEMORY;
        cp_use *use = cp_heap_borrow(&order->heap);
        *use = (cp_use){user, block->uses};
        block->uses = use;
    }
    user->blocks++;
    return CP_OK;
}

/* Removes `only`, or if that is NULL, the users that have got as far as `stamp` or their last free. */
static void remove_users(cp_order *order, cp_span *block, const cp_user *only, uint64_t stamp) {
    cp_use first = {cp_user_of(block->shelf), block->uses}, *kept = NULL;
    block->shelf = &order->idle.shelf;
    for (cp_use *use = &first, *next; use; use = next) {
        cp_user *user = use->user;
        next = use->next;
        if (user != &order->idle && (only ? user == only : user->done >= CP_MIN(stamp, user->freed))) {
            user->blocks--;
        } else if (block->shelf == &order->idle.shelf) {
            block->shelf = &user->shelf;
        } else {
            use->next = kept;
            kept = use;
            continue;
        }
        if (use != &first) cp_heap_return(&order->heap, use);
    }
    block->uses = kept;
}

static bool is_in_capture(const cp_span *block, uint64_t id) {
    FOR_EACH_USE (use, block) {
        if (use->user->kind == CP_GRAPH && use->user->id == id) return true;
    }
    return false;
}

static cp_status join_capture(cp_order *order, cp_span *block, const cp_capture *capture) {
    cp_user *graph;
    if (capture->stream == CU_STREAM_PER_THREAD_HANDLE && capture->thread != cp_thread())
        graph = cp_users_per_thread_graph(&order->users, capture->device, capture->thread);
    else
        CP_TRY(cp_users_graph(&order->users, capture->stream, capture->device, &graph));
    return !graph || is_in_capture(block, graph->id) ? CP_OK : add_user(order, block, graph);
}

void cp_order_watch_own_capture(cp_order *order) {
    cp_user *graph;
    for (const cp_capture *capture = cp_captures_hold(); capture; capture = capture->next)
        if (capture->stream == CU_STREAM_PER_THREAD_HANDLE && capture->thread == cp_thread())
            cp_users_graph(&order->users, capture->stream, capture->device, &graph);
    cp_captures_let_go();
}

/* A capturing thread can put a block in its graph while another stream is current, and the collector can free that
 * block from any thread. */
static bool may_be_in(const cp_span *block, const cp_capture *capture) {
    FOR_EACH_USE (use, block) {
        bool same_thread = capture->stream != CU_STREAM_PER_THREAD_HANDLE || use->user->id == capture->thread;
        if (use->user->handle == capture->stream && same_thread) return true;
    }
    return capture->thread == cp_thread() || capture->thread == block->thread;
}

static cp_status join_announced_captures(cp_order *order, cp_span *block) {
    if (!cp_open_captures) return CP_OK;
    cp_status status = CP_OK;
    for (const cp_capture *capture = cp_captures_hold(); capture && !status; capture = capture->next)
        if (may_be_in(block, capture)) status = join_capture(order, block, capture);
    cp_captures_let_go();
    return status;
}

cp_status cp_order_use(cp_order *order, cp_span *block, const cp_caller *caller) {
    if (caller->capturing && !caller->stream) block->unseen = true;
    CP_TRY(add_user(order, block, caller->graph));
    return add_user(order, block, caller->stream);
}

cp_status cp_order_begin(cp_order *order, cp_span *block, const cp_caller *caller, bool unseen) {
    block->shelf = &order->idle.shelf;
    block->unseen = unseen;
    cp_status status = cp_order_use(order, block, caller);
    if (!status) status = join_announced_captures(order, block);
    if (!status) return CP_OK;
    /* The range may have come from the caller's own shelf, so that is where it is safe. */
    cp_user *owner = caller->capturing ? caller->graph : caller->stream;
    if (!owner || order->host) owner = &order->idle;
    remove_users(order, block, NULL, 0);
    cp_heap_put(&order->heap, block, &owner->shelf, owner->freed);
    return status;
}

void cp_order_discard(cp_order *order, cp_span *block) {
    remove_users(order, block, NULL, 0);
    cp_heap_put(&order->heap, block, &order->idle.shelf, 0);
}

/* Freeing. A block that cannot be tied to its graph is lost for good, so each step towards that gets a second try. */

#define FAILS_TWICE(call) ((call) && (call))

static cp_status identify_afresh(cp_order *order, cp_stream *stream, cp_caller *caller) {
    cp_caller_leave(caller);
    return cp_caller_identify(&order->users, stream, caller);
}

static void add_freeing_users(cp_order *order, cp_span *block, const cp_caller *caller) {
    if (FAILS_TWICE(add_user(order, block, caller->graph))) block->forever = true;
    if (cp_order_use(order, block, caller)) block->unseen = true;
}

/* The streams that used the block earlier may have begun to capture since. */
static void join_captures_of_users(cp_order *order, cp_span *block, const cp_user *asked) {
    FOR_EACH_USE (use, block) {
        cp_user *user = use->user;
        int capturing = 0;
        if (user->kind != CP_LASTING || user == asked) continue;
        cp_scope scope;
        if (cp_enter(&scope, user->device) || cp_cu.StreamIsCapturing(user->handle, &capturing)) block->unseen = true;
        cp_leave(&scope);
        cp_capture capture = {.stream = user->handle, .device = user->device};
        if (capturing && FAILS_TWICE(join_capture(order, block, &capture))) block->forever = true;
    }
}

/* Within a capture, only what one stream both allocated and freed is ordered before that stream's later nodes. */
static bool is_temporary(const cp_order *order, const cp_span *block, const cp_caller *caller) {
    const cp_use *use = block->uses;
    return !order->host && caller->graph && block->shelf == &caller->graph->shelf &&
           (!use || (use->user == caller->stream && !use->next));
}

/* Shelves a pending block if at most one stream can still be using it. */
static cp_span *settle(cp_order *order, cp_span *block) {
    remove_users(order, block, NULL, block->stamp);
    cp_user *user = cp_user_of(block->shelf);
    if (block->uses || user->kind == CP_GRAPH || block->forever || (block->unseen && block->stamp > order->quiet))
        return NULL;
    if (block->unseen) order->unseen_bytes -= block->size;
    if (user != &order->idle) user->blocks--;
    /* Borrowing can raise a block's stamp past anything that this user will report. */
    return cp_heap_put(&order->heap, block, block->shelf, CP_MIN(block->stamp, user->freed));
}

cp_span *cp_order_end(cp_order *order, cp_span *block, cp_stream *streams, int count, bool hold) {
    cp_caller callers[2] = {0};
    uint64_t tick = ++order->users.clock;
    bool temporary = count == 1 && !hold;
    for (int i = 0; i < count; i++) {
        if (FAILS_TWICE(identify_afresh(order, &streams[i], &callers[i])) || streams[i].unseen) {
            block->unseen = true;
            block->forever |= callers[i].capturing && !callers[i].graph;
        }
        temporary = temporary && is_temporary(order, block, &callers[i]);
        add_freeing_users(order, block, &callers[i]);
    }
    cp_span *span = NULL;
    if (temporary) {
        remove_users(order, block, NULL, 0);
        callers[0].graph->freed = tick;
        span = cp_heap_put(&order->heap, block, &callers[0].graph->shelf, tick);
    } else {
        join_captures_of_users(order, block, callers[0].stream);
        if (FAILS_TWICE(join_announced_captures(order, block))) block->forever = true;
        FOR_EACH_USE (use, block) {
            cp_user *user = use->user;
            bool supplied = user == callers[0].stream || user == callers[1].stream;
            user->freed = tick;
            /* A fleeting stream cannot be asked later, and the host must not depend on a stream ever going idle. */
            if (user->kind == CP_FLEETING ? supplied : order->host && user->kind != CP_GRAPH && user != &order->idle)
                cp_user_mark(&order->users, user);
        }
        block->state = CP_PENDING;
        block->stamp = tick;
        if (block->unseen) order->unseen_bytes += block->size;
        if (hold || !(span = settle(order, block))) {
            block->next_pending = order->pending;
            span = order->pending = block;
        }
    }
    for (int i = 0; i < count; i++) cp_caller_leave(&callers[i]);
    return span;
}

/* Reclaiming */

static void settle_pending(cp_order *order, uint64_t until) {
    for (cp_span **link = &order->pending, *block; (block = *link);) {
        cp_span *next = block->next_pending;
        if (block->stamp <= until && settle(order, block))
            *link = next;
        else
            link = &block->next_pending;
    }
}

static void make_idle(cp_order *order, cp_user *user) {
    /* A long shelf is not searched again at every miss while its stream makes no progress. */
    if (!user->shelf.count || (user->shelf.count > 256 && user->idled == user->done && user->done < user->freed))
        return;
    user->idled = user->done;
    cp_heap_reshelve(&order->heap, &user->shelf, user->done, &order->idle.shelf, 0);
}

void cp_order_poll(cp_order *order, const cp_caller *caller, const cp_user *taker) {
    for (cp_user *user = order->users.all; user; user = user->next) {
        bool supplied = caller && user == caller->stream;
        bool asked = user != taker || (user->blocking && order->pending); /* it may speak for the legacy stream */
        if (asked && (user->shelf.count || user->blocks)) cp_user_poll(&order->users, user, supplied);
        if (user == taker && user->kind == CP_FLEETING) cp_user_mark(&order->users, user);
    }
    settle_pending(order, UINT64_MAX);
    for (cp_user *user = order->users.all; user; user = user->next)
        if (user != taker) make_idle(order, user);
    cp_users_sweep(&order->users, false);
}

void cp_order_quiet(cp_order *order, uint64_t tick, const cp_user *only) {
    order->quiet = tick;
    for (cp_user *user = order->users.all; user; user = user->next) {
        if (user->kind == CP_GRAPH)
            cp_user_poll(&order->users, user, false);
        else
            user->done = CP_MAX(user->done, tick);
        if (!only || user == only || user->kind == CP_GRAPH) make_idle(order, user);
    }
    settle_pending(order, tick);
}

size_t cp_order_borrow(cp_order *order, cp_user *taker) {
    size_t count = 0;
    for (cp_user *user = order->users.all; user; user = user->next) {
        if (user == taker || user->kind == CP_GRAPH || user->freed <= user->done) continue;
        if (!(user->shelf.count || order->pending) || !cp_user_await(&order->users, user, taker)) continue;
        count++;
        if (!taker) {
            make_idle(order, user);
            continue;
        }
        /* The ranges are safe for others once the taker has got past the wait that was just queued. */
        uint64_t tick = taker->freed = ++order->users.clock;
        cp_heap_reshelve(&order->heap, &user->shelf, UINT64_MAX, &taker->shelf, tick);
        for (cp_span *block = order->pending; block; block = block->next_pending) {
            bool used = false;
            FOR_EACH_USE (use, block) used |= use->user == user;
            if (!used || add_user(order, block, taker)) continue;
            remove_users(order, block, user, 0);
            block->stamp = tick;
        }
    }
    settle_pending(order, UINT64_MAX);
    return count;
}

bool cp_order_is_busy(const cp_order *order) {
    for (const cp_user *user = order->users.all; user; user = user->next)
        if (user->kind != CP_GRAPH && user->shelf.count) return true;
    return false;
}

static bool strands(const cp_user *user, const cp_span *span) {
    uint64_t covered = CP_MAX(user->done, CP_MAX(user->marks[0].tick, user->marks[1].tick));
    return user->kind == CP_FLEETING && covered < CP_MIN((uint64_t)span->stamp, user->freed);
}

uint64_t cp_order_stranded(const cp_order *order) {
    uint64_t bytes = 0;
    for (const cp_span *block = order->pending; block; block = block->next_pending) {
        bool stranded = false;
        FOR_EACH_USE (use, block) stranded |= strands(use->user, block);
        if (stranded) bytes += block->size;
    }
    for (const cp_user *user = order->users.all; user; user = user->next) {
        const cp_shelf *shelf = &user->shelf;
        for (int zone = 0; user->kind == CP_FLEETING && zone < CP_ZONES; zone++)
            for (const cp_span *span = cp_shelf_find(shelf, zone, 0, 0); span; span = cp_shelf_after(shelf, span))
                if (strands(user, span)) bytes += span->size;
    }
    return bytes;
}

bool cp_is_in_graph(const cp_span *span) {
    if (span->state == CP_FREE) return cp_user_of(span->shelf)->kind == CP_GRAPH && !cp_user_of(span->shelf)->gone;
    FOR_EACH_USE (use, span) {
        if (use->user->kind == CP_GRAPH && !use->user->gone) return true;
    }
    return span->forever;
}
