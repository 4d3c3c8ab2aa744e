/* The steps taken when no free range fits a request. Each costs the program more than the one before. */
#pragma once
#include "state.h"

typedef enum {
    CP_FIRST_TRY,   /* it may fail, so that the caller can make room and try again */
    CP_CACHED_ONLY, /* CP_NOT_CACHED in place of a call for memory */
    CP_LAST_TRY,    /* it may overflow to the host */
} cp_attempt;

/* It needs the pool's lock, and may let go of it to wait. */
cp_status cp_pool_miss(cp_pool *pool, cp_request request, const cp_caller *caller, cp_attempt attempt, cp_span **block);
