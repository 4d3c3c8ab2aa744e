/* The steps taken when the cache has no room. */
#include "pool_parts.h"

#define MAY_STRAND (256 * CP_MIB) /* or the peak of live bytes, if that is more */

static cp_status place(cp_pool *pool, cp_request request, bool tight, cp_span **block) {
    cp_space *space = &pool->space;
    if ((*block = cp_place_cached(space, request))) return CP_OK;
    cp_status status = cp_place_new(space, request, tight, block);
    pool->counters.peak_held_bytes = CP_MAX(pool->counters.peak_held_bytes, space->backing.held);
    if (!status) space->high_held = CP_MAX(space->high_held, space->backing.held);
    return status;
}

/* The device or the limit has refused. Each step costs the user more than the one before. */
static cp_status place_when_short(cp_pool *pool, cp_request request, const cp_caller *caller, cp_span **block) {
    cp_order *order = &pool->space.order;
    cp_status status = CP_NO_MEMORY;
    if (request.taker && request.taker == caller->stream && cp_order_borrow(order, request.taker))
        status = place(pool, request, false, block);
    for (int round = 0; round < 3 && status == CP_NO_MEMORY; round++) {
        uint64_t clock = order->users.clock;
        status = cp_pool_wait(pool, caller, NULL);
        if (status == CP_NOT_NOW) { /* a capture is open: wait for single streams, and unmap nothing */
            pool->counters.waits += cp_order_borrow(order, NULL);
            return place(pool, request, true, block);
        }
        if (status || (*block = cp_place_cached(&pool->space, request))) return status;
        CP_TRY(cp_pool_release(pool, 0));
        status = place(pool, request, true, block);
        if (status == CP_NO_MEMORY) CP_TRY(cp_pool_release(pool, 0)); /* what it got is of more use to others */
        if (clock == order->users.clock) break;                       /* nothing was freed during the wait */
    }
    return status;
}

/* The rare reasons to wait while memory is plentiful. If the wait fails, the miss goes on without it. */
static void tidy(cp_pool *pool, cp_request request, const cp_caller *caller) {
    cp_space *space = &pool->space;
    /* Memory passes from or to a caller that names no stream only by a wait for the whole device. */
    bool unseen =
        space->order.unseen_bytes || (!request.taker && !space->order.host && cp_order_is_busy(&space->order));
    /* So does what is left on streams that never call again, which would otherwise grow until the device is full. */
    uint64_t bearable = CP_MAX(MAY_STRAND, space->high_live);
    unseen = unseen || (cp_pool_idle_bytes(pool) > bearable && cp_order_stranded(&space->order) > bearable);
    if (space->order.host && cp_pool_idle_bytes(pool) > pool->cache_limit && cp_releasable(space))
        cp_pool_shrink(pool, caller, NULL, pool->counters.live_bytes + pool->cache_limit);
    else if (cp_debris_has_piled_up(space) || (unseen && space->backing.held + request.size > cp_allowance(space)))
        cp_pool_shrink(pool, caller, NULL, UINT64_MAX);
}

cp_status cp_pool_miss(cp_pool *pool, cp_request request, const cp_caller *caller, cp_span **block) {
    cp_space *space = &pool->space;
    uint64_t live = pool->counters.live_bytes + request.size, high_live = space->high_live;
    if (space->limit && live > space->limit) return cp_fail(CP_NO_MEMORY, "the pool's limit is too low");
    if (space->backing.kind != CP_MANAGED && live > space->backing.total)
        return cp_fail(CP_NO_MEMORY, "the live blocks would not fit");
    uint64_t record_live = space->record_live;
    space->high_live = CP_MAX(high_live, live);
    space->record_live = CP_MAX(record_live, space->high_live);
    tidy(pool, request, caller);
    cp_status status = place(pool, request, false, block);
    if (status == CP_NO_MEMORY) status = place_when_short(pool, request, caller, block);
    if (status) {
        space->high_live = high_live;
        space->record_live = record_live;
    }
    return status;
}
