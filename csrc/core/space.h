/* A pool's addresses, and the chunks under them.
 *
 * With virtual memory the heap covers reserved addresses, mapped or not. Unmapped ones are on the `holes` list. Those
 * that a chunk has moved away from are stale until the old mapping is undone. With any other backing, each chunk is a
 * segment of its own. */
#pragma once
#include "backing.h"
#include "order.h"
#include "policy.h"

typedef enum { CP_HOST_UNTESTED, CP_HOST_WORKS_ALONE, CP_HOST_WORKS, CP_HOST_REFUSED } cp_host_support;

typedef struct {
    cp_heap *heap;
    cp_order *order;
    cp_backing *backing;
    cp_policy *policy;
    uint64_t limit, cache_limit, overflow; /* as in cp_options */
    uint64_t copied_bytes, overflowed_bytes, peak_held;
    size_t safe_unmaps; /* the deferred entries, from the first, that a wait for the GPU has made safe */
    cp_host_support host_support;
    cp_free_list holes;
} cp_space;

typedef struct {
    uint64_t size;   /* a multiple of CP_ALIGNMENT */
    cp_owner *owner; /* whose free list may be used besides the idle one; NULL for none */
} cp_request;

static inline bool cp_is_hole(const cp_space *space, const cp_span *span) { return cp_is_on(span, &space->holes); }
static inline bool cp_is_idle(const cp_space *space, const cp_span *span) {
    return cp_is_on(span, &space->order->idle);
}
static inline bool cp_is_usable(const cp_space *space, const cp_span *span, const cp_owner *owner) {
    return cp_is_idle(space, span) || (owner && cp_is_on(span, &owner->free_list));
}
static inline bool cp_is_mapped(const cp_space *space, const cp_span *span) {
    return span->state != CP_EDGE && span->state != CP_STALE && !cp_is_hole(space, span);
}
/* What the limit still allows. */
static inline uint64_t cp_space_room(const cp_space *space) {
    return space->limit ? cp_excess(space->limit, space->backing->held) : UINT64_MAX;
}

/* Getting memory. Each takes the hole `*span`, which becomes the free range that holds the chunk. */

/* Finds or reserves a hole of at least `size`. */
cp_status cp_space_find_hole(cp_space *space, uint64_t size, cp_span **hole);
cp_status cp_space_create(cp_space *space, cp_span **span, uint64_t address, uint64_t size, int zone);
/* Moves a free chunk that starts in `from` to `address`, and puts it on `list`. */
cp_status cp_space_move(cp_space *space, cp_span **span, uint64_t address, int zone, cp_chunk *chunk, cp_span *from,
                        cp_free_list *list);
/* Adds a plain chunk, as an idle range. */
cp_status cp_space_allocate(cp_space *space, uint64_t size, int zone, cp_span **span);
/* Puts the device memory in the owner's ranges of the host zone, and in the idle ones, back where hits find it. */
void cp_space_sort_host_zone(cp_space *space, cp_owner *owner);

/* Giving memory back */

/* Makes a hole of a taken span that has no memory under it. */
cp_span *cp_space_make_hole(cp_space *space, cp_span *span);
/* A wait for the GPU has made every deferred unmap so far safe. */
void cp_space_note_wait(cp_space *space);
/* Carries out at most `most` of the safe ones. */
cp_status cp_space_unmap_deferred(cp_space *space, size_t most);
/* Releases idle chunks until at most `keep` bytes are held, on the device and the host together. With `device_only`,
 * host chunks stay and do not count. It may only follow a wait. */
cp_status cp_space_release(cp_space *space, uint64_t keep, bool device_only);
/* Whether a wait would make `span` idle. */
bool cp_is_reclaimable(const cp_space *space, const cp_span *span);
/* The bytes of whole chunks in the run of reclaimable spans around `*span`, which becomes the last of them. */
uint64_t cp_releasable_around(const cp_space *space, cp_span **span, bool device_only);
uint64_t cp_releasable(const cp_space *space, bool device_only);
