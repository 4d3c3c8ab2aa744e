/* Runs a kernel's grid on one host thread: block after block, and in a block thread after thread.
 *
 * A thread that waits at a barrier keeps a fiber, which is a stack to come back to. The others share one, so a kernel
 * with no barrier switches stacks twice a block. ucontext only starts a fiber: switching by it costs a system call.
 */
#undef _FORTIFY_SOURCE /* its longjmp refuses to change stacks */
#include "compute.h"
#include "memory.h"

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

enum { STACK = 1 << 20, GUARD = 64 << 10 };

static struct fiber {
    enum { IDLE, AT_BARRIER, IN_WARP } state;
    unsigned thread;
    unsigned lanes; /* those that it waits for, and on waking those that woke with it */
    sigjmp_buf context;
} fibers[CUSIM_MAX_THREADS], *running;

static unsigned started_fibers;
static char *stacks;
static sigjmp_buf scheduler;
static struct cusim_block block;
static const struct cusim_kernel *kernel;

bool sim_make_stacks(void) {
    stacks = sim_host_pages((uint64_t)STACK * CUSIM_MAX_THREADS);
    return stacks != NULL;
}

static void yield(void) {
    if (!sigsetjmp(running->context, 0)) siglongjmp(scheduler, 1);
}

static unsigned wait_for_threads(unsigned thread, unsigned lanes) {
    running->state = lanes ? IN_WARP : AT_BARRIER;
    running->thread = thread;
    running->lanes = lanes;
    yield();
    return running->lanes;
}

static void fiber_main(void) {
    for (;;) {
        kernel->run(&block);
        running->state = IDLE;
        yield();
    }
}

static void start_fiber(void) {
    static ucontext_t context;
    char *stack = stacks + (size_t)started_fibers * STACK;
    mprotect(stack, GUARD, PROT_NONE);
    getcontext(&context);
    /* Stacks whose tops were all aligned alike would compete for the same lines of the cache. */
    context.uc_stack = (stack_t){.ss_sp = stack, .ss_size = STACK - started_fibers % 256 * 320};
    started_fibers++;
    makecontext(&context, fiber_main, 0);
    setcontext(&context);
}

static void resume(struct fiber *fiber) {
    running = fiber;
    if (sigsetjmp(scheduler, 0)) return;
    if (running == fibers + started_fibers) start_fiber();
    siglongjmp(running->context, 1);
}

static unsigned lane_of(const struct fiber *fiber) { return 1u << fiber->thread % CUSIM_WARP; }

/* The lanes to wake next: a set that has all arrived, or failing that any that wait for the same set. */
static unsigned next_group(const struct fiber *first, const struct fiber *end) {
    unsigned group = 0, seen = 0;
    for (const struct fiber *leader = first; leader < end; leader++) {
        if (leader->state != IN_WARP || seen & lane_of(leader)) continue;
        unsigned elsewhere = 0;
        group = 0;
        for (const struct fiber *other = first; other < end; other++) {
            if (other->state == IN_WARP && other->lanes == leader->lanes)
                group |= lane_of(other);
            else if (other->state != IDLE)
                elsewhere |= lane_of(other);
        }
        if (!(elsewhere & leader->lanes)) break;
        seen |= group;
    }
    return group;
}

/* Runs a warp until each of its threads has ended or is at the block's barrier. */
static void run_warp(struct fiber *first, struct fiber *end) {
    for (unsigned group = next_group(first, end); group; group = next_group(first, end)) {
        for (struct fiber *fiber = first; fiber < end; fiber++) {
            if (!(group & lane_of(fiber))) continue;
            fiber->lanes = group;
            resume(fiber);
        }
    }
}

static void run_warps(struct fiber *end) {
    for (struct fiber *first = fibers, *next = fibers; first < end; first = next) {
        while (next < end && next->thread / CUSIM_WARP == first->thread / CUSIM_WARP) next++;
        run_warp(first, next);
    }
}

static void run_block(void) {
    struct fiber *end = fibers;
    for (block.started = 0; block.started < block.threads;) {
        resume(end);
        if (end->state != IDLE) end++;
    }
    for (bool woke = true; woke;) {
        run_warps(end);
        woke = false;
        for (struct fiber *fiber = fibers; fiber < end; fiber++) {
            if (fiber->state != AT_BARRIER) continue;
            resume(fiber);
            woke = true;
        }
    }
}

void sim_run_grid(struct task *task) {
    kernel = task->kernel;
    block = (struct cusim_block){.grid = task->grid,
                                 .shape = task->shape,
                                 .threads = task->shape.x * task->shape.y * task->shape.z,
                                 .arguments = task->arguments,
                                 .wait = wait_for_threads};
    struct cusim_xyz *index = &block.index;
    for (index->z = 0; index->z < block.grid.z; index->z++)
        for (index->y = 0; index->y < block.grid.y; index->y++)
            for (index->x = 0; index->x < block.grid.x; index->x++) run_block();
}

void sim_abandon_grid(void) { started_fibers = 0; }
