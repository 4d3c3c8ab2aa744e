/* Giving memory back. Each of these needs the pool's lock. */
#pragma once
#include "state.h"

/* Whether there is any memory or address that no live block needs. */
bool cp_pool_holds_spare(const cp_pool *pool);
/* As cp_space_release, unless a capture has begun since the wait. */
cp_status cp_pool_release(cp_pool *pool, uint64_t keep, bool device_only);
/* Waits, then releases idle chunks until at most `keep` bytes are held. */
cp_status cp_pool_shrink(cp_pool *pool, const cp_caller *caller, const cp_owner *only, uint64_t keep);
/* `freed` has just taken the spare bytes over the cache limit, or further over it. */
void cp_pool_enforce_cache_limit(cp_pool *pool, cp_span *freed, bool was_over, cp_stream *stream);
/* Returns what a reset of the context has left. */
void cp_pool_salvage(cp_pool *pool);
