/* Events. One is a position in a stream's work, or in a capture. */
#include "cost.h"
#include "work.h"

#include <time.h>
#include <unistd.h>

static CUresult find_event(CUevent handle, struct event **event) {
    *event = sim_object(KIND_EVENT, (uintptr_t)handle);
    REQUIRE(*event, CUDA_ERROR_INVALID_HANDLE, "event %p is destroyed, or never existed", (void *)handle);
    return CUDA_SUCCESS;
}

static CUresult observe_event(CUevent handle, struct event **event) {
    TRY(find_event(handle, event));
    if ((*event)->capture_id)
        return sim_spoil(sim_find_capture((*event)->capture_id), CUDA_ERROR_CAPTURED_EVENT,
                         "the event was last recorded in a capture");
    return sim_check_unsafe();
}

static bool is_done(const struct event *event) {
    struct stream *stream = event->stream;
    if (!stream) return true;
    /* Nothing else makes a context's summary catch up with the streams that it waits for. */
    if (stream == stream->context->summary) return sim_has_finished(stream, event->number);
    return stream->finished >= event->number;
}

static void destroy(uintptr_t handle) {
    struct event *event = sim_object(KIND_EVENT, handle);
    sim_close(KIND_EVENT, handle);
    sim_drop_stream(event->stream);
    free(event);
}

void sim_destroy_events(CUcontext context) {
    for (uintptr_t handle = sim_next_open(KIND_EVENT, 0); handle; handle = sim_next_open(KIND_EVENT, handle))
        if (((struct event *)sim_object(KIND_EVENT, handle))->context == context) destroy(handle);
}

CUresult cuEventCreate(CUevent *handle, unsigned flags) {
    ENTER(cuEventCreate);
    CUcontext context;
    TRY(sim_need_context(&context));
    REQUIRE_VALUE(flags < 8, "%#x has unknown flags", flags);
    struct event *event = malloc(sizeof *event);
    uintptr_t opened = sim_open(KIND_EVENT, event);
    if (!opened) {
        free(event);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    *event = (struct event){.context = context, .flags = flags};
    *handle = (CUevent)opened;
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy_v2(CUevent handle) {
    ENTER(cuEventDestroy);
    struct event *event;
    TRY(find_event(handle, &event));
    destroy((uintptr_t)handle);
    return CUDA_SUCCESS;
}

/* The handle names the event, but opening it is not simulated. */
CUresult cuIpcGetEventHandle(CUipcEventHandle *shared, CUevent handle) {
    ENTER(cuIpcGetEventHandle);
    struct event *event;
    TRY(find_event(handle, &event));
    REQUIRE_VALUE(event->flags & CU_EVENT_INTERPROCESS && event->flags & CU_EVENT_DISABLE_TIMING,
                  "the event needs the flags INTERPROCESS and DISABLE_TIMING");
    uint64_t identity[] = {(uint64_t)getpid(), (uintptr_t)handle};
    memset(shared, 0, sizeof *shared);
    memcpy(shared, identity, sizeof identity);
    return CUDA_SUCCESS;
}

static void record(struct event *event, struct stream *stream) {
    stream->references++;
    sim_drop_stream(event->stream);
    event->stream = stream;
    event->number = stream->queued;
    event->capture_id = event->fresh_since = 0;
    struct timespec now;
    if (!(event->flags & CU_EVENT_DISABLE_TIMING) && !clock_gettime(CLOCK_MONOTONIC, &now))
        event->nanoseconds = (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
    sim_spend(COST_EVENT_RECORD);
}

CUresult cuEventRecord(CUevent handle, CUstream stream_handle) {
    ENTER(cuEventRecord);
    struct event *event;
    struct stream *stream;
    TRY(find_event(handle, &event));
    TRY(sim_use_stream(stream_handle, &stream));
    REQUIRE(event->context == stream->context, CUDA_ERROR_INVALID_HANDLE,
            "the event and the stream belong to different contexts");
    if (stream->capture) return sim_capture_record(stream, event);
    TRY(sim_options.streams == CUSIM_BUSY ? sim_submit(stream, NULL) : sim_order(stream));
    record(event, stream);
    return CUDA_SUCCESS;
}

CUresult cuCtxRecordEvent(CUcontext context, CUevent handle) {
    ENTER(cuCtxRecordEvent);
    struct event *event;
    TRY(sim_find_context(&context));
    TRY(find_event(handle, &event));
    REQUIRE(event->context == context, CUDA_ERROR_INVALID_HANDLE, "the event belongs to another context");
    TRY(sim_check_not_capturing(context));
    TRY(sim_summarise(context));
    record(event, context->summary);
    if (sim_options.fresh_fences == CUSIM_FENCES_PENDING) event->fresh_since = sim_new_id();
    return CUDA_SUCCESS;
}

static CUresult queue_wait(struct stream *stream, struct event *event) {
    event->fresh_since = 0; /* once the waiting stream has finished, no query may find the event pending */
    return event->stream ? sim_queue_wait(stream, event->stream, event->number) : CUDA_SUCCESS;
}

CUresult cuCtxWaitEvent(CUcontext context, CUevent handle) {
    ENTER(cuCtxWaitEvent);
    struct event *event;
    TRY(sim_find_context(&context));
    TRY(find_event(handle, &event));
    struct capture *capture = sim_find_capture(event->capture_id);
    if (capture) return sim_spoil(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the event is part of a capture");
    TRY(sim_check_not_capturing(context));
    REQUIRE_VALUE(!event->capture_id, "the event belongs to a capture that has ended");
    return queue_wait(context->gate, event);
}

CUresult cuEventQuery(CUevent handle) {
    ENTER(cuEventQuery);
    struct event *event;
    TRY(observe_event(handle, &event));
    sim_spend(COST_QUERY);
    bool is_fresh = event->fresh_since > event->context->synced;
    event->fresh_since = 0;
    return !is_fresh && is_done(event) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent handle) {
    ENTER(cuEventSynchronize);
    struct event *event;
    TRY(observe_event(handle, &event));
    sim_stats.waits++;
    event->fresh_since = 0;
    if (event->stream) sim_finish(event->stream, event->number);
    return CUDA_SUCCESS;
}

/* Work takes no time, so this is the host's time between the two records. */
CUresult cuEventElapsedTime_v2(float *milliseconds, CUevent start_handle, CUevent end_handle) {
    ENTER(cuEventElapsedTime);
    struct event *start, *end;
    TRY(observe_event(start_handle, &start));
    TRY(observe_event(end_handle, &end));
    REQUIRE(start->nanoseconds && end->nanoseconds, CUDA_ERROR_INVALID_HANDLE,
            "an event was never recorded, or has timing disabled");
    if (!is_done(start) || !is_done(end)) return CUDA_ERROR_NOT_READY;
    *milliseconds = (float)(int64_t)(end->nanoseconds - start->nanoseconds) / 1e6f;
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream_handle, CUevent handle, unsigned flags) {
    ENTER(cuStreamWaitEvent);
    if (flags) return sim_unsupported("cuStreamWaitEvent with flags");
    struct event *event;
    struct stream *stream;
    TRY(find_event(handle, &event));
    TRY(sim_use_stream(stream_handle, &stream));
    if (stream->capture || event->capture_id) return sim_capture_wait(stream, event);
    return queue_wait(stream, event);
}
