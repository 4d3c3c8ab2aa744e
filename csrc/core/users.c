#include "users.h"

#include <stdlib.h>

/* The table */

static cp_user **bucket_of(const cp_users *users, const cp_user *user) {
    return &users->buckets[cp_bucket(users, user->handle, user->id)];
}

static void chain(cp_users *users, cp_user *user) {
    user->chain = *bucket_of(users, user);
    *bucket_of(users, user) = user;
}

static void unchain(cp_users *users, cp_user *user) {
    cp_user **link = bucket_of(users, user);
    while (*link != user) link = &(*link)->chain;
    *link = user->chain;
}

static cp_user *find(const cp_users *users, cp_user_kind kind, int device, uintptr_t handle, uint64_t id) {
    cp_user *user = users->count ? users->buckets[cp_bucket(users, handle, id)] : NULL;
    while (user && (user->kind != kind || user->device != device || user->handle != handle || user->id != id))
        user = user->chain;
    return user;
}

static cp_user *add(cp_users *users, cp_user_kind kind, int device, uintptr_t handle, uint64_t id) {
    if (2 * users->count >= users->bucket_count) {
        size_t count = CP_MAX(16, 2 * users->bucket_count);
        cp_user **buckets = cp_new(count * sizeof *buckets);
        if (!buckets) return NULL;
        free(users->buckets);
        users->buckets = buckets;
        users->bucket_count = count;
        for (cp_user *user = users->all; user; user = user->next) chain(users, user);
    }
    cp_user *user = cp_new(sizeof *user);
    if (!user) return NULL;
    user->kind = kind;
    user->device = device;
    user->handle = handle;
    user->id = id;
    user->next = users->all;
    users->all = user;
    users->count++;
    chain(users, user);
    return user;
}

/* Who is calling */

/* Runs on a driver thread. */
static void graph_destroyed(void *user) { ((cp_user *)user)->gone = true; }

static cp_status attach(cp_users *users, cp_user *user, void *graph) {
    void *object;
    cp_status status = CU(UserObjectCreate, &object, user, graph_destroyed, 1, CU_USER_OBJECT_NO_SYNC);
    if (status)
        user->gone = true;
    else if ((status = CU(GraphRetainUserObject, graph, object, 1, CU_USER_OBJECT_MOVE)))
        if (cp_cu.UserObjectRelease(object, 1)) user->gone = true; /* no callback will come */
    if (status) { /* it stays until the callback has run, where no look-up finds it */
        unchain(users, user);
        user->handle = 0;
        chain(users, user);
    }
    return status;
}

static uintptr_t per_thread_name(uint32_t thread) { return CU_STREAM_PER_THREAD_HANDLE | (uintptr_t)thread << 2; }

cp_user *cp_users_per_thread_graph(const cp_users *users, int device, uint32_t thread) {
    cp_user *user = users->all; /* the newest comes first */
    while (user && (user->kind != CP_GRAPH || user->device != device || user->handle != per_thread_name(thread)))
        user = user->next;
    return user;
}

cp_status cp_users_graph(cp_users *users, uintptr_t handle, int device, cp_user **user) {
    int capturing = 0;
    uint64_t id;
    void *graph;
    cp_scope scope;
    *user = NULL;
    cp_status status = cp_enter(&scope, device);
    if (!status) status = CU(StreamGetCaptureInfo, handle, &capturing, &id, &graph, NULL, NULL);
    if (!status && capturing == CU_CAPTURE_ACTIVE) {
        if (handle == CU_STREAM_PER_THREAD_HANDLE) handle = per_thread_name(cp_thread());
        cp_user *found = find(users, CP_GRAPH, device, handle, id);
        if (!found) {
            found = add(users, CP_GRAPH, device, handle, id);
            status = found ? attach(users, found, graph) : CP_NO_HOST_MEMORY;
        }
        if (!status) *user = found;
    }
    cp_leave(&scope);
    return status;
}

static cp_status identify(cp_users *users, cp_stream *stream, cp_caller *caller) {
    uintptr_t handle = CP_MAX(stream->handle, (uintptr_t)CU_STREAM_LEGACY_HANDLE);
    cp_user_kind kind = CP_LEGACY;
    uint64_t id = 0;
    if (handle != CU_STREAM_LEGACY_HANDLE) {
        int capturing;
        CP_TRY(CU(StreamIsCapturing, handle, &capturing));
        caller->capturing = capturing;
        if (capturing) CP_TRY(cp_users_graph(users, handle, stream->device, &caller->graph));
        if ((caller->stream = cp_users_lasting(users, handle))) return CP_OK;
        kind = stream->lasting && handle != CU_STREAM_PER_THREAD_HANDLE ? CP_LASTING : CP_FLEETING;
        if (handle == CU_STREAM_PER_THREAD_HANDLE)
            id = cp_thread();
        else if (kind == CP_FLEETING && capturing)
            return CP_OK;
        else if (kind == CP_FLEETING)
            CP_TRY(CU(StreamGetId, handle, &id));
    }
    if ((caller->stream = find(users, kind, stream->device, handle, id))) return CP_OK;
    if (!(caller->stream = add(users, kind, stream->device, handle, id))) return CP_NO_HOST_MEMORY;
    if (kind == CP_LASTING) {
        caller->stream->keeper = stream->keeper;
        stream->keeper = NULL;
    }
    unsigned flags;
    if (kind != CP_LEGACY && !caller->capturing && !cp_cu.StreamGetFlags(handle, &flags))
        caller->stream->blocking = !(flags & CU_STREAM_NON_BLOCKING_FLAG);
    return CP_OK;
}

cp_status cp_caller_identify(cp_users *users, cp_stream *stream, cp_caller *caller) {
    *caller = (cp_caller){0};
    if (stream->unseen || stream->device < 0) return CP_OK;
    cp_scope scope;
    cp_status status = cp_enter(&scope, stream->handle > CU_STREAM_LEGACY_HANDLE ? stream->device : -1);
    if (!status) status = identify(users, stream, caller);
    cp_leave(&scope);
    if (caller->stream) caller->stream->blocks++;
    if (caller->graph) caller->graph->blocks++;
    return status;
}

void cp_caller_leave(cp_caller *caller) {
    if (caller->stream) caller->stream->blocks--;
    if (caller->graph) caller->graph->blocks--;
}

/* Progress. A driver call that fails here shows no progress, which is always safe. */

static cp_mark *latest_mark(cp_user *user) { return &user->marks[user->marks[1].tick > user->marks[0].tick]; }

static bool record(cp_users *users, cp_user *user) {
    cp_mark *mark = !user->marks[0].tick ? &user->marks[0] : !user->marks[1].tick ? &user->marks[1] : latest_mark(user);
    void *event = mark->event;
    if (!event && cp_cu.EventCreate(&event, CU_EVENT_NO_TIMING)) return false;
    mark->event = event;
    if (cp_cu.EventRecord(event, user->handle)) return false;
    mark->tick = users->clock;
    return true;
}

bool cp_user_mark(cp_users *users, cp_user *user) {
    if (latest_mark(user)->tick >= user->freed) return true;
    cp_scope scope;
    cp_captures_hold();
    bool marked = !cp_enter(&scope, user->device) && cp_stream_is_plain(user->handle) && record(users, user);
    cp_leave(&scope);
    cp_captures_let_go();
    return marked;
}

static void advance(cp_user *user, uint64_t tick) {
    user->done = CP_MAX(user->done, tick);
    for (int i = 0; i < 2; i++)
        if (user->marks[i].tick <= user->done) user->marks[i].tick = 0;
}

/* An event on a blocking stream follows the legacy stream's earlier work. That is the only progress to be seen on the
 * legacy stream while a blocking one keeps it from looking idle. */
static void pass(cp_users *users, cp_user *user, uint64_t tick) {
    cp_user *legacy = user->blocking ? find(users, CP_LEGACY, user->device, CU_STREAM_LEGACY_HANDLE, 0) : NULL;
    if (legacy) advance(legacy, tick);
    advance(user, tick);
}

void cp_user_poll(cp_users *users, cp_user *user, bool supplied) {
    if (user->kind == CP_GRAPH && user->gone) user->done = UINT64_MAX;
    if (user->kind == CP_GRAPH || user->freed <= user->done) return;
    cp_scope scope;
    cp_captures_hold();
    if (!cp_enter(&scope, user->device)) {
        for (cp_mark *mark = user->marks; mark < user->marks + 2; mark++)
            if (mark->tick && !cp_cu.EventQuery(mark->event)) pass(users, user, mark->tick);
        if (user->freed > user->done && (supplied || user->kind != CP_FLEETING) && cp_stream_is_plain(user->handle)) {
            if (!cp_cu.StreamQuery(user->handle)) advance(user, users->clock);
            /* An event on the legacy stream would be a barrier across all blocking streams. */
            else if (user->kind != CP_LEGACY && latest_mark(user)->tick < user->freed)
                record(users, user);
        }
    }
    cp_leave(&scope);
    cp_captures_let_go();
}

bool cp_user_await(cp_users *users, cp_user *user, const cp_user *waiter) {
    if (user->kind != CP_FLEETING) cp_user_mark(users, user);
    cp_mark *mark = latest_mark(user);
    if (mark->tick < user->freed) return false;
    cp_scope scope;
    cp_captures_hold();
    bool ordered = !cp_enter(&scope, waiter ? waiter->device : user->device);
    if (waiter)
        ordered =
            ordered && cp_stream_is_plain(waiter->handle) && !cp_cu.StreamWaitEvent(waiter->handle, mark->event, 0);
    else if ((ordered = ordered && !cp_cu.EventSynchronize(mark->event)))
        advance(user, mark->tick);
    cp_leave(&scope);
    cp_captures_let_go();
    return ordered;
}

cp_status cp_users_allow_wait(const cp_users *users) {
    for (const cp_user *user = users->all; user; user = user->next) {
        int capturing = 0;
        if (user->kind == CP_LASTING) CP_TRY(CU(StreamIsCapturing, user->handle, &capturing));
        if (capturing) return CP_NOT_NOW;
    }
    return CP_OK;
}

/* Forgetting */

static bool destroy_events(cp_user *user) {
    if (!user->marks[0].event && !user->marks[1].event) return true;
    cp_scope scope;
    if (!cp_enter(&scope, user->device))
        for (cp_mark *mark = user->marks; mark < user->marks + 2; mark++)
            if (mark->event && !cp_cu.EventDestroy(mark->event)) *mark = (cp_mark){0};
    cp_leave(&scope);
    return !user->marks[0].event && !user->marks[1].event;
}

void cp_users_sweep(cp_users *users, bool lost) {
    for (cp_user **link = &users->all, *user; (user = *link);) {
        bool needed = user->blocks || user->shelf.count || (user->kind == CP_GRAPH && !user->gone);
        if (needed || !(lost || destroy_events(user))) {
            link = &user->next;
            continue;
        }
        *link = user->next;
        unchain(users, user);
        users->count--;
        if (user->keeper) {
            user->next = users->dropped;
            users->dropped = user;
        } else {
            free(user);
        }
    }
}

void *cp_users_next_keeper(cp_users *users) {
    cp_user *user = users->dropped;
    if (!user) return NULL;
    void *keeper = user->keeper;
    users->dropped = user->next;
    free(user);
    return keeper;
}

void cp_users_destroy(cp_users *users) { free(users->buckets); }
