/* The calls that begin and end a capture, and ask about one. */
#include "work.h"

/* Whether the origin's last node comes after all captured work. */
static bool is_joined(const struct capture *capture) {
    struct node *nodes = capture->graph->nodes;
    for (size_t number = capture->graph->count; number; number--) {
        struct node *node = &nodes[number - 1];
        if (!node->reached && number != capture->origin->tip) {
            if (node->is_work) return false;
            continue;
        }
        for (int i = 0; i < 2; i++)
            if (node->after[i]) nodes[node->after[i] - 1].reached = true;
    }
    return true;
}

CUresult cuStreamBeginCapture_v2(CUstream handle, CUstreamCaptureMode mode) {
    ENTER(cuStreamBeginCapture);
    struct stream *stream;
    TRY(sim_find_stream(handle, &stream));
    REQUIRE_VALUE(mode <= CU_STREAM_CAPTURE_MODE_RELAXED, "%u is not a capture mode", mode);
    REQUIRE(!sim_is_legacy(stream), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the legacy stream cannot capture");
    REQUIRE(!stream->capture, CUDA_ERROR_ILLEGAL_STATE, "the stream is already capturing");
    return sim_begin_capture(stream, mode);
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph *graph) {
    ENTER(cuStreamEndCapture);
    struct stream *stream;
    TRY(sim_find_stream(handle, &stream));
    struct capture *capture = stream->capture;
    REQUIRE(capture, CUDA_ERROR_ILLEGAL_STATE, "the stream is not capturing");
    if (stream != capture->origin)
        return sim_spoil(capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED, "the capture began on another stream");
    if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED && !sim_began_here(capture))
        return sim_spoil(capture, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "the capture began on another thread");
    CUresult result = CUDA_SUCCESS;
    if (capture->invalidated)
        result = CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    else if (!is_joined(capture))
        result = sim_violation(CUDA_ERROR_STREAM_CAPTURE_UNJOINED, "a forked stream's work was never joined");
    if (graph) *graph = result ? NULL : (CUgraph)capture->graph_handle;
    sim_end_capture(capture, graph && !result);
    return result;
}

static CUresult describe(CUstream handle, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph) {
    *status = CU_STREAM_CAPTURE_STATUS_NONE;
    if (!sim_any_capture()) {
        CUcontext context;
        if ((uintptr_t)handle <= (uintptr_t)CU_STREAM_PER_THREAD) return sim_need_context(&context);
        if (sim_object(KIND_STREAM, (uintptr_t)handle)) return CUDA_SUCCESS;
    }
    LOCK_SCOPE;
    struct stream *stream;
    TRY(sim_find_stream(handle, &stream));
    if (sim_is_legacy(stream) && sim_capture_in(stream->context, true)) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    struct capture *capture = stream->capture;
    if (!capture) return CUDA_SUCCESS;
    *status = capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    if (id && !capture->invalidated) *id = capture->id;
    if (graph && !capture->invalidated) *graph = (CUgraph)capture->graph_handle;
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus *status) {
    ENTER_UNLOCKED(cuStreamIsCapturing);
    return describe(handle, status, NULL, NULL);
}

CUresult cuStreamGetCaptureInfo_v3(CUstream handle, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                                   const CUgraphNode **dependencies, const CUgraphEdgeData **edges, size_t *count) {
    ENTER_UNLOCKED(cuStreamGetCaptureInfo);
    /* Nodes have no handles here. */
    if (dependencies) *dependencies = NULL;
    if (edges) *edges = NULL;
    if (count) *count = 0;
    return describe(handle, status, id, graph);
}

CUresult cuStreamGetCaptureInfo_v2(CUstream handle, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                                   const CUgraphNode **dependencies, size_t *count) {
    return cuStreamGetCaptureInfo_v3(handle, status, id, graph, dependencies, NULL, count);
}
