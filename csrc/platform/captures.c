#include "captures.h"

#include <stdlib.h>

typedef struct capture {
    cp_stream *stream, *legacy; /* both paused; the second is NULL unless the first is blocking */
    uint32_t thread;
    cp_graph *graph;
    bool watched;     /* the driver will say when its graph is destroyed */
    bool unwatchable; /* the driver refused that */
    struct capture *next;
} capture;

atomic_int cp_open_captures;
atomic_uint cp_graph_deaths;
atomic_uint_least64_t cp_epoch;

static pthread_rwlock_t gates[CP_MAX_DEVICES] = {[0 ... CP_MAX_DEVICES - 1] = PTHREAD_RWLOCK_INITIALIZER};

/* It guards both lists, and is never held during a CUDA call. */
static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static capture *captures;
static cp_graph *graphs;
static uint64_t serials;

/* Graphs */

cp_graph *cp_graph_share(cp_graph *graph) {
    CP_LOCK(&lock);
    if (graph) graph->references++;
    return graph;
}

void cp_graph_drop(cp_graph *graph) {
    if (!graph) return;
    CP_LOCK(&lock);
    if (--graph->references) return;
    *graph->link = graph->next;
    if (graph->next) graph->next->link = graph->link;
    free(graph);
}

/* Gives a reference to a group's record, or with a group of 0 to that of one stream in one capture. */
static cp_graph *find_graph(uint64_t group, uint64_t capture_id, uint64_t stream_key) {
    CP_LOCK(&lock);
    for (cp_graph *graph = graphs; graph && (group || capture_id); graph = graph->next)
        if (graph->group == group && graph->capture_id == capture_id && graph->stream_key == stream_key)
            return cp_graph_share(graph);
    cp_graph *graph = cp_new(sizeof *graph);
    if (!graph) return NULL;
    *graph = (cp_graph){++serials, group, capture_id, stream_key, .references = 1, .next = graphs, .link = &graphs};
    if (graphs) graphs->link = &graph->next;
    graphs = graph;
    return graph;
}

/* It may run on a driver thread, once a graph and its executables are gone and their launches have finished. */
static void note_death(void *record) {
    cp_graph *graph = record;
    if (--graph->living == 0) cp_graph_deaths++;
    cp_graph_drop(graph);
}

static cp_status watch(cp_graph *graph, void *handle) {
    void *object;
    CP_TRY(CU(UserObjectCreate, &object, graph, note_death, 1, CU_USER_OBJECT_NO_SYNC));
    cp_graph_share(graph)->living++;
    cp_status status = CU(GraphRetainUserObject, handle, object, 1, CU_USER_OBJECT_MOVE);
    if (status && cp_cu.UserObjectRelease(object, 1)) note_death(graph); /* no callback will come */
    return status;
}

uint64_t cp_graph_horizon(void) {
    CP_LOCK(&lock);
    uint64_t horizon = captures ? UINT64_MAX : 0;
    for (const cp_graph *graph = graphs; graph; graph = graph->next)
        if (graph->living) horizon = CP_MAX(horizon, graph->last_epoch + 1);
    return horizon;
}

/* Announced captures */

static capture **link_to(uint64_t stream_key) {
    capture **link = &captures;
    while (*link && (*link)->stream->node.key != stream_key) link = &(*link)->next;
    return link;
}

static bool is_announced(uint64_t stream_key) {
    CP_LOCK(&lock);
    return *link_to(stream_key) != NULL;
}

static void discard(capture *entry) {
    cp_stream_drop(entry->stream);
    cp_stream_drop(entry->legacy);
    cp_graph_drop(entry->graph);
    free(entry);
}

static cp_status prepare(capture *entry, const cp_stream_name *name, uint64_t group) {
    CP_TRY(cp_stream_find(name, true, &entry->stream));
    if (entry->stream->blocking)
        CP_TRY(cp_stream_find(&(cp_stream_name){.device = name->device}, true, &entry->legacy));
    entry->thread = cp_thread();
    entry->graph = find_graph(group, 0, 0);
    return entry->graph ? CP_OK : CP_NO_HOST_MEMORY;
}

cp_status cp_capture_begin(const cp_stream_name *name, uint64_t group) {
    if (is_announced(cp_stream_key(name))) return CP_OK; /* by a library that calls through another */
    capture *entry = cp_new(sizeof *entry);
    if (!entry) return CP_NO_HOST_MEMORY;
    cp_status status = prepare(entry, name, group);
    if (status) {
        discard(entry);
        return status;
    }
    cp_stream_pause(entry->stream);
    if (entry->legacy) cp_stream_pause(entry->legacy);
    entry->graph->living++;
    pthread_rwlock_wrlock(&gates[name->device]);
    CP_LOCK(&lock);
    entry->next = captures;
    captures = entry;
    cp_open_captures++;
    pthread_rwlock_unlock(&gates[name->device]);
    return CP_OK;
}

static capture *remove_capture(uint64_t stream_key) {
    CP_LOCK(&lock);
    capture **link = link_to(stream_key), *entry = *link;
    if (!entry) return NULL;
    *link = entry->next;
    cp_open_captures--;
    entry->graph->last_epoch = cp_epoch++;
    return entry;
}

void cp_capture_end(uint64_t stream_key) {
    capture *entry = remove_capture(stream_key);
    if (!entry) return;
    cp_stream_resume(entry->stream);
    if (entry->legacy) cp_stream_resume(entry->legacy);
    /* A graph whose end cannot be seen counts as living for ever. */
    if (entry->watched || !entry->unwatchable) note_death(cp_graph_share(entry->graph));
    discard(entry);
}

void cp_captures_visit(void (*visit)(void *, const cp_stream *, uint32_t, cp_graph *), void *context) {
    CP_LOCK(&lock);
    for (const capture *entry = captures; entry; entry = entry->next)
        visit(context, entry->stream, entry->thread, entry->graph);
}

/* A stream's graph */

static cp_graph *announced_graph(const cp_stream *stream, bool *watched) {
    if (!cp_open_captures) return NULL;
    CP_LOCK(&lock);
    const capture *entry = *link_to(stream->node.key);
    *watched = entry && entry->watched;
    return entry ? cp_graph_share(entry->graph) : NULL;
}

static void note_watch(const cp_stream *stream, cp_graph *graph, cp_status status) {
    CP_LOCK(&lock);
    graph->last_epoch = cp_epoch;
    capture *entry = *link_to(stream->node.key);
    if (entry && status) entry->unwatchable = true;
    if (entry && !status) entry->watched = true;
}

/* `*graph` is the announced one, or NULL. */
static cp_status find_and_watch(const cp_stream *stream, cp_graph **graph, bool *active) {
    int state = 0;
    uint64_t id;
    void *handle;
    CP_ENTER(stream->foreign ? -1 : stream->device);
    CP_TRY(CU(StreamGetCaptureInfo, stream->handle, &state, &id, &handle, NULL, NULL));
    *active = state == CU_CAPTURE_ACTIVE;
    if (!*active) return CP_OK;
    if (*graph) return watch(*graph, handle);
    *graph = find_graph(0, id, stream->node.key);
    if (!*graph) return CP_NO_HOST_MEMORY;
    return (*graph)->living ? CP_OK : watch(*graph, handle);
}

cp_status cp_graph_of(cp_stream *stream, bool ask, cp_graph **graph) {
    bool watched = false, active = false;
    *graph = announced_graph(stream, &watched);
    if (watched || !ask || stream->handle == CU_STREAM_LEGACY_HANDLE) return CP_OK;
    cp_status status = find_and_watch(stream, graph, &active);
    if (*graph && (active || status)) note_watch(stream, *graph, status);
    return status;
}

/* Keeping captures away */

static cp_status check_stream(cp_stream *stream, void *unused) {
    (void)unused;
    return cp_stream_is_capturing(stream) ? CP_CAPTURING : CP_OK;
}

/* A capture on a blocking stream shows on the legacy one, even if no pool knows either. */
static cp_status call_unless_capturing(int device, cp_status (*call)(int, void *), void *context) {
    CP_TRY(cp_open_captures ? CP_CAPTURING : cp_streams_visit(check_stream, NULL));
    CP_ENTER(device);
    if (cp_is_capturing(CU_STREAM_LEGACY_HANDLE) || cp_is_capturing(CU_STREAM_PER_THREAD_HANDLE)) return CP_CAPTURING;
    return call(device, context);
}

cp_status cp_without_captures(uint64_t devices, cp_status (*call)(int, void *), void *context) {
    CP_FOR_EACH_DEVICE (device, devices) {
        pthread_rwlock_rdlock(&gates[device]);
        cp_status status = call_unless_capturing(device, call, context);
        pthread_rwlock_unlock(&gates[device]);
        CP_TRY(status);
    }
    return CP_OK;
}
