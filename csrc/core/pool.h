/* One device's pool: its lock, limits and counters, and the steps taken on a miss.
 *
 * The `try` functions never block and make no memory or event call, so a caller may keep the GIL. When they decline,
 * it lets go of the GIL and calls the full ones. */
#ifndef CUPOOL_POOL_H
#define CUPOOL_POOL_H
#include "observer.h"
#include "placement.h"

#include <pthread.h>

/* counters.live_bytes == the sizes of the live spans <= space.backing.held */
struct cp_pool {
    pthread_mutex_t lock;
    unsigned generation;
    bool waiting;   /* a thread has let go of the lock to wait for the GPU: frees go on, all else waits for `awake` */
    bool wary;      /* the context may be reset at any time */
    bool lost;      /* it was */
    bool owes_trim; /* cache_limit could not be enforced when it was passed */
    int device;     /* -1 for host memory */
    cp_user *legacy;
    cp_span *freed; /* not yet on its shelf; always NULL for whoever holds the lock */
    uint64_t cache_limit, context_id;
    cp_counters counters;
    size_t users_at_poll;
    pthread_cond_t awake;
    cp_space space;
};

cp_status cp_pool_open(const cp_options *options, int device, cp_pool **pool);
/* Returns all memory and addresses. False while a block, a graph or a capture prevents that: try again later.
 * Collect the keepers afterwards, either way. */
bool cp_pool_close(cp_pool *pool);
void cp_pool_destroy(cp_pool *pool);

/* `size` is above 0. The block's `address` and `size` may be read until it is freed. */
cp_span *cp_pool_try_allocate(cp_pool *pool, uint64_t size, uintptr_t stream, uint32_t site);
/* With `cached_only`, CP_NOT_NOW instead of a call for memory. */
cp_status cp_pool_allocate(cp_pool *pool, uint64_t size, cp_stream *stream, uint32_t site, bool cached_only,
                           cp_span **block);
bool cp_pool_try_free(cp_pool *pool, cp_span *block, uintptr_t stream);
/* The block may be in use on one or two more streams. */
void cp_pool_free(cp_pool *pool, cp_span *block, cp_stream *streams, int count);
/* The block is also in use on `stream`. If `block` is NULL, it is the live one that contains `address`. */
cp_status cp_pool_record(cp_pool *pool, cp_span *block, uint64_t address, cp_stream *stream);

/* A keeper that the pool no longer needs, or NULL. Never blocks. */
void *cp_pool_next_keeper(cp_pool *pool);

/* For the files that make up the pool. It fails in a forked child. */
cp_status cp_pool_lock(cp_pool *pool);
static inline void cp_pool_unlock(cp_pool *pool) { pthread_mutex_unlock(&pool->lock); }

#endif
