/* One device's pool: allocating and freeing.
 *
 * The `try` functions never block, so a caller may keep the GIL. When they decline, it lets go of the GIL and calls the
 * full ones. */
#pragma once
#include "miss.h"

cp_status cp_pool_open(const cp_options *options, int device, cp_pool **pool);
/* Takes on all the options but the backend. */
void cp_pool_configure(cp_pool *pool, const cp_options *options);
/* Returns all memory and addresses. False while a block, a graph or a capture prevents that: try again later. */
bool cp_pool_close(cp_pool *pool);
void cp_pool_destroy(cp_pool *pool);

/* `size` is above 0. The block's `address` and `size` may be read until it is freed. A thread whose context is not a
 * primary one must use the full function. */
cp_block *cp_pool_try_allocate(cp_pool *pool, uint64_t size, uintptr_t stream, uint32_t site);
cp_status cp_pool_allocate(cp_pool *pool, uint64_t size, cp_stream_name stream, uint32_t site, cp_attempt attempt,
                           cp_block **block);

/* A free waits for no lock. It calls CUDA only in a thread that may, and only while no other is in the driver for this
 * pool. What it cannot do is left to the next allocation. */
bool cp_pool_try_free(cp_pool *pool, cp_block *block, uintptr_t stream);
/* The block may also be in use on `count` streams, which the call names. */
void cp_pool_free(cp_pool *pool, cp_block *block, const cp_stream_name *streams, int count);

/* The block is also in use on `stream`. If `block` is NULL, it is the live one that contains `address`. */
cp_status cp_pool_record(cp_pool *pool, cp_block *block, uint64_t address, cp_stream_name stream, bool valid_at_free);
