/* The calls on graphs, their executables, and user objects.
 * A captured graph never changes, so an executable is just another reference to it. */
#include "uploads.h"
#include "work.h"

static CUresult find_graph(enum kind kind, const void *handle, struct graph **graph) {
    *graph = sim_object(kind, (uintptr_t)handle);
    REQUIRE_VALUE(*graph, "graph %p is destroyed, or never existed", handle);
    return CUDA_SUCCESS;
}

static CUresult find_finished_graph(enum kind kind, const void *handle, struct graph **graph) {
    TRY(find_graph(kind, handle, graph));
    REQUIRE(!(*graph)->capturing, CUDA_ERROR_ILLEGAL_STATE, "the graph is still being captured");
    return CUDA_SUCCESS;
}

static CUresult destroy(enum kind kind, const void *handle) {
    struct graph *graph;
    TRY(find_finished_graph(kind, handle, &graph));
    sim_close(kind, (uintptr_t)handle);
    sim_drop_graph(graph);
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph handle) {
    ENTER(cuGraphDestroy);
    return destroy(KIND_GRAPH, handle);
}

CUresult cuGraphExecDestroy(CUgraphExec handle) {
    ENTER(cuGraphExecDestroy);
    return destroy(KIND_EXECUTABLE, handle);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph handle, unsigned long long flags) {
    ENTER(cuGraphInstantiateWithFlags);
    (void)flags;
    struct graph *graph;
    TRY(find_finished_graph(KIND_GRAPH, handle, &graph));
    *executable = (CUgraphExec)sim_open(KIND_EXECUTABLE, graph);
    if (!*executable) return CUDA_ERROR_OUT_OF_MEMORY;
    graph->references++;
    return CUDA_SUCCESS;
}

static CUresult prepare_launch(CUgraphExec executable, CUstream handle, struct graph **graph, struct stream **stream) {
    TRY(find_graph(KIND_EXECUTABLE, executable, graph));
    TRY(sim_use_stream(handle, stream));
    if (!(*stream)->capture) return CUDA_SUCCESS;
    return sim_spoil((*stream)->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the stream is capturing");
}

CUresult cuGraphUpload(CUgraphExec executable, CUstream handle) {
    ENTER(cuGraphUpload);
    struct graph *graph;
    struct stream *stream;
    TRY(prepare_launch(executable, handle, &graph, &stream));
    return sim_submit(stream, NULL);
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream handle) {
    ENTER(cuGraphLaunch);
    struct graph *graph;
    struct stream *stream;
    TRY(prepare_launch(executable, handle, &graph, &stream));
    sim_forget_uploads();
    uint64_t launched = sim_new_id();
    for (size_t i = 0; i < graph->count; i++) {
        if (!graph->nodes[i].has_op) continue;
        struct op op = graph->nodes[i].op;
        if (op.type == OP_TRANSFER) op.transfer.launched = launched;
        if (op.type == OP_TASK) op.compute.launched = launched;
        TRY(sim_submit(stream, &op));
    }
    TRY(sim_submit(stream, &(struct op){.type = OP_END_OF_LAUNCH, .graph = graph}));
    graph->references++;
    return CUDA_SUCCESS;
}

CUresult cuUserObjectCreate(CUuserObject *handle, void *argument, CUhostFn destructor, unsigned references,
                            unsigned flags) {
    ENTER(cuUserObjectCreate);
    REQUIRE_VALUE(destructor && references, "it needs a destructor and at least one reference");
    REQUIRE_VALUE(flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC, "flags must be CU_USER_OBJECT_NO_DESTRUCTOR_SYNC");
    struct user_object *object = malloc(sizeof *object);
    uintptr_t opened = sim_open(KIND_USER_OBJECT, object);
    if (!opened) {
        free(object);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    *object = (struct user_object){
        .handle = opened, .references = references, .destructor = destructor, .argument = argument};
    *handle = (CUuserObject)opened;
    return CUDA_SUCCESS;
}

/* Finds the object, of which the caller must own `owned` references. */
static CUresult find_object(CUuserObject handle, unsigned owned, struct user_object **object) {
    *object = sim_object(KIND_USER_OBJECT, (uintptr_t)handle);
    REQUIRE_VALUE(*object, "user object %p is destroyed, or never existed", (void *)handle);
    REQUIRE_VALUE(owned && owned <= (*object)->references - (*object)->held_by_graphs,
                  "the caller does not own %u references", owned);
    return CUDA_SUCCESS;
}

CUresult cuUserObjectRelease(CUuserObject handle, unsigned count) {
    ENTER(cuUserObjectRelease);
    struct user_object *object;
    TRY(find_object(handle, count, &object));
    sim_release_user_object(object, count);
    return CUDA_SUCCESS;
}

CUresult cuGraphRetainUserObject(CUgraph graph_handle, CUuserObject handle, unsigned count, unsigned flags) {
    ENTER(cuGraphRetainUserObject);
    REQUIRE_VALUE(count && flags <= CU_GRAPH_USER_OBJECT_MOVE, "the count is 0, or the flags are unknown");
    struct graph *graph;
    struct user_object *object;
    TRY(find_graph(KIND_GRAPH, graph_handle, &graph));
    TRY(find_object(handle, flags ? count : 1, &object));
    struct share *share = malloc(sizeof *share);
    if (!share) return CUDA_ERROR_OUT_OF_MEMORY;
    *share = (struct share){graph->shares, object, count};
    graph->shares = share;
    object->held_by_graphs += count;
    if (!flags) object->references += count;
    return CUDA_SUCCESS;
}
