/* Who uses a block, beside the stream that allocated it. These functions touch only the block, so a free can call them
 * without the pool's lock. What cannot be found out is taken to be the worst: the block is then `untracked`. */
#pragma once
#include "owners.h"

typedef struct cp_use {
    cp_stream *stream; /* exactly one of these two is set */
    cp_graph *graph;
    bool valid_at_free; /* the stream's handle will still be valid then */
    uint64_t marks;     /* the stream's, at the free */
    cp_marker *marker;  /* after the free: it completes after the stream's use. NULL until one can be had */
    struct cp_use *next;
} cp_use;

/* Adds a stream, unless its work is ordered with the owner's anyway, and the graph that it is capturing. */
cp_status cp_uses_add(cp_block *block, const cp_stream_name *name, bool valid_at_free, bool on_host);
cp_status cp_uses_add_graph(cp_block *block, cp_graph *graph);
/* Adds the announced captures that may put the block in their graphs. */
cp_status cp_uses_join_captures(cp_block *block);

/* The first half of a free on those streams. Without `ask`, it makes no CUDA call. */
void cp_uses_end(cp_block *block, const cp_stream_name *streams, int count, bool on_host, bool ask);

/* After the free: */

/* Drops the graphs that have been destroyed, and tells whether any is left but `except`. */
bool cp_uses_have_graph(cp_block *block, const cp_graph *except);
/* Gets the markers that are still missing, and drops the uses that have finished. False if a marker cannot be had. */
bool cp_uses_poll(cp_block *block, const cp_stream *caller);
void cp_uses_clear(cp_block *block);
