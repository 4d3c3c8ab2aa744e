/* A pool's home addresses, and the chunks under them.
 *
 * With virtual memory the heap covers reserved addresses, mapped or not, and the unmapped ones are on the `holes` list.
 * A plain chunk is a segment of its own. A span is in the zone CP_ON_HOST exactly if its chunks are on the host. */
#pragma once
#include "block.h"
#include "lanes.h"

typedef struct {
    cp_heap heap;
    cp_backing backing;
    cp_lanes lanes;
    uint64_t limit;             /* 0: none */
    uint64_t held_in[CP_ZONES]; /* the chunks in each zone's segments */
    cp_free_list idle;          /* what any stream may take */
    cp_free_list holes;
} cp_space;

/* Whether a range may be released. */
typedef bool cp_range_test(const void *context, const cp_span *range);

void cp_space_init(cp_space *space);
void cp_space_destroy(cp_space *space);

static inline bool cp_is_hole(const cp_space *space, const cp_span *span) { return span->list == &space->holes; }
/* What the limit still allows. */
static inline uint64_t cp_space_room(const cp_space *space) {
    return space->limit ? cp_excess(space->limit, space->backing.held) : UINT64_MAX;
}

/* The largest hole of the zone, after reserving `wish` more addresses if that is smaller than `size`. */
cp_status cp_space_find_hole(cp_space *space, cp_zone zone, uint64_t size, uint64_t wish, cp_span **hole);
/* Gives a new virtual chunk its home in a hole, and puts its bytes on `list`. On failure, the chunk is discarded. */
cp_status cp_space_add(cp_space *space, cp_chunk *chunk, uint64_t address, cp_free_list *list);
/* Makes a plain chunk, as one range on `list`. */
cp_status cp_space_allocate(cp_space *space, uint64_t size, cp_zone zone, cp_free_list *list, cp_span **range);
/* Makes a hole of a taken span that has no chunk under it any more. */
cp_span *cp_space_make_hole(cp_space *space, cp_span *span);

/* Returns a block's pieces to the heap, and its record too. */
void cp_space_put(cp_space *space, cp_block *block, cp_free_list *list);

/* The first chunk at or after `address` that lies wholly in ranges that pass the test, or NULL. It looks only at the
 * ranges at borders, so live blocks cost it nothing. */
cp_chunk *cp_space_find_free_chunk(const cp_space *space, uint64_t address, cp_range_test *test, const void *context);
/* Releases such chunks until at most `keep` bytes are held, on the device and the host together. No queued work may use
 * the ranges that pass. */
cp_status cp_space_release(cp_space *space, uint64_t keep, cp_range_test *test, const void *context);
/* Makes the calls for all that was discarded, and gives back the addresses that have nothing in them. */
cp_status cp_space_sweep(cp_space *space);
