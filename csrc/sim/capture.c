/* The captures under way, and what they forbid. */
#include "history.h"
#include "work.h"

static struct capture *_Atomic captures; /* read without the lock, to see that there is none */
static _Thread_local CUstreamCaptureMode thread_mode;
static _Thread_local uint64_t thread_id; /* 0 until the thread begins a capture */

bool sim_any_capture(void) { return atomic_load_explicit(&captures, memory_order_relaxed) != NULL; }

bool sim_began_here(const struct capture *capture) { return capture->thread == thread_id; }

CUresult sim_spoil(struct capture *capture, CUresult error, const char *why) {
    if (capture) capture->invalidated = true;
    return sim_violation(error, "%s", why);
}

struct capture *sim_find_capture(uint64_t id) {
    struct capture *capture = captures;
    while (capture && capture->id != id) capture = capture->next;
    return capture;
}

CUresult sim_check_unsafe(void) {
    if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_SUCCESS;
    for (struct capture *capture = captures; capture; capture = capture->next) {
        if (sim_began_here(capture) && capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED)
            return sim_spoil(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "unsafe during this thread's capture");
        if (capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL)
            return sim_spoil(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                             "unsafe during another thread's global capture");
    }
    return CUDA_SUCCESS;
}

static bool has_member(const struct capture *capture, CUcontext context, bool blocking_only) {
    for (struct stream *member = capture->members; member; member = member->next_member)
        if (member->context == context && (!blocking_only || sim_is_blocking(member))) return true;
    return false;
}

struct capture *sim_capture_in(CUcontext context, bool blocking_only) {
    for (struct capture *capture = captures; capture; capture = capture->next)
        if (has_member(capture, context, blocking_only)) return capture;
    return NULL;
}

CUresult sim_check_not_capturing(CUcontext context) {
    struct capture *capture = sim_capture_in(context, false);
    if (!capture) return CUDA_SUCCESS;
    for (struct capture *other = capture->next; other; other = other->next)
        if (has_member(other, context, false)) other->invalidated = true;
    return sim_spoil(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a stream of this context is capturing");
}

CUresult sim_check_legacy_use(CUcontext context) {
    struct capture *capture = sim_capture_in(context, true);
    if (!capture) return CUDA_SUCCESS;
    return sim_spoil(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                     "the legacy stream is used while a blocking stream captures");
}

static CUresult add_node(struct stream *stream, struct node node) {
    if (stream->capture->invalidated) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    struct graph *graph = stream->capture->graph;
    if (graph->count == graph->room) {
        size_t room = graph->room * 2 + 16;
        struct node *nodes = realloc(graph->nodes, room * sizeof *nodes);
        if (!nodes) return CUDA_ERROR_OUT_OF_MEMORY;
        graph->nodes = nodes;
        graph->room = room;
    }
    node.after[0] = stream->tip;
    graph->nodes[graph->count] = node;
    stream->tip = ++graph->count;
    return CUDA_SUCCESS;
}

CUresult sim_capture_op(struct stream *stream, const struct op *op) {
    struct node node = {.is_work = true, .has_op = op != NULL};
    if (op) node.op = *op;
    sim_history_see_capture();
    return add_node(stream, node);
}

CUresult sim_capture_record(struct stream *stream, struct event *event) {
    if (stream->capture->invalidated) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    sim_drop_stream(event->stream);
    event->stream = NULL;
    event->capture_id = stream->capture->id;
    event->tip = stream->tip;
    return CUDA_SUCCESS;
}

static void join(struct stream *stream, struct capture *capture) {
    stream->capture = capture;
    stream->tip = 0;
    stream->next_member = capture->members;
    capture->members = stream;
}

CUresult sim_capture_wait(struct stream *stream, const struct event *event) {
    if (event->stream)
        return sim_spoil(stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
                         "a capturing stream waits for an event recorded outside the capture");
    if (!event->capture_id) return CUDA_SUCCESS;
    struct capture *capture = sim_find_capture(event->capture_id);
    if (!capture)
        return sim_spoil(stream->capture, CUDA_ERROR_INVALID_VALUE, "the event belongs to a capture that has ended");
    if (sim_is_legacy(stream))
        return sim_spoil(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "the legacy stream cannot join a capture");
    if (!stream->capture) join(stream, capture);
    if (stream->capture == capture) return add_node(stream, (struct node){.after = {0, event->tip}});
    capture->invalidated = true;
    return sim_spoil(stream->capture, CUDA_ERROR_STREAM_CAPTURE_MERGE, "the wait would merge two captures");
}

CUresult sim_begin_capture(struct stream *stream, CUstreamCaptureMode mode) {
    struct capture *capture = malloc(sizeof *capture);
    struct graph *graph = capture ? malloc(sizeof *graph) : NULL;
    uintptr_t graph_handle = sim_open(KIND_GRAPH, graph);
    if (!graph_handle) {
        free(capture);
        free(graph);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    if (!thread_id) thread_id = sim_new_id();
    *graph = (struct graph){.references = 1, .capturing = true};
    sim_history_add_graph();
    *capture = (struct capture){.next = captures,
                                .id = sim_new_id(),
                                .thread = thread_id,
                                .mode = mode,
                                .origin = stream,
                                .graph = graph,
                                .graph_handle = graph_handle};
    join(stream, capture);
    captures = capture;
    return CUDA_SUCCESS;
}

void sim_end_capture(struct capture *capture, bool keep_graph) {
    for (struct stream *member = capture->members; member; member = member->next_member) member->capture = NULL;
    if (captures == capture) captures = capture->next;
    for (struct capture *other = captures; other; other = other->next)
        if (other->next == capture) other->next = capture->next;
    capture->graph->capturing = false;
    if (!keep_graph) {
        sim_close(KIND_GRAPH, capture->graph_handle);
        sim_drop_graph(capture->graph);
    }
    free(capture);
}

void sim_leave_capture(struct stream *stream) {
    struct capture *capture = stream->capture;
    if (!capture) return;
    if (stream == capture->origin) {
        sim_end_capture(capture, false);
        return;
    }
    struct stream **link = &capture->members;
    while (*link != stream) link = &(*link)->next_member;
    *link = stream->next_member;
    stream->capture = NULL;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    ENTER_UNLOCKED(cuThreadExchangeStreamCaptureMode);
    REQUIRE_VALUE(*mode <= CU_STREAM_CAPTURE_MODE_RELAXED, "%u is not a capture mode", *mode);
    CUstreamCaptureMode previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return CUDA_SUCCESS;
}
