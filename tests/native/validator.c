/* Damages a pool in one way at a time, and prints what the validator says of each. */
#include "harness.h"

static cp_pool *pool;

static void report(void) {
    const char *fault = cp_pool_check(pool);
    CHECK(fault);
    puts(fault);
}

#define WITH(place, value, action)                                                                                     \
    do {                                                                                                               \
        __auto_type saved = (place) + 0;                                                                               \
        (place) = (value);                                                                                             \
        action;                                                                                                        \
        (place) = saved;                                                                                               \
    } while (0)
#define DAMAGE(place, value)                                                                                           \
    do {                                                                                                               \
        check_pool(pool);                                                                                              \
        snprintf(doing, sizeof doing, "With %s = %s", #place, #value);                                                 \
        WITH(place, value, report());                                                                                  \
    } while (0)

static cp_span *take(cp_stream stream, uint64_t size) {
    cp_span *span;
    OK(cp_pool_allocate(pool, size, &stream, 0, false, &span));
    return span;
}

int main(void) {
    use_device(0);
    cp_options options = options_for(CP_VMM);
    OK(cp_pool_open(&options, 0, &pool));
    cp_stream legacy = {0}, other = new_stream(true, 0);
    take(legacy, 40 * CP_MIB);
    cp_span *live = take(legacy, 512), *range = take(legacy, 512), *fence = take(legacy, 512);
    cp_span *pending = take(legacy, 512), *idle = pending->next;
    cp_pool_free(pool, range, &legacy, 1);
    cp_pool_free(pool, pending, &other, 1);
    cp_order *order = &pool->space.order;
    cp_shelf *shelf = range->shelf;
    cp_chunks *chunks = &pool->space.backing.chunks;
    cp_chunk *last = &chunks->items[chunks->count - 1];

    DAMAGE(live->previous, fence);
    DAMAGE(live->previous->size, live->previous->size + 512);
    DAMAGE(live->size, 1024);
    DAMAGE(live->size, 500);
    DAMAGE(live->zone, CP_LARGE);
    WITH(fence->state, CP_FREE, report());
    DAMAGE(range->shelf, &order->idle.shelf);

    DAMAGE(shelf->zones[CP_LARGE].rows, 1);
    DAMAGE(range->state, CP_LIVE);
    DAMAGE(idle->state, CP_LIVE);
    DAMAGE(shelf->count, 2);

    DAMAGE(last->address, last[-1].address);
    DAMAGE(pool->space.backing.held, 0);
    DAMAGE(last->address, last->address + 512);
    pool->space.backing.held += 512;
    WITH(last->size, last->size + 512, report());
    pool->space.backing.held -= 512;

    DAMAGE(pool->legacy->freed, 0);
    DAMAGE(pending->state, CP_LIVE);
    DAMAGE(order->pending, NULL);
    DAMAGE(order->users.count, 9);
    DAMAGE(pool->legacy->blocks, 99);
    DAMAGE(pending->unseen, 1);
    DAMAGE(pool->counters.live_bytes, 0);
    check_pool(pool);
}
