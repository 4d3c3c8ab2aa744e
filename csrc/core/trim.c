/* Waiting for the GPU, and giving memory back. */
#include "pool_parts.h"

/* The lock is let go meanwhile, because a host callback on one of the streams may free a block. */
cp_status cp_pool_wait(cp_pool *pool, const cp_caller *caller, const cp_user *only) {
    cp_order *order = &pool->space.order;
    CP_TRY(caller && caller->capturing ? CP_NOT_NOW : cp_users_allow_wait(&order->users));
    uint64_t tick = order->users.clock;
    if (pool->space.backing.kind != CP_PAGEABLE || order->users.count) {
        pool->waiting = true;
        cp_pool_unlock(pool);
        cp_status status = cp_wait_for_devices();
        pthread_mutex_lock(&pool->lock);
        pool->waiting = false;
        pthread_cond_broadcast(&pool->awake);
        if (status) return status;
        pool->counters.waits++;
    }
    cp_order_quiet(order, tick, only);
    return CP_OK;
}

/* A capture may have begun since the wait, and then nothing is released. */
cp_status cp_pool_release(cp_pool *pool, uint64_t keep) {
    cp_status status = cp_captures_hold() ? CP_OK : cp_release(&pool->space, keep);
    cp_captures_let_go();
    return status;
}

/* Pinned memory belongs to no device, but the calls for it need some context. Prefer one that exists. */
int cp_pool_working_device(const cp_pool *pool) {
    if (pool->space.backing.kind != CP_PINNED) return pool->device;
    int current = cp_current_device();
    uint64_t active = current < 0 ? cp_active_devices() : 0;
    return current >= 0 ? current : active ? __builtin_ctzll(active) : 0;
}

cp_status cp_pool_shrink(cp_pool *pool, const cp_caller *caller, const cp_user *only, uint64_t keep) {
    cp_scope scope;
    cp_status status = cp_enter(&scope, cp_pool_working_device(pool));
    if (!status) status = cp_pool_wait(pool, caller, only);
    if (!status) status = cp_pool_release(pool, keep);
    cp_users_sweep(&pool->space.order.users, false);
    cp_leave(&scope);
    return status;
}

bool cp_pool_holds_spare(const cp_pool *pool) {
    return cp_pool_idle_bytes(pool) || pool->space.backing.debris.count || pool->space.holes.count;
}

/* Returns what a reset has left. The pool's streams went with their work, but a peer's may still be reading. */
void cp_pool_salvage(cp_pool *pool) {
    if (!cp_pool_holds_spare(pool)) return;
    uint64_t tick = pool->space.order.users.clock;
    cp_pool_unlock(pool);
    cp_status status = cp_wait_for_devices();
    pthread_mutex_lock(&pool->lock);
    if (status) return;
    pool->space.backing.lost = true;
    cp_order_quiet(&pool->space.order, tick, NULL);
    cp_pool_release(pool, 0);
}

cp_status cp_pool_trim(cp_pool *pool, const uintptr_t *stream) {
    cp_status status = cp_pool_lock_to_change(pool);
    if (status == CP_CONTEXT_LOST && !cp_pool_lock(pool)) {
        cp_pool_salvage(pool);
        cp_pool_unlock(pool);
    }
    if (status) return status;
    cp_space *space = &pool->space;
    cp_caller caller = {0};
    if (stream) {
        cp_stream named = {.handle = *stream, .device = pool->device};
        status = cp_caller_identify(&space->order.users, &named, &caller);
    }
    if (!status && cp_pool_holds_spare(pool)) status = cp_pool_shrink(pool, &caller, caller.stream, 0);
    cp_caller_leave(&caller);
    if (status == CP_NOT_NOW) cp_order_poll(&space->order, NULL, NULL);
    cp_users_sweep(&space->order.users, false);
    if (!status) cp_forget_peaks(space, pool->counters.live_bytes);
    cp_pool_unlock(pool);
    return status == CP_NOT_NOW ? CP_OK : status;
}

/* Trims to half the limit, so that the next free does not wait again; and not at all if no chunk would go. */
void cp_pool_enforce_cache_limit(cp_pool *pool, const cp_span *freed, bool was_over, cp_stream *stream) {
    if (pool->waiting) {
        pool->owes_trim = true;
        return;
    }
    if (was_over && !pool->owes_trim ? !cp_releasable_around(&pool->space, &freed) : !cp_releasable(&pool->space))
        return;
    cp_caller caller;
    pool->owes_trim = false;
    if (cp_caller_identify(&pool->space.order.users, stream, &caller) ||
        cp_pool_shrink(pool, &caller, NULL, pool->counters.live_bytes + pool->cache_limit / 2))
        pool->owes_trim = true;
    cp_caller_leave(&caller);
}
