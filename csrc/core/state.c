#include "state.h"

#include "../platform/devices.h"

cp_status cp_pool_lock(cp_pool *pool) {
    if (pool->generation != cp_generation) return cp_fail_forked();
    pthread_mutex_lock(&pool->lock);
    cp_pool_finish_free(pool);
    return CP_OK;
}

cp_status cp_pool_check_context(cp_pool *pool) {
    cp_status status = pool->lost ? CP_CONTEXT_LOST : CP_OK;
    if (!status && pool->device >= 0) status = cp_context_check(pool->device, pool->context_id);
    if (status != CP_CONTEXT_LOST) return status;
    pool->lost = true;
    return cp_fail(status,
                   "the CUDA context was reset, as numba.cuda.close() does, and this pool's memory went with it. "
                   "Drop its arrays and make a new pool");
}

cp_status cp_pool_lock_to_change(cp_pool *pool) {
    CP_TRY(cp_pool_lock(pool));
    while (pool->waiting) pthread_cond_wait(&pool->awake, &pool->lock);
    cp_pool_finish_free(pool);
    cp_status status = cp_pool_check_context(pool);
    if (status) cp_pool_unlock(pool);
    return status;
}

/* Pinned memory belongs to no device, but the calls for it need some context. Prefer one that exists. */
int cp_pool_working_device(const cp_pool *pool) {
    if (pool->backing.kind != CP_PINNED) return pool->device;
    int current = cp_current_device();
    uint64_t active = current < 0 ? cp_active_devices() : 0;
    return current >= 0 ? current : active ? __builtin_ctzll(active) : 0;
}

cp_status cp_pool_find_block(cp_pool *pool, uint64_t address, cp_span **block) {
    CP_FOR_EACH_SPAN (span, &pool->heap) {
        *block = span;
        if (span->state == CP_LIVE && address - span->address < span->size) return CP_OK;
    }
    return cp_fail(CP_BAD_POINTER, "%#llx is not in a live block of this pool", (unsigned long long)address);
}

/* The lock is let go during a wait, because a host callback on one of the streams may free a block. */
static void begin_wait(cp_pool *pool) {
    pool->waiting = true;
    cp_pool_unlock(pool);
}

static void end_wait(cp_pool *pool, cp_status status) {
    pthread_mutex_lock(&pool->lock);
    pool->waiting = false;
    pool->counters.waits += status == CP_OK;
    pthread_cond_broadcast(&pool->awake);
}

cp_status cp_pool_wait_for(cp_pool *pool, uint64_t devices, const cp_owner *only) {
    cp_order *order = &pool->order;
    if (!pool->lost) CP_TRY(cp_owners_check_no_capture(&order->owners, false));
    uint64_t tick = order->tick, active;
    CP_TRY(cp_find_active_devices(&active));
    devices &= active; /* a wait must not bring back a context that was reset */
    if (devices) {
        begin_wait(pool);
        cp_status status = cp_wait_for(devices);
        if (!status && pool->device >= 0) cp_wait_briefly_for(active & ~devices);
        end_wait(pool, status);
        CP_TRY(status);
    }
    cp_order_synced(order, tick, only);
    cp_space_note_wait(&pool->space);
    return CP_OK;
}

cp_status cp_pool_wait(cp_pool *pool, const cp_caller *caller, const cp_owner *only) {
    if (caller && caller->capturing) return CP_CAPTURING;
    uint64_t devices;
    CP_TRY(cp_order_find_devices(&pool->order, cp_pool_working_device(pool), &devices));
    return cp_pool_wait_for(pool, devices, only);
}

/* Only a poll or a wait forgets an owner, so the timeline outlasts this one. A free may record the fence's event again
 * meanwhile, which can only make the wait longer. */
bool cp_pool_wait_for_fence(cp_pool *pool, const cp_caller *caller) {
    cp_timeline *timeline = cp_order_oldest_timeline(&pool->order);
    if (!timeline) return false;
    cp_fence fence = timeline->fences[0];
    begin_wait(pool);
    cp_status status = cp_fence_wait(&fence);
    end_wait(pool, status);
    if (status) return false;
    cp_timeline_advance(timeline, fence.tick);
    cp_order_poll(&pool->order, caller, NULL);
    return true;
}
