#include "pool.h"

#include "placement.h"
#include "trim.h"

#include <stdlib.h>

#define MOST_BYTES ((uint64_t)1 << 55) /* so that no sum of sizes overflows */

_Atomic(void (*)(const cp_event *)) cp_observer;
_Atomic(uint32_t (*)(void)) cp_site_of_caller;

/* The stream's owner, with the pool locked, if nothing but the heap needs attention. */
static inline cp_owner *try_lock(cp_pool *pool, uintptr_t stream) {
    if (pool->generation != cp_generation || !pool->legacy || pthread_mutex_trylock(&pool->lock)) return NULL;
    cp_owner *owner =
        stream > CU_STREAM_LEGACY_HANDLE ? cp_owners_find_owned(&pool->order.owners, stream) : pool->legacy;
    int capturing = atomic_load_explicit(&cp_open_captures, memory_order_relaxed);
    if (pool->waiting | pool->may_reset | pool->lost | capturing) owner = NULL;
    if (owner && owner != pool->legacy && (cp_cu.StreamIsCapturing(stream, &capturing) || capturing)) owner = NULL;
    if (!owner) cp_pool_unlock(pool);
    return owner;
}

void cp_pool_poll(cp_pool *pool) {
    if (cp_pool_lock_to_change(pool)) return;
    cp_order_poll(&pool->order, NULL, NULL);
    cp_order_watch_own_capture(&pool->order);
    cp_pool_unlock(pool);
}

/* Allocating */

static inline void observe(const cp_pool *pool, cp_action action, cp_block_info block) {
    void (*observer)(const cp_event *) = atomic_load_explicit(&cp_observer, memory_order_acquire);
    if (observer && pool->device >= 0)
        observer(&(cp_event){action, pool, pool->device, block, pool->backing.held, pool->backing.host_held});
}

static inline void note_thread(cp_pool *pool, cp_span *block) {
    uint32_t thread = cp_thread();
    block->thread = thread % (1u << CP_THREAD_BITS);
    if (thread == pool->last_thread || pool->device < 0) return;
    pool->last_thread = thread;
    cp_note_allocating_thread(pool->device);
}

static inline void hand_out(cp_pool *pool, cp_span *block, uint64_t asked, uintptr_t stream, uint32_t site) {
    uint64_t live = pool->counters.live_bytes + block->size;
    pool->counters.live_bytes = live;
    if (live > pool->counters.peak_live_bytes) pool->counters.peak_live_bytes = live;
    cp_policy_note_live(&pool->policy, live);
    block->padding = (block->size - asked) % CP_ALIGNMENT;
    block->site = site;
    observe(pool, CP_ALLOCATED, (cp_block_info){block->address, asked, stream, site});
}

cp_span *cp_pool_try_allocate(cp_pool *pool, uint64_t size, uintptr_t stream, uint32_t site) {
    cp_owner *owner = size < MOST_BYTES ? try_lock(pool, stream) : NULL;
    if (!owner) return NULL;
    cp_request request = {cp_round_up(size, CP_ALIGNMENT), owner};
    /* A loop often asks for the size that it has just freed. Taking that block back saves a merge and a split. */
    cp_span *block = pool->just_freed;
    if (block && block->size == request.size && block->owner == owner && block->zone != CP_ON_HOST) {
        pool->just_freed = NULL;
    } else {
        cp_pool_finish_free(pool);
        block = cp_place_fit(&pool->space, request);
    }
    if (block) {
        cp_set_first_owner(block, owner);
        note_thread(pool, block);
        pool->counters.hits++;
        hand_out(pool, block, size, stream, site);
    }
    cp_pool_unlock(pool);
    return block;
}

static cp_status allocate(cp_pool *pool, uint64_t size, const cp_caller *caller, cp_attempt attempt, cp_span **block) {
    cp_request request = {cp_round_up(size, CP_ALIGNMENT), caller->capturing ? caller->graph : caller->stream};
    if (pool->device < 0) request.owner = NULL;
    /* Streams that come and go without ever missing must not be kept for good. */
    if (pool->order.owners.count > 2 * pool->owners_at_poll + 64) {
        cp_order_poll(&pool->order, caller, request.owner);
        pool->owners_at_poll = pool->order.owners.count;
    }
    *block = cp_place_fit(&pool->space, request);
    if (!*block) return cp_pool_miss(pool, request, caller, attempt, block);
    pool->counters.hits++;
    return CP_OK;
}

cp_status cp_pool_allocate(cp_pool *pool, uint64_t size, cp_stream *stream, uint32_t site, cp_attempt attempt,
                           cp_span **block) {
    CP_TRY(cp_pool_lock_to_change(pool));
    cp_caller caller = {0};
    cp_status status = pool->device >= 0 ? cp_adopt_context(pool->device) : CP_OK;
    if (!status) status = cp_caller_identify(&pool->order.owners, stream, &caller);
    if (!status && size >= MOST_BYTES) status = cp_fail(CP_NO_MEMORY, "no device is that large");
    if (!status) status = allocate(pool, size, &caller, attempt, block);
    if (!status && pool->backing.kind == CP_PINNED) cp_adopt_context(cp_pool_working_device(pool));
    if (!status) {
        note_thread(pool, *block);
        status = cp_order_begin(&pool->order, *block, &caller, stream->any_stream);
    }
    if (!status) cp_policy_note_straddle(&pool->policy, (*block)->straddles);
    if (!status) hand_out(pool, *block, size, stream->handle, site);
    pool->news = (pool->space.overflowed_bytes != 0) + 2 * (pool->backing.refused_peers != 0);
    if (status == CP_NO_MEMORY || status == CP_UNSUPPORTED)
        observe(pool, CP_FAILED, (cp_block_info){0, size, stream->handle, site});
    cp_caller_leave(&caller);
    cp_pool_unlock(pool);
    return status;
}

/* Freeing */

static inline void take_back(cp_pool *pool, cp_span *block, uintptr_t stream) {
    if (block->straddles) {
        cp_policy_note_straddle(&pool->policy, -1);
        block->straddles = false;
    }
    pool->counters.live_bytes -= block->size;
    observe(pool, CP_FREED, (cp_block_info){block->address, block->size - block->padding, stream, block->site});
}

bool cp_pool_try_free(cp_pool *pool, cp_span *block, uintptr_t stream) {
    cp_owner *owner = try_lock(pool, stream);
    if (!owner) return false;
    bool simple = block->owner == owner && !block->uses && !block->any_stream &&
                  cp_pool_spare_bytes(pool) + block->size <= pool->space.cache_limit;
    if (simple) {
        cp_pool_finish_free(pool);
        /* Among many blocks the neighbours are cold. They are fetched while the caller goes on. */
        __builtin_prefetch(block->previous, 1);
        __builtin_prefetch(block->next, 1);
        take_back(pool, block, stream);
        cp_order_start_free(&pool->order, block);
        pool->just_freed = block;
    }
    cp_pool_unlock(pool);
    return simple;
}

void cp_pool_free(cp_pool *pool, cp_span *block, cp_stream *streams, int count) {
    if (cp_pool_lock(pool)) return;
    uint64_t cache_limit = pool->space.cache_limit;
    bool was_over = cp_pool_spare_bytes(pool) > cache_limit;
    take_back(pool, block, streams[0].handle);
    if (pool->may_reset) cp_pool_check_context(pool);
    if (pool->lost) {
        cp_order_discard(&pool->order, block);
    } else {
        cp_span *freed = cp_order_end(&pool->order, block, streams, count, pool->waiting);
        if (cp_order_keeps_for_graph(&pool->order, freed)) pool->owes_trim = true;
        /* A host pool leaves this to its misses, unless it is to cache nothing. */
        bool enforced = pool->device >= 0 || !cache_limit;
        if (enforced && cp_pool_spare_bytes(pool) > cache_limit)
            cp_pool_enforce_cache_limit(pool, freed, was_over, streams);
    }
    cp_pool_unlock(pool);
}

cp_status cp_pool_record(cp_pool *pool, cp_span *block, uint64_t address, cp_stream *stream) {
    CP_TRY(cp_pool_lock(pool));
    cp_caller caller = {0};
    cp_status status = pool->may_reset || pool->lost ? cp_pool_check_context(pool) : CP_OK;
    if (!status && !block) status = cp_pool_find_block(pool, address, &block);
    if (!status) status = cp_caller_identify(&pool->order.owners, stream, &caller);
    if (!status) status = cp_order_use(&pool->order, block, &caller);
    if (!status && stream->any_stream) block->any_stream = true;
    /* For the blocks that were recorded on it before, and freed under another stream. */
    if (caller.stream) cp_order_mark(&pool->order, caller.stream);
    cp_caller_leave(&caller);
    cp_pool_unlock(pool);
    return status;
}

void cp_pool_trust_holder(cp_pool *pool, cp_span *block) {
    if (cp_pool_lock(pool)) return;
    block->watched = true;
    cp_pool_unlock(pool);
}

void *cp_pool_next_stream_ref(cp_pool *pool) {
    if (pool->generation != cp_generation || pthread_mutex_trylock(&pool->lock)) return NULL;
    void *stream_ref = cp_owners_next_stream_ref(&pool->order.owners);
    cp_pool_unlock(pool);
    return stream_ref;
}

/* Settings */

void cp_pool_set_limit(cp_pool *pool, uint64_t limit) {
    if (cp_pool_lock(pool)) return;
    pool->space.limit = limit;
    cp_policy_note_limit(&pool->policy, limit);
    cp_pool_unlock(pool);
}

void cp_pool_reset_peak(cp_pool *pool) {
    if (cp_pool_lock(pool)) return;
    pool->counters.peak_live_bytes = pool->counters.live_bytes;
    pool->space.peak_held = pool->backing.held;
    cp_pool_unlock(pool);
}

void cp_pool_expect_reset(cp_pool *pool) {
    if (cp_pool_lock(pool)) return;
    pool->may_reset = true;
    cp_pool_unlock(pool);
}

/* Opening and closing */

static cp_status prepare(cp_pool *pool, const cp_options *options) {
    if (options->backend == CP_PINNED) CP_TRY(cp_driver_start());
    CP_TRY(cp_backing_open(&pool->backing, options->backend, pool->device));
    cp_policy_init(&pool->policy, options, pool->backing.page, pool->backing.total);
    pool->order.heap = &pool->heap;
    pool->order.device = pool->device;
    cp_space *space = &pool->space;
    space->heap = &pool->heap;
    space->order = &pool->order;
    space->backing = &pool->backing;
    space->policy = &pool->policy;
    space->cache_limit = options->cache_limit;
    space->overflow = options->overflow;
    uint64_t share = (uint64_t)(options->limit_fraction * (double)pool->backing.total);
    cp_pool_set_limit(pool, options->limit_fraction > 0 ? CP_MAX(1, share) : options->limit);
    if (pool->device < 0) return CP_OK;
    pool->order.devices = cp_bit(pool->device);
    CP_TRY(cp_context_open(pool->device, &pool->context_id));
    cp_caller legacy; /* never left, so that it is never swept */
    CP_TRY(cp_caller_identify(&pool->order.owners, &(cp_stream){.device = pool->device}, &legacy));
    pool->legacy = legacy.stream;
    return CP_OK;
}

cp_status cp_pool_open(const cp_options *options, int device, cp_pool **result) {
    cp_pool *pool = cp_new(sizeof *pool);
    if (!pool) return CP_NO_HOST_MEMORY;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->awake, NULL);
    cp_heap_init(&pool->heap);
    pool->generation = cp_generation;
    pool->device = cp_is_host(options->backend) ? -1 : device;
    cp_status status = prepare(pool, options);
    if (status)
        cp_pool_destroy(pool);
    else
        *result = pool;
    return status;
}

static bool release_everything(cp_pool *pool) {
    if (cp_pool_check_context(pool) == CP_CONTEXT_LOST) {
        cp_pool_salvage(pool);
        return true;
    }
    /* Callers try again often while a graph keeps the pool open, and that must not cost a wait each time. */
    const cp_backing *backing = &pool->backing;
    bool can_shrink = !backing->chunk_count || backing->deferred_count || cp_releasable(&pool->space, false);
    if (can_shrink && cp_pool_holds_spare(pool)) cp_pool_shrink(pool, NULL, NULL, 0);
    return !cp_pool_holds_spare(pool) && cp_timeline_clear(&pool->order.timeline);
}

bool cp_pool_close(cp_pool *pool) {
    if (cp_pool_lock(pool)) return false;
    cp_owners *owners = &pool->order.owners;
    bool closed = !pool->counters.live_bytes && release_everything(pool);
    if (closed) {
        pool->legacy = NULL;
        for (cp_owner *owner = owners->all; owner; owner = owner->next) owner->references = owner->free_list.bytes = 0;
        cp_owners_sweep(owners, pool->lost);
        closed = !owners->count;
    }
    cp_pool_unlock(pool);
    return closed;
}

void cp_pool_destroy(cp_pool *pool) {
    cp_owners_destroy(&pool->order.owners);
    cp_heap_destroy(&pool->heap);
    cp_backing_destroy(&pool->backing);
    pthread_cond_destroy(&pool->awake);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}
