/* Kernels that compute, which is off until cusim_start_computing. cupool/sim/_kernels compiles them for the host.
 *
 * A kernel runs in its turn on its stream, on the thread that needs it done, with the simulator's lock held.
 */
#ifndef SIM_COMPUTE_H
#define SIM_COMPUTE_H

#include "../../cupool/sim/_kernels/launch.h"
#include "sim.h"
#include "tree.h"

/* A launch with a copy of its arguments. It belongs to its op, or to the graph that captured it. */
struct task {
    const struct cusim_kernel *kernel;
    struct cusim_xyz grid, shape;
    int device;
    uint64_t issued; /* the id drawn at its launch or capture */
    void *arguments[];
};

/* ---- task.c */

/* NULL if the host has no memory. */
struct task *sim_new_task(const struct cusim_kernel *kernel, void **arguments);
/* `launched` is the id drawn when its graph was launched, or 0. */
void sim_run_task(struct task *task, uint64_t launched);
void sim_fail_task(const char *why);
/* For a copy to the host: fails while sim_task_failed. */
CUresult sim_check_results(void);

/* ---- grid.c */

bool sim_make_stacks(void);
void sim_run_grid(struct task *task);
/* After a jump out of sim_run_grid: drops the threads that were under way. */
void sim_abandon_grid(void);

/* ---- reach.c */

/* Hides whatever the kernel that is about to run must not see. */
void sim_prepare_window(const struct task *task, uint64_t launched);
/* Makes the memory at `address` visible to that kernel. Returns why it may not be touched, or NULL. */
const char *sim_reveal(uint64_t address);

/* ---- window.c */

/* The addresses that it covers, or NULL. */
const struct span *sim_open_window(void);
/* Zeros, in pages that can appear in the window too. */
void *sim_shareable_pages(uint64_t size);
/* Makes such pages appear at these addresses. Other memory may be hidden to make room. */
bool sim_show(void *pages, const struct span *range, bool writable);
/* For memory that is unmapped or freed, or whose access rights change. */
void sim_hide(const struct span *range);
void sim_hide_all(void);

#endif
