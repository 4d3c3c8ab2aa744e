/* Which devices may have work that touches a pool's memory, and how to know that it has finished. */
#pragma once
#include "captures.h"

/* The device whose primary context is current; -1 if that is no context, or one that cupool has not retained. */
int cp_primary_device(void);
/* Before an allocation. A thread with no context gets device 0's, as it would from the CUDA runtime. `foreign_id` is
 * the id of the current context if that is on the device and not primary, and otherwise 0. */
cp_status cp_adopt_context(int device, uint64_t *foreign_id);
/* The calling thread allocates on `device`. */
void cp_note_thread(int device);

/* The devices to wait for before memory of `device`, or -1 for the host, is released. That is every active one, except
 * those that another thread allocates on, that have no peer access to `device`, and that are not among the memory's
 * known `users`. cudaFree does not wait for these either, and their work may be a collective that waits for this
 * thread. */
cp_status cp_find_devices_to_await(int device, uint64_t users, uint64_t *devices);
/* Blocks until those devices are idle. CP_CAPTURING if that would spoil a capture. */
cp_status cp_wait_for(uint64_t devices);
/* Waits for each stream that is known and can be asked, and then as cudaFree does, which is how CuPy's pool covers the
 * others. That spoils no capture. */
cp_status cp_wait_beside_capture(int device);

/* A fence completes after all the work that every active device had when it was recorded. */
typedef struct {
    uint64_t devices; /* 0 if it is not recorded */
    cp_marker *markers[CP_MAX_DEVICES];
} cp_fence;

/* It fails during a capture, and before CUDA 12.5. Then the fence stays as it was. */
cp_status cp_fence_record(cp_fence *fence);
bool cp_fence_is_complete(const cp_fence *fence);
/* Blocks until it is complete, which a capture allows. */
cp_status cp_fence_wait(const cp_fence *fence);
cp_fence cp_fence_share(const cp_fence *fence);
void cp_fence_drop(cp_fence *fence);
