/* The streams and graphs that use a pool's memory, and how far each is known to have got.
 *
 * The pool's clock ticks at every free. A user's ranges are safe for anyone once `done` has reached their stamp. */
#ifndef CUPOOL_USERS_H
#define CUPOOL_USERS_H
#include "captures.h"
#include "heap.h"

/* A stream as a caller names it. */
typedef struct {
    uintptr_t handle;
    int device;   /* -1: the caller has no stream, as when host memory is used without a context */
    bool unseen;  /* the caller cannot tell: the work may be on any stream */
    bool lasting; /* the handle stays valid for as long as `keeper` is kept, or for ever if that is NULL */
    void *keeper; /* set to NULL if the pool takes it; it comes back from cp_pool_next_keeper */
} cp_stream;

typedef enum {
    CP_NOBODY,
    CP_LEGACY,
    CP_LASTING,
    CP_FLEETING, /* a stream whose handle is valid only during the call that supplied it */
    CP_GRAPH,    /* one stream's part in one capture, and then the graph that came of it */
} cp_user_kind;

/* An event that was recorded after every free up to `tick`. Unused while `tick` is 0. */
typedef struct {
    void *event;
    uint64_t tick;
} cp_mark;

typedef struct cp_user {
    cp_user_kind kind;
    int device;
    uintptr_t handle;
    uint64_t id;           /* tells apart the streams or captures that have had this handle */
    struct cp_user *chain; /* in its bucket */
    size_t blocks;         /* the taken spans and the running calls that name it */
    uint64_t freed, done;
    cp_shelf shelf;
    cp_mark marks[2]; /* the older one is left to complete, so that a stream that never idles still shows progress */
    void *keeper;
    bool blocking;
    uint64_t idled;   /* `done` when the shelf was last searched for ranges that are done */
    atomic_bool gone; /* the graph and its executables were destroyed */
    struct cp_user *next;
} cp_user;

typedef struct {
    cp_user *all, **buckets;
    size_t count, bucket_count;
    cp_user *dropped; /* users whose keepers are still to be handed back */
    uint64_t clock;
} cp_users;

static inline cp_user *cp_user_of(const cp_shelf *shelf) {
    return (cp_user *)((uintptr_t)shelf - offsetof(cp_user, shelf));
}

static inline size_t cp_bucket(const cp_users *users, uintptr_t handle, uint64_t id) {
    return (size_t)((handle + id) * 0x9E3779B97F4A7C15u >> 32) & (users->bucket_count - 1);
}

static inline cp_user *cp_users_lasting(const cp_users *users, uintptr_t handle) {
    cp_user *user = users->count ? users->buckets[cp_bucket(users, handle, 0)] : NULL;
    while (user && (user->handle != handle || user->kind != CP_LASTING)) user = user->chain;
    return user;
}

/* Who is calling. A fleeting stream has no user while it captures, because its id cannot be asked for. */
typedef struct {
    cp_user *stream, *graph;
    bool capturing;
} cp_caller;

/* Finds or makes the users behind `stream`, and holds them until cp_caller_leave, which follows a failure too. */
cp_status cp_caller_identify(cp_users *users, cp_stream *stream, cp_caller *caller);
void cp_caller_leave(cp_caller *caller);
/* The user for the capture that `handle` takes part in, or NULL if there is none. */
cp_status cp_users_graph(cp_users *users, uintptr_t handle, int device, cp_user **graph);
/* The latest such user for a thread's own default stream, about which no other thread can ask the driver. */
cp_user *cp_users_per_thread_graph(const cp_users *users, int device, uint32_t thread);

/* Records an event that covers the user's frees so far, unless the stream is capturing. Its handle must be valid. */
bool cp_user_mark(cp_users *users, cp_user *user);
/* Advances `done` without waiting. `supplied` says that a fleeting handle is valid now. */
void cp_user_poll(cp_users *users, cp_user *user, bool supplied);
/* Makes `waiter`, or the host if that is NULL, wait for the user's frees so far. */
bool cp_user_await(cp_users *users, cp_user *user, const cp_user *waiter);
/* CP_NOT_NOW if one of the streams is capturing. */
cp_status cp_users_allow_wait(const cp_users *users);

/* Forgets the users that nothing refers to. With `lost`, the context is gone and so are their events. */
void cp_users_sweep(cp_users *users, bool lost);
void *cp_users_next_keeper(cp_users *users);
void cp_users_destroy(cp_users *users);

#endif
