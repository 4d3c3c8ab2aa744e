#include "registry.h"

#include <stdlib.h>

cp_registry *cp_registry_new(const cp_options *options) {
    cp_registry *registry = cp_new(sizeof *registry);
    if (!registry) return NULL;
    registry->options = *options;
    pthread_rwlock_init(&registry->lock, NULL);
    return registry;
}

cp_pool *cp_registry_find(cp_registry *registry, int device) { return cp_registry_peek(registry, device); }

cp_status cp_registry_pool(cp_registry *registry, int device, cp_pool **pool) {
    *pool = cp_registry_peek(registry, device);
    if (*pool) return CP_OK;
    /* This refuses a bad id, and a forked child before it touches a lock. */
    if (!cp_is_host(registry->options.backend)) CP_TRY(cp_device_describe(device, &(cp_device_info){0}));
    if (cp_is_host(registry->options.backend) && device) return cp_fail(CP_BAD_DEVICE, "host memory has only id 0");

    /* If another thread is making a pool, the read lock waits for it without holding up the other waiters. */
    pthread_rwlock_rdlock(&registry->lock);
    *pool = cp_registry_peek(registry, device);
    pthread_rwlock_unlock(&registry->lock);
    if (*pool) return CP_OK;

    pthread_rwlock_wrlock(&registry->lock);
    *pool = cp_registry_peek(registry, device);
    cp_status status = *pool ? CP_OK : cp_pool_open(&registry->options, device, pool);
    if (!status) atomic_store_explicit(&registry->pools[device], *pool, memory_order_release);
    pthread_rwlock_unlock(&registry->lock);
    return status;
}

bool cp_registry_close(cp_registry *registry) {
    bool closed = true;
    for (int device = 0; device < CP_MAX_DEVICES; device++)
        if (registry->pools[device] && !cp_pool_close(registry->pools[device])) closed = false;
    return closed;
}

void cp_registry_destroy(cp_registry *registry) {
    for (int device = 0; device < CP_MAX_DEVICES; device++)
        if (registry->pools[device]) cp_pool_destroy(registry->pools[device]);
    pthread_rwlock_destroy(&registry->lock);
    free(registry);
}
