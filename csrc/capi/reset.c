/* For a library that can reset a context under the pools. */
#include "../core/pool.h"
#include "api.h"

void cp_pool_before_reset(cp_pool *pool, int device) {
    bool pinned = cp_backing_of(pool)->kind == CP_PINNED;
    if (!(pinned || pool->device == device) || !(cp_active_devices() >> device & 1)) return;
    cp_pool_trim(pool, NULL); /* a reset leaves virtual memory held */
    if (!pinned) {
        cp_pool_expect_reset(pool);
    } else if (!cp_pool_lock(pool)) {
        pool->lost |= cp_backing_of(pool)->held != 0;
        cp_pool_unlock(pool);
    }
}

bool cp_pool_is_lost(cp_pool *pool) {
    if (cp_pool_lock(pool)) return false;
    bool lost = cp_pool_check_context(pool) == CP_CONTEXT_LOST;
    cp_pool_unlock(pool);
    return lost;
}
