/* Best fit with split and merge over address ranges. It never touches the memory it describes.
 *
 * The heap is one ring of spans. An edge span opens each segment of addresses, and the spans after it tile that
 * segment in order. A span is either taken, or a free range on a shelf. The caller has as many shelves as it has
 * kinds of free memory; neighbours merge only when they are on the same shelf, and never across an edge.
 *
 * A shelf sorts its ranges by (size, address): two bitmaps find the size class, and a treap orders the class.
 * Segments belong to one of two zones, which a shelf keeps apart. */
#ifndef CUPOOL_HEAP_H
#define CUPOOL_HEAP_H
#include "base.h"

enum { CP_ALIGNMENT = 512, CP_ROWS = 28, CP_COLUMNS = 32 };
enum { CP_SMALL, CP_LARGE, CP_ZONES };
enum { CP_FREE, CP_LIVE, CP_PENDING, CP_EDGE };

typedef struct cp_span cp_span;
typedef struct cp_shelf cp_shelf;

/* One cache line. Within a segment, address + size == next->address. */
struct cp_span {
    uint64_t address, size;
    cp_span *previous, *next;
    cp_shelf *shelf;
    uint64_t stamp : 56; /* free: the caller's clock, of which a merge keeps the later; live: the size asked for */
    uint64_t state : 2, zone : 1;
    uint64_t unseen : 1, forever : 1; /* the caller's, like the fields of a taken span below */
    union {
        struct {
            cp_span *left, *right;
        };
        struct {
            struct cp_use *uses;
            union {
                struct {
                    uint32_t site, thread;
                };
                cp_span *next_pending;
            };
        };
    };
};

/* A bit is set exactly when its row, or its class, is not empty. */
struct cp_shelf {
    size_t count;
    struct cp_index {
        uint32_t rows, columns[CP_ROWS];
        cp_span *classes[CP_ROWS * CP_COLUMNS];
    } zones[CP_ZONES];
};

typedef struct {
    cp_span ring; /* an edge of no segment */
    cp_span *spare, *slabs;
    size_t spares, records;
} cp_heap;

static inline uint64_t cp_end(const cp_span *span) { return span->address + span->size; }

void cp_heap_init(cp_heap *heap);
void cp_heap_destroy(cp_heap *heap);

/* Nothing below can fail, because the records are set aside first: adding and taking need two each. */
bool cp_heap_refill(cp_heap *heap, size_t records);
static inline bool cp_heap_reserve(cp_heap *heap, size_t records) {
    return heap->spares >= records || cp_heap_refill(heap, records);
}

/* Lends a record's worth of memory, after cp_heap_reserve. */
void *cp_heap_borrow(cp_heap *heap);
void cp_heap_return(cp_heap *heap, void *record);

cp_span *cp_heap_add(cp_heap *heap, uint64_t address, uint64_t size, int zone, cp_shelf *shelf);
/* Whether `span` is a whole segment, which cp_heap_remove needs. */
static inline bool cp_is_whole(const cp_span *span) {
    return span->previous->state == CP_EDGE && span->next->state == CP_EDGE;
}
void cp_heap_remove(cp_heap *heap, cp_span *span);

/* The first range at or after (size, address). With address 0, that is the best fit. */
cp_span *cp_shelf_find(const cp_shelf *shelf, int zone, uint64_t size, uint64_t address);
static inline cp_span *cp_shelf_after(const cp_shelf *shelf, const cp_span *span) {
    return cp_shelf_find(shelf, span->zone, span->size, span->address + 1);
}

/* Makes one live span of [address, address + size), which must be free, on any shelves, and not before `from`. */
cp_span *cp_heap_take(cp_heap *heap, cp_span *from, uint64_t address, uint64_t size);
/* Frees a taken span, and returns the range that it became part of. */
cp_span *cp_heap_put(cp_heap *heap, cp_span *span, cp_shelf *shelf, uint64_t stamp);
/* Moves the ranges stamped `until` or earlier to another shelf, where they get `stamp`. */
void cp_heap_reshelve(cp_heap *heap, cp_shelf *from, uint64_t until, cp_shelf *to, uint64_t stamp);

/* NULL, or the first invariant that is broken. */
const char *cp_heap_check(const cp_heap *heap);
const char *cp_shelf_check(const cp_shelf *shelf);

#endif
