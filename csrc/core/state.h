/* What a pool consists of, and its lock.
 *
 * A free never waits for the lock, since the holder may be waiting for the GPU, and the GPU for the host callback that
 * is freeing. It puts its block on `freed`, and the holder finishes those frees before it lets go. */
#pragma once
#include "observer.h"
#include "order.h"
#include "placement.h"

struct cp_pool {
    pthread_mutex_t lock;
    unsigned generation;
    int device; /* -1 for host memory */
    _Atomic(cp_block *) freed;
    cp_block *latest;     /* the block of the last call, if that was a hit */
    atomic_bool routine;  /* as of the last unlock, a hit and its free need nothing but the heap */
    atomic_int in_driver; /* the threads that are getting or releasing memory, or waiting for the GPU */
    bool may_reset;       /* the context may be reset at any time */
    bool lost;            /* it was */
    bool owes_trim;       /* one was asked for during a capture */
    bool owes_shrink;     /* cache_limit could not be enforced when it was passed */
    bool always_compact;
    atomic_bool has_warning; /* a block has overflowed for the first time, or a peer was refused access */
    uint64_t context_id;
    uint64_t known_overflow; /* up to these host bytes, a request overflows without any attempt to make room */
    uint64_t peak_live, hits, misses, waits, copied_bytes;
    cp_order order;
    cp_placer placer;
};

static inline cp_space *cp_space_of(cp_pool *pool) { return &pool->placer.space; }
static inline cp_backing *cp_backing_of(cp_pool *pool) { return &pool->placer.space.backing; }

static inline uint64_t cp_pool_spare_bytes(cp_pool *pool) {
    return cp_backing_of(pool)->held + cp_backing_of(pool)->host_held - pool->placer.live;
}

static inline void cp_pool_observe(cp_pool *pool, cp_action action, cp_block_info block) {
    void (*observer)(const cp_event *) = atomic_load_explicit(&cp_observer, memory_order_acquire);
    const cp_backing *backing = cp_backing_of(pool);
    if (observer && pool->device >= 0)
        observer(&(cp_event){action, pool, pool->device, block, backing->held, backing->host_held});
}

/* It fails in a forked child. */
cp_status cp_pool_lock(cp_pool *pool);
/* For whatever may get or release memory. It also fails if the context was reset. */
cp_status cp_pool_lock_to_change(cp_pool *pool);
void cp_pool_unlock(cp_pool *pool);
/* Hands a block whose uses have ended to the lock's holder, or frees it now if there is none. With `may_wait`, one
 * block may be left for the next holder. */
void cp_pool_queue_free(cp_pool *pool, cp_block *block, bool may_wait);

/* The rest need the lock. */

void cp_pool_finish_frees(cp_pool *pool);
cp_status cp_pool_check_context(cp_pool *pool);
/* The device whose context the pool's calls need; -1 for none. */
int cp_pool_working_device(cp_pool *pool);
/* The live block that contains `address`. */
cp_status cp_pool_find_block(cp_pool *pool, uint64_t address, cp_block **block);
/* The block that this span is the first piece of, or NULL. */
static inline cp_block *cp_block_starting_with(const cp_span *span) {
    return cp_is_taken(span) && span->block && span->block->pieces == span ? span->block : NULL;
}

/* These let go of the lock while they wait, and then advance `done`. */

/* Waits for the GPU, as cudaFree does. CP_CAPTURING if that would spoil a capture. */
cp_status cp_pool_wait(cp_pool *pool);
cp_status cp_pool_wait_for(cp_pool *pool, uint64_t devices);
/* The nearest thing that a capture allows; see cp_wait_beside_capture. */
cp_status cp_pool_wait_beside_capture(cp_pool *pool);
/* Waits for the pool's fence, if it has one. A capture allows that. */
cp_status cp_pool_wait_for_fence(cp_pool *pool);
/* Waits for one marker, which advances nothing. */
cp_status cp_pool_wait_for_marker(cp_pool *pool, cp_marker *marker);
