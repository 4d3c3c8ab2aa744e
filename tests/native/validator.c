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
    OK(cp_pool_allocate(pool, size, &stream, 0, CP_FIRST_TRY, &span));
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
    cp_order *order = &pool->order;
    cp_free_list *list = range->list;
    cp_chunk *first = cp_chunk_from(&pool->backing, 0), *chunk = cp_chunk_at(&pool->backing, live->address);

    DAMAGE(live->previous, fence);
    DAMAGE(live->previous->size, live->previous->size + 512);
    DAMAGE(live->size, 1024);
    DAMAGE(live->size, 500);
    DAMAGE(live->home_zone, CP_LARGE);
    WITH(fence->list, list, WITH(fence->state, CP_FREE, report()));
    DAMAGE(range->list, &order->idle);

    DAMAGE(list->zones[CP_LARGE].rows, 1);
    DAMAGE(range->state, CP_LIVE);
    DAMAGE(idle->state, CP_LIVE);
    DAMAGE(list->bytes, 2);

    DAMAGE(first->extent.size, first->extent.size + 512);
    DAMAGE(pool->backing.held, 0);
    DAMAGE(chunk->extent.address, chunk->extent.address + 512);
    DAMAGE(live->state, CP_STALE);
    pool->backing.held += 512;
    WITH(chunk->extent.size, chunk->extent.size + 512, report());
    pool->backing.held -= 512 + chunk->extent.size;
    WITH(pool->backing.host_held, chunk->extent.size, WITH(chunk->on_host, true, report()));
    pool->backing.held += chunk->extent.size;

    DAMAGE(pool->legacy->last_free, 0);
    DAMAGE(pending->state, CP_LIVE);
    DAMAGE(order->pending, NULL);
    DAMAGE(order->owners.count, 9);
    DAMAGE(pool->legacy->references, 99);
    DAMAGE(pending->any_stream, 1);
    DAMAGE(pool->counters.live_bytes, 0);
    check_pool(pool);
}
