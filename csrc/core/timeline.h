/* How far the GPU has got, in ticks. A pool's tick rises at every free.
 *
 * A fence is an event that was recorded after every free up to its tick. Once it completes, no work that was queued
 * before those frees is left. */
#pragma once
#include "../platform/captures.h"

enum { CP_FENCES = 8, CP_ALL_STREAMS = 0 };

typedef struct {
    uint64_t tick;
    uint64_t devices; /* those whose event was recorded */
    void *events[CP_MAX_DEVICES];
} cp_fence;

/* done < fences[0].tick < ... < fences[count - 1].tick. The later entries keep their events for reuse. */
typedef struct {
    uint64_t done;
    int count;
    cp_fence fences[CP_FENCES];
} cp_timeline;

/* The last tick that a fence covers, or that is done. */
static inline uint64_t cp_timeline_covered(const cp_timeline *timeline) {
    return timeline->count ? timeline->fences[timeline->count - 1].tick : timeline->done;
}

/* Adds a fence on one stream, or on CP_ALL_STREAMS of each device. CP_CAPTURING if that would spoil a capture, and
 * CP_UNSUPPORTED for all streams before CUDA 12.5. */
cp_status cp_timeline_record(cp_timeline *timeline, uint64_t tick, uint64_t devices, uintptr_t stream);
/* Advances `done` past the fences that have completed. It never waits. */
void cp_timeline_poll(cp_timeline *timeline);
void cp_timeline_advance(cp_timeline *timeline, uint64_t tick);
/* Destroys the events. False if the driver would not. */
bool cp_timeline_clear(cp_timeline *timeline);

/* Makes the stream's later work wait for the fence. The host does not wait. */
cp_status cp_fence_precede(const cp_fence *fence, uintptr_t stream, int device);
/* Blocks until the fence has completed. */
cp_status cp_fence_wait(const cp_fence *fence);
