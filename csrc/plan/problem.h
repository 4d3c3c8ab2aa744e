/* The input as the planners see it. Time is cut into sections, one for each largest set of buffers that are alive
 * together, so two buffers conflict exactly when they share a section. Empty buffers are left out. */
#pragma once

#include "job.h"

/* The sections [first, end). */
typedef struct {
    int32_t first, end;
} Stretch;

typedef struct {
    int32_t first, end; /* sections [first, end) */
    int32_t row;        /* in the input */
    int64_t size, alignment;
} Item;

typedef struct {
    Item *items; /* sorted by `first` */
    int32_t count, sections;
} Problem;

Problem problem_from_input(Job *job, const plan_input *input);

/* The chosen items alone. Their rows are their indices in `problem`. */
Problem problem_subset(Job *job, const Problem *problem, const int32_t *chosen, int32_t count);

/* For each section, the sum of the sizes alive in it. */
int64_t *problem_loads(Job *job, const Problem *problem);

/* For each item, the greatest of `value` over its sections. */
int64_t *problem_peaks(Job *job, const Problem *problem, const int64_t *value);

/* The items in the order in which they end. */
int32_t *problem_by_end(Job *job, const Problem *problem);

/* The greatest offset + size. */
int64_t problem_height(const Problem *problem, const int64_t *offset);

/* The greatest common divisor of the alignments. Every offset is a multiple of it. */
int64_t problem_grain(const Problem *problem);

/* No arena is smaller. */
int64_t problem_arena_bound(Job *job, const Problem *problem);

/* For each k, the most that the k-th largest live size ever is: the least that the k-th largest blob can be. */
int64_t *problem_blob_floors(Job *job, const Problem *problem, int32_t *count);

static inline int64_t round_up(int64_t value, int64_t step) {
    return step & (step - 1) ? (value + step - 1) / step * step : (value + step - 1) & -step;
}

static inline int64_t common_divisor(int64_t a, int64_t b) {
    while (b && a != b) {
        int64_t rest = a % b;
        a = b, b = rest;
    }
    return a;
}
