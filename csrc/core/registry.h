/* From a device id to its pool, which is made on first use. Host memory has one pool, under id 0. */
#pragma once
#include "pool.h"

struct cp_registry {
    _Atomic(cp_pool *) pools[CP_MAX_DEVICES]; /* written once each, under the write lock */
    bool on_host;
    cp_options options; /* under the lock */
    pthread_rwlock_t lock;
    cp_registry *next_listed;
    cp_registry *next; /* for whoever keeps a list of registries */
};

cp_registry *cp_registry_new(const cp_options *options);

/* The pool if it exists: one atomic load. */
static inline cp_pool *cp_registry_peek(cp_registry *registry, int device) {
    return (unsigned)device < CP_MAX_DEVICES ? atomic_load_explicit(&registry->pools[device], memory_order_acquire)
                                             : NULL;
}

/* Calls `visit` for every pool of every registry. None is closed meanwhile. */
void cp_for_each_pool(void (*visit)(cp_pool *pool, int argument), int argument);

/* As cp_pool_close, for every pool. Once it returns true, destroy the registry. */
bool cp_registry_close(cp_registry *registry);
void cp_registry_destroy(cp_registry *registry);
