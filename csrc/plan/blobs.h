#pragma once

#include "problem.h"

/* Lower the total of a valid assignment of items to `count` blobs, until it meets `floors` or time runs out. `result`
 * is by input row, and always holds the best assignment. */
void refine_blobs(Job *job, const Problem *problem, const int64_t *floors, int32_t floor_count, int32_t count,
                  int64_t *result);
