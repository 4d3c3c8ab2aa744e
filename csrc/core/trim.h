/* Giving memory back. Each of these needs the pool's lock. */
#pragma once
#include "state.h"

/* Whether a wait would let the span's memory be released. */
bool cp_is_reclaimable(cp_pool *pool, const cp_span *span);
/* Whether a wait might let any chunk be released. With `only`, that is just those which that stream may use. */
bool cp_pool_has_free_chunk(cp_pool *pool, const cp_owner *only);
/* Releases the chunks that were free by the tick `until`, down to `keep` bytes. */
cp_status cp_pool_release(cp_pool *pool, uint64_t keep, uint64_t until, const cp_owner *only);
/* The same for all plain chunks. A capture allows that, but no unmapping. */
cp_status cp_pool_release_plain(cp_pool *pool, uint64_t until);
/* Waits, and then releases. It does neither if no chunk could go. CP_CAPTURING if a capture forbids it. */
cp_status cp_pool_shrink(cp_pool *pool, uint64_t keep, const cp_owner *only);
/* Carries out the trims that are owed, unless a capture still forbids that. */
void cp_pool_catch_up(cp_pool *pool);
/* Returns what a reset of the context has left. */
void cp_pool_salvage(cp_pool *pool);
