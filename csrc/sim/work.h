/* Streams, the work queued on them, and capture.
 *
 * A stream numbers its work from 1. A kernel that computes nothing takes a number and no `struct op`. Work runs only
 * when something needs it done, together with exactly the work that is ordered before it.
 */
#ifndef SIM_WORK_H
#define SIM_WORK_H

#include "sim.h"

/* One end of a copy. */
struct side {
    uint64_t address, pitch;
    int device;   /* whose access rights apply */
    bool tracked; /* the driver knows this memory; otherwise it is pageable */
};

struct transfer {
    struct side to, from;
    uint64_t width, height;
    uint64_t stamp;    /* memory with a later id did not exist when this was issued */
    uint64_t launched; /* the id drawn when its graph was launched, or 0 outside a graph */
    enum call call;
    bool names_direction; /* the caller said which end is the device */
    bool probes;          /* moves real bytes even if the options keep no data; see is_probe */
    bool by_library;      /* stands for a kernel's reads or writes, and is no copy that the program made */
    bool fill;            /* a memset of `value`; `from` is unused */
    unsigned char value;
    void *staging; /* a copy of a pageable source, owned by the op */
};

struct op {
    struct op *next;
    uint64_t number;
    enum { OP_WAIT, OP_TRANSFER, OP_CALLBACK, OP_END_OF_LAUNCH, OP_TASK } type;
    union {
        struct {
            struct stream *stream; /* a reference */
            uint64_t number;
        } wait;
        struct transfer transfer;
        struct {
            CUhostFn function; /* this or `with_stream` */
            CUstreamCallback with_stream;
            CUstream stream;
            void *argument;
        } callback;
        struct graph *graph; /* a reference */
        struct {
            struct task *task; /* the graph's if `launched`, and otherwise the op's own */
            uint64_t launched;
        } compute;
    };
};

struct stream {
    unsigned references; /* its handle, events, waits, and the pending list */
    uint64_t id, context_id;
    CUcontext context;
    unsigned flags;
    int priority;
    uint64_t queued, finished; /* finished < queued <=> on the context's pending list */
    struct op *first, *last;
    struct stream *next_pending, **pending_link;
    bool in_callback;
    bool changed; /* has work that the context's summary lacks; such streams lead the pending list */
    uint64_t awaited_legacy, awaited_by_legacy, awaited_gate; /* the implicit waits already queued */
    uint64_t synced, seen_idle; /* ids drawn at its last sync, and when it last reported idle */
    struct capture *capture;
    struct stream *next_member;
    size_t tip; /* its latest node in the capture */
};

struct event {
    CUcontext context;
    unsigned flags;
    struct stream *stream; /* a reference; NULL unless last recorded outside a capture */
    uint64_t number, nanoseconds;
    uint64_t fresh_since; /* the id drawn at cuCtxRecordEvent, if the next query is to find the event pending */
    uint64_t capture_id;  /* 0 unless last recorded in a capture */
    size_t tip;
};

/* Nodes are numbered from 1 in issue order, which is also a valid order to run them in. */
struct node {
    size_t after[2]; /* 0 for none */
    bool is_work, has_op, reached;
    struct op op;
};

struct graph {
    unsigned references; /* its handle, executables and unfinished launches */
    bool capturing;
    struct node *nodes;
    size_t count, room;
    struct share *shares;
};

struct user_object {
    struct user_object *next_dead;
    uintptr_t handle;
    uint64_t references, held_by_graphs;
    CUhostFn destructor;
    void *argument;
};

/* A graph's references to one user object. */
struct share {
    struct share *next;
    struct user_object *object;
    unsigned count;
};

struct capture {
    struct capture *next;
    uint64_t id, thread;
    CUstreamCaptureMode mode;
    bool invalidated;
    struct stream *origin, *members;
    struct graph *graph;
    uintptr_t graph_handle;
};

/* The bytes from the first that one end of a transfer touches to the last. */
static inline uint64_t sim_extent(const struct transfer *transfer, const struct side *side) {
    return (transfer->height - 1) * side->pitch + transfer->width;
}
static inline bool sim_is_legacy(const struct stream *stream) { return stream == stream->context->legacy; }
static inline bool sim_is_blocking(const struct stream *stream) { return !(stream->flags & CU_STREAM_NON_BLOCKING); }

/* ---- queue.c */

struct stream *sim_new_stream(CUcontext context, unsigned flags);
void sim_drop_stream(struct stream *stream);
/* Queues a copy of `op`, or a kernel if it is NULL. */
CUresult sim_append(struct stream *stream, const struct op *op);
CUresult sim_queue_wait(struct stream *stream, struct stream *other, uint64_t number);
/* Queues the implicit waits between the legacy stream and blocking streams, and those of cuCtxWaitEvent. */
CUresult sim_order(struct stream *stream);
void sim_finish(struct stream *stream, uint64_t number);
void sim_finish_context(CUcontext context);
/* Makes the context's summary stream wait for all the work queued in the context so far. */
CUresult sim_summarise(CUcontext context);
/* Whether the stream's work up to `number` is finished, or is only waits for work that is. Runs no work. */
bool sim_has_finished(struct stream *stream, uint64_t number);
enum { ANY_DEVICE = -1 };
/* These two cover every context on the device. */
void sim_finish_device(int device);
bool sim_is_idle(int device);
/* Runs all work that is not behind another thread's callback. */
void sim_run_ready(void);

/* ---- stream.c, event.c */

/* The id drawn when this thread last made a chunk on the host, or 0 if it has queued other work than probes since. */
extern _Thread_local uint64_t sim_probing_since;

CUresult sim_find_stream(CUstream handle, struct stream **stream);
/* As above, for a call that queues work on the stream or waits for it. */
CUresult sim_use_stream(CUstream handle, struct stream **stream);
/* Queues `op` as sim_append does, after the stream's implicit waits, or adds it to the stream's capture. */
CUresult sim_submit(struct stream *stream, const struct op *op);
/* Blocks the host until the stream is idle, and counts a wait. */
CUresult sim_wait_for_stream(struct stream *stream);
/* Busy mode: earlier syncs no longer make any stream look idle. */
void sim_forget_syncs(void);
void sim_destroy_streams(CUcontext context);
void sim_destroy_events(CUcontext context);

/* ---- capture.c */

/* Fails a "potentially unsafe" call where the thread's capture mode forbids it. */
CUresult sim_check_unsafe(void);
/* Fails a call that conflicts, in every mode, with a capture anywhere in the context. */
CUresult sim_check_not_capturing(CUcontext context);
CUresult sim_check_legacy_use(CUcontext context);
/* Invalidates the capture, if there is one, and records the violation. */
CUresult sim_spoil(struct capture *capture, CUresult error, const char *why);
/* Needs no lock. */
bool sim_any_capture(void);
struct capture *sim_find_capture(uint64_t id);
/* A capture that a stream of the context takes part in, or NULL. */
struct capture *sim_capture_in(CUcontext context, bool blocking_only);
/* Whether this thread began it. */
bool sim_began_here(const struct capture *capture);
CUresult sim_begin_capture(struct stream *stream, CUstreamCaptureMode mode);
void sim_end_capture(struct capture *capture, bool keep_graph);
CUresult sim_capture_op(struct stream *stream, const struct op *op);
CUresult sim_capture_record(struct stream *stream, struct event *event);
CUresult sim_capture_wait(struct stream *stream, const struct event *event);
/* For a stream that is being destroyed: takes it out of its capture, and discards a capture that it began. */
void sim_leave_capture(struct stream *stream);

/* ---- graph.c */

void sim_drop_graph(struct graph *graph);
void sim_release_user_object(struct user_object *object, unsigned count);
/* Calls the destructors of user objects that have lost their last reference. */
void sim_run_destructors(void);

/* ---- transfer.c */

/* The addresses of a transfer are checked twice: when it is issued, and again when it runs. */
bool sim_accepts_transfer(const struct transfer *transfer);
/* Returns false, with a violation, if either end may not be touched. */
bool sim_run_transfer(const struct transfer *transfer);

/* ---- kernel.c, transfer_calls.c */

extern bool sim_kernels_launched;

/* Launches a kernel that belongs to no module. */
CUresult sim_launch(CUstream stream);
/* The runtime's copies. `kind` is a cudaMemcpyKind. */
CUresult sim_copy(void *to, const void *from, size_t size, int kind, CUstream stream, bool async);
CUresult sim_copy_2d(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width, size_t height,
                     int kind, CUstream stream, bool async);

#endif
