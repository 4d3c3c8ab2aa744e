#include "heap.h"

#include <stdlib.h>

enum { SMALL_SLAB = 16384, MANY_SPANS = 16384 };

/* Records */

void cp_heap_init(cp_heap *heap) {
    *heap = (cp_heap){.ring = {.previous = &heap->ring, .next = &heap->ring, .state = CP_EDGE}};
}

void cp_heap_destroy(cp_heap *heap) {
    for (cp_span *slab = heap->slabs, *next; slab; slab = next) {
        next = slab->next;
        free(slab);
    }
}

/* A heap with very many spans gets huge pages for them, or a hit would spend most of its time on TLB misses. */
bool cp_heap_refill(cp_heap *heap, size_t records) {
    while (heap->spares < records) {
        size_t count = (heap->records < MANY_SPANS ? SMALL_SLAB : CP_HUGE_PAGE) / sizeof(cp_span);
        cp_span *slab = cp_new(count * sizeof *slab);
        if (!slab) return false;
        slab->next = heap->slabs; /* the first record chains the slabs */
        heap->slabs = slab;
        heap->records += count;
        while (--count) cp_heap_drop_record(heap, &slab[count]);
    }
    return true;
}

void *cp_heap_new_record(cp_heap *heap) {
    cp_span *record = heap->spare;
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
    cp_tree_insert(&index->classes[bin], CP_BY_SIZE, range);
    index->rows |= 1u << bin / CP_COLUMNS;
    index->columns[bin / CP_COLUMNS] |= 1u << bin % CP_COLUMNS;
    range->list->bytes += range->size;
}

static inline void delist(cp_span *range) {
    struct cp_index *index = &range->list->zones[range->zone];
    unsigned bin = class_of(range->size), row = bin / CP_COLUMNS;
    cp_tree_remove(&index->classes[bin], CP_BY_SIZE, range);
    range->list->bytes -= range->size;
    if (index->classes[bin]) return;
    index->columns[row] &= ~(1u << bin % CP_COLUMNS);
    if (!index->columns[row]) index->rows &= ~(1u << row);
}

cp_span *cp_list_find(const cp_free_list *list, int zone, uint64_t size, uint64_t address) {
    const struct cp_index *index = &list->zones[zone];
    unsigned bin = class_of(size), row = bin / CP_COLUMNS;
    if (!(index->rows >> row)) return NULL;
    if (index->columns[row] >> bin % CP_COLUMNS & 1) {
        cp_span *best = cp_tree_find(index->classes[bin], CP_BY_SIZE, size, address, false);
        if (best) return best;
    }
    uint32_t columns = index->columns[row] & (~1u << bin % CP_COLUMNS);
    if (!columns) {
        uint32_t rows = index->rows & (~1u << row);
        if (!rows) return NULL;
        row = (unsigned)__builtin_ctz(rows);
        columns = index->columns[row];
    }
    cp_span *best = index->classes[row * CP_COLUMNS + (unsigned)__builtin_ctz(columns)];
    while (best->left) best = best->left;
    return best;
}

cp_span *cp_list_find_before(const cp_free_list *list, int zone, uint64_t size, uint64_t address) {
    const struct cp_index *index = &list->zones[zone];
    for (int bin = (int)class_of(size); bin >= 0 && index->rows; bin--) {
        if (!index->columns[bin / CP_COLUMNS]) bin -= bin % CP_COLUMNS; /* skips an empty row */
        cp_span *best = cp_tree_find(index->classes[bin], CP_BY_SIZE, size, address, true);
        if (best) return best;
    }
    return NULL;
}

/* The ring */

static inline cp_span *insert_after(cp_heap *heap, cp_span *previous, cp_span fields) {
    cp_span *span = cp_heap_new_record(heap);
    *span = fields;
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

/* Cuts `span` down to `size`, and returns the rest. */
static inline cp_span *split(cp_heap *heap, cp_span *span, uint64_t size) {
    cp_span *rest = insert_after(heap, span, *span);
    rest->address += size;
    rest->size -= size;
    rest->seam = false;
    span->size = size;
    return rest;
}

cp_span *cp_heap_add(cp_heap *heap, uint64_t address, uint64_t size, int zone, cp_free_list *list) {
    cp_span fields = {.address = address, .size = size, .state = CP_EDGE, .zone = zone, .home_zone = zone};
    cp_span *edge = insert_after(heap, heap->ring.previous, fields);
    return cp_heap_put(heap, insert_after(heap, edge, fields), list, 0);
}

void cp_heap_remove(cp_heap *heap, cp_span *span) {
    unlink_span(heap, span->previous);
    unlink_span(heap, span);
}

cp_span *cp_heap_take(cp_heap *heap, cp_span *span, uint64_t address, uint64_t size) {
    while (cp_end(span) <= address) span = span->next;
    delist(span);
    if (span->address < address) {
        span = split(heap, span, address - span->address);
        enlist(span->previous);
    }
    if (span->size > size) enlist(split(heap, span, size));
    while (span->size < size) {
        cp_span *next = span->next;
        delist(next);
        if (span->size + next->size > size) enlist(split(heap, next, size - span->size));
        span->size += next->size;
        span->freed_at = CP_MAX((uint64_t)span->freed_at, (uint64_t)next->freed_at);
        unlink_span(heap, next);
    }
    span->state = CP_LIVE;
    span->owner = NULL;
    span->uses = NULL;
    return span;
}

static inline void absorb(cp_heap *heap, cp_span *span, cp_span *neighbour) {
    delist(neighbour);
    if (neighbour->address < span->address) {
        span->address = neighbour->address;
        span->seam = neighbour->seam;
    }
    span->size += neighbour->size;
    if (neighbour->freed_at > span->freed_at) span->freed_at = neighbour->freed_at;
    unlink_span(heap, neighbour);
}

cp_span *cp_heap_put(cp_heap *heap, cp_span *span, cp_free_list *list, uint64_t freed_at) {
    span->list = list;
    span->freed_at = freed_at;
    span->state = CP_FREE;
    span->straddles = span->any_stream = span->forever = span->watched = false;
    if (cp_may_merge(span->previous, span)) absorb(heap, span, span->previous);
    if (cp_may_merge(span, span->next)) absorb(heap, span, span->next);
    enlist(span);
    return span;
}

void cp_heap_transfer(cp_heap *heap, cp_free_list *from, uint64_t until, cp_free_list *to, bool keep_ticks) {
    for (int zone = 0; zone < CP_ZONES; zone++) {
        for (cp_span *range = cp_list_find(from, zone, 0, 0), *next; range; range = next) {
            next = cp_list_after(range);
            if (range->freed_at > until) continue;
            delist(range);
            cp_heap_put(heap, range, to, keep_ticks ? range->freed_at : 0);
        }
    }
}
