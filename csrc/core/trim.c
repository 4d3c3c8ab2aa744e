#include "trim.h"

typedef struct {
    cp_pool *pool;
    uint64_t until;
    const cp_owner *only;
    bool only_plain;
} release_rule;

static bool may_release(const void *context, const cp_span *range) {
    const release_rule *rule = context;
    if (range->freed_at > rule->until) return false;
    if (rule->only_plain && cp_chunk_at(cp_backing_of(rule->pool), range->address)->handle) return false;
    if (range->list == &cp_space_of(rule->pool)->idle) return true;
    const cp_owner *owner = cp_owner_of(range->list);
    return !owner->graph && (!rule->only || owner == rule->only);
}

bool cp_is_reclaimable(cp_pool *pool, const cp_span *span) {
    if (cp_is_taken(span)) return span->block && span->block->state == CP_PENDING;
    return span->list && !cp_is_hole(cp_space_of(pool), span) &&
           may_release(&(release_rule){pool, UINT64_MAX, .only = NULL}, span);
}

bool cp_pool_has_free_chunk(cp_pool *pool, const cp_owner *only) {
    CP_FOR_EACH_OWNER (owner, &pool->order.owners)
        if (owner->first_pending && (!only || owner == only)) return true;
    return cp_space_find_free_chunk(cp_space_of(pool), 0, may_release, &(release_rule){pool, UINT64_MAX, .only = only});
}

static cp_status release_in_context(cp_pool *pool, uint64_t keep, const release_rule *rule) {
    CP_ENTER(pool->lost ? -1 : cp_pool_working_device(pool));
    return cp_space_release(cp_space_of(pool), keep, may_release, rule);
}

static cp_status release(cp_pool *pool, uint64_t keep, const release_rule *rule) {
    pool->in_driver++;
    cp_status status = release_in_context(pool, keep, rule);
    cp_owners_sweep(&pool->order.owners);
    cp_markers_clear();
    pool->in_driver--;
    return status;
}

cp_status cp_pool_release(cp_pool *pool, uint64_t keep, uint64_t until, const cp_owner *only) {
    return release(pool, keep, &(release_rule){pool, until, .only = only});
}

cp_status cp_pool_release_plain(cp_pool *pool, uint64_t until) {
    return release(pool, 0, &(release_rule){pool, until, .only_plain = true});
}

cp_status cp_pool_shrink(cp_pool *pool, uint64_t keep, const cp_owner *only) {
    cp_order_collect_graphs(&pool->order);
    bool worth_a_wait = cp_pool_has_free_chunk(pool, only);
    cp_status status = worth_a_wait ? cp_pool_wait(pool) : CP_OK;
    /* With no chunk to go, this only makes the calls that are owed. */
    if (!status) status = cp_pool_release(pool, worth_a_wait ? keep : UINT64_MAX, pool->order.done, only);
    return status;
}

static bool graphs_hold_memory(const cp_order *order) {
    CP_FOR_EACH_OWNER (owner, &order->owners)
        if (cp_is_living_graph(owner) && owner->list.bytes) return true;
    return order->captured != NULL;
}

static cp_status trim(cp_pool *pool, const cp_owner *only) {
    /* A graph that has been dropped lives until its launches have finished, so a wait may free its memory. */
    bool for_graphs = !only && graphs_hold_memory(&pool->order) && !cp_pool_has_free_chunk(pool, NULL);
    cp_status status = for_graphs ? cp_pool_wait(pool) : CP_OK;
    if (!status) status = cp_pool_shrink(pool, 0, only);
    pool->owes_trim = status == CP_CAPTURING;
    /* What is freed from now on may be a graph's input, which CuPy's trim would have found live. */
    if (pool->owes_trim) cp_order_set_aside(&pool->order, only);
    if (status) return pool->owes_trim ? CP_OK : status;
    cp_policy_note_trim(&pool->placer.policy, pool->placer.live);
    pool->known_overflow = 0;
    return CP_OK;
}

/* It trims to half the limit, so that the next free does not wait again. A host pool leaves that to its misses, unless
 * it is to cache nothing. */
void cp_pool_catch_up(cp_pool *pool) {
    uint64_t cache_limit = pool->placer.policy.cache_limit;
    if (pool->lost || cp_open_captures) return;
    if (pool->owes_trim) trim(pool, pool->order.untracked);
    bool over = pool->owes_shrink && cp_pool_spare_bytes(pool) > cache_limit && (pool->device >= 0 || !cache_limit);
    pool->owes_shrink = over && cp_pool_shrink(pool, pool->placer.live + cache_limit / 2, NULL);
}

/* The pool's streams went with their work, but a peer's may still be reading. */
void cp_pool_salvage(cp_pool *pool) {
    cp_backing_of(pool)->lost = true;
    cp_pool_shrink(pool, 0, NULL);
}

static cp_status trim_stream(cp_pool *pool, uintptr_t handle) {
    cp_stream *stream;
    cp_owner *owner;
    CP_TRY(cp_stream_find(&(cp_stream_name){.handle = handle, .device = pool->device}, true, &stream));
    cp_status status = cp_owners_get(&pool->order.owners, stream, NULL, &owner);
    cp_stream_drop(stream);
    CP_TRY(status);
    status = trim(pool, owner);
    owner->references--;
    return status;
}

cp_status cp_pool_trim(cp_pool *pool, const uintptr_t *stream) {
    cp_status status = cp_pool_lock_to_change(pool);
    if (status == CP_CONTEXT_LOST && !cp_pool_lock(pool)) {
        cp_pool_salvage(pool);
        cp_pool_unlock(pool);
    }
    CP_TRY(status);
    status = stream ? trim_stream(pool, *stream) : trim(pool, NULL);
    cp_pool_unlock(pool);
    return status;
}
