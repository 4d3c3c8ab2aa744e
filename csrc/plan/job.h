/* What one call of the planner carries around: its deadline, its memory and its random numbers. */
#pragma once

#include <setjmp.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "plan.h"

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define NONE (-1)

typedef struct Scratch Scratch;

typedef struct Job {
    plan_progress *progress;
    double deadline;
    bool over;
    bool answered;             /* the output holds a valid plan, so running out of memory only ends the search */
    int64_t work, next_glance; /* work is counted in steps of a few nanoseconds, and shares the time between methods */
    uint64_t random;
    Scratch *scratch;
    jmp_buf out_of_memory;
} Job;

/* Run `body`, then free all that it took. */
int job_run(double seconds, plan_progress *progress, void (*body)(Job *, void *), void *argument);

/* Zeroed memory, which lasts until a release to an earlier mark. A failure leaves `body` at once. */
void *job_take(Job *job, size_t count, size_t size);
void job_release(Job *job, Scratch *mark);
#define TAKE(job, type, count) ((type *)job_take(job, (size_t)(count), sizeof(type)))

bool job_glance(Job *job);

/* Count work, and say whether it is time to stop. */
static inline bool job_spend(Job *job, int64_t work) {
    job->work += work;
    return job->work >= job->next_glance ? job_glance(job) : job->over;
}

static inline uint64_t scramble(uint64_t x) {
    x = (x ^ x >> 31) * 0x9e3779b97f4a7c15u;
    x = (x ^ x >> 29) * 0xd6e8feb86659fd93u;
    return x ^ x >> 32;
}

static inline int32_t job_below(Job *job, int32_t limit) {
    return (int32_t)((scramble(++job->random) >> 32) * (uint64_t)limit >> 32);
}

static inline double job_fraction(Job *job) { return (double)(scramble(++job->random) >> 11) * 0x1p-53; }

/* Stable sort of `order` by key[order[i]], least first. */
void sort_by(Job *job, int32_t *order, int32_t count, const int64_t *key);

/* 0 .. count-1, sorted by `key` if there is one. */
int32_t *sorted_indices(Job *job, int32_t count, const int64_t *key);

/* Sizes fall into bins, sixteen to each doubling, in order. */
enum { BINS = 64 * 16 };
static inline int bin_of(int64_t size) {
    int shift = MAX(63 - __builtin_clzll((uint64_t)size) - 4, 0);
    return shift * 16 + (int)(size >> shift);
}
