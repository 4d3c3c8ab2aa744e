#include "miss.h"

#include "host_chunks.h"
#include "placement.h"
#include "trim.h"

enum { UNMAPS_PER_MISS = 4, ROUNDS = 3 };

typedef struct {
    cp_pool *pool;
    cp_request request;
    const cp_caller *caller;
    cp_span *block;
    bool take_turns; /* see cp_owners_take_turns */
} miss;

static bool try_cache(miss *job) {
    job->block = cp_place_cached(&job->pool->space, job->request);
    return job->block != NULL;
}

static cp_status place(miss *job, cp_effort effort) {
    return try_cache(job) ? CP_OK : cp_place_new(&job->pool->space, job->request, effort, &job->block);
}

/* Memory that waits for the GPU */

static uint64_t waiting_bytes(const miss *job) { return cp_order_waiting_bytes(&job->pool->order, job->request.owner); }

/* The stream that can be made to wait on the GPU, so that the host need not. */
static cp_owner *stream_of(const miss *job) { return job->caller->capturing ? NULL : job->request.owner; }

static bool too_much_waits(const miss *job) {
    const cp_pool *pool = job->pool;
    uint64_t waiting = waiting_bytes(job);
    if (cp_policy_too_much_waits(&pool->policy, waiting, job->take_turns)) return true;
    /* A library that names no stream reuses nothing without waiting, and its own allocator waits at every free. */
    bool any_stream = pool->device >= 0 && (pool->order.any_stream_bytes || !job->request.owner);
    return any_stream && waiting >= pool->backing.page &&
           !cp_policy_may_grow(&pool->policy, pool->backing.held + job->request.size);
}

static bool too_much_is_pending(const miss *job) {
    const cp_owner *stream = job->request.owner;
    return cp_policy_too_much_is_pending(stream->pending_bytes, stream->live_bytes + job->request.size,
                                         stream->peak_bytes);
}

/* Takes waiting memory, the oldest first, until the block fits or little enough is left. */
static void bound_waiting_memory(miss *job) {
    cp_order *order = &job->pool->order;
    cp_owner *stream = stream_of(job);
    job->take_turns = stream && order->timeline.count && cp_owners_take_turns(&order->owners, stream);
    for (int i = 0; stream && i < order->timeline.count; i++) {
        bool everything = too_much_waits(job);
        if (!everything && !too_much_is_pending(job)) return;
        if (cp_order_follow(order, stream, &order->timeline.fences[i], !everything) || try_cache(job)) return;
    }
    while (!stream && too_much_waits(job) && cp_pool_wait_for_fence(job->pool, job->caller))
        if (try_cache(job)) return;
    job->take_turns = false; /* which is no reason to make the host wait */
    /* No fence covers the rest, as on a driver before CUDA 12.5. */
    if (too_much_waits(job) && cp_pool_wait(job->pool, job->caller, NULL) == CP_OK) try_cache(job);
}

/* CUDA waits for the GPU when pinned memory is released. So idle memory over the cache limit stays while the caller's
 * stream is busy, up to a few requests' worth, and while a capture can be seen. */
static bool should_release_host_memory(const miss *job) {
    const cp_pool *pool = job->pool;
    uint64_t excess = cp_excess(pool->order.idle.bytes, pool->space.cache_limit);
    if (!excess || pool->backing.kind != CP_PINNED) return excess && pool->device < 0;
    if (cp_check_no_capture() || cp_owners_check_no_capture(&pool->order.owners, false)) return false;
    const cp_owner *stream = job->caller->stream;
    return !stream || excess > 4 * job->request.size || cp_cu.StreamQuery(stream->handle) == 0;
}

/* Upkeep that is left for a miss. If it fails, the miss goes on without it. */
static void tidy(miss *job) {
    cp_pool *pool = job->pool;
    cp_space *space = &pool->space;
    if (cp_policy_too_many_unmaps_wait(pool->backing.deferred_count - space->safe_unmaps, pool->backing.chunk_count))
        cp_pool_wait(pool, job->caller, job->request.owner);
    if (!cp_captures_hold() && !job->caller->capturing) {
        cp_space_unmap_deferred(space, UNMAPS_PER_MISS);
        if (should_release_host_memory(job))
            cp_space_release(space, pool->backing.held - (pool->order.idle.bytes - space->cache_limit), false);
    }
    cp_captures_let_go();
}

/* When the device or the limit has refused */

static cp_status place_after_releasing(miss *job) {
    cp_pool *pool = job->pool;
    CP_TRY(cp_pool_release(pool, cp_excess(pool->backing.held, job->request.size), true));
    cp_status status = place(job, CP_TIGHT);
    if (status != CP_NO_MEMORY) return status;
    CP_TRY(cp_pool_release(pool, 0, true));
    return place(job, CP_TIGHT);
}

static cp_status place_after_waiting(miss *job) {
    cp_pool *pool = job->pool;
    cp_status status = CP_NO_MEMORY;
    for (int round = 0; round < ROUNDS && status == CP_NO_MEMORY; round++) {
        uint64_t tick = pool->order.tick;
        status = cp_pool_wait(pool, job->caller, NULL);
        if (status == CP_CAPTURING) { /* only fences may be waited for, and nothing may be unmapped */
            while (cp_pool_wait_for_fence(pool, job->caller)) continue;
            return place(job, CP_TIGHT);
        }
        if (status || try_cache(job)) return status;
        status = place_after_releasing(job);
        if (status == CP_NO_MEMORY) CP_TRY(cp_pool_release(pool, 0, true)); /* what it got is of more use to others */
        if (tick == pool->order.tick) break;                                /* nothing was freed during the wait */
    }
    return status;
}

static cp_status overflow(miss *job, cp_attempt attempt) {
    cp_pool *pool = job->pool;
    CP_TRY(cp_space_test_host_chunks(&pool->space));
    cp_status status = place(job, CP_OVERFLOW);
    /* Idle host chunks that do not suit the block may be using up the budget. */
    for (int round = 0; round < 2 && status == CP_NO_MEMORY; round++) {
        if (cp_pool_shrink(pool, job->caller, NULL, 0)) break;
        if (round == 0) status = place(job, CP_OVERFLOW);
    }
    if (!status && attempt == CP_LAST_TRY) pool->known_overflow = pool->backing.host_held + pool->backing.host_held / 4;
    return status;
}

static cp_status place_when_short(miss *job, cp_attempt attempt) {
    cp_pool *pool = job->pool;
    cp_timeline *timeline = &pool->order.timeline;
    cp_owner *stream = stream_of(job);
    if (stream && timeline->count && waiting_bytes(job) &&
        cp_order_follow(&pool->order, stream, &timeline->fences[timeline->count - 1], false) == CP_OK) {
        cp_status status = place(job, CP_ROOMY);
        if (status != CP_NO_MEMORY) return status;
    }
    /* A job that is known not to fit skips the waits and the garbage collection, or every block would cost them. */
    bool known = pool->backing.host_held && pool->backing.host_held <= pool->known_overflow;
    bool must_wait = waiting_bytes(job) || pool->space.host_support != CP_HOST_WORKS; /* the test needs a free page */
    cp_status status = known && !must_wait ? CP_NO_MEMORY : place_after_waiting(job);
    bool overflows = pool->space.overflow && (known || attempt == CP_LAST_TRY);
    return status == CP_NO_MEMORY && overflows ? overflow(job, attempt) : status;
}

static cp_status check_possible(const cp_pool *pool, uint64_t live) {
    uint64_t on_device = cp_excess(live, CP_MAX(pool->backing.host_held, pool->space.overflow));
    if (pool->space.limit && on_device > pool->space.limit) return cp_fail(CP_NO_MEMORY, "the pool's limit is too low");
    if (pool->backing.kind != CP_MANAGED && on_device > pool->backing.total)
        return cp_fail(CP_NO_MEMORY, "the live blocks would not fit");
    return CP_OK;
}

static cp_status get_memory(miss *job, cp_attempt attempt) {
    if (!job->caller->capturing) bound_waiting_memory(job);
    if (job->block) return CP_OK;
    tidy(job);
    cp_status status = place(job, CP_ROOMY);
    return status == CP_NO_MEMORY ? place_when_short(job, attempt) : status;
}

cp_status cp_pool_miss(cp_pool *pool, cp_request request, const cp_caller *caller, cp_attempt attempt,
                       cp_span **block) {
    miss job = {.pool = pool, .request = request, .caller = caller};
    if (!try_cache(&job)) {
        cp_order_poll(&pool->order, caller, request.owner);
        try_cache(&job);
    }
    if (!job.block && attempt == CP_CACHED_ONLY) return CP_NOT_CACHED;
    pool->counters.misses++;
    cp_status status = CP_OK;
    if (!job.block) {
        uint64_t live = pool->counters.live_bytes + request.size;
        CP_TRY(check_possible(pool, live));
        cp_scope scope;
        status = cp_enter(&scope, cp_pool_working_device(pool));
        cp_policy_note_miss(&pool->policy, live, cp_clock());
        if (!status) status = get_memory(&job, attempt);
        cp_policy_note_miss(&pool->policy, 0, cp_clock());
        cp_leave(&scope);
    }
    *block = job.block;
    return status;
}
