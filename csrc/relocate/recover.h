/* An allocation with everything that may help when memory is short, in order: the caller makes room, the pool compacts
 * if the user allows that, and the block overflows to the host if there is a budget. */
#pragma once
#include "../core/pool.h"

typedef struct {
    /* Called with no lock held, and with `round` counting from 0. True if the request is worth another try. */
    bool (*make_room)(void *context, int device, uint64_t size, int round);
    void *context;
} cp_room_maker;

cp_status cp_allocate(cp_pool *pool, uint64_t size, cp_stream_name stream, uint32_t site, cp_room_maker maker,
                      cp_block **block);
