/* One record for each CUDA stream that a pool knows of. The record does not keep the stream alive, and a new stream
 * that is given a destroyed one's handle gets a new record.
 *
 * A stream is *lasting* if its destruction will be announced, so that its handle may be used at any time until then.
 * Any other is *borrowed*: its handle may be used only during a call that names it. */
#pragma once
#include "markers.h"
#include "tree.h"

/* A stream as a caller names it. */
typedef struct {
    uintptr_t handle;
    int device; /* -1: there is no stream, as when host memory is used without a context */
    bool lasting;
    bool any_stream;     /* the caller cannot tell: the work may be on any stream */
    uint64_t context_id; /* 0 in a primary context */
} cp_stream_name;

typedef struct {
    cp_node node; /* its key is that of cp_stream_key */
    uintptr_t handle;
    int device;
    uint32_t thread;     /* whose default stream it is, or 0 */
    uint64_t serial;     /* rises from one record to the next */
    uint64_t driver_id;  /* of a borrowed stream, or 0 if it has not been asked for */
    uint64_t context_id; /* of the device's primary context, when the record was made */
    bool blocking;       /* it and the legacy stream wait for each other */
    bool foreign;        /* it is in a context that is not primary, which cupool can never enter */
    atomic_bool lasting, destroyed;
    int references;

    /* A *mark* is a point in the stream's work. The lock guards these, and any use of the handle for them. */
    pthread_mutex_t lock;
    atomic_uint_least64_t marks; /* how many have been tried */
    bool marked;                 /* the latest try worked, */
    cp_marker *marker;           /* and this is its marker, or NULL if the stream was idle */
    atomic_bool mark_wanted;     /* at the next call that names the stream */
    int pauses;                  /* while above 0, no work can be queued, so the latest mark covers all of it */
} cp_stream;

/* Handles up to 2 mean another stream in each context, and 2 in each thread too. No real handle has the top bit. A new
 * thread can get an ended one's key, just as a new stream can get a destroyed one's handle. */
static inline uint64_t cp_stream_key(const cp_stream_name *name) {
    if (name->handle > CU_STREAM_PER_THREAD_HANDLE) return name->handle;
    uint64_t thread = name->handle == CU_STREAM_PER_THREAD_HANDLE ? (uintptr_t)pthread_self() >> 8 : 0;
    uint64_t context = name->context_id ? CP_MAX_DEVICES + name->context_id : (uint64_t)name->device;
    return (uint64_t)1 << 63 | (context << 40 ^ thread);
}

static inline bool cp_is_other_threads(const cp_stream *stream) {
    return stream->thread && stream->thread != cp_thread();
}

/* Gives a reference to the record. With `ask`, the driver is asked what it knows. Without, the record of a borrowed
 * stream may be that of an earlier one with the same handle. */
cp_status cp_stream_find(const cp_stream_name *name, bool ask, cp_stream **stream);
/* These two accept NULL, and make no CUDA call. */
cp_stream *cp_stream_share(cp_stream *stream);
void cp_stream_drop(cp_stream *stream);
/* A reference to the record with that key, or NULL. */
cp_stream *cp_stream_at(uint64_t key);
/* Calls `visit` for each stream that is not known to be destroyed, with no lock held, until one call fails. */
cp_status cp_streams_visit(cp_status (*visit)(cp_stream *, void *context), void *context);

/* Whether the stream is capturing, or is the legacy one and barred by a capture. If the driver fails, it counts as
 * such. Its handle must be valid, and its context current. */
bool cp_is_capturing(uintptr_t handle);
/* The same for a lasting stream at any time. */
bool cp_stream_is_capturing(cp_stream *stream);

/* Gives a marker for the work that the stream had when its `marks` were `since`, or NULL if that has finished. False if
 * none can be had now. `named` says that the running call names the stream. It waits for nothing. */
bool cp_stream_cover(cp_stream *stream, uint64_t since, bool named, cp_marker **marker);
/* Makes the stream, which the running call names, wait for the marker. */
cp_status cp_stream_follow(cp_stream *stream, const cp_marker *marker);

/* Between these, the stream can be given no work, because of a capture. */
void cp_stream_pause(cp_stream *stream);
void cp_stream_resume(cp_stream *stream);
/* The stream is about to be destroyed. Its work goes on, so it gets a last mark if this thread may call CUDA. */
void cp_stream_close(cp_stream *stream);
