/* Every choice that trades memory for time. None reads a clock, so a program gets the same answers on every run. */
#pragma once
#include "space.h"

typedef struct {
    double slack, move_budget;
    uint64_t cache_limit, overflow; /* as in cp_options */
    uint64_t peak_live;             /* since the user last trimmed */
    uint64_t record_live;           /* the peak of all time */
    double traffic;                 /* the bytes allocated so far, each block counting as at least CP_LEAST_TRAFFIC */
    uint64_t saved;                 /* the bytes that lanes have spared the pool, less its growth since */
    uint64_t excused;               /* the typical microseconds of the calls that any pool would have made */
    uint64_t set_aside;             /* the part of the budget that is kept for unmapping lanes at the next trim */
} cp_policy;

/* What a GPU writes and reads in the 5 µs that its shortest kernel takes. */
enum { CP_LEAST_TRAFFIC = 7500000 };

/* A small block that outlives its neighbours pins a whole chunk, so small blocks get pages of their own, as they do in
 * the driver. Scalars and index arrays, which live longest, are kept apart from the small tiles in turn. */
enum { CP_LARGEST_TINY = 128 << 10, CP_LARGEST_SMALL = 1 << 20 };

static inline cp_zone cp_zone_of(uint64_t size) {
    return size <= CP_LARGEST_TINY ? CP_TINY : size <= CP_LARGEST_SMALL ? CP_SMALL : CP_LARGE;
}

static inline void cp_policy_note_block(cp_policy *policy, uint64_t size, uint64_t live) {
    policy->traffic += (double)CP_MAX(size, (uint64_t)CP_LEAST_TRAFFIC);
    policy->peak_live = CP_MAX(policy->peak_live, live);
}
/* One allocation and its release are free of charge, unless a pool without lanes would have had the memory already. */
void cp_policy_note_growth(cp_policy *policy, uint64_t growth);
/* A new run has spared the pool `saved` bytes. If its size has not come before, the budget also pays for unmapping it.
 * Otherwise sizes that never repeat would use up the budget, and the next trim would take half as long again. */
void cp_policy_note_run(cp_policy *policy, uint64_t saved, uint64_t aliases, bool size_repeats);
/* The user wants memory back, so earlier peaks no longer excuse holding it. */
void cp_policy_note_trim(cp_policy *policy, uint64_t live);

/* In these, `live` includes the block that is wanted. */

/* Whether the pool stays within `slack` of its peak if it grows by that much. */
bool cp_policy_may_grow(const cp_policy *policy, const cp_space *space, uint64_t live, uint64_t growth);
/* Whether a small block should get a new page, although the large zone may have room for it. */
bool cp_policy_keeps_small_apart(const cp_policy *policy, const cp_space *space, cp_zone zone, uint64_t live);
bool cp_policy_can_afford(const cp_policy *policy, const cp_space *space, uint64_t microseconds);
/* The least that the pool should grow by now, even if the block needs only `growth`. */
uint64_t cp_policy_least_growth(const cp_policy *policy, const cp_space *space, uint64_t live, uint64_t growth);
/* Whether growing by that much would take the device's last tenth. Then a lane is made, whatever it costs. */
bool cp_policy_is_crowded(const cp_space *space, uint64_t device_free, uint64_t growth);
/* The largest chunk to make, when the pool grows by `growth` and could get `room` more. */
uint64_t cp_policy_chunk_size(const cp_policy *policy, const cp_space *space, uint64_t live, uint64_t growth,
                              uint64_t room);
uint64_t cp_policy_standard_chunk(const cp_policy *policy, const cp_space *space, uint64_t live);
/* The addresses to reserve for a new segment. */
uint64_t cp_policy_segment_size(const cp_space *space, cp_zone zone);
/* Whether no more lanes may be made until some have been evicted. */
bool cp_policy_lanes_are_full(const cp_space *space);
/* What an overflowing pool leaves free on the device, for kernels and library handles. */
uint64_t cp_policy_headroom(const cp_space *space);
/* Whether so much lies idle on other streams that it is worth a fence. */
bool cp_policy_much_is_idle(const cp_policy *policy, uint64_t bytes);
