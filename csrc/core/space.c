#include "space.h"

void cp_space_init(cp_space *space) {
    cp_heap_init(&space->heap);
    space->lanes.backing = &space->backing;
}

void cp_space_destroy(cp_space *space) {
    cp_lanes_destroy(&space->lanes);
    cp_backing_destroy(&space->backing);
    cp_heap_destroy(&space->heap);
}

/* Getting memory */

cp_status cp_space_find_hole(cp_space *space, cp_zone zone, uint64_t size, uint64_t wish, cp_span **hole) {
    *hole = cp_list_descend(&space->holes, zone, NULL);
    if (*hole && (*hole)->size >= size) return CP_OK;
    uint64_t address;
    CP_TRY(cp_heap_reserve(&space->heap, 2));
    CP_TRY(cp_backing_reserve(&space->backing, size, wish, &address, &size));
    *hole = cp_heap_add(&space->heap, address, size, zone, &space->holes);
    return CP_OK;
}

cp_status cp_space_add(cp_space *space, cp_chunk *chunk, uint64_t address, cp_free_list *list) {
    cp_mapping *home;
    cp_status status = cp_heap_reserve(&space->heap, 2);
    if (!status) status = cp_backing_map(&space->backing, chunk, address, &home);
    if (status) {
        cp_backing_discard(&space->backing, chunk);
        return status;
    }
    cp_backing_set_home(&space->backing, chunk, address);
    cp_span *span = cp_heap_take(&space->heap, cp_heap_range_at(&space->heap, address), address, chunk->size);
    space->held_in[span->segment_zone] += chunk->size;
    cp_heap_put(&space->heap, span, list, 0);
    return CP_OK;
}

cp_status cp_space_allocate(cp_space *space, uint64_t size, cp_zone zone, cp_free_list *list, cp_span **range) {
    cp_chunk *chunk;
    CP_TRY(cp_heap_reserve(&space->heap, 2));
    CP_TRY(cp_backing_allocate(&space->backing, size, &chunk));
    space->held_in[zone] += size;
    *range = cp_heap_add(&space->heap, chunk->address, size, zone, list);
    return CP_OK;
}

/* Giving memory back */

void cp_space_put(cp_space *space, cp_block *block, cp_free_list *list) {
    for (cp_span *piece = block->pieces, *next; piece; piece = next) {
        next = piece->next_piece;
        cp_heap_put(&space->heap, piece, list, block->freed_at);
    }
    if (block->lane) {
        block->lane->blocks--;
        block->lane->freed_at = CP_MAX(block->lane->freed_at, block->freed_at);
    }
    cp_heap_drop_record(&space->heap, block);
}

cp_span *cp_space_make_hole(cp_space *space, cp_span *span) {
    space->held_in[span->segment_zone] -= span->size;
    span->zone = span->segment_zone;
    return cp_heap_put(&space->heap, span, &space->holes, 0);
}

static bool passes(const cp_space *space, const cp_span *span, cp_range_test *test, const void *context) {
    return span->list && !cp_is_hole(space, span) && test(context, span);
}

cp_chunk *cp_space_find_free_chunk(const cp_space *space, uint64_t address, cp_range_test *test, const void *context) {
    const cp_span *range = cp_heap_range_from(&space->heap, address);
    for (; range; range = cp_heap_range_from(&space->heap, cp_end(range))) {
        if (!passes(space, range, test, context)) continue;
        cp_chunk *chunk = cp_chunk_from(&space->backing, CP_MAX(address, range->address));
        if (!chunk || chunk->address >= cp_end(range)) continue;
        const cp_span *last = range;
        while (cp_end(last) < cp_chunk_end(chunk) && passes(space, last->next, test, context)) last = last->next;
        if (cp_end(last) >= cp_chunk_end(chunk)) return chunk;
    }
    return NULL;
}

static void discard(cp_space *space, cp_chunk *chunk) {
    cp_heap *heap = &space->heap;
    cp_span *span = cp_heap_take(heap, cp_heap_range_at(heap, chunk->address), chunk->address, chunk->size);
    span = cp_space_make_hole(space, span);
    if (chunk->base) cp_heap_remove(heap, cp_heap_take(heap, span, span->address, span->size));
    cp_lanes_remove_chunk(&space->lanes, chunk);
    cp_backing_discard(&space->backing, chunk);
}

cp_status cp_space_release(cp_space *space, uint64_t keep, cp_range_test *test, const void *context) {
    cp_backing *backing = &space->backing;
    CP_TRY(cp_backing_flush(backing));
    for (uint64_t address = 0; backing->held + backing->host_held > keep;) {
        cp_chunk *chunk = cp_space_find_free_chunk(space, address, test, context);
        if (!chunk) break;
        address = cp_chunk_end(chunk);
        CP_TRY(cp_heap_reserve(&space->heap, 2));
        discard(space, chunk);
        CP_TRY(cp_backing_flush(backing));
    }
    return cp_space_sweep(space);
}

cp_status cp_space_sweep(cp_space *space) {
    CP_TRY(cp_lanes_sweep(&space->lanes));
    for (cp_zone zone = 0; zone < CP_ZONES; zone++) {
        for (cp_span *hole = cp_list_descend(&space->holes, zone, NULL), *next; hole; hole = next) {
            next = cp_list_descend(&space->holes, zone, hole);
            if (!cp_is_whole_segment(hole)) continue;
            CP_TRY(cp_heap_reserve(&space->heap, 1));
            CP_TRY(cp_backing_unreserve(&space->backing, hole->address, hole->size));
            cp_heap_remove(&space->heap, cp_heap_take(&space->heap, hole, hole->address, hole->size));
        }
    }
    return CP_OK;
}
