/* Who may still be using a block after its free, and when its range is safe for whom.
 *
 * A block that only its allocating stream used goes on that stream's free list, and the stream reuses it with no
 * driver call. Any other block is pending. Both kinds become idle, which means safe for everybody, once all work that
 * was queued on the device before their free has finished, on streams that the pool never saw too.
 *
 * In a host pool no stream order makes reuse safe, because the CPU writes at once. There every freed block is pending
 * until each of its own streams has passed the free. */
#pragma once
#include "owners.h"

typedef struct cp_use {
    cp_owner *owner;
    struct cp_use *next;
} cp_use;

/* pending_bytes == the sizes on `pending`; any_stream_bytes == those with that flag, on `pending` or `captured` */
typedef struct {
    cp_heap *heap;
    int device; /* -1 in a host pool */
    uint64_t tick;
    cp_owners owners;
    cp_span *pending;  /* the latest free first */
    cp_span *captured; /* freed, but a graph holds their addresses */
    uint64_t pending_bytes, any_stream_bytes;
    uint64_t devices; /* the pool's own, and those whose streams have owned a block */
    uint64_t settled; /* the tick up to which `pending` has been searched */
    cp_timeline timeline;
    cp_free_list idle;
} cp_order;

/* Walks the owners of a live or pending block. The first is kept in the span, so the usual block needs no list. */
#define CP_FOR_EACH_USE(use, block)                                                                                    \
    for (cp_use first_ = {(block)->owner, (block)->uses}, *use = &first_; use && use->owner; use = use->next)

static inline void cp_set_first_owner(cp_span *block, cp_owner *owner) {
    block->owner = owner;
    owner->references++;
    owner->live_bytes += block->size;
    if (owner->live_bytes > owner->peak_bytes) owner->peak_bytes = owner->live_bytes;
}

/* The living group of graphs that made the block, or NULL. After its free and a fence, it is more of their scratch. */
static inline cp_owner *cp_order_group_of(const cp_order *order, const cp_span *block) {
    cp_owner *owner = order->device >= 0 && !block->any_stream ? block->owner : NULL;
    return owner && owner->kind == CP_GRAPH_GROUP && owner->graphs ? owner : NULL;
}

/* Frees a block that has one owner, which is a stream. cp_order_finish_free must follow before anything else, unless
 * the owner takes the block straight back. */
static inline void cp_order_start_free(cp_order *order, cp_span *block) {
    cp_owner *owner = block->owner;
    owner->references--;
    owner->live_bytes -= block->size;
    owner->last_free = ++order->tick;
}
static inline void cp_order_finish_free(cp_order *order, cp_span *block) {
    cp_heap_put(order->heap, block, &block->owner->free_list, block->owner->last_free);
}

/* order.c: a block's life */

/* Sets the owners of a new block. On failure the block is free again. */
cp_status cp_order_begin(cp_order *order, cp_span *block, const cp_caller *caller, bool any_stream);
cp_status cp_order_use(cp_order *order, cp_span *block, const cp_caller *caller);
/* Frees a block on up to two streams, and returns the span that it is now part of. It cannot fail: what cannot be
 * found out is assumed to be the worst. With `hold`, the block stays pending even if it has one owner. */
cp_span *cp_order_end(cp_order *order, cp_span *block, cp_stream *streams, int count, bool hold);
/* Frees a live block that no queued work can touch. */
void cp_order_discard(cp_order *order, cp_span *block);
/* Takes a block that is off the pending list from its owners, and frees it onto `list`. */
cp_span *cp_order_settle(cp_order *order, cp_span *block, cp_free_list *list);
/* Puts a freed block on `pending` or `captured`, whichever it belongs on. */
void cp_order_hold(cp_order *order, cp_span *block);
/* In a host pool, records a fence for the stream's frees so far. Its handle must be valid. */
void cp_order_mark(cp_order *order, cp_owner *stream);
/* If this thread is capturing its per-thread stream, lets other threads' frees find that graph. */
void cp_order_watch_own_capture(cp_order *order);
/* Whether a graph holds a mapped span that is not live. */
bool cp_order_keeps_for_graph(const cp_order *order, const cp_span *span);

/* reclaim.c: from waiting to idle */

/* The freed bytes that `requester`, which may be NULL, cannot use until the GPU has got further. */
uint64_t cp_order_waiting_bytes(const cp_order *order, const cp_owner *requester);
/* Makes idle what has finished, and records a fence for the rest. It never waits. The ranges of `requester` are left
 * alone, as it can use them already. */
void cp_order_poll(cp_order *order, const cp_caller *caller, const cp_owner *requester);
/* The devices that must finish their work before the pool's memory is safe, as seen from `device`. */
cp_status cp_order_find_devices(const cp_order *order, int device, uint64_t *devices);
/* They have finished what was queued at `tick`. With `only`, the other streams keep their free lists. */
void cp_order_synced(cp_order *order, uint64_t tick, const cp_owner *only);
/* Makes the stream wait for the fence, and gives it the waiting memory that the fence covers. With `own_only`, that is
 * just the blocks that it allocated itself. */
cp_status cp_order_follow(cp_order *order, cp_owner *stream, const cp_fence *fence, bool own_only);
/* The timeline whose first fence is the oldest that memory waits for, or NULL. */
cp_timeline *cp_order_oldest_timeline(cp_order *order);
