#include "pool.h"

#include "trim.h"

#include <stdlib.h>

#define MOST_BYTES ((uint64_t)1 << 55) /* so that no sum of sizes overflows */

/* Whether a call on this stream needs nothing but the heap. */
static inline bool is_routine(const cp_pool *pool, const cp_stream *stream) {
    if (!pool->routine || cp_open_captures) return false;
    if (stream->handle == CU_STREAM_LEGACY_HANDLE) return true;
    if (!cp_may_call_cuda() || pool->in_driver || stream->foreign || cp_is_other_threads(stream)) return false;
    return !cp_is_capturing(stream->handle);
}

/* Allocating */

static inline cp_block *new_block(cp_pool *pool, uint64_t size, cp_owner *owner, uint32_t site) {
    cp_heap *heap = &cp_space_of(pool)->heap;
    if (cp_heap_reserve(heap, 1)) return NULL;
    cp_block *block = cp_heap_new_record(heap);
    uint64_t rounded = cp_round_up(size, CP_ALIGNMENT);
    *block = (cp_block){
        .size = rounded, .owner = owner, .site = site, .thread = cp_thread(), .padding = (uint16_t)(rounded - size)};
    return block;
}

static inline void hand_out(cp_pool *pool, cp_block *block, uintptr_t stream) {
    cp_owner *owner = block->owner;
    owner->references++;
    owner->live_bytes += block->size;
    owner->peak_bytes = CP_MAX(owner->peak_bytes, owner->live_bytes);
    pool->placer.live += block->size;
    pool->peak_live = CP_MAX(pool->peak_live, pool->placer.live);
    cp_policy_note_block(&pool->placer.policy, block->size, pool->placer.live);
    if (pool->device >= 0) cp_note_thread(pool->device);
    cp_pool_observe(pool, CP_ALLOCATED,
                    (cp_block_info){block->address, block->size - block->padding, stream, block->site});
}

/* If the latest block has been freed and nothing else has happened, the same request would find the same place. */
static inline cp_block *take_latest_again(cp_pool *pool, uint64_t size, cp_owner *owner, uint32_t site) {
    cp_block *block = pool->latest;
    if (!block || block != pool->freed || block->next || block->uses || block->untracked || block->is_lost) return NULL;
    bool same = block->size - block->padding == size && block->owner == owner && block->thread == cp_thread() &&
                block->site == site;
    if (!same || cp_observer || !atomic_compare_exchange_strong(&pool->freed, &block, NULL)) return NULL;
    cp_policy_note_block(&pool->placer.policy, block->size, pool->placer.live);
    return block;
}

static inline cp_block *take_cached(cp_pool *pool, uint64_t size, cp_owner *owner, uintptr_t stream, uint32_t site) {
    cp_pool_finish_frees(pool);
    cp_block *block = new_block(pool, size, owner, site);
    if (!block) return NULL;
    cp_request request = {.size = block->size, .lists = {&owner->list, &cp_space_of(pool)->idle}};
    if (cp_place_cached(&pool->placer, &request, block)) {
        cp_heap_drop_record(&cp_space_of(pool)->heap, block);
        return NULL;
    }
    hand_out(pool, block, stream);
    return pool->latest = block;
}

cp_block *cp_pool_try_allocate(cp_pool *pool, uint64_t size, uintptr_t stream, uint32_t site) {
    if (size >= MOST_BYTES || pool->generation != cp_generation || pthread_mutex_trylock(&pool->lock)) return NULL;
    cp_stream_name name = {.handle = stream, .device = pool->device};
    cp_owner *owner = cp_owners_peek(&pool->order.owners, cp_stream_key(&name));
    cp_block *block = NULL;
    if (owner && is_routine(pool, owner->stream)) {
        block = take_latest_again(pool, size, owner, site);
        if (!block) block = take_cached(pool, size, owner, stream, site);
        pool->hits += block != NULL;
    }
    cp_pool_unlock(pool);
    return block;
}

/* Blocks that other streams freed may be waiting for a call that names this one. */
static void mark_if_wanted(cp_stream *stream) {
    cp_marker *marker = NULL;
    if (stream->mark_wanted) cp_stream_cover(stream, stream->marks, true, &marker);
    cp_marker_drop(marker);
}

/* Sets the block's owners and uses. It gets a reference to each owner, even after a failure. */
static cp_status identify(cp_pool *pool, cp_block *block, cp_stream_name name) {
    cp_owners *owners = &pool->order.owners;
    block->untracked = name.any_stream;
    if (name.any_stream || name.device < 0) return cp_owners_get_special(owners, 0, &block->owner);
    cp_stream *stream;
    cp_graph *graph = NULL;
    CP_TRY(cp_stream_find(&name, true, &stream));
    mark_if_wanted(stream);
    cp_status status = cp_owners_get(owners, stream, NULL, &block->owner);
    if (!status) status = cp_graph_of(stream, true, &graph);
    if (!status && graph) status = cp_owners_get(owners, NULL, graph, &block->capture);
    if (!status) status = cp_uses_add_graph(block, graph);
    if (!status && pool->order.on_host) status = cp_uses_add(block, &name, false, true);
    cp_graph_drop(graph);
    cp_stream_drop(stream);
    return status;
}

static cp_status place(cp_pool *pool, cp_block *block, cp_attempt attempt) {
    bool had_warning = pool->placer.overflowed_bytes, had_refusal = cp_backing_of(pool)->refused_peers;
    cp_request request = cp_request_for(pool, block);
    cp_status status = cp_place_cached(&pool->placer, &request, block);
    if (status != CP_NOT_CACHED) pool->hits += status == CP_OK;
    if (status != CP_NOT_CACHED) return status;
    status = cp_pool_miss(pool, block, attempt);
    if ((!had_warning && pool->placer.overflowed_bytes) || (!had_refusal && cp_backing_of(pool)->refused_peers))
        pool->has_warning = true;
    return status;
}

static cp_status check_mapped(cp_pool *pool) {
    if (!cp_backing_of(pool)->needs_repair) return CP_OK;
    CP_ENTER(pool->device);
    return cp_backing_repair(cp_backing_of(pool));
}

static cp_status allocate(cp_pool *pool, uint64_t size, cp_stream_name stream, uint32_t site, cp_attempt attempt,
                          cp_block **result) {
    if (size >= MOST_BYTES) return cp_fail(CP_TOO_LARGE, "no device is that large");
    if (pool->device >= 0) CP_TRY(cp_adopt_context(pool->device, &stream.context_id));
    CP_TRY(check_mapped(pool));
    cp_pool_catch_up(pool);
    cp_block *block = new_block(pool, size, NULL, site);
    if (!block) return CP_NO_HOST_MEMORY;
    cp_status status = identify(pool, block, stream);
    if (!status && !block->capture) status = cp_uses_join_captures(block);
    if (!status) status = place(pool, block, attempt);
    if (block->owner) block->owner->references--;
    if (status) {
        if (block->capture) block->capture->references--;
        cp_uses_clear(block);
        cp_heap_drop_record(&cp_space_of(pool)->heap, block);
        return status;
    }
    if (cp_backing_of(pool)->kind == CP_PINNED) cp_adopt_context(cp_pool_working_device(pool), &stream.context_id);
    hand_out(pool, block, stream.handle);
    *result = block;
    return CP_OK;
}

cp_status cp_pool_allocate(cp_pool *pool, uint64_t size, cp_stream_name stream, uint32_t site, cp_attempt attempt,
                           cp_block **block) {
    CP_TRY(cp_pool_lock_to_change(pool));
    cp_status status = allocate(pool, size, stream, site, attempt, block);
    if (cp_is_shortage(status)) cp_pool_observe(pool, CP_FAILED, (cp_block_info){0, size, stream.handle, site});
    cp_pool_unlock(pool);
    return status;
}

/* Freeing */

bool cp_pool_try_free(cp_pool *pool, cp_block *block, uintptr_t handle) {
    const cp_stream *stream = block->owner->stream;
    if (!stream || !stream->lasting || stream->destroyed || block->uses || block->untracked) return false;
    cp_stream_name name = {.handle = handle, .device = pool->device};
    if (pool->generation != cp_generation || stream->node.key != cp_stream_key(&name) || !is_routine(pool, stream))
        return false;
    cp_prefetch(block->pieces); /* among many blocks it is cold, and arrives while the caller goes on */
    block->freed_on = handle;
    cp_pool_queue_free(pool, block, true);
    return true;
}

static bool try_to_check_context(cp_pool *pool) {
    uint64_t context_id;
    return pool->device < 0 || (!cp_context_id(pool->device, &context_id) && context_id == pool->context_id);
}

void cp_pool_free(cp_pool *pool, cp_block *block, const cp_stream_name *streams, int count) {
    if (pool->generation != cp_generation) return;
    bool ask = cp_may_call_cuda() && !pool->in_driver;
    block->freed_on = count ? streams->handle : block->owner->stream ? block->owner->stream->handle : 0;
    cp_uses_end(block, streams, count, pool->order.on_host, ask && try_to_check_context(pool));
    cp_pool_queue_free(pool, block, false);
    if (!ask || pthread_mutex_trylock(&pool->lock)) return;
    cp_pool_finish_frees(pool);
    if ((pool->owes_trim || pool->owes_shrink) && !cp_pool_check_context(pool)) cp_pool_catch_up(pool);
    cp_pool_unlock(pool);
}

static cp_status record(cp_pool *pool, cp_block *block, uint64_t address, cp_stream_name name, bool valid_at_free) {
    if (pool->may_reset || pool->lost) CP_TRY(cp_pool_check_context(pool));
    if (!block) CP_TRY(cp_pool_find_block(pool, address, &block));
    CP_TRY(cp_uses_add(block, &name, valid_at_free, pool->order.on_host));
    for (const cp_use *use = block->uses; use; use = use->next)
        if (use->stream && !use->stream->destroyed && use->stream->node.key == cp_stream_key(&name))
            mark_if_wanted(use->stream);
    return CP_OK;
}

cp_status cp_pool_record(cp_pool *pool, cp_block *block, uint64_t address, cp_stream_name stream, bool valid_at_free) {
    cp_this_thread()->may_call_cuda = true;
    CP_TRY(cp_pool_lock(pool));
    cp_status status = record(pool, block, address, stream, valid_at_free);
    cp_pool_unlock(pool);
    return status;
}

/* Settings */

void cp_pool_configure(cp_pool *pool, const cp_options *options) {
    if (cp_pool_lock(pool)) return;
    cp_policy *policy = &pool->placer.policy;
    policy->slack = options->slack;
    policy->move_budget = options->move_budget;
    policy->cache_limit = options->cache_limit;
    policy->overflow = options->overflow;
    pool->always_compact = options->always_compact;
    pool->owes_shrink = cp_pool_spare_bytes(pool) > options->cache_limit;
    uint64_t share = (uint64_t)(options->limit_fraction * (double)cp_backing_of(pool)->total);
    cp_space_of(pool)->limit = options->limit_fraction > 0 ? CP_MAX(1, share) : options->limit;
    cp_pool_unlock(pool);
}

void cp_pool_set_limit(cp_pool *pool, uint64_t limit) {
    if (cp_pool_lock(pool)) return;
    cp_space_of(pool)->limit = limit;
    cp_pool_unlock(pool);
}

void cp_pool_reset_peak(cp_pool *pool) {
    if (cp_pool_lock(pool)) return;
    pool->peak_live = pool->placer.live;
    cp_backing_of(pool)->peak_held = cp_backing_of(pool)->held;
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
    CP_TRY(cp_backing_open(cp_backing_of(pool), options->backend, pool->device));
    CP_TRY(cp_order_init(&pool->order, cp_space_of(pool), pool->device < 0));
    cp_pool_configure(pool, options);
    if (pool->device < 0) return CP_OK;
    CP_TRY(cp_context_retain(pool->device));
    return cp_context_id(pool->device, &pool->context_id);
}

cp_status cp_pool_open(const cp_options *options, int device, cp_pool **result) {
    cp_pool *pool = cp_new(sizeof *pool);
    if (!pool) return CP_NO_HOST_MEMORY;
    pthread_mutex_init(&pool->lock, NULL);
    cp_space_init(cp_space_of(pool));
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
    cp_space *space = cp_space_of(pool);
    cp_status status = pool->placer.live ? CP_NO_MEMORY : cp_pool_check_context(pool);
    if (status == CP_CONTEXT_LOST) cp_pool_salvage(pool);
    if (!status) cp_pool_shrink(pool, 0, NULL);
    bool empty = space->heap.ring.next == &space->heap.ring && !space->lanes.count && !cp_pool_spare_bytes(pool);
    if (empty) cp_fence_drop(&pool->order.fence);
    cp_pool_unlock(pool);
    return empty && cp_markers_clear();
}

void cp_pool_destroy(cp_pool *pool) {
    cp_order_destroy(&pool->order);
    cp_run_cache_clear(&pool->placer.runs);
    cp_space_destroy(cp_space_of(pool));
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}
