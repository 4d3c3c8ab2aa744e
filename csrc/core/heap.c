#include "heap.h"

#include <stdlib.h>

enum { SMALL_SLAB = 16384, MANY_SPANS = 16384 };
_Static_assert(sizeof(cp_span) == 64, "a span fills one cache line");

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
        while (--count) cp_heap_return(heap, &slab[count]);
    }
    return true;
}

void *cp_heap_borrow(cp_heap *heap) {
    cp_span *record = heap->spare;
    heap->spare = record->next;
    heap->spares--;
    return record;
}

void cp_heap_return(cp_heap *heap, void *record) {
    ((cp_span *)record)->next = heap->spare;
    heap->spare = record;
    heap->spares++;
}

/* Shelves */

/* Sizes of up to 64 units have a class each; above that, each power of two has 32. */
static inline unsigned class_of(uint64_t size) {
    uint64_t units = size / CP_ALIGNMENT;
    if (units < CP_COLUMNS) return (unsigned)units;
    unsigned shift = 58 - (unsigned)__builtin_clzll(units);
    return CP_MIN(shift * CP_COLUMNS + (unsigned)(units >> shift), CP_ROWS * CP_COLUMNS - 1);
}

static inline bool before(const cp_span *span, uint64_t size, uint64_t address) {
    return span->size < size || (span->size == size && span->address < address);
}

static inline uint64_t priority(const cp_span *span) {
    uint64_t bits = (uintptr_t)span * 0x9E3779B97F4A7C15u;
    return (bits ^ bits >> 32) * 0x9E3779B97F4A7C15u;
}

static inline void shelve(cp_span *span) {
    struct cp_index *index = &span->shelf->zones[span->zone];
    unsigned bin = class_of(span->size);
    cp_span **link = &index->classes[bin], **left = &span->left, **right = &span->right;
    while (*link && priority(*link) > priority(span))
        link = before(*link, span->size, span->address) ? &(*link)->right : &(*link)->left;
    for (cp_span *node = *link; node;) {
        if (before(node, span->size, span->address)) {
            *left = node;
            node = *(left = &node->right);
        } else {
            *right = node;
            node = *(right = &node->left);
        }
    }
    *left = *right = NULL;
    *link = span;
    index->rows |= 1u << bin / CP_COLUMNS;
    index->columns[bin / CP_COLUMNS] |= 1u << bin % CP_COLUMNS;
    span->shelf->count++;
}

static inline void unshelve(cp_span *span) {
    struct cp_index *index = &span->shelf->zones[span->zone];
    unsigned bin = class_of(span->size);
    cp_span **link = &index->classes[bin], *left = span->left, *right = span->right;
    while (*link != span) link = before(*link, span->size, span->address) ? &(*link)->right : &(*link)->left;
    while (left && right) {
        if (priority(left) > priority(right)) {
            *link = left;
            left = *(link = &left->right);
        } else {
            *link = right;
            right = *(link = &right->left);
        }
    }
    *link = left ? left : right;
    if (!index->classes[bin] && !(index->columns[bin / CP_COLUMNS] &= ~(1u << bin % CP_COLUMNS)))
        index->rows &= ~(1u << bin / CP_COLUMNS);
    span->shelf->count--;
}

cp_span *cp_shelf_find(const cp_shelf *shelf, int zone, uint64_t size, uint64_t address) {
    const struct cp_index *index = &shelf->zones[zone];
    unsigned bin = class_of(size), row = bin / CP_COLUMNS;
    if (!(index->rows >> row)) return NULL;
    cp_span *best = NULL;
    if (index->columns[row] >> bin % CP_COLUMNS & 1)
        for (cp_span *node = index->classes[bin]; node;)
            node = before(node, size, address) ? node->right : (best = node)->left;
    if (best) return best;
    uint32_t columns = index->columns[row] & (~1u << bin % CP_COLUMNS);
    if (!columns) {
        uint32_t rows = index->rows & (~1u << row);
        if (!rows) return NULL;
        row = (unsigned)__builtin_ctz(rows);
        columns = index->columns[row];
    }
    best = index->classes[row * CP_COLUMNS + (unsigned)__builtin_ctz(columns)];
    while (best->left) best = best->left;
    return best;
}

/* The ring */

static inline cp_span *insert_after(cp_heap *heap, cp_span *previous, cp_span fields) {
    cp_span *span = cp_heap_borrow(heap);
    *span = fields;
    span->previous = previous;
    span->next = previous->next;
    return previous->next = span->next->previous = span;
}

static inline void unlink_span(cp_heap *heap, cp_span *span) {
    span->previous->next = span->next;
    span->next->previous = span->previous;
    cp_heap_return(heap, span);
}

/* Cuts `span` down to `size`, and returns the rest. */
static inline cp_span *split(cp_heap *heap, cp_span *span, uint64_t size) {
    cp_span *rest = insert_after(heap, span, *span);
    rest->address += size;
    rest->size -= size;
    span->size = size;
    return rest;
}

cp_span *cp_heap_add(cp_heap *heap, uint64_t address, uint64_t size, int zone, cp_shelf *shelf) {
    cp_span fields = {.address = address, .size = size, .state = CP_EDGE, .zone = zone};
    cp_span *span = insert_after(heap, insert_after(heap, heap->ring.previous, fields), fields);
    return cp_heap_put(heap, span, shelf, 0);
}

void cp_heap_remove(cp_heap *heap, cp_span *span) {
    unshelve(span);
    unlink_span(heap, span->previous);
    unlink_span(heap, span);
}

cp_span *cp_heap_take(cp_heap *heap, cp_span *span, uint64_t address, uint64_t size) {
    while (cp_end(span) <= address) span = span->next;
    unshelve(span);
    if (span->address < address) {
        span = split(heap, span, address - span->address);
        shelve(span->previous);
    }
    while (span->size < size) {
        cp_span *next = span->next;
        unshelve(next);
        span->size += next->size;
        span->shelf = next->shelf; /* what is left over goes back where the last range came from */
        span->stamp = next->stamp;
        unlink_span(heap, next);
    }
    if (span->size > size) shelve(split(heap, span, size));
    span->state = CP_LIVE;
    span->uses = NULL;
    return span;
}

static inline bool joins(const cp_span *neighbour, const cp_shelf *shelf) {
    return neighbour->state == CP_FREE && neighbour->shelf == shelf;
}

static inline void absorb(cp_heap *heap, cp_span *span, cp_span *neighbour) {
    unshelve(neighbour);
    span->address = CP_MIN(span->address, neighbour->address);
    span->size += neighbour->size;
    if (neighbour->stamp > span->stamp) span->stamp = neighbour->stamp;
    unlink_span(heap, neighbour);
}

cp_span *cp_heap_put(cp_heap *heap, cp_span *span, cp_shelf *shelf, uint64_t stamp) {
    span->shelf = shelf;
    span->stamp = stamp;
    span->state = CP_FREE;
    span->unseen = span->forever = 0;
    if (joins(span->previous, shelf)) absorb(heap, span, span->previous);
    if (joins(span->next, shelf)) absorb(heap, span, span->next);
    shelve(span);
    return span;
}

void cp_heap_reshelve(cp_heap *heap, cp_shelf *from, uint64_t until, cp_shelf *to, uint64_t stamp) {
    for (int zone = 0; zone < CP_ZONES; zone++) {
        for (cp_span *span = cp_shelf_find(from, zone, 0, 0), *next; span; span = next) {
            next = cp_shelf_after(from, span);
            if (span->stamp > until) continue;
            unshelve(span);
            cp_heap_put(heap, span, to, stamp);
        }
    }
}

/* Checks */

const char *cp_heap_check(const cp_heap *heap) {
    uint64_t expected = 0, end = 0;
    for (const cp_span *span = heap->ring.next;; span = span->next) {
        if (span->previous->next != span) return "the ring is broken";
        if (span->state == CP_EDGE) {
            if (expected != end) return "the spans do not fill their segment";
            if (span == &heap->ring) return NULL;
            expected = span->address;
            end = cp_end(span);
            continue;
        }
        if (span->address != expected) return "spans overlap or leave a gap";
        if (!span->size || (span->address | span->size) % CP_ALIGNMENT) return "a span is empty or misaligned";
        if (span->zone != span->previous->zone) return "a span is not in its segment's zone";
        expected = cp_end(span);
        if (span->state != CP_FREE) continue;
        if (joins(span->next, span->shelf)) return "two neighbours on one shelf are not merged";
        if (cp_shelf_find(span->shelf, span->zone, span->size, span->address) != span)
            return "a free range is missing from its shelf";
    }
}

const char *cp_shelf_check(const cp_shelf *shelf) {
    size_t count = 0;
    for (int zone = 0; zone < CP_ZONES; zone++) {
        const struct cp_index *index = &shelf->zones[zone];
        for (unsigned bin = 0; bin < CP_ROWS * CP_COLUMNS; bin++) {
            uint32_t columns = index->columns[bin / CP_COLUMNS];
            if (!(columns >> bin % CP_COLUMNS & 1) != !index->classes[bin] ||
                !(index->rows >> bin / CP_COLUMNS & 1) != !columns)
                return "a bitmap disagrees with its classes";
        }
        for (const cp_span *span = cp_shelf_find(shelf, zone, 0, 0); span; span = cp_shelf_after(shelf, span), count++)
            if (!joins(span, shelf) || span->zone != zone) return "a shelf holds a span that is not its own";
    }
    return count == shelf->count ? NULL : "a shelf's count is wrong";
}
