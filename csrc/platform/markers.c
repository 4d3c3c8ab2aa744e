#include "markers.h"

#include <stdlib.h>

struct cp_marker {
    void *event; /* NULL until it has been created */
    int device;
    uint64_t context_id;
    atomic_int references;
    cp_marker *next_spare;
};

static pthread_mutex_t spares_lock = PTHREAD_MUTEX_INITIALIZER;
static cp_marker *spares[CP_MAX_DEVICES];

cp_marker *cp_marker_share(cp_marker *marker) {
    if (marker) marker->references++;
    return marker;
}

void cp_marker_drop(cp_marker *marker) {
    if (!marker || --marker->references) return;
    CP_LOCK(&spares_lock);
    marker->next_spare = spares[marker->device];
    spares[marker->device] = marker;
}

static cp_marker *take_spare(int device) {
    CP_LOCK(&spares_lock);
    cp_marker *marker = spares[device];
    if (marker) spares[device] = marker->next_spare;
    return cp_marker_share(marker);
}

static cp_status record(cp_marker *marker, uintptr_t stream) {
    uint64_t context_id;
    CP_TRY(cp_context_id(marker->device, &context_id));
    if (!marker->event || marker->context_id != context_id) {
        void *event;
        CP_TRY(CU(EventCreate, &event, CU_EVENT_NO_TIMING));
        marker->event = event;
        marker->context_id = context_id;
    }
    if (stream != CP_ALL_STREAMS) return CU(EventRecord, marker->event, stream);
    return CU(CtxRecordEvent, cp_primary_context(marker->device), marker->event);
}

cp_status cp_marker_record(int device, uintptr_t stream, cp_marker **result) {
    cp_marker *marker = take_spare(device);
    if (!marker) {
        marker = cp_new(sizeof *marker);
        if (!marker) return CP_NO_HOST_MEMORY;
        marker->device = device;
        marker->references = 1;
    }
    cp_status status = record(marker, stream);
    if (status)
        cp_marker_drop(marker);
    else
        *result = marker;
    return status;
}

/* Calls `function` on the event, unless that went with its context. */
static cp_status call_on_event(const cp_marker *marker, const char *name, int (*function)(void *)) {
    uint64_t context_id;
    CP_TRY(cp_context_id(marker->device, &context_id));
    if (context_id != marker->context_id) return CP_OK;
    CP_ENTER(marker->device);
    int result = function(marker->event);
    /* This is the usual answer to a query, so it gets no message. */
    return result == CU_NOT_READY ? CP_DRIVER_ERROR : cp_driver_status(name, result);
}

bool cp_marker_is_complete(const cp_marker *marker) {
    return call_on_event(marker, "cuEventQuery", cp_cu.EventQuery) == CP_OK;
}

cp_status cp_marker_wait(const cp_marker *marker) {
    return call_on_event(marker, "cuEventSynchronize", cp_cu.EventSynchronize);
}

cp_status cp_marker_precede(const cp_marker *marker, uintptr_t stream) {
    uint64_t context_id;
    CP_TRY(cp_context_id(marker->device, &context_id));
    return context_id == marker->context_id ? CU(StreamWaitEvent, stream, marker->event, 0) : CP_OK;
}

bool cp_markers_clear(void) {
    for (int device = 0; device < cp_device_count(); device++) {
        for (cp_marker *marker = take_spare(device); marker; marker = take_spare(device)) {
            if (marker->event && call_on_event(marker, "cuEventDestroy", cp_cu.EventDestroy)) {
                cp_marker_drop(marker);
                return false;
            }
            free(marker);
        }
    }
    return true;
}
