#include "streams.h"

#include <stdlib.h>

/* It guards the tree and the counts of references, and is never held during a CUDA call. */
static pthread_mutex_t tree_lock = PTHREAD_MUTEX_INITIALIZER;
static cp_node *streams; /* those that are not known to be destroyed */
static uint64_t serials;

/* Records */

cp_stream *cp_stream_share(cp_stream *stream) {
    if (!stream) return NULL;
    CP_LOCK(&tree_lock);
    stream->references++;
    return stream;
}

void cp_stream_drop(cp_stream *stream) {
    if (!stream) return;
    pthread_mutex_lock(&tree_lock);
    bool last = --stream->references == 0;
    if (last && !stream->destroyed) cp_tree_remove(&streams, &stream->node);
    pthread_mutex_unlock(&tree_lock);
    if (!last) return;
    cp_marker_drop(stream->marker);
    pthread_mutex_destroy(&stream->lock);
    free(stream);
}

static cp_stream *stream_from(uint64_t key) {
    CP_LOCK(&tree_lock);
    cp_stream *stream = CP_RECORD(cp_tree_from(streams, key, 0), cp_stream, node);
    if (stream) stream->references++;
    return stream;
}

static void forget(cp_stream *stream) {
    CP_LOCK(&tree_lock);
    if (!stream->destroyed) cp_tree_remove(&streams, &stream->node);
    stream->destroyed = true;
}

cp_stream *cp_stream_at(uint64_t key) {
    cp_stream *stream = stream_from(key);
    if (!stream || stream->node.key == key) return stream;
    cp_stream_drop(stream);
    return NULL;
}

cp_status cp_streams_visit(cp_status (*visit)(cp_stream *, void *), void *context) {
    for (cp_stream *stream = stream_from(0); stream;) {
        uint64_t key = stream->node.key;
        cp_status status = visit(stream, context);
        cp_stream_drop(stream);
        CP_TRY(status);
        stream = stream_from(key + 1);
    }
    return CP_OK;
}

/* Adds a copy of `model`, unless another thread has been quicker. */
static cp_stream *add(uint64_t key, const cp_stream *model) {
    cp_stream *made = cp_new(sizeof *made);
    if (!made) return NULL;
    CP_LOCK(&tree_lock);
    cp_stream *stream = CP_RECORD(cp_tree_from(streams, key, 0), cp_stream, node);
    if (stream && stream->node.key == key) {
        free(made);
    } else {
        stream = made;
        *stream = *model;
        stream->serial = ++serials;
        pthread_mutex_init(&stream->lock, NULL);
        cp_tree_insert(&streams, &stream->node, key, 0);
    }
    stream->references++;
    return stream;
}

/* A reset takes a context's streams and their work with it. And a context that does not exist yet has no work. */
static cp_status check_context(const cp_stream *stream) {
    uint64_t context_id;
    CP_TRY(cp_context_id(stream->device, &context_id));
    return !context_id || (stream->context_id && stream->context_id != context_id) ? CP_CONTEXT_LOST : CP_OK;
}

static cp_status ask_about(cp_stream *model) {
    unsigned flags;
    CP_TRY(cp_context_id(model->device, &model->context_id));
    CP_ENTER(model->foreign ? -1 : model->device);
    int capturing;
    CP_TRY(CU(StreamIsCapturing, model->handle, &capturing));
    if (capturing) return CP_OK; /* the other calls would spoil that */
    CP_TRY(CU(StreamGetFlags, model->handle, &flags));
    model->blocking = !(flags & CU_STREAM_NO_IMPLICIT_WAITS);
    return CU(StreamGetId, model->handle, &model->driver_id);
}

/* Whether the handle now belongs to another stream than the record's. It also fills in `model`. */
static cp_status check_identity(const cp_stream *known, cp_stream *model, bool *replaced) {
    if (known && known->lasting && check_context(known) != CP_CONTEXT_LOST) return CP_OK;
    CP_TRY(ask_about(model));
    *replaced = known && (known->lasting || (model->driver_id && model->driver_id != known->driver_id));
    return CP_OK;
}

cp_status cp_stream_find(const cp_stream_name *name, bool ask, cp_stream **result) {
    bool is_default = name->handle <= CU_STREAM_PER_THREAD_HANDLE;
    cp_stream model = {.handle = CP_MAX(name->handle, (uintptr_t)CU_STREAM_LEGACY_HANDLE),
                       .device = name->device,
                       .thread = name->handle == CU_STREAM_PER_THREAD_HANDLE ? cp_thread() : 0,
                       .blocking = is_default,
                       .foreign = name->context_id != 0,
                       .lasting = is_default || name->lasting};
    uint64_t key = cp_stream_key(name);
    cp_stream *known = cp_stream_at(key);
    bool replaced = known && cp_is_other_threads(known);
    cp_status status = ask && !is_default ? check_identity(known, &model, &replaced) : CP_OK;
    if (known && !status && !replaced) {
        if (name->lasting && model.driver_id) known->lasting = true;
        *result = known;
        return CP_OK;
    }
    if (replaced) forget(known);
    cp_stream_drop(known);
    *result = status ? NULL : add(key, &model);
    return status || *result ? status : CP_NO_HOST_MEMORY;
}

/* Marks */

bool cp_is_capturing(uintptr_t handle) {
    int capturing = 0;
    return cp_cu.StreamIsCapturing(handle, &capturing) || capturing;
}

static bool is_reachable(const cp_stream *stream, bool named) {
    return !stream->destroyed && !stream->foreign && !cp_is_other_threads(stream) && (named || stream->lasting);
}

static cp_status check_not_capturing(const cp_stream *stream) {
    CP_TRY(check_context(stream));
    CP_ENTER(stream->device);
    return cp_is_capturing(stream->handle) ? CP_CAPTURING : CP_OK;
}

bool cp_stream_is_capturing(cp_stream *stream) {
    CP_LOCK(&stream->lock);
    cp_status status = is_reachable(stream, false) ? check_not_capturing(stream) : CP_OK;
    return status && status != CP_CONTEXT_LOST;
}

static cp_status record_marker(cp_stream *stream, bool even_if_idle) {
    CP_TRY(check_not_capturing(stream));
    CP_ENTER(stream->device);
    if (!even_if_idle && cp_cu.StreamQuery(stream->handle) == 0) return CP_OK;
    return cp_marker_record(stream->device, stream->handle, &stream->marker);
}

/* The count rises first. So whoever read the old count had queued its work before this mark. */
static void mark(cp_stream *stream, bool even_if_idle) {
    stream->marks++;
    stream->mark_wanted = false;
    cp_marker_drop(stream->marker);
    stream->marker = NULL;
    cp_status status = record_marker(stream, even_if_idle);
    stream->marked = status == CP_OK || status == CP_CONTEXT_LOST;
}

static bool is_covered(const cp_stream *stream, uint64_t since) {
    return stream->marked && (stream->pauses || stream->marks > since);
}

bool cp_stream_cover(cp_stream *stream, uint64_t since, bool named, cp_marker **marker) {
    if (pthread_mutex_trylock(&stream->lock)) return false;
    if (!is_covered(stream, since) && !stream->pauses && is_reachable(stream, named)) mark(stream, false);
    bool covered = is_covered(stream, since);
    if (covered)
        *marker = cp_marker_share(stream->marker);
    else
        stream->mark_wanted = true;
    pthread_mutex_unlock(&stream->lock);
    return covered;
}

cp_status cp_stream_follow(cp_stream *stream, const cp_marker *marker) {
    CP_LOCK(&stream->lock);
    if (stream->pauses) return CP_CAPTURING;
    CP_TRY(check_not_capturing(stream));
    CP_ENTER(stream->device);
    return cp_marker_precede(marker, stream->handle);
}

static void pause_stream(cp_stream *stream, bool even_if_idle) {
    if (stream->pauses++) return;
    stream->marked = false;
    if (cp_may_call_cuda() && is_reachable(stream, true)) mark(stream, even_if_idle);
}

void cp_stream_pause(cp_stream *stream) {
    CP_LOCK(&stream->lock);
    pause_stream(stream, false);
}

void cp_stream_resume(cp_stream *stream) {
    CP_LOCK(&stream->lock);
    stream->pauses--;
}

/* A blocking stream's memory may be in use on the legacy stream, which an event waits for and a query does not. */
void cp_stream_close(cp_stream *stream) {
    CP_LOCK(&stream->lock);
    /* A borrowed stream's record may be that of an earlier one with this handle, whose work is still running. */
    cp_stream now = {.handle = stream->handle, .device = stream->device, .foreign = stream->foreign};
    bool same = stream->lasting ||
                (cp_may_call_cuda() && stream->driver_id && !ask_about(&now) && now.driver_id == stream->driver_id);
    if (same) pause_stream(stream, stream->blocking);
    forget(stream);
}
