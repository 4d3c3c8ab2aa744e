#include "uses.h"

#include <stdlib.h>

static cp_status add(cp_block *block, cp_stream *stream, cp_graph *graph, bool valid_at_free) {
    cp_use *use = block->uses;
    while (use && (use->stream != stream || use->graph != graph)) use = use->next;
    if (!use) {
        use = cp_new(sizeof *use);
        if (!use) return CP_NO_HOST_MEMORY;
        *use = (cp_use){cp_stream_share(stream), cp_graph_share(graph), .next = block->uses};
        block->uses = use;
    }
    use->valid_at_free |= valid_at_free;
    return CP_OK;
}

static void drop(cp_use **link) {
    cp_use *use = *link;
    *link = use->next;
    cp_stream_drop(use->stream);
    cp_graph_drop(use->graph);
    cp_marker_drop(use->marker);
    free(use);
}

void cp_uses_clear(cp_block *block) {
    while (block->uses) drop(&block->uses);
}

/* Adding */

cp_status cp_uses_add_graph(cp_block *block, cp_graph *graph) { return graph ? add(block, NULL, graph, false) : CP_OK; }

static bool is_legacy(const cp_stream *stream) { return stream->handle == CU_STREAM_LEGACY_HANDLE; }

/* The legacy stream and the blocking ones wait for each other, for as long as they exist. */
static bool is_ordered_with(const cp_stream *stream, const cp_stream *own) {
    if (stream == own || !own) return stream == own;
    bool implicit = stream->blocking && own->blocking && (is_legacy(stream) || is_legacy(own));
    return implicit && stream->device == own->device && !own->destroyed;
}

/* Gives a reference to the graph that the stream is capturing, even after a failure. */
static cp_status add_stream(cp_block *block, const cp_stream_name *name, bool valid_at_free, bool on_host, bool ask,
                            cp_graph **graph) {
    cp_stream *stream, *own = block->owner->stream;
    *graph = NULL;
    if (name->any_stream) block->untracked = true;
    if (name->any_stream || name->device < 0) return CP_OK;
    CP_TRY(cp_stream_find(name, ask, &stream));
    cp_status status = cp_graph_of(stream, ask, graph);
    if (!status || *graph) status = cp_uses_add_graph(block, *graph);
    /* The host writes to its memory at once, whatever the order of the streams. */
    if (!status && (on_host || stream != own))
        status = add(block, stream, NULL, valid_at_free && (ask || stream->lasting));
    cp_stream_drop(stream);
    return status;
}

cp_status cp_uses_add(cp_block *block, const cp_stream_name *name, bool valid_at_free, bool on_host) {
    cp_graph *graph;
    cp_status status = add_stream(block, name, valid_at_free, on_host, true, &graph);
    cp_graph_drop(graph);
    return status;
}

typedef struct {
    cp_block *block;
    cp_status status;
} joining;

/* A capturing thread can put a block in its graph while another stream is current, and the garbage collector can free
 * that block from any thread. */
static void join_if_related(void *context, const cp_stream *stream, uint32_t thread, cp_graph *graph) {
    joining *job = context;
    const cp_block *block = job->block;
    bool related = thread == cp_thread() || thread == block->thread || stream == block->owner->stream;
    for (const cp_use *use = block->uses; use; use = use->next) related |= use->stream == stream;
    if (related && !job->status) job->status = cp_uses_add_graph(job->block, graph);
}

cp_status cp_uses_join_captures(cp_block *block) {
    joining job = {block, CP_OK};
    if (cp_open_captures) cp_captures_visit(join_if_related, &job);
    return job.status;
}

/* Freeing */

/* Within a capture, only what one stream both allocated and freed is ordered before that stream's later nodes. */
static bool is_scratch(const cp_block *block, const cp_graph *capturing) {
    return block->capture && block->capture->graph == capturing && block->uses && !block->uses->next &&
           !block->untracked;
}

static bool cover(cp_use *use, bool named) {
    return use->marker || cp_stream_cover(use->stream, use->marks, named, &use->marker);
}

/* The graphs are added without the driver too, so a failure of the driver's does not part a block from its graph. */
static void add_freeing_stream(cp_block *block, const cp_stream_name *name, bool on_host, bool ask) {
    cp_graph *graph;
    if (add_stream(block, name, true, on_host, ask, &graph)) block->untracked = true;
    block->is_scratch = !on_host && is_scratch(block, graph);
    cp_graph_drop(graph);
}

void cp_uses_end(cp_block *block, const cp_stream_name *streams, int count, bool on_host, bool ask) {
    bool is_finished = block->watched && !block->untracked && (!block->uses || !block->uses->next);
    if (is_finished && block->uses && block->uses->stream) drop(&block->uses);
    for (int i = 0; i < count && !is_finished; i++) add_freeing_stream(block, &streams[i], on_host, ask);
    block->is_scratch &= count == 1;
    if (!block->is_scratch && cp_uses_join_captures(block) && cp_uses_join_captures(block)) block->is_lost = true;
    for (cp_use **link = &block->uses; *link;) {
        cp_use *use = *link;
        /* Unless the driver was asked, a borrowed stream's record may be that of an earlier one with its handle. */
        bool is_known = use->stream && (use->valid_at_free || use->stream->lasting || ask);
        bool finished = is_known && !on_host && is_ordered_with(use->stream, block->owner->stream);
        if (use->stream && !finished) {
            use->marks = use->stream->marks;
            finished = ask && cover(use, use->valid_at_free) && !use->marker;
        }
        if (finished)
            drop(link);
        else
            link = &use->next;
    }
}

bool cp_uses_have_graph(cp_block *block, const cp_graph *except) {
    bool found = block->is_lost;
    for (cp_use **link = &block->uses; *link;) {
        const cp_graph *graph = (*link)->graph;
        if (graph && !graph->living) {
            drop(link);
        } else {
            found |= graph && graph != except;
            link = &(*link)->next;
        }
    }
    return found;
}

bool cp_uses_poll(cp_block *block, const cp_stream *caller) {
    bool covered = true;
    for (cp_use **link = &block->uses; *link;) {
        cp_use *use = *link;
        bool known = cover(use, use->stream == caller);
        covered &= known;
        if (known && (!use->marker || cp_marker_is_complete(use->marker)))
            drop(link);
        else
            link = &use->next;
    }
    return covered;
}
