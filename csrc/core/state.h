/* What a pool consists of, its lock, and the waits during which that lock is let go. */
#pragma once
#include "space.h"

#include <pthread.h>

/* counters.live_bytes == the sizes of the live spans <= backing.held + backing.host_held */
struct cp_pool {
    pthread_mutex_t lock;
    unsigned generation;
    bool waiting;   /* a thread has let go of the lock to wait for the GPU: frees go on, all else waits for `awake` */
    bool may_reset; /* the context may be reset at any time */
    bool lost;      /* it was */
    bool owes_trim; /* cache_limit could not be enforced when it was passed */
    int device;     /* -1 for host memory */
    uint32_t last_thread;
    atomic_uint news, reported_news; /* what the user should be warned of, and what has been passed on */
    cp_owner *legacy;
    cp_span *just_freed; /* not yet on its free list; always NULL for whoever got the lock from a function here */
    uint64_t context_id;
    uint64_t known_overflow; /* up to these host bytes, a request overflows without the caller's making room first */
    size_t owners_at_poll;
    cp_counters counters;
    cp_heap heap;
    cp_policy policy;
    cp_backing backing;
    pthread_cond_t awake;
    cp_order order;
    cp_space space;
};

static inline uint64_t cp_pool_spare_bytes(const cp_pool *pool) {
    return pool->backing.held + pool->backing.host_held - pool->counters.live_bytes;
}

static inline void cp_pool_finish_free(cp_pool *pool) {
    if (pool->just_freed) cp_order_finish_free(&pool->order, pool->just_freed);
    pool->just_freed = NULL;
}

/* It fails in a forked child. */
cp_status cp_pool_lock(cp_pool *pool);
/* For whatever may get or release memory. It also fails if the context was reset. */
cp_status cp_pool_lock_to_change(cp_pool *pool);
static inline void cp_pool_unlock(cp_pool *pool) { pthread_mutex_unlock(&pool->lock); }

/* The rest need the lock. */

cp_status cp_pool_check_context(cp_pool *pool);
/* The device whose context the pool's calls need; -1 for none. */
int cp_pool_working_device(const cp_pool *pool);
/* The live block that contains `address`. */
cp_status cp_pool_find_block(cp_pool *pool, uint64_t address, cp_span **block);
/* Waits for all work that may touch the pool's memory, and makes what was freed idle. With `only`, the other streams
 * keep their free lists. */
cp_status cp_pool_wait(cp_pool *pool, const cp_caller *caller, const cp_owner *only);
/* The same, for a caller that knows the devices. The other active ones get only a brief wait. */
cp_status cp_pool_wait_for(cp_pool *pool, uint64_t devices, const cp_owner *only);
/* Waits for the oldest fence, which a capture allows. False if there is none, or the driver fails. */
bool cp_pool_wait_for_fence(cp_pool *pool, const cp_caller *caller);
