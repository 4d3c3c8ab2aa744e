/* The validator, as Python reaches it through cffi. */
#pragma once
#include "../core/api.h"

/* NULL if every invariant holds, or else the first that does not. */
const char *cp_pool_check(cp_pool *pool);
