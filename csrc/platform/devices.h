/* Which devices and contexts may have work that touches a pool's memory, and waiting for them. */
#pragma once
#include "captures.h"

/* The device whose primary context is current; -1 if that is no context, or one that cupool has not retained. */
int cp_primary_device(void);
/* Before an allocation. A thread with no context gets device 0's, as it would from the CUDA runtime. A context that
 * is not primary is remembered, so that waits cover it. */
cp_status cp_adopt_context(int device);
/* Whether such a context is alive. An event on the primary context does not cover its work. */
bool cp_has_extra_context(int device);

/* The calling thread is now the one that allocates on `device`. */
void cp_note_allocating_thread(int device);
/* The active devices, but for those that another thread drives and that thread has never allocated on `device`.
 * A program with one thread for each GPU can hang if one thread waits for another's GPU, as in an NCCL collective. */
cp_status cp_find_devices_in_use(int device, uint64_t *devices);

/* Blocks until those devices are idle. CP_CAPTURING if that would spoil a capture. */
cp_status cp_wait_for(uint64_t devices);
/* Gives each device a second to finish what is queued on it now. That covers a copy, and cannot hang. */
void cp_wait_briefly_for(uint64_t devices);
