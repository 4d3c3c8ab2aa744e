#include "policy.h"

/* The move budget is a share of the least time that the GPU needs to write and read each allocated byte once. A job's
 * first pass makes nearly all its lanes, so the budget starts as if the job had already run for a while. */
#define BYTES_PER_MICROSECOND 1.5e6
#define HEAD_START_MICROSECONDS 13e6
/* The last of the budget is kept for lanes. Before that is touched, the pool hurries: it makes fewer, larger chunks. */
#define KEPT_FOR_LANES_MICROSECONDS 80000
/* It hurries sooner while it grows back after a trim, because a job that has trimmed once is likely to do so again. */
#define KEPT_AFTER_TRIM_MICROSECONDS 150000

/* A live block pins the rest of the chunks at its ends, so a chunk is a small share of the peak and of the device.
 * Below the least size, more driver calls save too little. */
#define CHUNKS_PER_PEAK 100
#define CHUNKS_PER_DEVICE 768
#define LEAST_CHUNK (16 * CP_MIB)
/* When a pool in a hurry grows back after a trim, a chunk is this share of the memory that the job has never needed. */
#define CHUNKS_PER_SPARE 8

/* A small zone may always take this share of the peak, and more while the pool is this close to its slack. */
#define SMALL_ZONES_PER_PEAK 100
#define SMALL_ZONE_SLACK 0.04

/* These bound the driver's mappings, the time of a search, and the reserved addresses. */
#define MOST_ALIASES 32768
#define MOST_LANES 1024
#define MOST_LANE_ADDRESSES ((uint64_t)2 << 40)

/* Less idle memory than this is not worth a fence. */
#define LEAST_IDLE (256 * CP_MIB)

static uint64_t peak(const cp_policy *policy, uint64_t live) { return CP_MAX(policy->peak_live, live); }

static uint64_t record(const cp_policy *policy, uint64_t live) {
    return CP_MAX(policy->record_live, peak(policy, live));
}

static uint64_t capacity(const cp_space *space) {
    return space->limit ? CP_MIN(space->limit, space->backing.total) : space->backing.total;
}

void cp_policy_note_growth(cp_policy *policy, uint64_t growth) {
    if (growth > policy->saved) policy->excused += CP_MALLOC_AND_FREE_COST;
    policy->saved = cp_excess(policy->saved, growth);
}

void cp_policy_note_run(cp_policy *policy, uint64_t saved, uint64_t aliases, bool size_repeats) {
    policy->saved += saved;
    if (!size_repeats) policy->set_aside += aliases * CP_UNMAP_COST;
}

void cp_policy_note_trim(cp_policy *policy, uint64_t live) {
    policy->record_live = CP_MAX(policy->record_live, policy->peak_live);
    policy->peak_live = live;
    policy->saved = policy->set_aside = 0;
}

bool cp_policy_may_grow(const cp_policy *policy, const cp_space *space, uint64_t live, uint64_t growth) {
    return (double)(space->backing.held + growth) <= (double)peak(policy, live) * (1 + policy->slack);
}

bool cp_policy_keeps_small_apart(const cp_policy *policy, const cp_space *space, cp_zone zone, uint64_t live) {
    uint64_t page = space->backing.page, most = peak(policy, live);
    if (space->held_in[zone] < 2 * page + most / SMALL_ZONES_PER_PEAK) return true;
    return cp_policy_may_grow(policy, space, (uint64_t)((double)most * (1 + SMALL_ZONE_SLACK)), page);
}

bool cp_policy_can_afford(const cp_policy *policy, const cp_space *space, uint64_t microseconds) {
    double earned = policy->move_budget * (HEAD_START_MICROSECONDS + policy->traffic / BYTES_PER_MICROSECOND);
    uint64_t spent = cp_excess(space->backing.typical_microseconds, policy->excused);
    return (double)(spent + policy->set_aside + microseconds) <= earned;
}

bool cp_policy_is_crowded(const cp_space *space, uint64_t device_free, uint64_t growth) {
    return cp_excess(device_free, growth) < space->backing.total / 10;
}

uint64_t cp_policy_standard_chunk(const cp_policy *policy, const cp_space *space, uint64_t live) {
    uint64_t size = CP_MAX(LEAST_CHUNK, record(policy, live) / CHUNKS_PER_PEAK);
    size = CP_MIN(size, capacity(space) / CHUNKS_PER_DEVICE);
    return CP_MAX(space->backing.page, cp_round_down(size, space->backing.page));
}

static bool grows_back(const cp_policy *policy, const cp_space *space, uint64_t growth) {
    return space->backing.held + growth <= policy->record_live + policy->record_live / CHUNKS_PER_SPARE;
}

static bool is_hurried(const cp_policy *policy, const cp_space *space, uint64_t live, uint64_t growth) {
    uint64_t cost = growth / cp_policy_standard_chunk(policy, space, live) * CP_MALLOC_AND_FREE_COST;
    uint64_t kept = grows_back(policy, space, growth) ? KEPT_AFTER_TRIM_MICROSECONDS : KEPT_FOR_LANES_MICROSECONDS;
    return !cp_policy_can_afford(policy, space, cost + kept);
}

/* Many small steps would cost calls that a pool without lanes does not make, as it has the memory already. */
uint64_t cp_policy_least_growth(const cp_policy *policy, const cp_space *space, uint64_t live, uint64_t growth) {
    uint64_t chunk = cp_policy_standard_chunk(policy, space, live);
    bool costly =
        policy->saved >= chunk ? is_hurried(policy, space, live, growth) : !cp_policy_can_afford(policy, space, 0);
    return costly ? chunk : 0;
}

uint64_t cp_policy_chunk_size(const cp_policy *policy, const cp_space *space, uint64_t live, uint64_t growth,
                              uint64_t room) {
    uint64_t size = cp_policy_standard_chunk(policy, space, live), held = space->backing.held;
    if (!is_hurried(policy, space, live, growth)) return size;
    uint64_t spare = cp_excess(CP_MIN(capacity(space), held + room), record(policy, live));
    uint64_t larger =
        grows_back(policy, space, growth) ? spare / CHUNKS_PER_SPARE : capacity(space) / CHUNKS_PER_DEVICE;
    return CP_MAX(size, cp_round_down(larger, space->backing.page));
}

uint64_t cp_policy_segment_size(const cp_space *space, cp_zone zone) {
    return zone < CP_LARGE ? CP_MAX(64 * space->backing.page, 4 * space->held_in[zone]) : 2 * space->backing.total;
}

bool cp_policy_lanes_are_full(const cp_space *space) {
    const cp_lanes *lanes = &space->lanes;
    return lanes->aliases >= MOST_ALIASES || lanes->count >= MOST_LANES || lanes->reserved >= MOST_LANE_ADDRESSES;
}

uint64_t cp_policy_headroom(const cp_space *space) { return CP_MIN(256 * CP_MIB, space->backing.total / 64); }

bool cp_policy_much_is_idle(const cp_policy *policy, uint64_t bytes) {
    return bytes > CP_MAX(LEAST_IDLE, policy->peak_live);
}
