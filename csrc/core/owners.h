/* The owners of a pool's blocks: the streams and graphs whose work may touch them. */
#pragma once
#include "heap.h"
#include "timeline.h"

/* A stream as a caller names it. */
typedef struct {
    uintptr_t handle;
    int device;       /* -1: the caller has no stream, as when host memory is used without a context */
    bool any_stream;  /* the caller cannot tell: the work may be on any stream */
    bool owned;       /* the handle stays valid for as long as `stream_ref` is kept, or for ever if that is NULL */
    void *stream_ref; /* set to NULL if the pool takes it; it comes back from cp_pool_next_stream_ref */
} cp_stream;

typedef enum {
    CP_LEGACY_STREAM,
    CP_OWNED_STREAM,
    CP_BORROWED_STREAM, /* its handle is valid only during the call that supplied it */
    CP_GRAPH,           /* one stream's part in one capture, and then the graph that came of it */
    CP_GRAPH_GROUP,     /* the same for several graphs that share scratch memory */
} cp_owner_kind;

/* A miss walks all owners, so what it reads of each comes first, in two cache lines. */
typedef struct cp_owner {
    struct cp_owner *next, *next_in_bucket;
    cp_owner_kind kind;
    int device;
    uintptr_t handle;
    uint64_t id;        /* tells apart the streams or captures that have had this handle; or the group */
    size_t references;  /* by taken spans and running calls */
    uint64_t last_free; /* the tick */
    uint64_t reclaimed; /* no range on its free list was freed before this tick */
    uint64_t live_bytes, peak_bytes, pending_bytes; /* of the blocks whose first owner it is */
    atomic_int graphs;                              /* those that have not been destroyed */
    cp_free_list free_list;                         /* what it may reuse at once */
    uint64_t follows; /* the tick of the last fence that the stream was made to wait for */
    void *stream_ref;
    uint64_t capture_id;   /* of a graph's latest capture, */
    uintptr_t captured_on; /* and its stream */
    cp_timeline timeline;  /* in a host pool, the stream's own progress */
} cp_owner;

typedef struct {
    cp_owner *all, **buckets;
    size_t count, bucket_count;
    cp_owner *dropped; /* owners whose stream references are still to be handed back */
} cp_owners;

static inline bool cp_is_graph(const cp_owner *owner) { return owner->kind >= CP_GRAPH; }
static inline bool cp_is_live_graph(const cp_owner *owner) { return cp_is_graph(owner) && owner->graphs; }

static inline const cp_owner *cp_owner_of(const cp_free_list *list) {
    return (const cp_owner *)((uintptr_t)list - offsetof(cp_owner, free_list));
}

static inline size_t cp_bucket(const cp_owners *owners, uintptr_t handle, uint64_t id) {
    return (size_t)((handle + id) * 0x9E3779B97F4A7C15u >> 32) & (owners->bucket_count - 1);
}

static inline cp_owner *cp_owners_find_owned(const cp_owners *owners, uintptr_t handle) {
    cp_owner *owner = owners->count ? owners->buckets[cp_bucket(owners, handle, 0)] : NULL;
    while (owner && (owner->handle != handle || owner->kind != CP_OWNED_STREAM)) owner = owner->next_in_bucket;
    return owner;
}

/* Who is calling. A borrowed stream has no owner while it captures, because its id cannot be asked for then. */
typedef struct {
    cp_owner *stream, *graph;
    bool capturing;
} cp_caller;

/* Finds or makes the owners behind `stream`, and holds them until cp_caller_leave, which follows a failure too. */
cp_status cp_caller_identify(cp_owners *owners, cp_stream *stream, cp_caller *caller);
void cp_caller_leave(cp_caller *caller);
/* The owner for the capture that `handle` takes part in, or NULL if there is none. */
cp_status cp_owners_graph(cp_owners *owners, uintptr_t handle, int device, cp_owner **graph);
/* The latest such owner for a thread's own default stream, about which no other thread can ask the driver. */
cp_owner *cp_owners_per_thread_graph(const cp_owners *owners, int device, uint32_t thread);
/* CP_CAPTURING if an owned stream is capturing. With `recent_only`, it asks just the few that freed a block last. */
cp_status cp_owners_check_no_capture(const cp_owners *owners, bool recent_only);
/* Whether `stream` is the newest, and the one before it is idle. The program then makes a stream for each task, and
 * waits for one task before it begins the next. */
bool cp_owners_take_turns(const cp_owners *owners, const cp_owner *stream);

/* Forgets the owners that nothing refers to. With `lost`, the context is gone and so are their events. */
void cp_owners_sweep(cp_owners *owners, bool lost);
void *cp_owners_next_stream_ref(cp_owners *owners);
void cp_owners_destroy(cp_owners *owners);
