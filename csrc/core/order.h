/* Who may have a block's memory after its free.
 *
 * It goes back to the stream that allocated it. If other streams used it, it is *pending* until they have passed the
 * free, or until its own stream has been made to wait for them. If a graph uses it, it is *captured* until that is
 * gone. Memory changes stream only after a fence or a wait has shown that all work from before its free has finished.
 *
 * In a host pool no stream's order makes reuse safe, because the CPU writes at once. There every block is pending until
 * its streams have passed the free, and is then idle.
 *
 * A pool's *tick* rises at every free. All of this needs the pool's lock. */
#pragma once
#include "../platform/devices.h"
#include "space.h"
#include "uses.h"

/* done <= fence_tick <= tick, while there is a fence */
typedef struct {
    cp_space *space;
    bool on_host;
    cp_owners owners;
    cp_owner *any_stream; /* for a library that names no stream */
    cp_owner *untracked;  /* for blocks that may be in use on a stream that cannot be asked */
    uint64_t tick;
    uint64_t done;        /* all work that was queued before the free with this tick has finished */
    uint64_t handed_over; /* `done`, when memory last changed stream */
    cp_fence fence;
    uint64_t fence_tick;
    uint64_t devices;      /* those whose streams have used a block that they did not allocate */
    cp_block *captured;    /* linked by `next` */
    unsigned graph_deaths; /* as of the last look at the graphs */
} cp_order;

cp_status cp_order_init(cp_order *order, cp_space *space, bool on_host);
void cp_order_destroy(cp_order *order);

static inline cp_owner *cp_owner_of(const cp_free_list *list) { return CP_RECORD((cp_node *)list, cp_owner, list); }
static inline bool cp_is_living_graph(const cp_owner *owner) { return owner->graph && owner->graph->living; }

/* Where memory goes that no queued work can touch. While a pool has one stream, one list serves best. */
static inline cp_free_list *cp_order_fresh_list(cp_order *order, cp_owner *owner) {
    bool alone = owner->stream && !order->on_host && (order->owners.streams == 1 || owner->stream->foreign);
    return alone ? &owner->list : &order->space->idle;
}

/* The second half of a free. It makes no CUDA call. */
void cp_order_free(cp_order *order, cp_block *block);

/* None of these waits. Those that give a bool tell whether they made any memory free. */

/* Takes back what destroyed graphs had. */
bool cp_order_collect_graphs(cp_order *order);
/* Frees the owner's pending blocks, the oldest first, until one is still in use. */
bool cp_order_poll(cp_order *order, cp_owner *owner, const cp_stream *caller);
/* Makes the owner's stream wait for the users of its oldest pending block, and frees that. */
cp_status cp_order_follow(cp_order *order, cp_owner *owner);
/* Gives the owner the memory of destroyed streams that had its handle, once their work has finished. With `may_follow`,
 * its stream is made to wait for that work instead. It always follows the users of their pending blocks. */
bool cp_order_inherit(cp_order *order, cp_owner *owner, bool may_follow);

/* Records a fence for all frees so far. */
cp_status cp_order_record_fence(cp_order *order);
/* Advances `done` if the fence has completed. */
void cp_order_poll_fence(cp_order *order);
/* Tries to advance `done` that far, by the fence that there is or else by a new one. */
void cp_order_fence_up_to(cp_order *order, uint64_t tick);
void cp_order_advance(cp_order *order, uint64_t tick);
/* The bytes that wait on the lists and in the queues of the owners from the epoch `horizon` on, but for `except`. */
uint64_t cp_order_waiting_bytes(const cp_order *order, const cp_owner *except, uint64_t horizon);
/* Moves what those owners freed by `done` to the idle list. */
void cp_order_hand_over(cp_order *order, const cp_owner *except, uint64_t horizon);
/* Moves what has been freed, by all streams or by one, to the `untracked` list, where no stream reuses it. */
void cp_order_set_aside(cp_order *order, const cp_owner *only);
/* Frees the pending blocks up to `done`, each to its own stream. */
void cp_order_settle(cp_order *order);
/* The same for dropped blocks that a group of graphs made, which become more of its scratch memory. */
void cp_order_settle_group(cp_order *order, cp_owner *group);
