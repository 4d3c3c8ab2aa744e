/* Stream handles, the special streams, and host callbacks. */
#include "cost.h"
#include "work.h"

#include <pthread.h>

_Thread_local uint64_t sim_probing_since;

static _Thread_local struct stream *per_thread[MAX_CONTEXTS];
static pthread_key_t thread_exit;
static uint64_t syncs_forgotten;

/* The stream's work keeps running. */
static void abandon(struct stream *stream) {
    if (!stream) return;
    sim_leave_capture(stream);
    sim_drop_stream(stream);
}

static void abandon_per_thread_streams(void *unused) {
    (void)unused;
    LOCK_SCOPE;
    for (int slot = 0; slot < MAX_CONTEXTS; slot++) {
        abandon(per_thread[slot]);
        per_thread[slot] = NULL;
    }
}

__attribute__((constructor)) static void watch_threads(void) {
    pthread_key_create(&thread_exit, abandon_per_thread_streams);
}

static struct stream *per_thread_stream(CUcontext context) {
    struct stream **slot = &per_thread[context - sim_contexts];
    if (!*slot || (*slot)->context_id != context->id) {
        abandon(*slot);
        *slot = sim_new_stream(context, 0);
        pthread_setspecific(thread_exit, slot);
    }
    return *slot;
}

CUresult sim_find_stream(CUstream handle, struct stream **stream) {
    if ((uintptr_t)handle > (uintptr_t)CU_STREAM_PER_THREAD) {
        *stream = sim_object(KIND_STREAM, (uintptr_t)handle);
        REQUIRE(*stream, CUDA_ERROR_INVALID_HANDLE, "stream %p is destroyed, or never existed", (void *)handle);
        return CUDA_SUCCESS;
    }
    CUcontext context;
    TRY(sim_need_context(&context));
    *stream = handle == CU_STREAM_PER_THREAD ? per_thread_stream(context) : context->legacy;
    return *stream ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult sim_use_stream(CUstream handle, struct stream **stream) {
    TRY(sim_find_stream(handle, stream));
    return sim_is_legacy(*stream) ? sim_check_legacy_use((*stream)->context) : CUDA_SUCCESS;
}

CUresult sim_submit(struct stream *stream, const struct op *op) {
    if (!op || op->type != OP_TRANSFER || !op->transfer.probes) sim_probing_since = 0;
    if (stream->capture) return sim_capture_op(stream, op);
    TRY(sim_order(stream));
    return sim_append(stream, op);
}

static CUresult finish_stream(struct stream *stream) {
    if (sim_is_legacy(stream)) TRY(sim_order(stream));
    stream->synced = sim_new_id();
    sim_finish(stream, stream->queued);
    return CUDA_SUCCESS;
}

CUresult sim_wait_for_stream(struct stream *stream) {
    sim_stats.waits++;
    return finish_stream(stream);
}

int cusim_drain_stream(void *handle) {
    LOCK_SCOPE;
    bool special = (uintptr_t)handle <= (uintptr_t)CU_STREAM_PER_THREAD;
    if (special && !(sim_top_context() && sim_top_context()->id)) return CUDA_SUCCESS;
    if (!special && !sim_object(KIND_STREAM, (uintptr_t)handle)) return CUDA_ERROR_INVALID_HANDLE;
    struct stream *stream;
    TRY(sim_find_stream(handle, &stream));
    return (int)finish_stream(stream);
}

void sim_forget_syncs(void) { syncs_forgotten = sim_new_id(); }

static void destroy(uintptr_t handle) {
    abandon(sim_object(KIND_STREAM, handle));
    sim_close(KIND_STREAM, handle);
}

void sim_destroy_streams(CUcontext context) {
    for (uintptr_t handle = sim_next_open(KIND_STREAM, 0); handle; handle = sim_next_open(KIND_STREAM, handle))
        if (((struct stream *)sim_object(KIND_STREAM, handle))->context == context) destroy(handle);
}

static CUresult create(CUstream *handle, unsigned flags, int priority) {
    CUcontext context;
    TRY(sim_need_context(&context));
    REQUIRE_VALUE(flags <= CU_STREAM_NON_BLOCKING, "%#x has unknown flags", flags);
    struct stream *stream = sim_new_stream(context, flags);
    uintptr_t opened = sim_open(KIND_STREAM, stream);
    if (!opened) {
        sim_drop_stream(stream);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    stream->priority = priority;
    *handle = (CUstream)opened;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *handle, unsigned flags) {
    ENTER(cuStreamCreate);
    return create(handle, flags, 0);
}

CUresult cuStreamCreateWithPriority(CUstream *handle, unsigned flags, int priority) {
    ENTER(cuStreamCreateWithPriority);
    return create(handle, flags, priority);
}

CUresult cuStreamDestroy_v2(CUstream handle) {
    ENTER(cuStreamDestroy);
    REQUIRE(sim_object(KIND_STREAM, (uintptr_t)handle), CUDA_ERROR_INVALID_HANDLE,
            "stream %p is destroyed, or was never created", (void *)handle);
    destroy((uintptr_t)handle);
    sim_probing_since = 0; /* a probe has a stream of its own */
    return CUDA_SUCCESS;
}

CUresult cuStreamGetId(CUstream handle, unsigned long long *id) {
    ENTER(cuStreamGetId);
    struct stream *stream;
    TRY(sim_find_stream(handle, &stream));
    if (stream->capture)
        return sim_spoil(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the stream is capturing");
    *id = stream->id;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext *context) {
    ENTER(cuStreamGetCtx);
    struct stream *stream;
    TRY(sim_find_stream(handle, &stream));
    *context = stream->context;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetFlags(CUstream handle, unsigned *flags) {
    ENTER(cuStreamGetFlags);
    struct stream *stream;
    TRY(sim_find_stream(handle, &stream));
    *flags = stream->flags;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetPriority(CUstream handle, int *priority) {
    ENTER(cuStreamGetPriority);
    struct stream *stream;
    TRY(sim_find_stream(handle, &stream));
    *priority = stream->priority;
    return CUDA_SUCCESS;
}

static CUresult observe_stream(CUstream handle, struct stream **stream) {
    TRY(sim_use_stream(handle, stream));
    if ((*stream)->capture)
        return sim_spoil((*stream)->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the stream is capturing");
    return sim_check_unsafe();
}

/* The legacy stream answers for its own work alone, which is the least that a driver may do. */
CUresult cuStreamQuery(CUstream handle) {
    ENTER(cuStreamQuery);
    struct stream *stream;
    TRY(observe_stream(handle, &stream));
    sim_spend(COST_QUERY);
    if (stream->finished < stream->queued) return CUDA_ERROR_NOT_READY;
    if (sim_options.streams != CUSIM_BUSY) return CUDA_SUCCESS;
    /* A busy stream is idle for one query after each sync; then the program is taken to have given it more work. */
    uint64_t synced = stream->synced > stream->context->synced ? stream->synced : stream->context->synced;
    if (synced < stream->seen_idle || synced < syncs_forgotten) return CUDA_ERROR_NOT_READY;
    stream->seen_idle = sim_new_id();
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream handle) {
    ENTER(cuStreamSynchronize);
    struct stream *stream;
    TRY(observe_stream(handle, &stream));
    return sim_wait_for_stream(stream);
}

CUresult cuStreamAddCallback(CUstream handle, CUstreamCallback function, void *argument, unsigned flags) {
    ENTER(cuStreamAddCallback);
    REQUIRE_VALUE(function && flags == 0, "it needs a function, and flags of 0");
    struct stream *stream;
    TRY(sim_use_stream(handle, &stream));
    if (stream->capture)
        return sim_spoil(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the stream is capturing");
    return sim_submit(stream, &(struct op){.type = OP_CALLBACK, .callback = {NULL, function, handle, argument}});
}

CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void *argument) {
    ENTER(cuLaunchHostFunc);
    REQUIRE_VALUE(function, "the function is NULL");
    struct stream *stream;
    TRY(sim_use_stream(handle, &stream));
    return sim_submit(stream, &(struct op){.type = OP_CALLBACK, .callback = {function, NULL, handle, argument}});
}
