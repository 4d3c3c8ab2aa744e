/* A marker is a CUDA event that has been recorded: it completes after the work that was queued before it. Several
 * blocks can share one. If its context is reset, it counts as complete. */
#pragma once
#include "driver.h"

enum { CP_ALL_STREAMS = 0 };

typedef struct cp_marker cp_marker;

/* Records one on a stream, or on CP_ALL_STREAMS of the device, which needs CUDA 12.5 and spoils any open capture. The
 * device's context must be current. */
cp_status cp_marker_record(int device, uintptr_t stream, cp_marker **marker);
/* These two accept NULL, and make no CUDA call. */
cp_marker *cp_marker_share(cp_marker *marker);
void cp_marker_drop(cp_marker *marker);

/* A query that fails shows no progress, which is always safe. */
bool cp_marker_is_complete(const cp_marker *marker);
/* Blocks until it is complete. */
cp_status cp_marker_wait(const cp_marker *marker);
/* Makes the later work of `stream`, in the current context, wait for it. The host does not wait. */
cp_status cp_marker_precede(const cp_marker *marker, uintptr_t stream);

/* Destroys the events of the dropped markers, which are kept for reuse. False if the driver would not. */
bool cp_markers_clear(void);
