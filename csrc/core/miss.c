#include "miss.h"

#include "trim.h"

enum {
    /* While one thread waits for the GPU, others can take the memory that it waits for, or free more. */
    ROUNDS = 3,
    /* A fresh fence on an idle GPU may take a moment to complete. */
    QUERIES = 200,
};
/* The pinned memory that may wait for a busy stream before the host waits too. */
#define LEAST_PENDING_ON_HOST (256 * CP_MIB)

cp_request cp_request_for(cp_pool *pool, const cp_block *block) {
    cp_order *order = &pool->order;
    cp_owner *owner = block->owner, *graph = order->on_host ? NULL : block->capture;
    cp_free_list *idle = &cp_space_of(pool)->idle;
    cp_request request = {
        .size = block->size, .lists = {idle}, .fresh = cp_order_fresh_list(order, graph ? graph : owner)};
    if (order->on_host || !owner->stream) return request;
    request.lists[0] = graph ? &graph->list : &owner->list;
    request.plain = owner->stream->foreign; /* so that cuMemFree will wait for that context */
    request.lists[1] = request.plain ? NULL : idle;
    if (request.plain) request.fresh = request.lists[0];
    /* A graph can be launched on any stream, so it takes its own stream's memory only once that has finished. */
    if (graph && !request.plain && (owner->last_free <= order->done || graph->unordered))
        request.lists[2] = &owner->list;
    return request;
}

static cp_status try_cache(cp_pool *pool, cp_block *block) {
    cp_pool_finish_frees(pool);
    cp_request request = cp_request_for(pool, block);
    return cp_place_cached(&pool->placer, &request, block);
}

/* Memory that waits for the GPU. These give CP_NOT_CACHED if they have not placed the block. */

static bool is_capturing(const cp_pool *pool, const cp_block *block) { return block->capture && !pool->order.on_host; }

static cp_status take_finished(cp_pool *pool, cp_block *block) {
    cp_order *order = &pool->order;
    cp_owner *owner = block->owner;
    bool gained = cp_order_collect_graphs(order);
    if (is_capturing(pool, block)) {
        cp_order_poll_fence(order);
        if (block->capture->graph->group) cp_order_settle_group(order, block->capture);
        return try_cache(pool, block);
    }
    if (order->on_host) {
        CP_FOR_EACH_OWNER (each, &order->owners) gained |= cp_order_poll(order, each, owner->stream);
    } else if (owner->stream) {
        gained |= cp_order_inherit(order, owner, false);
        gained |= cp_order_poll(order, owner, owner->stream);
    }
    return gained ? try_cache(pool, block) : CP_NOT_CACHED;
}

static cp_status wait_on_host(cp_pool *pool, cp_owner *owner) {
    cp_block *oldest = owner->first_pending;
    bool can_wait = cp_uses_poll(oldest, owner->stream) && oldest->uses;
    if (!can_wait) return cp_order_follow(&pool->order, owner); /* which then makes no stream wait */
    return cp_pool_wait_for_marker(pool, oldest->uses->marker);
}

/* Takes the stream's own pending blocks, the oldest first, until the block fits or only `allowed` bytes are left. */
static cp_status take_pending(cp_pool *pool, cp_block *block, uint64_t allowed) {
    cp_owner *owner = block->owner;
    cp_status status = CP_NOT_CACHED;
    while (status == CP_NOT_CACHED && owner->pending_bytes > allowed && !is_capturing(pool, block)) {
        if (pool->order.on_host ? wait_on_host(pool, owner) : cp_order_follow(&pool->order, owner)) break;
        status = try_cache(pool, block);
    }
    return status;
}

/* A second generation of blocks lets one batch be filled while another stream reads the last. */
static uint64_t pending_allowance(const cp_pool *pool, const cp_owner *owner) {
    return CP_MAX(owner->peak_bytes, pool->order.on_host ? LEAST_PENDING_ON_HOST : 0);
}

static cp_status take_from_others(cp_pool *pool, cp_block *block) {
    cp_order *order = &pool->order;
    cp_space *space = cp_space_of(pool);
    cp_owner *owner = block->owner;
    const cp_policy *policy = &pool->placer.policy;
    /* The first two tests spare most misses the walk over all owners. */
    uint64_t at_most = cp_pool_spare_bytes(pool) - space->idle.bytes - owner->list.bytes - owner->pending_bytes;
    if (!cp_policy_much_is_idle(policy, at_most)) return CP_NOT_CACHED;
    cp_order_poll_fence(order);
    if (order->fence.devices && order->done == order->handed_over) return CP_NOT_CACHED;
    uint64_t horizon = cp_graph_horizon();
    if (!cp_policy_much_is_idle(policy, cp_order_waiting_bytes(order, owner, horizon))) return CP_NOT_CACHED;
    cp_order_fence_up_to(order, order->tick);
    if (order->done == order->handed_over) return CP_NOT_CACHED;
    cp_order_hand_over(order, owner, horizon);
    return try_cache(pool, block);
}

/* A library that names no stream, such as Numba, reuses nothing without a wait. Its own allocator waits too. */
static cp_status take_after_any_stream(cp_pool *pool, cp_block *block) {
    cp_order *order = &pool->order;
    cp_placer *placer = &pool->placer;
    bool names_none = block->owner == order->any_stream;
    uint64_t gain = names_none ? cp_pool_spare_bytes(pool) - placer->space.idle.bytes : order->any_stream->list.bytes;
    if (order->on_host || gain < placer->space.backing.page) return CP_NOT_CACHED;
    if (cp_policy_may_grow(&placer->policy, &placer->space, placer->live + block->size, block->size))
        return CP_NOT_CACHED;
    if (cp_pool_wait(pool)) return CP_NOT_CACHED;
    cp_order_hand_over(order, NULL, cp_graph_horizon());
    return try_cache(pool, block);
}

/* New memory */

static bool all_devices_are_idle(cp_order *order) {
    if (cp_order_record_fence(order)) return false;
    for (int query = 0; query < QUERIES && order->fence.devices; query++) cp_order_poll_fence(order);
    return !order->fence.devices;
}

/* CUDA waits for the GPU when pinned memory is released, so that is done only while no GPU has work. Until then, new
 * chunks are made larger than asked, so that a size that keeps rising does not leave a chunk behind each time. */
static void enforce_host_cache_limit(cp_pool *pool, cp_request *request) {
    cp_space *space = cp_space_of(pool);
    uint64_t cache_limit = pool->placer.policy.cache_limit, excess = cp_excess(space->idle.bytes, cache_limit);
    if (!excess || !cp_pool_has_free_chunk(pool, NULL)) return;
    if (space->backing.kind == CP_PAGEABLE || all_devices_are_idle(&pool->order))
        cp_pool_release(pool, space->backing.held - excess, UINT64_MAX, pool->order.any_stream);
    else
        request->least_chunk = request->size + CP_MIN(request->size, cache_limit) / 2;
}

static void make_room_for_a_lane(cp_pool *pool) {
    cp_space *space = cp_space_of(pool);
    if (!cp_policy_lanes_are_full(space) || cp_open_captures) return;
    cp_order_fence_up_to(&pool->order, pool->order.tick);
    cp_lanes_evict(&space->lanes, pool->order.done, cp_graph_horizon(), true);
    cp_lanes_sweep(&space->lanes);
}

static cp_status place_new(cp_pool *pool, cp_block *block, bool plain) {
    cp_request request = cp_request_for(pool, block);
    CP_ENTER(request.plain ? -1 : cp_pool_working_device(pool));
    request.plain |= plain;
    if (pool->order.on_host) enforce_host_cache_limit(pool, &request);
    make_room_for_a_lane(pool);
    return cp_place_new(&pool->placer, &request, block);
}

static cp_status place(cp_pool *pool, cp_block *block) {
    cp_status status = try_cache(pool, block);
    return status == CP_NOT_CACHED ? place_new(pool, block, false) : status;
}

/* When the device or the limit has refused */

/* The asking stream gets all the large ranges, since ranges merge only within one list. The small ones stay idle, or
 * every other stream would need a new page for its next scalar. */
static cp_status place_after_hand_over(cp_pool *pool, cp_block *block, uint64_t horizon) {
    cp_space *space = cp_space_of(pool);
    const cp_stream *stream = block->owner->stream;
    cp_order_hand_over(&pool->order, NULL, horizon);
    if (stream && !stream->foreign && !block->capture && !pool->order.on_host)
        cp_heap_transfer_zones(&space->heap, &space->idle, CP_LARGE, UINT64_MAX, &block->owner->list);
    return place(pool, block);
}

/* The streams that a living graph may know of give up their memory last. */
static cp_status place_with_all_streams_memory(cp_pool *pool, cp_block *block) {
    uint64_t horizon = cp_graph_horizon();
    cp_status status = place_after_hand_over(pool, block, horizon);
    return status == CP_NO_MEMORY && horizon ? place_after_hand_over(pool, block, 0) : status;
}

/* A capture allows no wait for the device, only for the fence from before it. */
static cp_status place_during_capture(cp_pool *pool, cp_block *block) {
    CP_TRY(cp_pool_wait_for_fence(pool));
    cp_status status = place_with_all_streams_memory(pool, block);
    if (status == CP_NO_MEMORY && is_capturing(pool, block) && block->owner->list.bytes) {
        block->capture->unordered = true; /* as on CuPy's pool */
        status = place(pool, block);
    }
    if (status != CP_NO_MEMORY) return status;
    bool waited = pool->device >= 0 && !cp_pool_wait_beside_capture(pool);
    if (waited) status = place_with_all_streams_memory(pool, block);
    if (status != CP_NO_MEMORY) return status;
    /* A plain chunk's release waits by itself, but for no other device that lacks peer access. */
    bool alone = pool->device < 0 || !(pool->order.devices & ~cp_bit(pool->device));
    CP_TRY(cp_pool_release_plain(pool, alone ? UINT64_MAX : pool->order.done));
    return place(pool, block);
}

/* Chunks of the wrong sizes, or the driver's limit on mappings or addresses, may be all that is in the way. */
static cp_status place_after_releasing(cp_pool *pool, cp_block *block) {
    cp_space *space = cp_space_of(pool);
    cp_lanes_evict(&space->lanes, pool->order.done, cp_graph_horizon(), false);
    CP_TRY(cp_pool_release(pool, 0, pool->order.done, NULL));
    cp_status status = place(pool, block);
    if (status != CP_NO_MEMORY) return status;
    CP_TRY(cp_pool_release(pool, 0, pool->order.done, NULL)); /* what it got is of more use to others */
    /* A plain chunk needs no mapping and no addresses, and can use a limit's last bytes. */
    bool keeps_headroom = pool->placer.policy.overflow && space->backing.host_held;
    return space->backing.kind == CP_VMM && !keeps_headroom ? place_new(pool, block, true) : status;
}

static cp_status place_after_waiting(cp_pool *pool, cp_block *block) {
    cp_status status = CP_NO_MEMORY;
    for (int round = 0; round < ROUNDS && status == CP_NO_MEMORY; round++) {
        uint64_t tick = pool->order.tick;
        status = cp_pool_spare_bytes(pool) ? cp_pool_wait(pool) : CP_OK;
        if (status == CP_CAPTURING) {
            status = place_during_capture(pool, block);
        } else if (!status) {
            /* A block that is cut from another stream's plain chunk would pin all of it. */
            status = cp_backing_of(pool)->kind == CP_MALLOC ? place_after_releasing(pool, block) : CP_NO_MEMORY;
            if (status == CP_NO_MEMORY) status = place_with_all_streams_memory(pool, block);
            if (status == CP_NO_MEMORY) status = place_after_releasing(pool, block);
        }
        if (tick == pool->order.tick) break;
    }
    return status;
}

static cp_status place_on_host(cp_pool *pool, cp_block *block, uint64_t budget) {
    CP_ENTER(pool->device);
    make_room_for_a_lane(pool);
    if (cp_policy_lanes_are_full(cp_space_of(pool)) && cp_pool_wait(pool) == CP_OK) make_room_for_a_lane(pool);
    cp_request request = cp_request_for(pool, block);
    if (request.plain) return cp_fail(CP_UNSUPPORTED, "only a primary context can use host memory");
    return cp_place_overflow(&pool->placer, request, budget, block);
}

/* A job that is known not to fit skips the waits and the garbage collection, or every block would cost them. They come
 * again each time that its host memory has grown by a quarter. */
static cp_status place_when_short(cp_pool *pool, cp_block *block, cp_attempt attempt) {
    uint64_t overflow = pool->placer.policy.overflow;
    bool may_inherit = block->owner->stream && !pool->order.on_host && !block->capture;
    cp_status status =
        may_inherit && cp_order_inherit(&pool->order, block->owner, true) ? try_cache(pool, block) : CP_NOT_CACHED;
    if (status == CP_NOT_CACHED) status = take_pending(pool, block, 0);
    if (status == CP_NOT_CACHED) status = place_new(pool, block, false);
    bool known = pool->known_overflow && !cp_order_waiting_bytes(&pool->order, block->owner, 0);
    if (status == CP_NO_MEMORY && known) status = place_on_host(pool, block, CP_MIN(pool->known_overflow, overflow));
    if (status == CP_NO_MEMORY) status = place_after_waiting(pool, block);
    if (status != CP_NO_MEMORY || !overflow || (attempt != CP_LAST_TRY && !pool->known_overflow)) return status;
    status = place_on_host(pool, block, attempt == CP_LAST_TRY ? overflow : CP_MIN(pool->known_overflow, overflow));
    if (status == CP_NO_MEMORY && attempt == CP_LAST_TRY) {
        char reason[CP_MESSAGE_BYTES];
        cp_save_error(reason);
        cp_pool_shrink(pool, 0, NULL);
        return cp_fail(status, "%s", reason);
    }
    uint64_t host_held = cp_backing_of(pool)->host_held;
    if (!status && attempt == CP_LAST_TRY) pool->known_overflow = host_held + host_held / 4;
    return status;
}

static cp_status check_possible(cp_pool *pool, uint64_t size) {
    const cp_space *space = cp_space_of(pool);
    uint64_t overflow = pool->placer.policy.overflow;
    uint64_t most = space->backing.kind == CP_MANAGED ? UINT64_MAX : space->backing.total;
    if (space->limit) most = CP_MIN(most, space->limit);
    if (cp_excess(size, overflow) > space->backing.total && space->backing.kind != CP_MANAGED)
        return cp_fail(CP_TOO_LARGE, "the block is larger than the device");
    if (cp_excess(pool->placer.live + size, CP_MAX(space->backing.host_held, overflow)) > most)
        return cp_fail(CP_NO_MEMORY, "the live blocks would not fit");
    return CP_OK;
}

static cp_status test_host_chunks(cp_pool *pool) {
    CP_ENTER(pool->device);
    return cp_host_chunks_test(&pool->placer.host, cp_space_of(pool), false);
}

static cp_status get_memory(cp_pool *pool, cp_block *block, cp_attempt attempt) {
    CP_TRY(check_possible(pool, block->size));
    cp_status status = take_pending(pool, block, pending_allowance(pool, block->owner));
    if (status == CP_NOT_CACHED) status = take_from_others(pool, block);
    if (status == CP_NOT_CACHED) status = take_after_any_stream(pool, block);
    if (status == CP_NOT_CACHED) status = place_new(pool, block, false);
    if (status == CP_DRIVER_ERROR && cp_backing_of(pool)->proven) status = place_new(pool, block, true);
    /* The test needs room on the device, and a first mapping that has settled the backend. */
    if (!status && pool->placer.policy.overflow && pool->placer.host.verdict == CP_HOST_UNTESTED)
        test_host_chunks(pool);
    return status == CP_NO_MEMORY ? place_when_short(pool, block, attempt) : status;
}

cp_status cp_pool_miss(cp_pool *pool, cp_block *block, cp_attempt attempt) {
    cp_status status = take_finished(pool, block);
    if (status == CP_NOT_CACHED && attempt == CP_CACHED_ONLY) return status;
    pool->misses++;
    if (status != CP_NOT_CACHED) return status;
    pool->in_driver++;
    status = get_memory(pool, block, attempt);
    pool->in_driver--;
    return status;
}
