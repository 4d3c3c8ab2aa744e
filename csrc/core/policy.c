#include "policy.h"

/* Unspent time adds up for this long, so the default budget of 0.02 allows a burst of 0.2 s. */
#define BURST_NANOSECONDS 10e9
/* Undoing a mapping later costs about half as much again. That is charged in advance. */
#define WITH_UNDOING 1.6

static uint64_t peak(const cp_policy *policy) { return CP_MAX(policy->peak_live, policy->wanted_live); }

static uint64_t all_time_peak(const cp_policy *policy) { return CP_MAX(policy->record_live, peak(policy)); }

static double burst(const cp_policy *policy) { return policy->move_budget * BURST_NANOSECONDS; }

static bool is_running_low(const cp_policy *policy) {
    return policy->credit < burst(policy) / 2 || policy->credit <= 0;
}

/* The bytes that the pool may hold before it moves idle chunks in place of making new ones. */
static double allowance(const cp_policy *policy) { return (double)peak(policy) * (1 + policy->slack); }

/* Moves that a full device forces can cost any amount. They leave a debt of one burst at most. */
static void charge(cp_policy *policy, uint64_t nanoseconds) {
    policy->credit = CP_MAX(policy->credit - (double)nanoseconds * WITH_UNDOING, -burst(policy));
}

/* What happened */

void cp_policy_init(cp_policy *policy, const cp_options *options, uint64_t page, uint64_t total) {
    *policy = (cp_policy){.slack = options->slack, .move_budget = options->move_budget, .page = page};
    policy->capacity = policy->total = total;
    policy->credit = burst(policy);
    policy->cheapest_chunk = UINT64_MAX;
}

void cp_policy_note_limit(cp_policy *policy, uint64_t limit) {
    policy->capacity = limit ? CP_MIN(limit, policy->total) : policy->total;
}

void cp_policy_note_miss(cp_policy *policy, uint64_t live, uint64_t now) {
    policy->record_live = CP_MAX(policy->record_live, policy->peak_live);
    policy->wanted_live = live;
    /* While moves are cheap they repair any fragmentation. Once they are not, results that live long must be kept out
     * of the ranges that large temporaries come back to. After a trim those may get one chunk each, and then even a
     * sizeable result would pin many times its size. */
    uint64_t medium = CP_MAX(cp_policy_standard_chunk(policy) / 2, policy->released_from / 32);
    if (live && is_running_low(policy)) policy->medium_up_to = medium;
    if (now <= policy->credited_at) return;
    policy->credit = CP_MIN(policy->credit + (double)(now - policy->credited_at) * policy->move_budget, burst(policy));
    policy->credited_at = now;
}

void cp_policy_note_trim(cp_policy *policy, uint64_t live) {
    policy->record_live = CP_MAX(policy->record_live, policy->peak_live);
    policy->peak_live = live;
    policy->large_excess = policy->medium_up_to = 0;
}

void cp_policy_note_release(cp_policy *policy, uint64_t held) {
    policy->released_from = CP_MAX(policy->released_from, held);
}

void cp_policy_note_move(cp_policy *policy, uint64_t nanoseconds) { charge(policy, nanoseconds); }

/* The bytes of a block cost what they cost. Cutting it into chunks adds only the fixed part of each call. */
void cp_policy_note_chunk(cp_policy *policy, int zone, uint64_t held, bool extra, uint64_t nanoseconds) {
    policy->cheapest_chunk = CP_MIN(policy->cheapest_chunk, nanoseconds);
    if (extra) charge(policy, policy->cheapest_chunk);
    if (zone == CP_LARGE) policy->large_excess = cp_excess(held, peak(policy));
}

/* Growing, moving and sharing */

bool cp_policy_may_grow(const cp_policy *policy, uint64_t held) { return (double)held <= allowance(policy); }

bool cp_policy_can_afford_move(const cp_policy *policy) { return policy->credit > 0; }

bool cp_policy_is_crowded(const cp_policy *policy, uint64_t device_free) { return device_free < policy->total / 10; }

/* Sharing splits a range that large blocks may want again. Small results that pile up raise the peak as they come, and
 * may grow. Once they get a twentieth ahead of it, they are replacing the large blocks. */
bool cp_policy_should_share(const cp_policy *policy, uint64_t held) {
    return held > peak(policy) + policy->large_excess + peak(policy) / 20 + policy->page;
}

/* One small block can pin a whole chunk. So a smaller zone takes a large chunk only when growing has cost a good part
 * of that. */
uint64_t cp_policy_overshoot(const cp_policy *policy, int zone, uint64_t held) {
    double over = (double)held - allowance(policy) - (double)policy->page;
    return zone == CP_LARGE ? cp_policy_standard_chunk(policy) : over > 0 ? (uint64_t)(4 * over) : 0;
}

/* CuPy's pool makes a segment for each miss, and later blocks fit within those. A seam has the same effect, so a later
 * block pins no more chunks than one. Under a block of many chunks, one more at each end matters little, and
 * seams would strand memory. But a loop over a few huge blocks settles only if each finds its old place. */
bool cp_policy_wants_seam(const cp_policy *policy, uint64_t size) {
    return size <= cp_policy_standard_chunk(policy) || size >= peak(policy) / 4;
}

/* Packing blocks end to end saves half a page each. But a straddling block that outlives its neighbours pins one page
 * more than it would in CuPy's pool, and all such pages together must stay a small share: compaction cannot free
 * them. The exception is a row of like blocks below the peak, which CuPy's pool too would cut from its cache. */
bool cp_policy_may_straddle(const cp_policy *policy, uint64_t size, uint64_t neighbour) {
    bool in_a_row = size < policy->page && neighbour > size / 2 && neighbour < 2 * size;
    if (in_a_row && policy->wanted_live < policy->peak_live) return true;
    return size >= 64 * policy->page || policy->straddles * policy->page < 8 * CP_MIB + peak(policy) / 36;
}

/* Sizes */

/* A driver call costs about the same for any size, so small chunks waste time. But each live block can pin parts of
 * two chunks, so large ones waste memory. */
uint64_t cp_policy_standard_chunk(const cp_policy *policy) {
    uint64_t size = CP_MAX(10 * CP_MIB, all_time_peak(policy) / 200);
    return CP_MAX(policy->page, cp_round_down(CP_MIN(size, policy->capacity / 768), policy->page));
}

uint64_t cp_policy_chunk_size(const cp_policy *policy, uint64_t size, uint64_t need, uint64_t unused, uint64_t held,
                              uint64_t room) {
    uint64_t page = policy->page;
    /* A program that trims in every step pays for each chunk again and again, so it gets few. */
    bool regrowing = held + need <= policy->released_from + policy->released_from / 8;
    bool few = regrowing && is_running_low(policy) && cp_excess(room, need) >= policy->capacity / 10;
    /* The next block may use the rest of the last page. That page is then a chunk of its own, so neither pins the
     * other's memory. */
    if (need > page && (unused > CP_MIB || (!few && unused > size / 32))) need -= page;
    uint64_t most = CP_MIN(cp_policy_standard_chunk(policy), room / 16);
    if (few) {
        /* Later blocks may use only part of a large chunk, and the rest has to fit beside the peak. */
        uint64_t spare = cp_excess(CP_MIN(policy->capacity, held + room), all_time_peak(policy));
        most = CP_MAX(most, CP_MIN(1024 * CP_MIB, spare / 8));
    }
    most = CP_MAX(page, cp_round_down(most, page));
    uint64_t count = (need + most - 1) / most;
    return cp_round_up(need / count, page);
}

/* CuPy's pool would have split that range and made no call. So when time is short, many such blocks share a chunk. */
uint64_t cp_policy_slab_size(const cp_policy *policy, uint64_t room) {
    uint64_t size = cp_round_down(CP_MIN(cp_policy_standard_chunk(policy), room / 16), policy->page);
    return is_running_low(policy) && room >= policy->capacity / 10 ? size : 0;
}

/* Room to grow in place, and for the addresses that moved chunks leave behind. Doubling keeps the segments few. */
uint64_t cp_policy_reservation(const cp_policy *policy, uint64_t size, uint64_t reserved) {
    uint64_t wish =
        CP_MAX(64 * CP_MAX(size, policy->page), cp_policy_zone(policy, size) == CP_LARGE ? reserved : reserved / 16);
    return CP_MIN(wish, 4 * CP_MAX(policy->capacity, size));
}

uint64_t cp_policy_headroom(const cp_policy *policy) { return CP_MIN(256 * CP_MIB, policy->total / 64); }

/* Waiting */

/* A wait costs streams their overlap, which is worth some memory. Streams that take turns have none to lose. */
bool cp_policy_too_much_waits(const cp_policy *policy, uint64_t waiting, bool take_turns) {
    return waiting > (take_turns ? 4 * policy->page : CP_MAX(256 * CP_MIB, peak(policy)));
}

/* CuPy's pool would reuse these at once. Twice the stream's peak lets one batch be filled while another is read. */
bool cp_policy_too_much_is_pending(uint64_t pending, uint64_t live, uint64_t peak) {
    return pending > 8 * CP_MIB && pending + live > 2 * CP_MAX(peak, live);
}

bool cp_policy_too_many_unmaps_wait(size_t deferred, size_t chunks) { return deferred > 4 * chunks + 4096; }
