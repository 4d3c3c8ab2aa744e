/* What all parts of the simulator share: the lock, the way into a call, violations, handles and contexts.
 *
 * One mutex guards all state but the atomics. It is dropped while a host callback runs, so after anything that runs
 * queued work, a pointer is valid only if a reference was held on it. The calls that an allocator makes on every hit
 * take no lock.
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
#define LOCK_SCOPE __attribute__((cleanup(sim_leave), unused)) int lock_scope = sim_lock()
#define ENTER_UNLOCKED(name) TRY(sim_enter(CALL_##name))
#define ENTER(name)                                                                                                    \
    TRY(sim_enter(CALL_##name));                                                                                       \
    LOCK_SCOPE

/* ---- state.c */

extern struct cusim_options sim_options;
extern struct cusim_stats sim_stats;

/* Counts the call, and fails it before cuInit, after a fork, inside a callback, or when a fault is due. */
CUresult sim_enter(enum call call);
int sim_lock(void);
void sim_leave(int *scope);
/* With the lock held: sleeps until some callback has returned. */
void sim_await_callback(void);
/* With the lock held: drops it around code of the caller's, which may not call the driver. */
void sim_begin_callback(void);
void sim_end_callback(void);
/* Records a violation by the current call, with or without the lock, and returns `error`. */
CUresult sim_violation(CUresult error, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Records one found later, in work that `call` queued. */
void sim_late_violation(enum call call, const char *format, ...) __attribute__((format(printf, 2, 3)));
enum call sim_current_call(void);
/* Unique for the life of the process, and rising. Needs the lock. */
uint64_t sim_new_id(void);

/* ---- handles.c */

enum kind { KIND_STREAM, KIND_EVENT, KIND_CHUNK, KIND_GRAPH, KIND_EXECUTABLE, KIND_USER_OBJECT, KIND_COUNT };

/* The handle closed last is the next one given out. Returns 0 when the table is full. */
uintptr_t sim_open(enum kind kind, void *object);
void sim_close(enum kind kind, uintptr_t handle);
/* NULL for a dead or foreign handle. Needs no lock, but only the lock keeps the object alive. */
void *sim_object(enum kind kind, uintptr_t handle);
/* The next open handle after `handle`, or the first after 0. Returns 0 at the end. */
uintptr_t sim_next_open(enum kind kind, uintptr_t handle);
uint64_t sim_open_count(enum kind kind);

/* ---- context.c */

/* Only primary contexts exist, one per device. A CUcontext points at one. */
struct CUctx_st {
    _Atomic uint64_t id; /* 0 while inactive */
    unsigned retains;
    unsigned enabled_peers; /* one bit per device */
    uint64_t synced;        /* the id drawn at its last sync or drain */
    struct stream *legacy, *pending;
};

extern struct CUctx_st sim_contexts[CUSIM_MAX_DEVICES];

static inline int sim_device_of(CUcontext context) { return (int)(context - sim_contexts); }
bool sim_is_context(CUcontext context);
/* This thread's context, active or not, or NULL. */
CUcontext sim_top_context(void);
/* This thread's context, for a call that needs one. */
CUresult sim_need_context(CUcontext *context);
/* What the runtime does: makes the device's context current, retaining it once for the whole process. */
CUresult sim_bind(int device);

/* ---- device.c */

CUresult sim_check_device(int device);
int sim_attribute(CUdevice_attribute attribute, int device);

/* ---- lookup.c */

/* Notes the name for cusim_take_unsupported, and returns NOT_SUPPORTED. */
CUresult sim_unsupported(const char *name);

#endif
