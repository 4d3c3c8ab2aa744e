#include "state.h"

_Atomic(void (*)(const cp_event *)) cp_observer;
_Atomic(uint32_t (*)(void)) cp_site_of_caller;

/* Frees */

static void note_free(cp_pool *pool, const cp_block *block) {
    pool->placer.live -= block->size;
    cp_block_info info = {block->address, block->size - block->padding, block->freed_on, block->site};
    cp_pool_observe(pool, CP_FREED, info);
}

void cp_pool_finish_frees(cp_pool *pool) {
    if (!pool->freed) return;
    pool->latest = NULL;
    cp_block *oldest = NULL;
    for (cp_block *block = atomic_exchange(&pool->freed, NULL), *next; block; block = next) {
        next = block->next;
        block->next = oldest;
        oldest = block;
    }
    for (cp_block *block = oldest, *next; block; block = next) {
        next = block->next;
        note_free(pool, block);
        cp_order_free(&pool->order, block);
    }
    if (cp_pool_spare_bytes(pool) > pool->placer.policy.cache_limit) pool->owes_shrink = true;
}

void cp_pool_queue_free(cp_pool *pool, cp_block *block, bool may_wait) {
    cp_block *before = pool->freed;
    do block->next = before;
    while (!atomic_compare_exchange_weak(&pool->freed, &before, block));
    if (may_wait && !before && !cp_observer) return;
    if (pthread_mutex_trylock(&pool->lock) == 0) cp_pool_unlock(pool);
}

/* The lock */

void cp_pool_unlock(cp_pool *pool) {
    do {
        cp_pool_finish_frees(pool);
        bool owes = pool->owes_trim | pool->owes_shrink | cp_backing_of(pool)->needs_repair;
        bool routine = !owes && !pool->may_reset && !pool->lost && pool->device >= 0 &&
                       pool->placer.policy.cache_limit == UINT64_MAX;
        atomic_store_explicit(&pool->routine, routine, memory_order_relaxed);
        pthread_mutex_unlock(&pool->lock);
    } while (pool->freed && pthread_mutex_trylock(&pool->lock) == 0);
}

static cp_status repair(cp_pool *pool) {
    CP_ENTER(pool->device);
    return cp_backing_repair(cp_backing_of(pool));
}

cp_status cp_pool_lock(cp_pool *pool) {
    if (pool->generation != cp_generation) return cp_fail_forked();
    pthread_mutex_lock(&pool->lock);
    pool->latest = NULL;
    cp_pool_finish_frees(pool);
    if (cp_backing_of(pool)->needs_repair && cp_may_call_cuda() && !cp_pool_check_context(pool)) repair(pool);
    return CP_OK;
}

cp_status cp_pool_check_context(cp_pool *pool) {
    uint64_t context_id = pool->context_id;
    if (!pool->lost && pool->device >= 0) CP_TRY(cp_context_id(pool->device, &context_id));
    pool->lost |= context_id != pool->context_id;
    if (!pool->lost) return CP_OK;
    return cp_fail(CP_CONTEXT_LOST,
                   "the CUDA context was reset, as numba.cuda.close() does, and this pool's memory went with it. "
                   "Drop its arrays and make a new pool");
}

cp_status cp_pool_lock_to_change(cp_pool *pool) {
    cp_this_thread()->may_call_cuda = true; /* or the caller would not ask for this */
    CP_TRY(cp_pool_lock(pool));
    cp_status status = cp_pool_check_context(pool);
    if (status) cp_pool_unlock(pool);
    return status;
}

/* Pinned memory belongs to no device, but the calls for it need some context. Prefer one that exists. */
int cp_pool_working_device(cp_pool *pool) {
    if (cp_backing_of(pool)->kind != CP_PINNED) return pool->device;
    int current = cp_current_device();
    uint64_t active = current < 0 ? cp_active_devices() : 0;
    return current >= 0 ? current : active ? __builtin_ctzll(active) : 0;
}

cp_status cp_pool_find_block(cp_pool *pool, uint64_t address, cp_block **result) {
    CP_FOR_EACH_SPAN (span, &cp_space_of(pool)->heap) {
        cp_block *block = *result = cp_block_starting_with(span);
        if (block && block->state == CP_LIVE && address - block->address < block->size) return CP_OK;
    }
    return cp_fail(CP_BAD_POINTER, "%#llx is not in a live block of this pool", (unsigned long long)address);
}

/* Waiting */

/* Other threads must be able to go on, as the GPU may be waiting for work that they have yet to queue. */
static void begin_wait(cp_pool *pool) {
    pool->in_driver++;
    cp_pool_unlock(pool);
}

static cp_status end_wait(cp_pool *pool, cp_status status, uint64_t tick) {
    pthread_mutex_lock(&pool->lock);
    pool->in_driver--;
    cp_pool_finish_frees(pool);
    CP_TRY(status);
    pool->waits++;
    cp_order_advance(&pool->order, tick);
    cp_order_collect_graphs(&pool->order);
    cp_order_settle(&pool->order);
    return CP_OK;
}

cp_status cp_pool_wait_for(cp_pool *pool, uint64_t devices) {
    cp_pool_finish_frees(pool);
    uint64_t tick = pool->order.tick;
    begin_wait(pool);
    return end_wait(pool, devices ? cp_wait_for(devices) : CP_OK, tick);
}

cp_status cp_pool_wait(cp_pool *pool) {
    uint64_t devices;
    if (cp_open_captures) return CP_CAPTURING;
    cp_pool_finish_frees(pool);
    bool any_may_use = pool->device < 0 && pool->order.captured; /* a graph that has pinned memory can run on any GPU */
    uint64_t tick = pool->order.tick, known = any_may_use ? UINT64_MAX : pool->order.devices;
    begin_wait(pool);
    cp_status status = cp_find_devices_to_await(pool->device, known, &devices);
    if (!status) status = cp_wait_for(devices);
    return end_wait(pool, status, tick);
}

cp_status cp_pool_wait_beside_capture(cp_pool *pool) {
    uint64_t tick = pool->order.tick, known = pool->order.devices, devices;
    begin_wait(pool);
    cp_status status = cp_find_devices_to_await(pool->device, known, &devices);
    CP_FOR_EACH_DEVICE (device, devices)
        if (!status) status = cp_wait_beside_capture(device);
    return end_wait(pool, status, tick);
}

cp_status cp_pool_wait_for_fence(cp_pool *pool) {
    if (!pool->order.fence.devices) return CP_OK;
    cp_fence fence = cp_fence_share(&pool->order.fence);
    uint64_t tick = pool->order.fence_tick;
    begin_wait(pool);
    cp_status status = cp_fence_wait(&fence);
    cp_fence_drop(&fence);
    return end_wait(pool, status, tick);
}

cp_status cp_pool_wait_for_marker(cp_pool *pool, cp_marker *marker) {
    cp_marker_share(marker);
    begin_wait(pool);
    cp_status status = cp_marker_wait(marker);
    if (!status && !cp_marker_is_complete(marker)) status = CP_DRIVER_ERROR; /* or the caller would wait for ever */
    cp_marker_drop(marker);
    return end_wait(pool, status, 0);
}
