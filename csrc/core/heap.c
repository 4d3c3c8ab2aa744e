#include "heap.h"

#include <stdlib.h>

enum { SMALL_BATCH = 16384, MANY_RECORDS = 16384 };

/* Records */

void cp_heap_init(cp_heap *heap) {
    *heap = (cp_heap){.ring = {.previous = &heap->ring, .next = &heap->ring, .is_edge = true}};
}

void cp_heap_destroy(cp_heap *heap) {
    for (cp_span *batch = heap->batches, *next; batch; batch = next) {
        next = batch->next;
        free(batch);
    }
}

/* A heap with very many spans gets huge pages for them, or a hit would spend most of its time on TLB misses. */
cp_status cp_heap_refill(cp_heap *heap, size_t records) {
    while (heap->spares < records) {
        size_t count = (heap->records < MANY_RECORDS ? SMALL_BATCH : CP_PAGE) / sizeof(cp_span);
        cp_span *batch = cp_new(count * sizeof *batch);
        if (!batch) return CP_NO_HOST_MEMORY;
        batch->next = heap->batches; /* the first record chains the batches */
        heap->batches = batch;
        heap->records += count;
        while (--count) cp_heap_drop_record(heap, &batch[count]);
    }
    return CP_OK;
}

void *cp_heap_new_record(cp_heap *heap) {
    cp_span *record = heap->spare;
    CP_ASSERT(record);
    heap->spare = record->next;
    heap->spares--;
    return record;
}

void cp_heap_drop_record(cp_heap *heap, void *record) {
    ((cp_span *)record)->next = heap->spare;
    heap->spare = record;
    heap->spares++;
}

/* Free lists */

/* Sizes of up to 64 units have a class each; above that, each power of two has 32. */
static inline unsigned class_of(uint64_t size) {
    uint64_t units = size / CP_ALIGNMENT;
    if (units < CP_COLUMNS) return (unsigned)units;
    unsigned shift = 58 - (unsigned)__builtin_clzll(units);
    return CP_MIN(shift * CP_COLUMNS + (unsigned)(units >> shift), CP_ROWS * CP_COLUMNS - 1);
}

static inline void enlist(cp_span *range) {
    struct cp_index *index = &range->list->zones[range->zone];
    unsigned bin = class_of(range->size);
    cp_tree_insert(&index->classes[bin], &range->by_size, range->size, range->address);
    index->rows |= 1u << bin / CP_COLUMNS;
    index->columns[bin / CP_COLUMNS] |= 1u << bin % CP_COLUMNS;
    range->list->bytes += range->size;
}

static inline void delist(cp_span *range) {
    struct cp_index *index = &range->list->zones[range->zone];
    unsigned bin = class_of(range->size), row = bin / CP_COLUMNS;
    cp_tree_remove(&index->classes[bin], &range->by_size);
    range->list->bytes -= range->size;
    if (index->classes[bin]) return;
    index->columns[row] &= ~(1u << bin % CP_COLUMNS);
    if (!index->columns[row]) index->rows &= ~(1u << row);
}

cp_span *cp_list_find(const cp_free_list *list, cp_zone zone, uint64_t size, uint64_t address) {
    const struct cp_index *index = &list->zones[zone];
    unsigned bin = class_of(size), row = bin / CP_COLUMNS;
    if (!(index->rows >> row)) return NULL;
    if (index->columns[row] >> bin % CP_COLUMNS & 1) {
        cp_node *best = cp_tree_from(index->classes[bin], size, address);
        if (best) return CP_RECORD(best, cp_span, by_size);
    }
    uint32_t columns = index->columns[row] & (~1u << bin % CP_COLUMNS);
    if (!columns) {
        uint32_t rows = index->rows & (~1u << row);
        if (!rows) return NULL;
        row = (unsigned)__builtin_ctz(rows);
        columns = index->columns[row];
    }
    cp_node *best = index->classes[row * CP_COLUMNS + (unsigned)__builtin_ctz(columns)];
    while (best->left) best = best->left;
    return CP_RECORD(best, cp_span, by_size);
}

cp_span *cp_list_descend(const cp_free_list *list, cp_zone zone, const cp_span *range) {
    const struct cp_index *index = &list->zones[zone];
    uint64_t size = range ? range->size : UINT64_MAX, address = range ? range->address : 0;
    for (int bin = (int)class_of(size); bin >= 0 && index->rows; bin--) {
        if (!index->columns[bin / CP_COLUMNS]) bin -= bin % CP_COLUMNS; /* skips an empty row */
        cp_node *best = cp_tree_before(index->classes[bin], size, address);
        if (best) return CP_RECORD(best, cp_span, by_size);
    }
    return NULL;
}

/* The ranges at borders. No two overlap, so one that changes keeps its place in the tree. */

static inline void set_in_borders(cp_heap *heap, cp_span *range, bool belongs) {
    if (belongs && !range->in_borders) cp_tree_insert(&heap->borders, &range->by_address, range->address, 0);
    if (!belongs && range->in_borders) cp_tree_remove(&heap->borders, &range->by_address);
    range->by_address.key = range->address;
    range->in_borders = belongs;
}

cp_span *cp_heap_range_at(const cp_heap *heap, uint64_t address) {
    cp_span *range = CP_RECORD(cp_tree_before(heap->borders, address + 1, 0), cp_span, by_address);
    return range && address < cp_end(range) ? range : NULL;
}

cp_span *cp_heap_range_from(const cp_heap *heap, uint64_t address) {
    cp_span *range = cp_heap_range_at(heap, address);
    return range ? range : CP_RECORD(cp_tree_from(heap->borders, address, 0), cp_span, by_address);
}

/* The ring */

/* A taken span, in the zones of `model`. */
static inline cp_span *insert_after(cp_heap *heap, cp_span *previous, const cp_span *model, uint64_t address,
                                    uint64_t size) {
    cp_span *span = cp_heap_new_record(heap);
    span->address = address;
    span->size = size;
    span->list = NULL;
    span->block = NULL;
    span->next_piece = NULL;
    span->zone = model->zone;
    span->segment_zone = model->segment_zone;
    span->is_edge = span->in_borders = false;
    span->previous = previous;
    span->next = previous->next;
    previous->next = span->next->previous = span;
    return span;
}

static inline void unlink_span(cp_heap *heap, cp_span *span) {
    span->previous->next = span->next;
    span->next->previous = span->previous;
    cp_heap_drop_record(heap, span);
}

static inline void make_free(cp_heap *heap, cp_span *span, cp_free_list *list, uint64_t freed_at) {
    span->list = list;
    span->freed_at = freed_at;
    enlist(span);
    set_in_borders(heap, span, cp_is_at_border(span));
}

static inline void make_taken(cp_heap *heap, cp_span *range) {
    delist(range);
    set_in_borders(heap, range, false);
    range->list = NULL;
    range->block = NULL;
    range->next_piece = NULL;
}

static inline void resize(cp_heap *heap, cp_span *range, uint64_t address, uint64_t end) {
    delist(range);
    range->address = address;
    range->size = end - address;
    make_free(heap, range, range->list, range->freed_at);
}

cp_span *cp_heap_add(cp_heap *heap, uint64_t address, uint64_t size, cp_zone zone, cp_free_list *list) {
    cp_span *edge =
        insert_after(heap, heap->ring.previous, &(cp_span){.zone = zone, .segment_zone = zone}, address, size);
    edge->is_edge = true;
    return cp_heap_put(heap, insert_after(heap, edge, edge, address, size), list, 0);
}

void cp_heap_remove(cp_heap *heap, cp_span *span) {
    CP_ASSERT(cp_is_taken(span) && cp_is_whole_segment(span));
    unlink_span(heap, span->previous);
    unlink_span(heap, span);
}

cp_span *cp_heap_take(cp_heap *heap, cp_span *range, uint64_t address, uint64_t size) {
    CP_ASSERT(range->list && range->address <= address && address < cp_end(range));
    if (range->address < address) {
        cp_span *front = range;
        range = insert_after(heap, front, front, address, cp_end(front) - address);
        resize(heap, front, front->address, address);
        make_free(heap, range, front->list, front->freed_at);
    }
    uint64_t end = address + size;
    cp_span *span = insert_after(heap, range->previous, range, address, size);
    while (cp_end(range) <= end) {
        bool last = cp_end(range) == end;
        make_taken(heap, range);
        unlink_span(heap, range);
        if (last) return span;
        range = span->next;
        CP_ASSERT(range->list);
    }
    resize(heap, range, end, cp_end(range));
    return span;
}

cp_span *cp_heap_split(cp_heap *heap, cp_span *span, uint64_t address) {
    cp_span *rest = insert_after(heap, span, span, address, cp_end(span) - address);
    span->size -= rest->size;
    rest->block = span->block;
    rest->next_piece = span->next_piece;
    span->next_piece = rest;
    return rest;
}

cp_span *cp_heap_put(cp_heap *heap, cp_span *span, cp_free_list *list, uint64_t freed_at) {
    CP_ASSERT(cp_is_taken(span));
    cp_span *before = span->previous, *after = span->next;
    cp_prefetch(before);
    cp_prefetch(after);
    bool joins_before = before->list == list && before->zone == span->zone;
    bool joins_after = after->list == list && after->zone == span->zone;
    if (!joins_before && !joins_after) {
        make_free(heap, span, list, freed_at);
        return span;
    }
    uint64_t start = joins_before ? before->address : span->address, end = cp_end(joins_after ? after : span);
    cp_span *range = joins_after ? after : before;
    if (joins_before && joins_after) {
        freed_at = CP_MAX(freed_at, before->freed_at);
        make_taken(heap, before);
        unlink_span(heap, before);
    }
    unlink_span(heap, span);
    range->freed_at = CP_MAX(range->freed_at, freed_at);
    resize(heap, range, start, end);
    return range;
}

void cp_heap_transfer_zones(cp_heap *heap, cp_free_list *from, cp_zone first, uint64_t until, cp_free_list *to) {
    for (cp_zone zone = first; zone < CP_ZONES && from != to; zone++) {
        for (cp_span *range = cp_list_find(from, zone, 0, 0), *next; range; range = next) {
            next = cp_list_find(from, zone, range->size, range->address + 1);
            uint64_t freed_at = range->freed_at;
            if (freed_at > until) continue;
            make_taken(heap, range);
            cp_heap_put(heap, range, to, freed_at);
        }
    }
}
