/* Who may still be using a block after its free, and when its range is safe for whom.
 *
 * A block's users are its shelf's owner and its list of uses. At its free, a block with a single stream goes on that
 * stream's shelf, from which the stream takes with no driver call. Any other block is pending until all its users but
 * one stream have finished. Ranges that nobody can still be using are on the idle shelf. */
#ifndef CUPOOL_ORDER_H
#define CUPOOL_ORDER_H
#include "users.h"

typedef struct cp_use {
    cp_user *user;
    struct cp_use *next;
} cp_use;

/* A block that is `unseen` may be in use on any stream, and waits for the whole device. One marked `forever` is in a
 * graph that the driver would not let us watch, and is never reused. */
typedef struct {
    cp_heap heap;
    cp_users users;
    cp_user idle;
    cp_span *pending;
    uint64_t quiet;        /* the clock when the last wait for the whole device began */
    uint64_t unseen_bytes; /* in pending blocks */
    bool host;             /* the host writes to this memory, so no stream order makes it safe */
} cp_order;

/* Sets the users of a new block. On failure the block is free again. */
cp_status cp_order_begin(cp_order *order, cp_span *block, const cp_caller *caller, bool unseen);
cp_status cp_order_use(cp_order *order, cp_span *block, const cp_caller *caller);
/* Frees a block on up to two streams, and returns the span that it is now part of. It cannot fail: what cannot be
 * found out is assumed to be the worst. With `hold`, the block stays pending until the next poll. */
cp_span *cp_order_end(cp_order *order, cp_span *block, cp_stream *streams, int count, bool hold);
/* Frees a block that no queued work can touch. */
void cp_order_discard(cp_order *order, cp_span *block);

/* If this thread is capturing its per-thread stream, lets other threads' frees find that graph. */
void cp_order_watch_own_capture(cp_order *order);

/* Makes idle what has finished, without waiting. The ranges of `taker` are left alone, as it can use them already. */
void cp_order_poll(cp_order *order, const cp_caller *caller, const cp_user *taker);
/* The whole device has finished what was queued at `tick`. With `only`, the other streams keep their shelves. */
void cp_order_quiet(cp_order *order, uint64_t tick, const cp_user *only);
/* Gives `taker` the ranges of busy streams by making it wait for them; if it is NULL, the host waits. Returns the
 * number of streams that were waited for. */
size_t cp_order_borrow(cp_order *order, cp_user *taker);

/* Whether any stream has ranges on its shelf. */
bool cp_order_is_busy(const cp_order *order);
/* The freed bytes that wait for a fleeting stream with no event after their free, and so may never be seen done. */
uint64_t cp_order_stranded(const cp_order *order);
/* Whether a span that is not live is reserved for a graph. */
bool cp_is_in_graph(const cp_span *span);

#endif
