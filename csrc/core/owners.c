#include "owners.h"

#include <stdlib.h>

enum { RECENT_STREAMS = 4 };

/* The table */

static cp_owner **bucket_of(const cp_owners *owners, const cp_owner *owner) {
    return &owners->buckets[cp_bucket(owners, owner->handle, owner->id)];
}

static void add_to_bucket(cp_owners *owners, cp_owner *owner) {
    owner->next_in_bucket = *bucket_of(owners, owner);
    *bucket_of(owners, owner) = owner;
}

static void remove_from_bucket(cp_owners *owners, cp_owner *owner) {
    cp_owner **link = bucket_of(owners, owner);
    while (*link != owner) link = &(*link)->next_in_bucket;
    *link = owner->next_in_bucket;
}

static bool make_room(cp_owners *owners) {
    if (2 * owners->count < owners->bucket_count) return true;
    size_t count = CP_MAX(16, 2 * owners->bucket_count);
    cp_owner **buckets = cp_new(count * sizeof *buckets);
    if (!buckets) return false;
    free(owners->buckets);
    owners->buckets = buckets;
    owners->bucket_count = count;
    for (cp_owner *owner = owners->all; owner; owner = owner->next) add_to_bucket(owners, owner);
    return true;
}

/* NULL if the host is out of memory. */
static cp_owner *find_or_add(cp_owners *owners, cp_owner_kind kind, int device, uintptr_t handle, uint64_t id) {
    cp_owner *owner = owners->count ? owners->buckets[cp_bucket(owners, handle, id)] : NULL;
    for (; owner; owner = owner->next_in_bucket)
        if (owner->kind == kind && owner->device == device && owner->handle == handle && owner->id == id) return owner;
    owner = make_room(owners) ? cp_new(sizeof *owner) : NULL;
    if (!owner) return NULL;
    owner->kind = kind;
    owner->device = device;
    owner->handle = handle;
    owner->id = id;
    owner->next = owners->all;
    owners->all = owner;
    owners->count++;
    add_to_bucket(owners, owner);
    return owner;
}

/* Graphs */

/* Runs on a driver thread, once the graph and its executables are gone and their launches have finished. */
static void graph_destroyed(void *owner) { ((cp_owner *)owner)->graphs--; }

static cp_status watch_graph(cp_owner *owner, void *graph) {
    void *object;
    CP_TRY(CU(UserObjectCreate, &object, owner, graph_destroyed, 1, CU_USER_OBJECT_NO_SYNC));
    owner->graphs++;
    cp_status status = CU(GraphRetainUserObject, graph, object, 1, CU_USER_OBJECT_MOVE);
    if (status && cp_cu.UserObjectRelease(object, 1)) owner->graphs--; /* no callback will come */
    return status;
}

static uintptr_t per_thread_name(uint32_t thread) { return CU_STREAM_PER_THREAD_HANDLE | (uintptr_t)thread << 2; }

cp_owner *cp_owners_per_thread_graph(const cp_owners *owners, int device, uint32_t thread) {
    cp_owner *latest = NULL;
    for (cp_owner *owner = owners->all; owner; owner = owner->next) {
        bool matches = owner->device == device && owner->captured_on == per_thread_name(thread);
        if (matches && (!latest || owner->capture_id > latest->capture_id)) latest = owner;
    }
    return latest;
}

static cp_status find_graph(cp_owners *owners, uintptr_t handle, int device, cp_owner **result) {
    int capturing = 0;
    uint64_t id;
    void *graph;
    CP_TRY(CU(StreamGetCaptureInfo, handle, &capturing, &id, &graph, NULL, NULL));
    if (capturing != CU_CAPTURE_ACTIVE) return CP_OK;
    uint64_t group = cp_capture_group(handle);
    if (handle == CU_STREAM_PER_THREAD_HANDLE) handle = per_thread_name(cp_thread());
    cp_owner *owner = group ? find_or_add(owners, CP_GRAPH_GROUP, device, 0, group)
                            : find_or_add(owners, CP_GRAPH, device, handle, id);
    if (!owner) return CP_NO_HOST_MEMORY;
    if (!owner->captured_on || owner->capture_id != id) CP_TRY(watch_graph(owner, graph));
    owner->capture_id = id;
    owner->captured_on = handle;
    *result = owner;
    return CP_OK;
}

cp_status cp_owners_graph(cp_owners *owners, uintptr_t handle, int device, cp_owner **graph) {
    *graph = NULL;
    cp_scope scope;
    cp_status status = cp_enter(&scope, device);
    if (!status) status = find_graph(owners, handle, device, graph);
    cp_leave(&scope);
    return status;
}

static void insert_by_last_free(const cp_owner *recent[RECENT_STREAMS], const cp_owner *owner) {
    for (int i = 0; i < RECENT_STREAMS && owner; i++) {
        if (recent[i] && recent[i]->last_free >= owner->last_free) continue;
        const cp_owner *displaced = recent[i];
        recent[i] = owner;
        owner = displaced;
    }
}

static cp_status check_not_capturing(const cp_owner *owner) {
    int capturing = 0;
    CP_TRY(CU(StreamIsCapturing, owner->handle, &capturing));
    return capturing ? CP_CAPTURING : CP_OK;
}

cp_status cp_owners_check_no_capture(const cp_owners *owners, bool recent_only) {
    const cp_owner *recent[RECENT_STREAMS] = {0};
    for (const cp_owner *owner = owners->all; owner; owner = owner->next) {
        if (owner->kind != CP_OWNED_STREAM) continue;
        if (recent_only)
            insert_by_last_free(recent, owner);
        else
            CP_TRY(check_not_capturing(owner));
    }
    for (int i = 0; i < RECENT_STREAMS && recent[i]; i++) CP_TRY(check_not_capturing(recent[i]));
    return CP_OK;
}

bool cp_owners_take_turns(const cp_owners *owners, const cp_owner *stream) {
    const cp_owner *before = stream->next;
    if (stream != owners->all || !before || before->kind != CP_OWNED_STREAM) return false;
    cp_captures_hold();
    bool idle = cp_stream_is_plain(before->handle) && cp_cu.StreamQuery(before->handle) == 0;
    cp_captures_let_go();
    return idle;
}

/* Who is calling */

static cp_status identify(cp_owners *owners, cp_stream *stream, cp_caller *caller) {
    uintptr_t handle = CP_MAX(stream->handle, (uintptr_t)CU_STREAM_LEGACY_HANDLE);
    cp_owner_kind kind = CP_LEGACY_STREAM;
    uint64_t id = 0;
    if (handle != CU_STREAM_LEGACY_HANDLE) {
        int capturing;
        CP_TRY(CU(StreamIsCapturing, handle, &capturing));
        caller->capturing = capturing;
        if (capturing) CP_TRY(cp_owners_graph(owners, handle, stream->device, &caller->graph));
        caller->stream = cp_owners_find_owned(owners, handle);
        if (caller->stream) return CP_OK;
        kind = stream->owned && handle != CU_STREAM_PER_THREAD_HANDLE ? CP_OWNED_STREAM : CP_BORROWED_STREAM;
    }
    if (handle == CU_STREAM_PER_THREAD_HANDLE) {
        id = cp_thread();
    } else if (kind == CP_BORROWED_STREAM) {
        if (caller->capturing) return CP_OK;
        CP_TRY(CU(StreamGetId, handle, &id)); /* a new stream can have a destroyed one's handle */
    }
    caller->stream = find_or_add(owners, kind, stream->device, handle, id);
    if (!caller->stream) return CP_NO_HOST_MEMORY;
    if (kind == CP_OWNED_STREAM) {
        caller->stream->stream_ref = stream->stream_ref;
        stream->stream_ref = NULL;
    }
    return CP_OK;
}

cp_status cp_caller_identify(cp_owners *owners, cp_stream *stream, cp_caller *caller) {
    *caller = (cp_caller){0};
    if (stream->any_stream || stream->device < 0) return CP_OK;
    cp_scope scope;
    cp_status status = cp_enter(&scope, stream->handle > CU_STREAM_LEGACY_HANDLE ? stream->device : -1);
    if (!status) status = identify(owners, stream, caller);
    cp_leave(&scope);
    if (caller->stream) caller->stream->references++;
    if (caller->graph) caller->graph->references++;
    return status;
}

void cp_caller_leave(cp_caller *caller) {
    if (caller->stream) caller->stream->references--;
    if (caller->graph) caller->graph->references--;
}

/* Forgetting */

void cp_owners_sweep(cp_owners *owners, bool lost) {
    for (cp_owner **link = &owners->all; *link;) {
        cp_owner *owner = *link;
        bool needed = owner->references || owner->free_list.bytes || cp_is_live_graph(owner);
        if (needed || !(lost || cp_timeline_clear(&owner->timeline))) {
            link = &owner->next;
            continue;
        }
        *link = owner->next;
        remove_from_bucket(owners, owner);
        owners->count--;
        if (owner->stream_ref) {
            owner->next = owners->dropped;
            owners->dropped = owner;
        } else {
            free(owner);
        }
    }
}

void *cp_owners_next_stream_ref(cp_owners *owners) {
    cp_owner *owner = owners->dropped;
    if (!owner) return NULL;
    void *stream_ref = owner->stream_ref;
    owners->dropped = owner->next;
    free(owner);
    return stream_ref;
}

void cp_owners_destroy(cp_owners *owners) { free(owners->buckets); }
