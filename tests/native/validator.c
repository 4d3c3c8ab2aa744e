/* Damages a pool in one way at a time, and checks that the validator names it. Prints each complaint. */
#include "harness.h"

static cp_pool *pool;

static void expect(const char *words) {
    const char *fault = cp_pool_check(pool);
    if (!fault || !strstr(fault, words)) give_up(__FILE__, __LINE__, fault ? fault : words);
    puts(fault);
}

#define WITH(place, value, action)                                                                                     \
    do {                                                                                                               \
        typeof(place) *at_ = &(place), saved_ = *at_;                                                                  \
        *at_ = (value);                                                                                                \
        action;                                                                                                        \
        *at_ = saved_;                                                                                                 \
    } while (0)
#define DAMAGE(place, value, words)                                                                                    \
    do {                                                                                                               \
        check_pool(pool);                                                                                              \
        snprintf(doing, sizeof doing, "With %s = %s", #place, #value);                                                 \
        WITH(place, value, expect(words));                                                                             \
    } while (0)

static cp_block *take(uint64_t size) {
    block taken = allocate(pool, LEGACY, size);
    OK(taken.status);
    return taken.record;
}

static void damage_heap(cp_span *live, cp_span *range, cp_span *after) {
    cp_heap *heap = &cp_space_of(pool)->heap;
    DAMAGE(live->previous, after, "ring");
    DAMAGE(live->previous->size, live->previous->size + 512, "fill their segment");
    DAMAGE(live->size, 1024, "overlap");
    DAMAGE(live->size, 500, "misaligned");
    DAMAGE(after->list, range->list, "not merged");
    DAMAGE(range->list, &cp_space_of(pool)->idle, "range is missing");
    DAMAGE(heap->borders, NULL, "at borders");

    struct cp_index *tiny = &range->list->zones[CP_TINY], *unused = &range->list->zones[CP_ON_HOST];
    DAMAGE(tiny->rows, 0, "range is missing");
    DAMAGE(unused->rows, 1, "a row that is empty");
    DAMAGE(tiny->columns[0], tiny->columns[0] | 1u << 20, "a class that is empty");
    WITH(unused->rows, 1, WITH(unused->columns[0], 1, WITH(unused->classes[0], &range->by_size, expect("its own"))));
    DAMAGE(range->list->bytes, 2, "bytes are miscounted");
}

static void damage_chunks(cp_span *live, cp_lane *lane) {
    cp_backing *backing = cp_backing_of(pool);
    cp_chunk *chunk = cp_chunk_at(backing, live->address);
    DAMAGE(chunk->mappings->state, CP_NO_ACCESS, "no repair is owed");
    DAMAGE(chunk->mappings->address, 0, "at its home");
    DAMAGE(backing->held, 0, "bytes held");
    WITH(backing->held, backing->held - 512, WITH(chunk->size, chunk->size - 512, expect("no chunk under it")));
    WITH(backing->held, backing->held + 512, WITH(chunk->size, chunk->size + 512, expect("out of use")));
    DAMAGE(live->zone, CP_ON_HOST, "zone");

    DAMAGE(lane->first->next->lane, lane, "twice in one lane");
    DAMAGE(lane->last->address, lane->first->address, "aliases overlap");
    DAMAGE(lane->end, lane->end - 512, "leave their lane");
    DAMAGE(lane->first->next_in_lane, NULL, "not those of the chunks");
}

static void damage_blocks(cp_block *live, cp_block *across, cp_block *at_home, cp_block *pending) {
    cp_owner *owner = live->owner;
    /* The block in the lane now shows the bytes of one that is at home. */
    DAMAGE(across->lane->last->chunk, cp_chunk_at(cp_backing_of(pool), at_home->address), "not its own");
    DAMAGE(live->address, at_home->address, "not its own");
    DAMAGE(live->size, 1024, "size");
    DAMAGE(live->pieces->block, NULL, "in no block");
    DAMAGE(across->lane->blocks, 0, "blocks are miscounted");
    DAMAGE(pending->state, CP_LIVE, "block is missing");
    DAMAGE(owner->pending_bytes, 0, "pending bytes");
    DAMAGE(owner->references, 99, "references");
    DAMAGE(pool->order.owners.count, 9, "count of owners");
    DAMAGE(pool->placer.live, 0, "live bytes");
}

int main(void) {
    configure(1, 5 * CP_PAGE);
    use_device(0);
    pool = open_pool(options_for(CP_VMM));
    cp_stream_name other = new_stream(LASTING);
    cp_block *live = take(512), *freed = take(512), *after = take(512), *pending = take(512);
    cp_block *pages[4];
    for (int i = 0; i < 4; i++) pages[i] = take(CP_PAGE);
    for (int i = 0; i < 4; i += 2) cp_pool_free(pool, pages[i], &LEGACY, 1);
    cp_block *across = take(2 * CP_PAGE);
    CHECK(across->lane);
    cp_span *range = freed->pieces;
    cp_pool_free(pool, freed, &LEGACY, 1);
    OK(cuMemsetD8Async(pending->address, 0, 1, handle_of(other)));
    cp_pool_free(pool, pending, &other, 1);
    CHECK(pending->state == CP_PENDING);

    damage_heap(live->pieces, range, after->pieces);
    damage_chunks(live->pieces, across->lane);
    damage_blocks(live, across, pages[1], pending);
    check_pool(pool);
}
