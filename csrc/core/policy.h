/* Every choice that trades memory for time: how large a chunk is, whether the pool grows or moves what it has, and
 * how much memory may wait for the GPU. Only the functions here change a cp_policy. */
#pragma once
#include "span.h"

typedef struct {
    double slack, move_budget;
    uint64_t page, total;
    uint64_t capacity;       /* the device's total, or the limit if that is less */
    uint64_t peak_live;      /* since the user last trimmed */
    uint64_t wanted_live;    /* during a miss, the live bytes with the new block */
    uint64_t record_live;    /* the peak of all time */
    uint64_t released_from;  /* the most that was held before a trim */
    uint64_t medium_up_to;   /* the largest block of the medium zone; 0 while that is not in use */
    uint64_t large_excess;   /* held - peak, when the large zone last grew */
    uint64_t straddles;      /* the live blocks with that flag */
    double credit;           /* the nanoseconds of driver time that may be spent by choice, */
    uint64_t credited_at;    /* as of this time */
    uint64_t cheapest_chunk; /* the fewest nanoseconds that making a chunk has taken */
} cp_policy;

static inline int cp_policy_zone(const cp_policy *policy, uint64_t size) {
    return size <= CP_MIB ? CP_SMALL : size <= policy->medium_up_to ? CP_MEDIUM : CP_LARGE;
}

/* Whether a block should take the far end of a range that follows a live block of `neighbour` bytes. Blocks of
 * different sizes tend to die at different times, so this keeps them from alternating. Only a block that is
 * smaller than a chunk can pin much more than its size. */
static inline bool cp_policy_prefers_far_end(const cp_policy *policy, uint64_t size, uint64_t neighbour) {
    return neighbour > 4 * size && size < policy->peak_live / 256;
}

/* What happened */

void cp_policy_init(cp_policy *policy, const cp_options *options, uint64_t page, uint64_t total);
void cp_policy_note_limit(cp_policy *policy, uint64_t limit);
static inline void cp_policy_note_live(cp_policy *policy, uint64_t live) {
    if (live > policy->peak_live) policy->peak_live = live;
}
/* A miss begins that would bring the live bytes to `live`; or with 0, it is over. */
void cp_policy_note_miss(cp_policy *policy, uint64_t live, uint64_t now);
/* The user wants memory back, so earlier peaks no longer excuse holding it. */
void cp_policy_note_trim(cp_policy *policy, uint64_t live);
/* Memory is about to be released, although it is not short. */
void cp_policy_note_release(cp_policy *policy, uint64_t held);
void cp_policy_note_move(cp_policy *policy, uint64_t nanoseconds);
/* `extra` is true for each chunk of a block but the first. */
void cp_policy_note_chunk(cp_policy *policy, int zone, uint64_t held, bool extra, uint64_t nanoseconds);
/* A straddling block was placed (+1) or freed (-1). */
static inline void cp_policy_note_straddle(cp_policy *policy, int change) { policy->straddles += (uint64_t)change; }

/* Growing, moving and sharing. `held` includes the growth in question. */

bool cp_policy_may_grow(const cp_policy *policy, uint64_t held);
bool cp_policy_can_afford_move(const cp_policy *policy);
/* Whether growth would leave less than a tenth of the device free. Then the pool moves, whatever that costs. */
bool cp_policy_is_crowded(const cp_policy *policy, uint64_t device_free);
/* When nothing can be moved: whether a block should take part of a larger zone's range rather than grow. */
bool cp_policy_should_share(const cp_policy *policy, uint64_t held);
/* How far a moved chunk may reach past the block that it is moved for. */
uint64_t cp_policy_overshoot(const cp_policy *policy, int zone, uint64_t held);
/* Whether a new block stays a range of its own after its free, rather than merge with the one before it. */
bool cp_policy_wants_seam(const cp_policy *policy, uint64_t size);
/* Whether a block may start in the last page of a live `neighbour`, if it then lies on one page more than it needs. */
bool cp_policy_may_straddle(const cp_policy *policy, uint64_t size, uint64_t neighbour);

/* Sizes */

uint64_t cp_policy_standard_chunk(const cp_policy *policy);
/* The next chunk for a block of `size` that lacks `need` bytes, of which the last `unused` are not its own. The pool
 * holds `held`, and could get `room` more. */
uint64_t cp_policy_chunk_size(const cp_policy *policy, uint64_t size, uint64_t need, uint64_t unused, uint64_t held,
                              uint64_t room);
/* The same for a small block that a large cached range could have served; 0 if it gets no special size. */
uint64_t cp_policy_slab_size(const cp_policy *policy, uint64_t room);
uint64_t cp_policy_reservation(const cp_policy *policy, uint64_t size, uint64_t reserved);
/* What an overflowing pool leaves free on the device, for kernels and library handles. */
uint64_t cp_policy_headroom(const cp_policy *policy);

/* Waiting */

/* Whether so much memory waits for the GPU that a new block should wait with it, rather than make the pool grow. */
bool cp_policy_too_much_waits(const cp_policy *policy, uint64_t waiting, bool take_turns);
/* The same for one stream's own blocks that were freed under another. `live` includes the new block. */
bool cp_policy_too_much_is_pending(uint64_t pending, uint64_t live, uint64_t peak);
bool cp_policy_too_many_unmaps_wait(size_t deferred, size_t chunks);
