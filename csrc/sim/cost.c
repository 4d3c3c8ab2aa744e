/* What calls cost, on a virtual clock: nothing sleeps. docs/simulator.md names the GPUs behind each profile.
 *
 * Each peer adds half to the price of setting access and of unmapping, and in the slow profile every fourth of those
 * stalls. cuMemAlloc and cuMemFree cost the steps of one handle, with no stalls.
 */
#include "cost.h"

enum { STALL_NANOSECONDS = 2000000, STEPS_PER_STALL = 4, CALLS_PER_NOT_READY = 16 };

/* Microseconds for one handle. A profile prices cuMemCreate, Map, SetAccess, Unmap and Release, in that order. */
struct price {
    double fixed, per_mib;
};

static const struct price optimistic[STEP_COUNT] = {{10, 0}, {1, 0}, {20, 0}, {12, 0}, {25, 0}};
static const struct price typical[STEP_COUNT] = {{70, 0}, {2, 0}, {65, 0.04}, {38, 0}, {30, 0.37}};
static const struct price slow[STEP_COUNT] = {{0, 28}, {5, 0}, {25, 6.2}, {45, 7.5}, {25, 3.5}};
static const struct price host_memory[STEP_COUNT] = {{101, 115}, {6, 0}, {98, 8.8}, {57, 1.2}, {0, 23}};

static _Atomic uint64_t now;
static uint64_t steps_taken[STEP_COUNT], busy_calls;

uint64_t cusim_clock(void) { return atomic_load_explicit(&now, memory_order_relaxed); }

void cusim_advance(uint64_t nanoseconds) { atomic_fetch_add_explicit(&now, nanoseconds, memory_order_relaxed); }

void sim_spend(uint64_t nanoseconds) {
    if (sim_options.costs == CUSIM_FREE) return;
    sim_stats.driver_nanoseconds += nanoseconds;
    cusim_advance(nanoseconds);
}

static double nanoseconds_for(enum step step, uint64_t size, bool on_host) {
    const struct price *prices = typical;
    if (sim_options.costs == CUSIM_OPTIMISTIC) prices = optimistic;
    if (sim_options.costs == CUSIM_SLOW) prices = slow;
    if (on_host) prices = host_memory;
    return 1000 * (prices[step].fixed + prices[step].per_mib * (double)size / (1 << 20));
}

void sim_pay_step(enum step step, uint64_t size, bool on_host, int peers) {
    sim_spend((uint64_t)(nanoseconds_for(step, size, on_host) * (1 + 0.5 * peers) + 0.5));
    bool may_stall = sim_options.costs == CUSIM_SLOW && (step == STEP_SET_ACCESS || step == STEP_UNMAP);
    if (may_stall && ++steps_taken[step] % STEPS_PER_STALL == 0) sim_spend(STALL_NANOSECONDS);
}

static void pay_steps(enum step first, enum step last, uint64_t size, bool on_host) {
    double nanoseconds = 0;
    for (enum step step = first; step <= last; step++) nanoseconds += nanoseconds_for(step, size, on_host);
    sim_spend((uint64_t)(nanoseconds + 0.5));
}

void sim_pay_allocation(uint64_t size, bool on_host) { pay_steps(STEP_CREATE, STEP_SET_ACCESS, size, on_host); }

void sim_pay_free(uint64_t size, bool on_host) { pay_steps(STEP_UNMAP, STEP_RELEASE, size, on_host); }

bool sim_not_ready_is_due(void) { return ++busy_calls % CALLS_PER_NOT_READY == 0; }

void sim_reset_costs(void) {
    sim_stats.driver_nanoseconds = 0;
    memset(steps_taken, 0, sizeof steps_taken);
    busy_calls = 0;
}
