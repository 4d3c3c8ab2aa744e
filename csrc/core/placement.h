/* Where a block goes. In order: the best fit at home, the oldest run in a lane, new chunks while the pool is within its
 * slack, and a new run of the chunks that are free.
 *
 * Each step comes before those that change the pool. So once a pass of a loop has made no chunk, the next pass repeats
 * its choices, and makes no driver call. */
#pragma once
#include "host_chunks.h"
#include "policy.h"
#include "runs.h"

typedef struct {
    cp_space space;
    cp_policy policy;
    cp_run_cache runs;
    cp_host_chunks host;
    uint64_t live; /* the sizes of the live blocks */
    uint64_t overflowed_bytes;
} cp_placer;

/* Each gives the block, whose size is the request's, its address and pieces. */

/* It makes no driver call, and gives CP_NOT_CACHED if one is needed. */
cp_status cp_place_cached(cp_placer *placer, const cp_request *request, cp_block *block);
/* For a request that is not cached. It needs the device's context, and waits for nothing. */
cp_status cp_place_new(cp_placer *placer, const cp_request *request, cp_block *block);
/* For a request that the device has no room for. What is missing goes to the host, while that holds at most `budget`.
 */
cp_status cp_place_overflow(cp_placer *placer, cp_request request, uint64_t budget, cp_block *block);
