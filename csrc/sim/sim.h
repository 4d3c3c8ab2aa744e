/* What all parts of the simulator share: the lock, the way into a call, violations, handles and contexts.
 *
 * One mutex guards all state but the atomics. It is dropped while a host callback runs, so after anything that runs
 * queued work, a pointer is valid only if a reference was held on it. The calls that an allocator makes on every hit
 * take no lock.
 *
 * The files form layers, and each uses only files that are listed before it. tests/test_layers.py looks for cycles.
 *
 *   The base          tree, handles, state, violations, enter, cost
 *   Memory            context, peers, window, memory, pages, history
 *   Work              transfer, uploads, reach, grid, task, graph, queue, capture
 *   The way out       leave
 *   The entry points  stream, event, device, allocate, vmm, ipc, pointer, kernel, and the files named *_calls
 *   The ways in       control, lookup, runtime
 */
#ifndef SIM_SIM_H
#define SIM_SIM_H

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "api.h"
#include "control.h"

enum call {
#define CALL(name, ...) CALL_##name,
#define ALSO(...)
#include "calls.inc"
#undef CALL
#undef ALSO
    CALL_cuMemcpy2D, /* these two are reached only through the runtime */
    CALL_cuMemcpy2DAsync,
    CALL_COUNT
};

#define TRY(expression)                                                                                                \
    do {                                                                                                               \
        CUresult failure = (expression);                                                                               \
        if (failure) return failure;                                                                                   \
    } while (0)

/* A rule of the driver: breaking it fails the call and records a violation. */
#define REQUIRE(condition, error, ...)                                                                                 \
    do {                                                                                                               \
        if (!(condition)) return sim_violation(error, __VA_ARGS__);                                                    \
    } while (0)
#define REQUIRE_VALUE(condition, ...) REQUIRE(condition, CUDA_ERROR_INVALID_VALUE, __VA_ARGS__)

/* Holds the lock until the enclosing block ends. */
#define BARE_LOCK_SCOPE __attribute__((cleanup(sim_unlock), unused)) int lock_scope = sim_lock()
/* The same, and first does the work that has become due: see leave.c. */
#define LOCK_SCOPE __attribute__((cleanup(sim_leave), unused)) int lock_scope = sim_lock()
#define ENTER_UNLOCKED(name) TRY(sim_enter(CALL_##name))
#define ENTER(name)                                                                                                    \
    TRY(sim_enter(CALL_##name));                                                                                       \
    LOCK_SCOPE

#define PAGE ((uint64_t)2 << 20)

static inline uint64_t round_up(uint64_t value, uint64_t unit) { return (value + unit - 1) / unit * unit; }

/* ---- state.c */

extern struct cusim_options sim_options;
extern struct cusim_stats sim_stats;
extern bool sim_computing; /* see compute.h */
extern atomic_bool sim_initialised, sim_forked;
extern const char *const sim_call_names[CALL_COUNT];

extern _Thread_local struct sim_thread {
    enum call call; /* the one under way */
    bool in_callback;
} sim_thread;

void sim_set_options(const struct cusim_options *options);
/* Needs no lock. */
int sim_driver_version(void);
static inline CUresult sim_need_version(int version) {
    return sim_driver_version() < version ? CUDA_ERROR_NOT_SUPPORTED : CUDA_SUCCESS;
}
static inline CUresult sim_check_device(int device) {
    return device >= 0 && device < sim_options.devices ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}
/* Unique for the life of the process, and rising. Needs the lock. */
uint64_t sim_new_id(void);

int sim_lock(void);
void sim_unlock(int *scope);
/* A second lock, for the faults and the violations. It is taken after the first, or alone. */
void sim_lock_reports(void);
void sim_unlock_reports(void);
/* With the lock held: sleeps until some callback has returned. */
void sim_await_callback(void);
/* With the lock held: drops it around code of the caller's, which may not call the driver. */
void sim_begin_callback(void);
void sim_end_callback(void);

/* ---- violations.c */

/* A kernel has failed and the violation has not been taken, so device memory may hold anything. */
extern atomic_bool sim_task_failed;

/* Records a violation by the current call, with or without the lock, and returns `error`. */
CUresult sim_violation(CUresult error, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Records one found later, in work that `call` queued. */
void sim_late_violation(enum call call, const char *format, ...) __attribute__((format(printf, 2, 3)));
void sim_forget_violations(void);
/* Notes the name for cusim_take_unsupported, and returns NOT_SUPPORTED. */
CUresult sim_unsupported(const char *name);

/* ---- enter.c, leave.c */

/* Counts the call, and fails it before cuInit, after a fork, inside a callback, or when a fault is due. */
CUresult sim_enter(enum call call);
/* Clears the counts and the faults. */
void sim_forget_calls(void);
void sim_leave(int *scope);

/* ---- handles.c */

enum kind {
    KIND_STREAM,
    KIND_EVENT,
    KIND_CHUNK,
    KIND_GRAPH,
    KIND_EXECUTABLE,
    KIND_USER_OBJECT,
    KIND_FUNCTION,
    KIND_COUNT
};

/* The handle closed last is the next one given out. Returns 0 when the table is full. */
uintptr_t sim_open(enum kind kind, void *object);
void sim_close(enum kind kind, uintptr_t handle);
/* NULL for a dead or foreign handle. Needs no lock, but only the lock keeps the object alive. */
void *sim_object(enum kind kind, uintptr_t handle);
/* The next open handle after `handle`, or the first after 0. Returns 0 at the end. */
uintptr_t sim_next_open(enum kind kind, uintptr_t handle);
uint64_t sim_open_count(enum kind kind);

/* ---- context.c */

enum { MAX_CONTEXTS = 64 };

/* A CUcontext points at one of sim_contexts. Each device's primary context comes first, and created ones follow. */
struct CUctx_st {
    _Atomic uint64_t id; /* 0 while inactive */
    _Atomic int device;  /* of a created context */
    _Atomic unsigned retains;
    unsigned enabled_peers; /* one bit per device */
    uint64_t synced;        /* the id drawn at its last sync or drain */
    struct stream *legacy, *pending;
    /* Streams with no handle, which hold only waits: those of cuCtxRecordEvent, and those of cuCtxWaitEvent. */
    struct stream *summary, *gate;
};

extern struct CUctx_st sim_contexts[MAX_CONTEXTS];
extern CUcontext sim_contexts_end; /* past the last that was ever used */

static inline bool sim_is_primary(CUcontext context) { return context - sim_contexts < CUSIM_MAX_DEVICES; }
static inline int sim_device_of(CUcontext context) {
    return sim_is_primary(context) ? (int)(context - sim_contexts) : context->device;
}
bool sim_is_context(CUcontext context);
/* This thread's context, active or not, or NULL. */
CUcontext sim_top_context(void);
/* Returns false when the thread's stack is full. */
bool sim_push_context(CUcontext context);
void sim_pop_context(void);
/* Replaces the top of the stack. NULL only pops it. */
void sim_set_context(CUcontext context);
/* This thread's context, for a call that needs one. */
CUresult sim_need_context(CUcontext *context);
/* For a call that names a context, where NULL means this thread's. */
CUresult sim_find_context(CUcontext *context);

/* ---- context_calls.c */

/* What the runtime does: it retains a device's context once for the whole process, and again after a reset. */
CUresult sim_retain_for_runtime(int device);
/* As above, and makes that context current. */
CUresult sim_bind(int device);

/* ---- device.c */

int sim_attribute(CUdevice_attribute attribute, int device);

/* ---- peers.c */

bool sim_can_be_peers(int device, int peer);
/* Counts one more use of the pair, which fails when either has no room for another peer. */
CUresult sim_link_peer(int device, int peer);
/* Ends one use of each pair. `peers` has one bit per device. */
void sim_unlink_peers(int device, unsigned peers);
/* Whether a context on `device` has enabled access to `peer`. */
bool sim_peer_is_enabled(int device, int peer);

#endif
