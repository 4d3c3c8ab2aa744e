#include "captures.h"

#include <pthread.h>
#include <stdlib.h>

atomic_int cp_open_captures;
static pthread_rwlock_t gate = PTHREAD_RWLOCK_INITIALIZER;
static cp_capture *captures;
static _Thread_local int holds;

const cp_capture *cp_captures_hold(void) {
    if (!holds++) pthread_rwlock_rdlock(&gate);
    return captures;
}

void cp_captures_let_go(void) {
    if (!--holds) pthread_rwlock_unlock(&gate);
}

/* The per-thread handle names a different stream in each thread. */
static bool is_on(const cp_capture *capture, uintptr_t stream) {
    return capture->stream == stream && (stream != CU_STREAM_PER_THREAD_HANDLE || capture->thread == cp_thread());
}

cp_status cp_capture_begin(uintptr_t stream, int device) {
    CP_TRY(cp_driver_start());
    cp_capture *capture = cp_new(sizeof *capture);
    if (!capture) return CP_NO_HOST_MEMORY;
    pthread_rwlock_wrlock(&gate);
    *capture = (cp_capture){.stream = stream, .device = device, .thread = cp_thread(), .next = captures};
    captures = capture;
    cp_open_captures++;
    pthread_rwlock_unlock(&gate);
    return CP_OK;
}

void cp_capture_end(uintptr_t stream) {
    if (!cp_device_count()) return; /* forked */
    pthread_rwlock_wrlock(&gate);
    cp_capture **link = &captures;
    while (*link && !is_on(*link, stream)) link = &(*link)->next;
    cp_capture *capture = *link;
    if (capture) {
        *link = capture->next;
        cp_open_captures--;
    }
    pthread_rwlock_unlock(&gate);
    free(capture);
}

void cp_capture_share(uintptr_t stream, uint64_t group) {
    pthread_rwlock_wrlock(&gate);
    for (cp_capture *capture = captures; capture; capture = capture->next)
        if (is_on(capture, stream)) capture->group = group;
    pthread_rwlock_unlock(&gate);
}

uint64_t cp_capture_group(uintptr_t stream) {
    uint64_t group = 0;
    for (const cp_capture *capture = cp_captures_hold(); capture; capture = capture->next)
        if (is_on(capture, stream)) group = capture->group;
    cp_captures_let_go();
    return group;
}

bool cp_capture_is_open(void) { return cp_open_captures != 0; }

bool cp_stream_is_plain(uintptr_t stream) {
    for (const cp_capture *capture = captures; capture; capture = capture->next)
        if (stream == CU_STREAM_LEGACY_HANDLE || is_on(capture, stream)) return false;
    int capturing;
    return !cp_cu.StreamIsCapturing(stream, &capturing) && !capturing;
}

cp_status cp_check_no_capture(void) {
    if (captures) return CP_CAPTURING;
    for (uintptr_t stream = CU_STREAM_LEGACY_HANDLE; stream <= CU_STREAM_PER_THREAD_HANDLE; stream++) {
        int capturing = 0, result = cp_cu.StreamIsCapturing(stream, &capturing);
        if (capturing || result == CU_CAPTURE_IMPLICIT) return CP_CAPTURING;
        CP_TRY(cp_driver_status("cuStreamIsCapturing", result));
    }
    return CP_OK;
}
