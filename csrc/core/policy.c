#include "policy.h"

#include <stdlib.h>
static double knob(const char *name, double otherwise) { const char *text = getenv(name); return text ? atof(text) : otherwise; }
#define KNOB(name, otherwise) ({ static double value = -1; if (value < 0) value = knob(name, otherwise); value; })

#define BYTES_PER_MICROSECOND 1.5e6
#define HEAD_START_MICROSECONDS KNOB("HEAD", 13e6)
#define CHUNKS_PER_PEAK (uint64_t)KNOB("PERPEAK", 100)
#define CHUNKS_PER_DEVICE (uint64_t)KNOB("PERDEV", 768)
#define LEAST_CHUNK_CAP ((uint64_t)KNOB("LEAST", 16) * CP_MIB)
#define MOST_ALIASES 32768
#define MOST_LANES 1024
#define MOST_LANE_ADDRESSES ((uint64_t)2 << 40)
#define LEAST_IDLE (256 * CP_MIB)

static uint64_t peak(const cp_policy *policy, uint64_t live) { return CP_MAX(policy->peak_live, live); }

static uint64_t capacity(const cp_space *space) {
    return space->limit ? CP_MIN(space->limit, space->backing.total) : space->backing.total;
}

void cp_policy_note_growth(cp_policy *policy, const cp_space *space) {
    policy->excused += CP_CREATE_COST + CP_MAP_COST + (uint64_t)KNOB("REFUND", CP_UNMAP_COST + CP_RELEASE_COST);
    policy->record_held = CP_MAX(policy->record_held, space->backing.held);
}

void cp_policy_note_trim(cp_policy *policy, uint64_t live) {
    policy->record_live = CP_MAX(policy->record_live, policy->peak_live);
    policy->peak_live = live;
}

bool cp_policy_may_grow(const cp_policy *policy, const cp_space *space, uint64_t live, uint64_t growth) {
    return (double)(space->backing.held + growth) <= (double)peak(policy, live) * (1 + policy->slack);
}

bool cp_policy_keeps_small_apart(const cp_policy *policy, const cp_space *space, uint64_t live) {
    return space->small_held < (uint64_t)KNOB("SMALLMIN", 2) * space->backing.page + peak(policy, live) / (uint64_t)KNOB("SMALLSHARE", 100) ||
           cp_policy_may_grow(policy, space, live, space->backing.page);
}

bool cp_policy_can_afford(const cp_policy *policy, const cp_space *space, uint64_t microseconds) {
    double earned = policy->move_budget * (HEAD_START_MICROSECONDS + policy->traffic / BYTES_PER_MICROSECOND);
    return (double)(cp_excess(space->backing.typical_microseconds, policy->excused) + microseconds) <= earned;
}

bool cp_policy_is_crowded(const cp_space *space, uint64_t device_free, uint64_t growth) {
    return cp_excess(device_free, growth) < space->backing.total / 10;
}

uint64_t cp_policy_standard_chunk(const cp_policy *policy, const cp_space *space, uint64_t live) {
    uint64_t size = CP_MAX(LEAST_CHUNK_CAP, CP_MAX(policy->record_live, peak(policy, live)) / CHUNKS_PER_PEAK);
    size = CP_MIN(size, capacity(space) / CHUNKS_PER_DEVICE);
    return CP_MAX(space->backing.page, cp_round_down(size, space->backing.page));
}

uint64_t cp_policy_chunk_size(const cp_policy *policy, const cp_space *space, uint64_t live, uint64_t growth,
                              uint64_t room) {
    uint64_t size = cp_policy_standard_chunk(policy, space, live);
    uint64_t cost = growth / size * (CP_CREATE_COST + CP_MAP_COST + CP_UNMAP_COST + CP_RELEASE_COST);
    bool regrowing = space->backing.held + growth <= policy->record_held + policy->record_held / 8;
    if (!regrowing || cp_policy_can_afford(policy, space, cost + (uint64_t)KNOB("RESERVE", 0))) return size;
    uint64_t spare = cp_excess(CP_MIN(capacity(space), space->backing.held + room), CP_MAX(policy->record_live, peak(policy, live)));
    return CP_MAX(size, cp_round_down(spare / (uint64_t)KNOB("SPARE", 8), space->backing.page));
}

uint64_t cp_policy_segment_size(const cp_space *space, cp_zone zone) {
    return zone == CP_SMALL ? CP_MAX(64 * space->backing.page, 4 * space->small_held) : 2 * space->backing.total;
}

bool cp_policy_lanes_are_full(const cp_space *space) {
    const cp_lanes *lanes = &space->lanes;
    return lanes->aliases >= MOST_ALIASES || lanes->count >= MOST_LANES || lanes->reserved >= MOST_LANE_ADDRESSES;
}

uint64_t cp_policy_headroom(const cp_space *space) { return CP_MIN(256 * CP_MIB, space->backing.total / 64); }

bool cp_policy_much_is_idle(const cp_policy *policy, uint64_t bytes) { return bytes > CP_MAX(LEAST_IDLE, policy->peak_live); }
