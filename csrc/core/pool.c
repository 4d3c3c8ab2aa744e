#include "pool_parts.h"

#include <stdlib.h>

#define MOST_BYTES ((uint64_t)1 << 55) /* a live span's stamp holds its size */

_Atomic(void (*)(const cp_event *)) cp_observer;
_Atomic(uint32_t (*)(void)) cp_site_of_caller;

/* Locking */

/* Whoever takes the lock first finishes the last quick free. */
static inline void merge_freed(cp_pool *pool) {
    cp_span *block = pool->freed;
    pool->freed = NULL;
    if (block) cp_heap_put(&pool->space.order.heap, block, block->shelf, cp_user_of(block->shelf)->freed);
}

cp_status cp_pool_lock(cp_pool *pool) {
    if (pool->generation != cp_generation) return cp_fail_forked();
    pthread_mutex_lock(&pool->lock);
    merge_freed(pool);
    return CP_OK;
}

static cp_status check_context(cp_pool *pool) {
    cp_status status = pool->lost ? CP_CONTEXT_LOST : CP_OK;
    if (!status && pool->device >= 0) status = cp_context_check(pool->device, pool->context_id);
    if (status != CP_CONTEXT_LOST) return status;
    pool->lost = true;
    return cp_fail(status,
                   "the CUDA context was reset, as numba.cuda.close() does, and this pool's memory went with it. "
                   "Drop its arrays and make a new pool");
}

/* For whatever may get or release memory. */
cp_status cp_pool_lock_to_change(cp_pool *pool) {
    CP_TRY(cp_pool_lock(pool));
    while (pool->waiting) pthread_cond_wait(&pool->awake, &pool->lock);
    merge_freed(pool);
    cp_status status = check_context(pool);
    if (status) cp_pool_unlock(pool);
    return status;
}

/* The stream's user, with the pool locked, if nothing but the heap needs attention. */
static inline cp_user *try_lock(cp_pool *pool, uintptr_t stream) {
    if (pool->generation != cp_generation || !pool->legacy || pthread_mutex_trylock(&pool->lock)) return NULL;
    merge_freed(pool);
    cp_user *user = pool->legacy;
    int capturing = 0;
    if (pool->waiting | pool->wary | pool->lost || atomic_load_explicit(&cp_open_captures, memory_order_relaxed))
        user = NULL;
    else if (stream > CU_STREAM_LEGACY_HANDLE && (user = cp_users_lasting(&pool->space.order.users, stream)))
        if (cp_cu.StreamIsCapturing(stream, &capturing) || capturing) user = NULL;
    if (!user) cp_pool_unlock(pool);
    return user;
}

void cp_pool_poll(cp_pool *pool) {
    if (cp_pool_lock_to_change(pool)) return;
    cp_order_poll(&pool->space.order, NULL, NULL);
    cp_order_watch_own_capture(&pool->space.order);
    cp_pool_unlock(pool);
}

/* Allocating */

static inline void observe(const cp_pool *pool, cp_action action, cp_block_info block) {
    void (*observer)(const cp_event *) = atomic_load_explicit(&cp_observer, memory_order_acquire);
    if (observer && pool->device >= 0)
        observer(&(cp_event){action, pool, pool->device, block, pool->space.backing.held});
}

static inline void hand_out(cp_pool *pool, cp_span *block, uint64_t asked, uintptr_t stream, uint32_t site) {
    uint64_t live = pool->counters.live_bytes += block->size;
    if (live > pool->counters.peak_live_bytes) pool->counters.peak_live_bytes = live;
    if (live > pool->space.high_live) pool->space.high_live = live;
    block->stamp = asked;
    block->site = site;
    observe(pool, CP_ALLOCATED, (cp_block_info){block->address, asked, stream, site});
}

cp_span *cp_pool_try_allocate(cp_pool *pool, uint64_t size, uintptr_t stream, uint32_t site) {
    cp_user *user = size < MOST_BYTES ? try_lock(pool, stream) : NULL;
    if (!user) return NULL;
    cp_span *block = cp_place_fit(&pool->space, (cp_request){cp_round_up(size, CP_ALIGNMENT), user});
    if (block) {
        block->shelf = &user->shelf;
        block->thread = cp_thread();
        user->blocks++;
        pool->counters.hits++;
        hand_out(pool, block, size, stream, site);
    }
    cp_pool_unlock(pool);
    return block;
}

static cp_status allocate(cp_pool *pool, uint64_t size, const cp_caller *caller, bool cached_only, cp_span **block) {
    cp_order *order = &pool->space.order;
    cp_request request = {cp_round_up(size, CP_ALIGNMENT), caller->capturing ? caller->graph : caller->stream};
    if (order->host) request.taker = NULL;
    /* Streams that come and go without ever missing must not be kept for good. */
    bool crowded = order->users.count > 2 * pool->users_at_poll + 64;
    if (!crowded && (*block = cp_place_fit(&pool->space, request))) {
        pool->counters.hits++;
        return CP_OK;
    }
    cp_order_poll(order, caller, request.taker);
    pool->users_at_poll = order->users.count;
    *block = cp_place_cached(&pool->space, request);
    if (!*block && cached_only) return CP_NOT_NOW;
    pool->counters.misses++;
    if (*block) return CP_OK;
    cp_scope scope;
    cp_status status = cp_enter(&scope, cp_pool_working_device(pool));
    if (!status) status = cp_pool_miss(pool, request, caller, block);
    cp_leave(&scope);
    return status;
}

cp_status cp_pool_allocate(cp_pool *pool, uint64_t size, cp_stream *stream, uint32_t site, bool cached_only,
                           cp_span **block) {
    CP_TRY(cp_pool_lock_to_change(pool));
    cp_order *order = &pool->space.order;
    cp_caller caller;
    cp_status status = cp_caller_identify(&order->users, stream, &caller);
    if (!status && size >= MOST_BYTES) status = cp_fail(CP_NO_MEMORY, "no device is that large");
    if (!status) status = allocate(pool, size, &caller, cached_only, block);
    if (!status) {
        (*block)->thread = cp_thread();
        status = cp_order_begin(order, *block, &caller, stream->unseen);
    }
    if (!status) hand_out(pool, *block, size, stream->handle, site);
    if (status == CP_NO_MEMORY) observe(pool, CP_FAILED, (cp_block_info){0, size, stream->handle, site});
    cp_caller_leave(&caller);
    cp_pool_unlock(pool);
    return status;
}

/* Freeing */

static inline void take_back(cp_pool *pool, const cp_span *block, uintptr_t stream) {
    pool->counters.live_bytes -= block->size;
    observe(pool, CP_FREED, (cp_block_info){block->address, block->stamp, stream, block->site});
}

bool cp_pool_try_free(cp_pool *pool, cp_span *block, uintptr_t stream) {
    cp_user *user = try_lock(pool, stream);
    if (!user) return false;
    bool simple = block->shelf == &user->shelf && !block->uses && !block->unseen &&
                  cp_pool_idle_bytes(pool) + block->size <= pool->cache_limit;
    if (simple) {
        /* Among many blocks the neighbours are cold. They are fetched while the caller goes on. */
        __builtin_prefetch(block->previous, 1);
        __builtin_prefetch(block->next, 1);
        take_back(pool, block, stream);
        user->blocks--;
        user->freed = ++pool->space.order.users.clock;
        pool->freed = block;
    }
    cp_pool_unlock(pool);
    return simple;
}

void cp_pool_free(cp_pool *pool, cp_span *block, cp_stream *streams, int count) {
    if (cp_pool_lock(pool)) return;
    bool was_over = cp_pool_idle_bytes(pool) > pool->cache_limit;
    take_back(pool, block, streams[0].handle);
    if (pool->wary) check_context(pool);
    if (pool->lost) {
        cp_order_discard(&pool->space.order, block);
    } else {
        const cp_span *freed = cp_order_end(&pool->space.order, block, streams, count, pool->waiting);
        if (cp_is_in_graph(freed)) pool->owes_trim = true;
        bool enforced = !pool->space.order.host || !pool->cache_limit;
        if (enforced && cp_pool_idle_bytes(pool) > pool->cache_limit)
            cp_pool_enforce_cache_limit(pool, freed, was_over, streams);
    }
    cp_pool_unlock(pool);
}

static cp_span *live_block_at(cp_pool *pool, uint64_t address) {
    cp_span *ring = &pool->space.order.heap.ring;
    for (cp_span *span = ring->next; span != ring; span = span->next)
        if (span->state == CP_LIVE && address - span->address < span->size) return span;
    return NULL;
}

cp_status cp_pool_record(cp_pool *pool, cp_span *block, uint64_t address, cp_stream *stream) {
    CP_TRY(cp_pool_lock(pool));
    cp_caller caller = {0};
    cp_status status = pool->wary || pool->lost ? check_context(pool) : CP_OK;
    if (!status && !block && !(block = live_block_at(pool, address)))
        status = cp_fail(CP_BAD_POINTER, "%#llx is not in a live block of this pool", (unsigned long long)address);
    if (!status) status = cp_caller_identify(&pool->space.order.users, stream, &caller);
    if (!status) status = cp_order_use(&pool->space.order, block, &caller);
    if (!status && stream->unseen) block->unseen = true;
    /* For the blocks that were recorded on it before, and freed under another stream. */
    if (caller.stream && caller.stream->kind == CP_FLEETING) cp_user_mark(&pool->space.order.users, caller.stream);
    cp_caller_leave(&caller);
    cp_pool_unlock(pool);
    return status;
}

void *cp_pool_next_keeper(cp_pool *pool) {
    if (pool->generation != cp_generation || pthread_mutex_trylock(&pool->lock)) return NULL;
    void *keeper = cp_users_next_keeper(&pool->space.order.users);
    cp_pool_unlock(pool);
    return keeper;
}

/* Settings */

void cp_pool_set_limit(cp_pool *pool, uint64_t limit) {
    if (cp_pool_lock(pool)) return;
    pool->space.limit = limit;
    cp_pool_unlock(pool);
}

void cp_pool_reset_peak(cp_pool *pool) {
    if (cp_pool_lock(pool)) return;
    pool->counters.peak_live_bytes = pool->counters.live_bytes;
    pool->counters.peak_held_bytes = pool->space.backing.held;
    cp_pool_unlock(pool);
}

void cp_pool_expect_reset(cp_pool *pool) {
    if (cp_pool_lock(pool)) return;
    pool->wary = true;
    cp_pool_unlock(pool);
}

/* Opening and closing */

static cp_status prepare(cp_pool *pool, const cp_options *options) {
    cp_space *space = &pool->space;
    if (options->backend == CP_PINNED) CP_TRY(cp_driver_start());
    CP_TRY(cp_backing_open(&space->backing, options->backend, pool->device));
    space->order.host = pool->device < 0;
    space->slack = options->slack;
    space->most_overshoot = pool->cache_limit = options->cache_limit;
    space->limit = options->limit;
    if (options->limit_fraction > 0)
        space->limit = CP_MAX(1, (uint64_t)(options->limit_fraction * (double)space->backing.total));
    if (pool->device < 0) return CP_OK;
    CP_TRY(cp_context_open(pool->device, &pool->context_id));
    cp_caller legacy; /* never left, so that it is never swept */
    CP_TRY(cp_caller_identify(&space->order.users, &(cp_stream){.device = pool->device}, &legacy));
    pool->legacy = legacy.stream;
    return CP_OK;
}

cp_status cp_pool_open(const cp_options *options, int device, cp_pool **result) {
    cp_pool *pool = cp_new(sizeof *pool);
    if (!pool) return CP_NO_HOST_MEMORY;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->awake, NULL);
    cp_heap_init(&pool->space.order.heap);
    pool->generation = cp_generation;
    pool->device = cp_is_host(options->backend) ? -1 : device;
    cp_status status = prepare(pool, options);
    if (status)
        cp_pool_destroy(pool);
    else
        *result = pool;
    return status;
}

bool cp_pool_close(cp_pool *pool) {
    if (cp_pool_lock(pool)) return false;
    cp_space *space = &pool->space;
    bool closed = !pool->counters.live_bytes;
    if (closed && check_context(pool) == CP_CONTEXT_LOST) {
        cp_pool_salvage(pool);
    } else if (closed) {
        /* Callers try again often while a graph keeps the pool open, and that must not cost a wait each time. */
        bool can_shrink = !space->backing.chunks.count || space->backing.debris.count || cp_releasable(space);
        if (can_shrink && cp_pool_holds_spare(pool)) cp_pool_shrink(pool, NULL, NULL, 0);
        closed = !cp_pool_holds_spare(pool);
    }
    if (closed) {
        pool->legacy = NULL;
        for (cp_user *user = space->order.users.all; user; user = user->next) user->blocks = user->shelf.count = 0;
        cp_users_sweep(&space->order.users, pool->lost);
        closed = !space->order.users.count;
    }
    cp_pool_unlock(pool);
    return closed;
}

void cp_pool_destroy(cp_pool *pool) {
    cp_users_destroy(&pool->space.order.users);
    cp_heap_destroy(&pool->space.order.heap);
    cp_backing_destroy(&pool->space.backing);
    pthread_cond_destroy(&pool->awake);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}
