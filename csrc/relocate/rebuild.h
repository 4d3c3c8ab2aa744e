/* Replaces one chunk by new ones under its pages that are in use, at home and in every lane. */
#pragma once
#include "../core/state.h"

/* The pages whose home is from `host_start` to `host_end` belong on the host, and all others on the device. */
typedef struct {
    uint64_t host_start, host_end;
} cp_layout;

/* Whether the span is live, or a graph's. */
bool cp_is_in_use(cp_pool *pool, const cp_span *span);
/* In both, `near` is any span of the chunk's segment. */
uint64_t cp_bytes_in_use(cp_pool *pool, const cp_chunk *chunk, cp_span *near);
/* The GPU must be idle, and every span that is in use must be taken. Those spans stay valid.
 *
 * A failure loses no data. If the status is CP_UNMAPPED, the data is in chunks that cp_backing_repair has yet to map.
 */
cp_status cp_rebuild(cp_pool *pool, cp_chunk *old, cp_span *near, cp_layout plan);
