/* Lets a recorder see every allocation and free. While both pointers are NULL, it costs one load each. */
#pragma once
#include "../platform/base.h"
#include "api.h"

typedef enum { CP_ALLOCATED, CP_FREED, CP_FAILED } cp_action;

typedef struct {
    cp_action action;
    const cp_pool *pool;
    int device;
    cp_block_info block; /* its size is the one asked for; its stream is that of this call */
    uint64_t held_bytes; /* after the event */
    uint64_t host_bytes; /* in chunks that are located on the host */
} cp_event;

/* Called for device pools, under the pool's lock, with or without the GIL. It must not call a pool or Python. */
extern _Atomic(void (*)(const cp_event *)) cp_observer;
/* Called by the CuPy hook with the GIL and no lock. The number is kept with the block; 0 means unknown. */
extern _Atomic(uint32_t (*)(void)) cp_site_of_caller;

/* Reports each live block as CP_ALLOCATED and then passes NULL, all under one hold of the pool's lock. */
void cp_pool_visit(cp_pool *pool, void (*visit)(const cp_event *, void *), void *context);
