/* The registries that the C interface allocates from: the current one, and earlier ones that still have blocks out. */
#pragma once
#include "api.h"
#include "table.h"

typedef struct cp_source {
    cp_registry *registry;
    size_t holds; /* by allocations and running calls */
    struct cp_source *next;
} cp_source;

/* One lock guards the sources and the tables. It is never held during a call into a pool. */
void cp_capi_lock(void);
void cp_capi_unlock(void);

/* With the lock: holds the current source, if there is one. */
cp_source *cp_source_hold(void);
/* Without the lock. The last to let go of an earlier source returns its memory. */
void cp_source_let_go(cp_source *source);

/* Whether a pool is installed, rather than only kept for the libraries that cannot leave it. */
bool cp_source_is_installed(void);
cp_status cp_fail_not_installed(void);

/* Trims the device's pool in every source but `except`. */
cp_status cp_sources_trim(int device, const cp_source *except);
