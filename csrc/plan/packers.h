/* The ways to give offsets to a problem's items. Each fills `offset` and returns the height, or NO_PLAN if it was
 * stopped. All memory is taken from the job. */
#pragma once

#include "problem.h"

#define NO_PLAN INT64_MAX

/* Allocate in time order, as a heap would. It takes linear time, and always gives a plan. */
int64_t sweep_pack(Job *job, const Problem *problem, int64_t *offset);

/* Put each item, in the order given, in the lowest gap that it fits. */
typedef struct FirstFit FirstFit;
FirstFit *first_fit_new(Job *job, const Problem *problem);
int64_t first_fit_pack(FirstFit *fit, const int32_t *order, int64_t *offset);

/* Build from the bottom up, giving each hollow to the earliest item of the order that lies within it. */
typedef struct Skyline Skyline;
Skyline *skyline_new(Job *job, const Problem *problem);
int64_t skyline_pack(Skyline *skyline, const int32_t *order, int64_t *offset);

/* Search for a plan no higher than `capacity`, trying items in the order given, until `failures` dead ends. */
typedef struct Exact Exact;
typedef enum { EXACT_FOUND, EXACT_IMPOSSIBLE, EXACT_GAVE_UP } Outcome;
bool exact_suits(const Problem *problem);
Exact *exact_new(Job *job, const Problem *problem);
/* `blame` has a weight for each section. It grows where the search fails, and draws later searches there first. */
Outcome exact_pack(Exact *exact, const int32_t *order, int64_t capacity, int64_t failures, float *blame,
                   int64_t *offset);
