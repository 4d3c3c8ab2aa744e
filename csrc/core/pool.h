/* One device's pool: allocating and freeing.
 *
 * The `try` functions never block and make no memory or event call, so a caller may keep the GIL. When they decline,
 * it lets go of the GIL and calls the full ones. */
#pragma once
#include "../platform/devices.h"
#include "miss.h"
#include "observer.h"

cp_status cp_pool_open(const cp_options *options, int device, cp_pool **pool);
/* Returns all memory and addresses. False while a block, a graph or a capture prevents that: try again later.
 * Collect the stream references afterwards, either way. */
bool cp_pool_close(cp_pool *pool);
void cp_pool_destroy(cp_pool *pool);

/* `size` is above 0. The block's `address` and `size` may be read until it is freed. A thread whose context is not a
 * primary one must use the full function. */
cp_span *cp_pool_try_allocate(cp_pool *pool, uint64_t size, uintptr_t stream, uint32_t site);
cp_status cp_pool_allocate(cp_pool *pool, uint64_t size, cp_stream *stream, uint32_t site, cp_attempt attempt,
                           cp_span **block);
bool cp_pool_try_free(cp_pool *pool, cp_span *block, uintptr_t stream);
/* The block may be in use on one or two more streams. */
void cp_pool_free(cp_pool *pool, cp_span *block, cp_stream *streams, int count);
/* The block is also in use on `stream`. If `block` is NULL, it is the live one that contains `address`. */
cp_status cp_pool_record(cp_pool *pool, cp_span *block, uint64_t address, cp_stream *stream);
/* The block's holder frees it only once the GPU has finished with it, so it will be idle at once. */
void cp_pool_trust_holder(cp_pool *pool, cp_span *block);

/* True once after a block first overflowed to the host, and once after a peer was first refused access. */
static inline bool cp_pool_take_news(cp_pool *pool) {
    unsigned news = pool->news;
    return news != pool->reported_news && atomic_exchange(&pool->reported_news, news) != news;
}
/* A stream reference that the pool no longer needs, or NULL. Never blocks. */
void *cp_pool_next_stream_ref(cp_pool *pool);
