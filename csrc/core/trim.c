#include "trim.h"

bool cp_pool_holds_spare(const cp_pool *pool) {
    return cp_pool_spare_bytes(pool) || pool->backing.deferred_count || pool->space.holes.bytes;
}

cp_status cp_pool_release(cp_pool *pool, uint64_t keep, bool device_only) {
    cp_status status = cp_captures_hold() ? CP_OK : cp_space_release(&pool->space, keep, device_only);
    cp_captures_let_go();
    return status;
}

cp_status cp_pool_shrink(cp_pool *pool, const cp_caller *caller, const cp_owner *only, uint64_t keep) {
    cp_scope scope;
    cp_status status = cp_enter(&scope, cp_pool_working_device(pool));
    if (!status) status = cp_pool_wait(pool, caller, only);
    cp_policy_note_release(&pool->policy, pool->backing.held);
    if (!status) status = cp_pool_release(pool, keep, false);
    cp_owners_sweep(&pool->order.owners, false);
    cp_leave(&scope);
    return status;
}

/* The pool's streams went with their work, but a peer's may still be reading. */
void cp_pool_salvage(cp_pool *pool) {
    while (pool->waiting) pthread_cond_wait(&pool->awake, &pool->lock);
    if (!cp_pool_holds_spare(pool) || cp_pool_wait(pool, NULL, NULL)) return;
    pool->backing.lost = true;
    cp_pool_release(pool, 0, false);
}

cp_status cp_pool_trim(cp_pool *pool, const uintptr_t *stream) {
    cp_status status = cp_pool_lock_to_change(pool);
    if (status == CP_CONTEXT_LOST && !cp_pool_lock(pool)) {
        cp_pool_salvage(pool);
        cp_pool_unlock(pool);
    }
    if (status) return status;
    cp_caller caller = {0};
    if (stream) {
        cp_stream named = {.handle = *stream, .device = pool->device};
        status = cp_caller_identify(&pool->order.owners, &named, &caller);
    }
    if (!status && cp_pool_holds_spare(pool)) status = cp_pool_shrink(pool, &caller, caller.stream, 0);
    if (status == CP_CAPTURING) cp_order_poll(&pool->order, &caller, NULL);
    cp_caller_leave(&caller);
    cp_owners_sweep(&pool->order.owners, false);
    if (!status) {
        cp_policy_note_trim(&pool->policy, pool->counters.live_bytes);
        pool->known_overflow = 0;
    }
    cp_pool_unlock(pool);
    return status == CP_CAPTURING ? CP_OK : status;
}

/* Trims to half the limit, so that the next free does not wait again; and not at all if no chunk would go. */
void cp_pool_enforce_cache_limit(cp_pool *pool, cp_span *freed, bool was_over, cp_stream *stream) {
    if (pool->waiting) {
        pool->owes_trim = true;
        return;
    }
    /* If it was over already and nothing could go, then only the chunks around this block have changed. */
    bool only_here = was_over && !pool->owes_trim;
    if (!(only_here ? cp_releasable_around(&pool->space, &freed, false) : cp_releasable(&pool->space, false))) return;
    uint64_t keep = pool->counters.live_bytes + pool->space.cache_limit / 2;
    cp_caller caller;
    pool->owes_trim = false;
    cp_status status = cp_caller_identify(&pool->order.owners, stream, &caller);
    if (!status) status = cp_pool_shrink(pool, &caller, NULL, keep);
    if (status) pool->owes_trim = true;
    cp_caller_leave(&caller);
}
