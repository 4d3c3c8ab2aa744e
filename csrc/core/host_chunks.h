/* Chunks in host memory, which stand in for the device's. No attribute tells whether they work, so they are tested with
 * checked copies before their first use. */
#pragma once
#include "../platform/system.h"
#include "space.h"

typedef struct {
    enum { CP_HOST_UNTESTED, CP_HOST_WORKS, CP_HOST_REFUSED } verdict;
    char reason[CP_MESSAGE_BYTES]; /* for a refusal */
    int nearest_node;
} cp_host_chunks;

/* CP_UNSUPPORTED, with the reason, unless they work. The test needs a free page on the device. If there is none and
 * nothing else uses the GPU, `may_borrow` lets it use a chunk that has data, which it puts back. */
cp_status cp_host_chunks_test(cp_host_chunks *host, cp_space *space, bool may_borrow);
/* Makes a virtual chunk on the nearest NUMA node that has room. */
cp_status cp_host_chunk_create(const cp_host_chunks *host, cp_backing *backing, uint64_t size, cp_chunk **chunk);
