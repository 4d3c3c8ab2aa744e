/* What the files that make up a pool call in each other. All but the first need the pool's lock. */
#ifndef CUPOOL_POOL_PARTS_H
#define CUPOOL_POOL_PARTS_H
#include "pool.h"

cp_status cp_pool_lock_to_change(cp_pool *pool);

static inline uint64_t cp_pool_idle_bytes(const cp_pool *pool) {
    return pool->space.backing.held - pool->counters.live_bytes;
}

/* trim.c */
int cp_pool_working_device(const cp_pool *pool);
bool cp_pool_holds_spare(const cp_pool *pool);
cp_status cp_pool_wait(cp_pool *pool, const cp_caller *caller, const cp_user *only);
cp_status cp_pool_release(cp_pool *pool, uint64_t keep);
/* Waits, then releases idle chunks until at most `keep` bytes are held. */
cp_status cp_pool_shrink(cp_pool *pool, const cp_caller *caller, const cp_user *only, uint64_t keep);
void cp_pool_enforce_cache_limit(cp_pool *pool, const cp_span *freed, bool was_over, cp_stream *stream);
void cp_pool_salvage(cp_pool *pool);

/* miss.c */
cp_status cp_pool_miss(cp_pool *pool, cp_request request, const cp_caller *caller, cp_span **block);

#endif
