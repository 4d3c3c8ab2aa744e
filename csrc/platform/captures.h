/* Stream captures, and the graphs that come of them. A graph holds raw addresses, so pools must know when it is gone.
 *
 * A capture is *announced* if its caller says when it begins and ends. Any other is noticed only on a stream that a
 * call names. */
#pragma once
#include "streams.h"

/* One stream's part in one capture, and then the graph. Or a group of graphs that share their temporaries. */
typedef struct cp_graph {
    uint64_t serial;
    uint64_t group;      /* 0 for none */
    uint64_t capture_id; /* these two identify a capture that was not announced */
    uint64_t stream_key;
    atomic_int living; /* the captures that are open, and the graphs that have not been destroyed */
    uint64_t last_epoch;
    int references;
    struct cp_graph *next, **link;
} cp_graph;

extern atomic_int cp_open_captures;    /* that are announced */
extern atomic_uint cp_graph_deaths;    /* rises whenever a record's `living` falls to 0 */
extern atomic_uint_least64_t cp_epoch; /* rises at the end of each announced capture */

cp_status cp_capture_begin(const cp_stream_name *name, uint64_t group);
/* It does nothing if no capture was announced on that stream. */
void cp_capture_end(uint64_t stream_key);

/* Gives a reference to the graph that `stream` is capturing, or NULL. The running call must name the stream. Without
 * `ask`, it makes no CUDA call and knows only of announced captures. */
cp_status cp_graph_of(cp_stream *stream, bool ask, cp_graph **graph);
/* Calls `visit` for each announced capture. It must make no CUDA call. */
void cp_captures_visit(void (*visit)(void *context, const cp_stream *, uint32_t thread, cp_graph *), void *context);
/* These two accept NULL, and make no CUDA call. */
cp_graph *cp_graph_share(cp_graph *graph);
void cp_graph_drop(cp_graph *graph);
/* A living graph may use addresses from before this epoch, even after their free. 0 if no graph is living. */
uint64_t cp_graph_horizon(void);

/* A wait for a whole device, or an event on it, spoils any capture. So this makes the call for each device, in its
 * context, while no capture can be announced there. It gives CP_CAPTURING if a stream is known to be capturing. */
cp_status cp_without_captures(uint64_t devices, cp_status (*call)(int device, void *context), void *context);
