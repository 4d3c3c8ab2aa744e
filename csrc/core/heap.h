/* Best fit with split and merge over address ranges. It never touches the memory it describes.
 *
 * The heap is one ring of spans. An edge span opens each segment of addresses, and the spans after it tile that
 * segment in order. A span is either taken, or a range on a free list. The caller has as many free lists as it has
 * kinds of free memory. Neighbours merge only within one list and zone, and never across an edge or a seam. */
#pragma once
#include "span.h"

enum { CP_ROWS = 28, CP_COLUMNS = 32 };

/* Sorts each zone's ranges by (size, address): two bitmaps find the size class, and a tree orders the class. A bit is
 * set exactly when its row, or its class, is not empty. */
typedef struct cp_free_list {
    uint64_t bytes;
    struct cp_index {
        uint32_t rows, columns[CP_ROWS];
        cp_span *classes[CP_ROWS * CP_COLUMNS];
    } zones[CP_ZONES];
} cp_free_list;

typedef struct {
    cp_span ring; /* an edge of no segment */
    cp_span *spare, *slabs;
    size_t spares, records;
} cp_heap;

#define CP_FOR_EACH_SPAN(span, heap) for (cp_span *span = (heap)->ring.next; span != &(heap)->ring; span = span->next)

void cp_heap_init(cp_heap *heap);
void cp_heap_destroy(cp_heap *heap);

/* Nothing below can fail, because the records are set aside first: adding and taking need two each. */
bool cp_heap_refill(cp_heap *heap, size_t records);
static inline bool cp_heap_reserve(cp_heap *heap, size_t records) {
    return heap->spares >= records || cp_heap_refill(heap, records);
}

/* A record's worth of memory, after cp_heap_reserve. */
void *cp_heap_new_record(cp_heap *heap);
void cp_heap_drop_record(cp_heap *heap, void *record);

/* Adds a segment, as one free range. */
cp_span *cp_heap_add(cp_heap *heap, uint64_t address, uint64_t size, int zone, cp_free_list *list);
static inline bool cp_is_whole_segment(const cp_span *span) {
    return span->previous->state == CP_EDGE && span->next->state == CP_EDGE;
}
/* Removes a segment that is one taken span. */
void cp_heap_remove(cp_heap *heap, cp_span *span);

static inline bool cp_is_on(const cp_span *span, const cp_free_list *list) {
    return span->state == CP_FREE && span->list == list;
}
static inline bool cp_may_merge(const cp_span *first, const cp_span *second) {
    return first->state == CP_FREE && cp_is_on(second, first->list) && first->zone == second->zone && !second->seam;
}
/* The first range at or after (size, address). With address 0, that is the best fit. */
cp_span *cp_list_find(const cp_free_list *list, int zone, uint64_t size, uint64_t address);
static inline cp_span *cp_list_after(const cp_span *range) {
    return cp_list_find(range->list, range->zone, range->size, range->address + 1);
}
/* The last range before (size, address). */
cp_span *cp_list_find_before(const cp_free_list *list, int zone, uint64_t size, uint64_t address);

/* Makes one live span of [address, address + size), which must be free, on any lists, and not before `from`. It has
 * the zone of its first part, and no owners. */
cp_span *cp_heap_take(cp_heap *heap, cp_span *from, uint64_t address, uint64_t size);
/* Frees a taken span, and returns the range that it became part of. */
cp_span *cp_heap_put(cp_heap *heap, cp_span *span, cp_free_list *list, uint64_t freed_at);
/* Moves the ranges that were freed at tick `until` or earlier to another list. */
void cp_heap_transfer(cp_heap *heap, cp_free_list *from, uint64_t until, cp_free_list *to, bool keep_ticks);
