/* Checks every invariant of a heap and a pool. Only tests call it. */
#include "validate.h"

#include "../core/state.h"

/* The heap */

static const char *check_range(const cp_heap *heap, const cp_span *range) {
    if (range->next->list == range->list && range->next->zone == range->zone)
        return "two neighbours on one list are not merged";
    if (cp_list_find(range->list, range->zone, range->size, range->address) != range)
        return "a free range is missing from its list";
    if (cp_is_at_border(range) != (cp_heap_range_at(heap, range->address) == range))
        return "the ranges at borders are not those in their tree";
    return NULL;
}

const char *cp_heap_check(const cp_heap *heap) {
    uint64_t expected = 0, end = 0;
    for (const cp_span *span = heap->ring.next;; span = span->next) {
        if (span->previous->next != span) return "the ring is broken";
        if (span->is_edge) {
            if (expected != end) return "the spans do not fill their segment";
            if (span == &heap->ring) return NULL;
            expected = span->address;
            end = cp_end(span);
            continue;
        }
        if (span->address != expected) return "spans overlap or leave a gap";
        if (!span->size || (span->address | span->size) % CP_ALIGNMENT) return "a span is empty or misaligned";
        expected = cp_end(span);
        const char *fault = span->list ? check_range(heap, span) : NULL;
        if (fault) return fault;
    }
}

static bool add_up_class(const cp_free_list *list, cp_zone zone, const cp_node *node, uint64_t *bytes) {
    if (!node) return true;
    const cp_span *range = CP_RECORD(node, cp_span, by_size);
    *bytes += range->size;
    return range->list == list && range->zone == zone && add_up_class(list, zone, node->left, bytes) &&
           add_up_class(list, zone, node->right, bytes);
}

/* It follows the bitmaps. A range that they hide is one that cp_heap_check cannot find. */
const char *cp_list_check(const cp_free_list *list) {
    uint64_t bytes = 0;
    for (cp_zone zone = 0; zone < CP_ZONES; zone++) {
        const struct cp_index *index = &list->zones[zone];
        for (uint32_t rows = index->rows; rows; rows &= rows - 1) {
            int row = __builtin_ctz(rows);
            if (!index->columns[row]) return "a bitmap shows a row that is empty";
            for (uint32_t columns = index->columns[row]; columns; columns &= columns - 1) {
                const cp_node *root = index->classes[row * CP_COLUMNS + __builtin_ctz(columns)];
                if (!root) return "a bitmap shows a class that is empty";
                if (!add_up_class(list, zone, root, &bytes)) return "a list holds a span that is not its own";
            }
        }
    }
    return bytes == list->bytes ? NULL : "a list's bytes are miscounted";
}

/* Chunks and lanes */

static const char *check_mappings(const cp_backing *backing, const cp_chunk *chunk, size_t *aliases) {
    size_t homes = 0;
    for (const cp_mapping *mapping = chunk->mappings; mapping; mapping = mapping->next) {
        if (mapping->state != CP_USABLE && !backing->needs_repair)
            return "a mapping is unusable, and no repair is owed";
        homes += !mapping->lane && mapping->address == chunk->address;
        *aliases += mapping->lane != NULL;
        for (const cp_mapping *other = mapping->next; other; other = other->next)
            if (other->lane == mapping->lane) return "a chunk is twice in one lane";
    }
    return homes == (chunk->handle != 0) ? NULL : "a chunk is not mapped at its home";
}

static const char *check_lanes(const cp_lanes *lanes, size_t aliases) {
    size_t listed = 0;
    for (const cp_lane *lane = lanes->oldest; lane; lane = lane->next) {
        uint64_t end = lane->address;
        for (const cp_mapping *alias = lane->first; alias; alias = alias->next_in_lane, listed++) {
            if (alias->address < end || cp_alias_end(alias) > lane->end) return "aliases overlap, or leave their lane";
            end = cp_alias_end(alias);
        }
    }
    return listed == aliases && listed == lanes->aliases ? NULL : "the lanes' aliases are not those of the chunks";
}

static const char *check_chunks(const cp_space *space) {
    const cp_backing *backing = &space->backing;
    uint64_t held[2] = {0}, in_chunks = 0, mapped = 0;
    size_t aliases = 0;
    CP_FOR_EACH_CHUNK (chunk, backing) {
        const char *fault = check_mappings(backing, chunk, &aliases);
        if (fault) return fault;
        held[cp_is_on_host(chunk)] += chunk->size;
        in_chunks += chunk->size;
    }
    for (const cp_chunk *chunk = backing->discarded_chunks; chunk; chunk = chunk->next)
        held[cp_is_on_host(chunk)] += chunk->size;
    if (held[0] != backing->held || held[1] != backing->host_held) return "the bytes held are not those of the chunks";
    const cp_chunk *chunk = NULL;
    CP_FOR_EACH_SPAN (span, &space->heap) {
        if (span->is_edge || cp_is_hole(space, span)) continue;
        mapped += span->size;
        for (uint64_t at = span->address; at < cp_end(span);) {
            if (!chunk || at - chunk->address >= chunk->size) chunk = cp_chunk_at(backing, at);
            if (!chunk) return "a span in use has no chunk under it";
            if (cp_is_on_host(chunk) != (span->zone == CP_ON_HOST)) return "a span's zone is not where its chunk is";
            at = cp_chunk_end(chunk);
        }
    }
    if (mapped != in_chunks) return "a chunk lies under addresses that are out of use";
    return check_lanes(&space->lanes, aliases);
}

/* Blocks */

/* The home of the byte that `address` in the block's lane shows, and how many bytes follow it in that chunk. It looks
 * from `*alias` on, and moves that along. */
static uint64_t resolve(const cp_block *block, const cp_mapping **alias, uint64_t address, uint64_t *length) {
    *length = block->size;
    if (!block->lane) return address;
    while (*alias && cp_alias_end(*alias) <= address) *alias = (*alias)->next_in_lane;
    if (!*alias || (*alias)->address > address) return 0;
    *length = cp_alias_end(*alias) - address;
    return (*alias)->chunk->address + (address - (*alias)->address);
}

/* Spans never overlap, and each has one block. So if every block's addresses lead to its own pieces, no byte is in two
 * blocks, through any alias. */
static const char *check_pieces(const cp_block *block, size_t *pieces) {
    uint64_t at = block->address, length;
    const cp_mapping *alias = block->lane ? block->lane->first : NULL;
    for (const cp_span *piece = block->pieces; piece; piece = piece->next_piece, ++*pieces) {
        for (uint64_t home = piece->address; home < cp_end(piece); home += length, at += length) {
            if (piece->block != block || resolve(block, &alias, at, &length) != home)
                return "a block's addresses lead to bytes that are not its own";
            length = CP_MIN(length, cp_end(piece) - home);
        }
    }
    return at == block->address + block->size ? NULL : "a block's size is not that of its pieces";
}

static const char *check_blocks(cp_pool *pool, size_t listed, size_t references) {
    const cp_space *space = cp_space_of(pool);
    uint64_t live = 0;
    size_t taken = 0, pieces = 0, in_lanes = 0, referring = 2; /* the pool's own two owners */
    for (const cp_block *block = pool->order.captured; block; block = block->next) listed++;
    CP_FOR_EACH_SPAN (span, &space->heap) {
        const cp_block *block = cp_block_starting_with(span);
        taken += cp_is_taken(span);
        if (!block) continue;
        const char *fault = check_pieces(block, &pieces);
        if (fault) return fault;
        live += block->state == CP_LIVE ? block->size : 0;
        listed -= block->state != CP_LIVE;
        in_lanes += block->lane != NULL;
        referring += 1 + (block->capture != NULL);
    }
    for (const cp_lane *lane = space->lanes.oldest; lane; lane = lane->next) in_lanes -= lane->blocks;
    if (taken != pieces) return "a taken span is in no block";
    if (in_lanes) return "the lanes' blocks are miscounted";
    if (listed) return "a freed block is missing from its list";
    if (references != referring && !pool->in_driver) return "the owners' counts of references are wrong";
    return live == pool->placer.live ? NULL : "the live bytes are not those of the live blocks";
}

static const char *check_owners(cp_pool *pool) {
    size_t count = 0, listed = 0, references = 0;
    CP_FOR_EACH_OWNER (owner, &pool->order.owners) {
        const char *fault = cp_list_check(&owner->list);
        if (fault) return fault;
        uint64_t pending = 0;
        for (const cp_block *block = owner->first_pending; block; block = block->next, listed++) pending += block->size;
        if (pending != owner->pending_bytes) return "the pending bytes are miscounted";
        references += owner->references;
        count++;
    }
    return count == pool->order.owners.count ? check_blocks(pool, listed, references) : "the count of owners is wrong";
}

const char *cp_pool_check(cp_pool *pool) {
    if (cp_pool_lock(pool)) return cp_error();
    const cp_space *space = cp_space_of(pool);
    const char *fault = cp_heap_check(&space->heap);
    if (!fault) fault = cp_list_check(&space->idle);
    if (!fault) fault = cp_list_check(&space->holes);
    if (!fault) fault = check_chunks(space);
    if (!fault) fault = check_owners(pool);
    cp_pool_unlock(pool);
    return fault;
}
