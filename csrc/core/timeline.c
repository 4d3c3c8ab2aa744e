#include "timeline.h"

#include <string.h>

/* Moves a fence behind the others, where its events are used again. */
static void retire(cp_timeline *timeline, int index) {
    cp_fence *fences = timeline->fences, retired = fences[index];
    timeline->count--;
    memmove(&fences[index], &fences[index + 1], (size_t)(timeline->count - index) * sizeof *fences);
    fences[timeline->count] = retired;
}

static cp_status record_event(void **event, int device, uintptr_t stream) {
    if (stream == CP_ALL_STREAMS) CP_TRY(cp_check_no_capture());
    if (stream != CP_ALL_STREAMS && !cp_stream_is_plain(stream)) return CP_CAPTURING;
    if (!*event) {
        void *created;
        CP_TRY(CU(EventCreate, &created, CU_EVENT_NO_TIMING));
        *event = created;
    }
    if (stream != CP_ALL_STREAMS) return CU(EventRecord, *event, stream);
    int result = cp_cu.CtxRecordEvent(cp_primary_context(device), *event);
    return result == CU_UNSUPPORTED ? CP_UNSUPPORTED : cp_driver_status("cuCtxRecordEvent", result);
}

cp_status cp_timeline_record(cp_timeline *timeline, uint64_t tick, uint64_t devices, uintptr_t stream) {
    if (tick <= cp_timeline_covered(timeline)) return CP_OK;
    /* The oldest fence stays, so that a GPU that is always far behind still shows progress. */
    if (timeline->count == CP_FENCES) retire(timeline, 1);
    cp_fence *fence = &timeline->fences[timeline->count];
    cp_status status = CP_OK;
    cp_captures_hold();
    CP_FOR_EACH_DEVICE (device, devices) {
        cp_scope scope;
        status = cp_enter(&scope, device);
        if (!status) status = record_event(&fence->events[device], device, stream);
        cp_leave(&scope);
        if (status) break;
    }
    cp_captures_let_go();
    if (status) return status;
    fence->tick = tick;
    fence->devices = devices;
    timeline->count++;
    return CP_OK;
}

/* Calls `function` on each of the fence's events, in its own context, until one call fails. */
static cp_status for_each_event(const cp_fence *fence, const char *name, int (*function)(void *)) {
    CP_FOR_EACH_DEVICE (device, fence->devices) {
        cp_scope scope;
        cp_status status = cp_enter(&scope, device);
        int result = status ? 0 : function(fence->events[device]);
        cp_leave(&scope);
        CP_TRY(status);
        if (result == CU_NOT_READY) return CP_DRIVER_ERROR; /* the usual answer to a query, so it gets no message */
        CP_TRY(cp_driver_status(name, result));
    }
    return CP_OK;
}

void cp_timeline_advance(cp_timeline *timeline, uint64_t tick) {
    timeline->done = CP_MAX(timeline->done, tick);
    while (timeline->count && timeline->fences[0].tick <= timeline->done) retire(timeline, 0);
}

/* A query that fails shows no progress, which is always safe. */
void cp_timeline_poll(cp_timeline *timeline) {
    while (timeline->count && for_each_event(&timeline->fences[0], "cuEventQuery", cp_cu.EventQuery) == CP_OK)
        cp_timeline_advance(timeline, timeline->fences[0].tick);
}

cp_status cp_fence_wait(const cp_fence *fence) {
    return for_each_event(fence, "cuEventSynchronize", cp_cu.EventSynchronize);
}

cp_status cp_fence_precede(const cp_fence *fence, uintptr_t stream, int device) {
    cp_scope scope;
    cp_captures_hold();
    cp_status status = cp_enter(&scope, device);
    if (!status && !cp_stream_is_plain(stream)) status = CP_CAPTURING;
    CP_FOR_EACH_DEVICE (each, fence->devices)
        if (!status) status = CU(StreamWaitEvent, stream, fence->events[each], 0);
    cp_leave(&scope);
    cp_captures_let_go();
    return status;
}

bool cp_timeline_clear(cp_timeline *timeline) {
    bool cleared = true;
    timeline->count = 0;
    for (cp_fence *fence = timeline->fences; fence < timeline->fences + CP_FENCES; fence++) {
        for (int device = 0; device < cp_device_count(); device++) {
            if (!fence->events[device]) continue;
            cp_scope scope;
            if (!cp_enter(&scope, device) && !cp_cu.EventDestroy(fence->events[device])) fence->events[device] = NULL;
            cp_leave(&scope);
            cleared = cleared && !fence->events[device];
        }
    }
    return cleared;
}
