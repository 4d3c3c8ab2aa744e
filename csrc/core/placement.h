/* Where a block goes, and which chunks are made, moved or released for it.
 *
 * With virtual memory the heap covers reserved addresses, mapped or not: unmapped ones are on the `holes` shelf, and
 * those that a chunk has moved away from are on `stale` until the next wait for the GPU. Live blocks never move.
 * With any other backing, each chunk is a segment of its own. */
#ifndef CUPOOL_PLACEMENT_H
#define CUPOOL_PLACEMENT_H
#include "backing.h"
#include "order.h"

typedef struct {
    cp_order order;
    cp_backing backing;
    uint64_t limit; /* 0: none */
    double slack;
    uint64_t most_overshoot;       /* how far a new chunk may reach past the block that it is made for */
    uint64_t high_live, high_held; /* peaks since the user last trimmed */
    double earned;                 /* the allowance that moves have added since then, */
    uint64_t earned_at;            /* as of this high_live */
    uint64_t record_live;          /* the peak of all time */
    uint64_t small_held;           /* in virtual chunks of the small zone */
    cp_shelf holes, stale;
} cp_space;

typedef struct {
    uint64_t size;  /* a multiple of CP_ALIGNMENT */
    cp_user *taker; /* whose ranges may be used besides the idle ones; NULL for none */
} cp_request;

static inline int cp_zone_of(uint64_t size) { return size <= CP_MIB ? CP_SMALL : CP_LARGE; }

static inline bool cp_is_mapped(const cp_space *space, const cp_span *span) {
    return span->state != CP_EDGE && span->shelf != &space->holes && span->shelf != &space->stale;
}

/* A hit: the best fit among the taker's ranges and the idle ones. */
static inline cp_span *cp_place_fit(cp_space *space, cp_request request) {
    int zone = cp_zone_of(request.size);
    cp_span *best = request.taker ? cp_shelf_find(&request.taker->shelf, zone, request.size, 0) : NULL;
    if (!best || best->size > request.size) {
        cp_span *idle = cp_shelf_find(&space->order.idle.shelf, zone, request.size, 0);
        if (idle && (!best || idle->size < best->size)) best = idle;
    }
    if (!best || !cp_heap_reserve(&space->order.heap, 2)) return NULL;
    return cp_heap_take(&space->order.heap, best, best->address, request.size);
}

/* As a hit, but the block may span the taker's ranges and idle ones. */
cp_span *cp_place_cached(cp_space *space, cp_request request);
/* Gets memory from the backing. With `tight`, no more than the block needs. */
cp_status cp_place_new(cp_space *space, cp_request request, bool tight, cp_span **block);

/* How much may be held before idle chunks are moved in place of making new ones. */
uint64_t cp_allowance(const cp_space *space);
/* The user wants memory back, so earlier peaks no longer excuse holding it. */
void cp_forget_peaks(cp_space *space, uint64_t live);
bool cp_debris_has_piled_up(const cp_space *space);

/* Clears the debris, and releases idle chunks until at most `keep` bytes are held. Only right after a wait. */
cp_status cp_release(cp_space *space, uint64_t keep);
/* Whether a wait would make `span` idle. */
bool cp_is_reclaimable(const cp_space *space, const cp_span *span);
/* The bytes of whole chunks in the run of reclaimable spans around `*span`, which becomes the last of them. */
uint64_t cp_releasable_around(const cp_space *space, const cp_span **span);
uint64_t cp_releasable(const cp_space *space);

#endif
