/* What calls cost. Each function needs the lock, and charges nothing while calls are free. */
#ifndef SIM_COST_H
#define SIM_COST_H

#include "sim.h"

/* The life of one physical handle, in order. */
enum step { STEP_CREATE, STEP_MAP, STEP_SET_ACCESS, STEP_UNMAP, STEP_RELEASE, STEP_COUNT };

/* Nanoseconds, the same in every profile. */
enum { COST_RESERVE = 2000, COST_ADDRESS_FREE = 1000, COST_EVENT_RECORD = 500, COST_QUERY = 1000 };

void sim_spend(uint64_t nanoseconds);
/* One step for one handle. Each peer whose page tables change too adds half. */
void sim_pay_step(enum step step, uint64_t size, bool on_host, int peers);
/* cuMemAlloc, cuMemFree and their pinned forms: the steps of one handle, with no stalls. */
void sim_pay_allocation(uint64_t size, bool on_host);
void sim_pay_free(uint64_t size, bool on_host);
/* The blocking profile asks this for each cuMemSetAccess on a busy device. */
bool sim_not_ready_is_due(void);
void sim_reset_costs(void);

#endif
