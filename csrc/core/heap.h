/* Best fit with split and merge over address ranges. It never touches the memory it describes.
 *
 * The heap is one ring of spans. An edge span opens each segment of addresses, and the spans after it tile that
 * segment in order. A span is either taken, or a range on a free list. The caller has as many free lists as it has
 * kinds of free memory. Neighbours merge only within one list and zone, and never across an edge. */
#pragma once
#include "../platform/tree.h"

enum { CP_ALIGNMENT = 512, CP_ROWS = 28, CP_COLUMNS = 32 };
/* Small blocks are kept apart from large ones, so that one that lives long does not pin a large one's memory. The last
 * zone has the memory that is located on the host. */
typedef enum { CP_TINY, CP_SMALL, CP_LARGE, CP_ON_HOST, CP_ZONES } cp_zone;

/* Sorts each zone's ranges by (size, address): two bitmaps find the size class, and a tree orders the class. A bit is
 * set exactly when its row, or its class, is not empty. */
typedef struct {
    uint64_t bytes;
    struct cp_index {
        uint32_t rows, columns[CP_ROWS];
        cp_node *classes[CP_ROWS * CP_COLUMNS];
    } zones[CP_ZONES];
} cp_free_list;

typedef struct cp_span {
    uint64_t address, size;
    struct cp_span *previous, *next; /* within a segment, address + size == next->address */
    cp_free_list *list;              /* NULL unless it is free */
    union {
        uint64_t freed_at;      /* if it is free: the pool's tick at its free. A merge keeps the later */
        struct cp_block *block; /* if it is taken, these two are the caller's */
    };
    struct cp_span *next_piece;
    uint8_t zone, segment_zone;
    bool is_edge, in_borders;
    cp_node by_size, by_address;
} cp_span;

typedef struct {
    cp_span ring; /* an edge of no segment */
    /* The ranges that touch a page's border or start a segment, by address. Every chunk's ends are such places. */
    cp_node *borders;
    cp_span *spare, *batches;
    size_t spares, records;
} cp_heap;

#define CP_FOR_EACH_SPAN(span, heap) for (cp_span *span = (heap)->ring.next; span != &(heap)->ring; span = span->next)

/* A record takes two cache lines. */
static inline void cp_prefetch(const void *record) {
    __builtin_prefetch(record, 1);
    __builtin_prefetch((const char *)record + 64, 1);
}
static inline uint64_t cp_end(const cp_span *span) { return span->address + span->size; }
static inline bool cp_is_taken(const cp_span *span) { return !span->list && !span->is_edge; }
static inline bool cp_is_whole_segment(const cp_span *span) { return span->previous->is_edge && span->next->is_edge; }
static inline bool cp_is_at_border(const cp_span *span) {
    return (span->address - 1) / CP_PAGE != cp_end(span) / CP_PAGE || span->previous->is_edge;
}

void cp_heap_init(cp_heap *heap);
void cp_heap_destroy(cp_heap *heap);

/* Nothing below can fail, because the records are set aside first: adding and taking need two each. */
cp_status cp_heap_refill(cp_heap *heap, size_t records);
static inline cp_status cp_heap_reserve(cp_heap *heap, size_t records) {
    return heap->spares >= records ? CP_OK : cp_heap_refill(heap, records);
}
/* Memory of a span's size, after cp_heap_reserve. */
void *cp_heap_new_record(cp_heap *heap);
void cp_heap_drop_record(cp_heap *heap, void *record);

/* Adds a segment, as one free range. */
cp_span *cp_heap_add(cp_heap *heap, uint64_t address, uint64_t size, cp_zone zone, cp_free_list *list);
/* Removes a segment that is one taken span. */
void cp_heap_remove(cp_heap *heap, cp_span *span);

/* The first range at or after (size, address). With address 0, that is the best fit. */
cp_span *cp_list_find(const cp_free_list *list, cp_zone zone, uint64_t size, uint64_t address);
/* The next smaller range after `range`, or the largest if that is NULL. */
cp_span *cp_list_descend(const cp_free_list *list, cp_zone zone, const cp_span *range);
/* The range in `borders` that contains `address`, or NULL. The second also takes the first one after it. */
cp_span *cp_heap_range_at(const cp_heap *heap, uint64_t address);
cp_span *cp_heap_range_from(const cp_heap *heap, uint64_t address);

/* Makes one taken span of [address, address + size), which must be free, on any lists, and start in `range`. */
cp_span *cp_heap_take(cp_heap *heap, cp_span *range, uint64_t address, uint64_t size);
/* Cuts a piece of a block in two, and returns the second. */
cp_span *cp_heap_split(cp_heap *heap, cp_span *span, uint64_t address);
/* Frees a taken span, and returns the range that it became part of. */
cp_span *cp_heap_put(cp_heap *heap, cp_span *span, cp_free_list *list, uint64_t freed_at);
/* Moves the ranges that were freed at tick `until` or earlier to another list, in the zones from `first` on or in all.
 */
void cp_heap_transfer_zones(cp_heap *heap, cp_free_list *from, cp_zone first, uint64_t until, cp_free_list *to);
static inline void cp_heap_transfer(cp_heap *heap, cp_free_list *from, uint64_t until, cp_free_list *to) {
    cp_heap_transfer_zones(heap, from, CP_TINY, until, to);
}
