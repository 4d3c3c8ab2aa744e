/* The steps taken when no free memory fits a request. Each costs the program more than the one before. */
#pragma once
#include "state.h"

typedef enum {
    CP_FIRST_TRY,   /* it may fail, so that the caller can make room and try again */
    CP_CACHED_ONLY, /* CP_NOT_CACHED in place of a call for memory */
    CP_LAST_TRY,    /* it may overflow to the host */
} cp_attempt;

/* What the block, whose size and owners are set, may be made of. */
cp_request cp_request_for(cp_pool *pool, const cp_block *block);
/* Places the block. It needs the pool's lock, and may let go of it to wait. */
cp_status cp_pool_miss(cp_pool *pool, cp_block *block, cp_attempt attempt);
