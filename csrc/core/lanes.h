/* A lane is a stretch of addresses in which chunks are mapped a second time, side by side. Each such mapping is an
 * alias. A block that fits no free range at home can lie in a lane, across chunks whose homes are far apart.
 *
 * A lane does not know which of its bytes are free: only the heap does, by their home addresses. So a lane stays mapped
 * whatever happens to its chunks' bytes, and serves again with no driver call. A chunk is in a lane at most once. */
#pragma once
#include "backing.h"

typedef struct cp_lane {
    uint64_t address, size; /* of its reservation */
    uint64_t end;           /* of the last alias that it has had. Aliases are added only there */
    cp_mapping *first, *last;
    size_t blocks;     /* that lie in it, and have not gone back to the heap */
    uint64_t freed_at; /* the tick at which the last one was freed */
    uint64_t epoch;    /* in which it was made */
    struct cp_lane *next;
} cp_lane;

typedef struct {
    cp_backing *backing;
    cp_lane *oldest, *newest;
    size_t count, aliases;
    uint64_t reserved, serials;
    uint64_t removals; /* of aliases, so far */
} cp_lanes;

static inline uint64_t cp_alias_end(const cp_mapping *alias) { return alias->address + alias->chunk->size; }
/* The next alias, unless a released chunk has left a gap there. */
static inline cp_mapping *cp_alias_after(const cp_mapping *alias) {
    cp_mapping *next = alias->next_in_lane;
    return next && next->address == cp_alias_end(alias) ? next : NULL;
}

/* Reserves an empty lane, of `wish` bytes if it can. */
cp_status cp_lane_open(cp_lanes *lanes, uint64_t least, uint64_t wish, cp_lane **lane);
cp_status cp_lane_append(cp_lanes *lanes, cp_lane *lane, cp_chunk *chunk);
bool cp_lane_has(const cp_lane *lane, const cp_chunk *chunk);
/* Puts an alias into the lane of `next`, just before it. */
void cp_lane_insert(cp_lanes *lanes, cp_mapping *alias, cp_mapping *next);

/* These discard aliases, so no queued work may use them. cp_lanes_sweep should follow. */
void cp_lanes_remove_chunk(cp_lanes *lanes, cp_chunk *chunk);
void cp_lane_clear(cp_lanes *lanes, cp_lane *lane);
/* Clears the lanes that have had no block since tick `done`, but not those from before the epoch `horizon`. With
 * `only_older_half`, the half that had a block last stay too. */
void cp_lanes_evict(cp_lanes *lanes, uint64_t done, uint64_t horizon, bool only_older_half);
/* Makes the calls for all that was discarded, and gives back the addresses of the lanes that are empty. */
cp_status cp_lanes_sweep(cp_lanes *lanes);
void cp_lanes_destroy(cp_lanes *lanes);
