/* Everything that only reads a pool: counters, listings and the validator. */
#include "pool.h"

#define FOR_EACH_SPAN(span, space)                                                                                     \
    for (const cp_span *span = (space)->order.heap.ring.next; span != &(space)->order.heap.ring; span = span->next)

cp_status cp_pool_counters(cp_pool *pool, cp_counters *counters) {
    CP_TRY(cp_pool_lock(pool));
    *counters = pool->counters;
    counters->held_bytes = pool->space.backing.held;
    counters->mappings = pool->space.backing.mappings;
    counters->backend = pool->space.backing.kind;
    counters->limit = pool->space.limit;
    cp_pool_unlock(pool);
    return CP_OK;
}

static cp_status ask_device(const cp_pool *pool, cp_survey *survey) {
    const cp_backing *backing = &pool->space.backing;
    size_t available = backing->total - CP_MIN(backing->held, backing->total), total = backing->total;
    cp_scope scope;
    cp_status status = cp_enter(&scope, pool->lost ? -1 : pool->device);
    if (!status && pool->device >= 0 && !pool->lost) status = CU(MemGetInfo, &available, &total);
    cp_leave(&scope);
    survey->device_free_bytes = available;
    survey->device_total_bytes = total;
    return status;
}

cp_status cp_pool_survey(cp_pool *pool, cp_survey *survey) {
    CP_TRY(cp_pool_lock(pool));
    const cp_space *space = &pool->space;
    *survey = (cp_survey){0};
    cp_status status = ask_device(pool, survey);
    uint64_t run = 0, longest = 0;
    FOR_EACH_SPAN (span, space) {
        bool reclaimable = cp_is_reclaimable(space, span);
        if (reclaimable && !run) survey->free_ranges++;
        run = reclaimable ? run + span->size : 0;
        longest = CP_MAX(longest, run);
        if (!reclaimable && span->state != CP_LIVE && cp_is_mapped(space, span)) survey->graph_bytes += span->size;
    }
    uint64_t releasable = cp_releasable(space), kept = space->backing.held - releasable;
    uint64_t fresh = cp_round_down(survey->device_free_bytes + releasable, space->backing.granule);
    if (space->limit) fresh = CP_MIN(fresh, cp_round_down(space->limit - CP_MIN(kept, space->limit), CP_ALIGNMENT));
    survey->available_bytes = pool->lost ? 0 : CP_MAX(fresh, longest);
    cp_pool_unlock(pool);
    return status;
}

void cp_pool_visit(cp_pool *pool, void (*visit)(const cp_event *, void *), void *context) {
    if (cp_pool_lock(pool)) return;
    FOR_EACH_SPAN (span, &pool->space) {
        if (span->state != CP_LIVE) continue;
        const cp_user *user = cp_user_of(span->shelf);
        cp_block_info block = {span->address, span->stamp, user->kind == CP_LEGACY ? 0 : user->handle, span->site};
        visit(&(cp_event){CP_ALLOCATED, pool, pool->device, block, pool->space.backing.held}, context);
    }
    visit(NULL, context);
    cp_pool_unlock(pool);
}

typedef struct {
    cp_block_info *blocks;
    size_t room, count;
} listing;

static void list_block(const cp_event *event, void *context) {
    listing *list = context;
    if (event && list->count++ < list->room) list->blocks[list->count - 1] = event->block;
}

size_t cp_pool_blocks(cp_pool *pool, cp_block_info *blocks, size_t room) {
    listing list = {blocks, room, 0};
    cp_pool_visit(pool, list_block, &list);
    return list.count;
}

/* The validator */

static const char *check_chunks(const cp_space *space) {
    const cp_backing *backing = &space->backing;
    uint64_t in_chunks = 0, in_debris = 0, mapped = 0, end = 0;
    for (size_t i = 0; i < backing->chunks.count; i++) {
        const cp_chunk *chunk = &backing->chunks.items[i];
        if (chunk->address < end) return "chunks overlap or are out of order";
        end = chunk->address + chunk->size;
        in_chunks += chunk->size;
    }
    for (size_t i = 0; i < backing->debris.count; i++)
        if (backing->debris.items[i].handle) in_debris += backing->debris.items[i].size;
    if (in_chunks + in_debris != backing->held) return "the bytes held are not those of the chunks";
    FOR_EACH_SPAN (span, space) {
        if (!cp_is_mapped(space, span)) continue;
        mapped += span->size;
        size_t i = cp_backing_find(backing, span->address + 1);
        for (uint64_t at = span->address; at < cp_end(span); i++) {
            const cp_chunk *chunk = i && i <= backing->chunks.count ? &backing->chunks.items[i - 1] : NULL;
            if (!chunk || at - chunk->address >= chunk->size) return "a span in use has no chunk under it";
            at = chunk->address + chunk->size;
        }
    }
    return mapped == in_chunks ? NULL : "a chunk lies under addresses that are out of use";
}

static const char *check_users(const cp_pool *pool) {
    const cp_order *order = &pool->space.order;
    uint64_t live = 0, unseen = 0;
    size_t pending = 0, uses = pool->legacy != NULL, held = 0, users = 0;
    FOR_EACH_SPAN (span, &pool->space) {
        if (span->state == CP_EDGE || !cp_is_mapped(&pool->space, span)) continue;
        const cp_user *user = cp_user_of(span->shelf);
        if (span->state == CP_FREE) {
            if (user != &order->idle && span->stamp > user->freed) return "a range is newer than its user's last free";
            continue;
        }
        if (span->state == CP_LIVE) live += span->size;
        if (span->state == CP_PENDING && span->unseen) unseen += span->size;
        pending += span->state == CP_PENDING;
        uses += user != &order->idle;
        for (const cp_use *use = span->uses; use; use = use->next) uses++;
    }
    for (const cp_span *block = order->pending; block; block = block->next_pending)
        if (block->state != CP_PENDING || !pending--) return "the pending list holds a span that is not pending";
    for (const cp_user *user = order->users.all; user; user = user->next, users++) {
        const char *fault = cp_shelf_check(&user->shelf);
        if (fault) return fault;
        held += user->blocks;
    }
    if (pending) return "a pending block is missing from the list";
    if (users != order->users.count) return "the count of users is wrong";
    if (held != uses && !pool->waiting) return "the users' counts of blocks are wrong";
    if (unseen != order->unseen_bytes) return "the unseen bytes are miscounted";
    return live == pool->counters.live_bytes ? NULL : "the live bytes are not those of the live blocks";
}

const char *cp_pool_check(cp_pool *pool) {
    if (cp_pool_lock(pool)) return cp_error();
    const cp_space *space = &pool->space;
    const char *fault = cp_heap_check(&space->order.heap);
    if (!fault) fault = cp_shelf_check(&space->order.idle.shelf);
    if (!fault) fault = cp_shelf_check(&space->holes);
    if (!fault) fault = cp_shelf_check(&space->stale);
    if (!fault) fault = check_chunks(space);
    if (!fault) fault = check_users(pool);
    cp_pool_unlock(pool);
    return fault;
}
