#include "registry.h"

#include <stdlib.h>

static pthread_rwlock_t list_lock = PTHREAD_RWLOCK_INITIALIZER;
static _Atomic(cp_registry *) registries; /* one is added without the lock, since a visit may be waiting for the GPU */

void cp_for_each_pool(void (*visit)(cp_pool *, int), int argument) {
    pthread_rwlock_rdlock(&list_lock);
    for (cp_registry *registry = registries; registry; registry = registry->next_listed)
        for (int device = 0; device < CP_MAX_DEVICES; device++)
            if (registry->pools[device]) visit(registry->pools[device], argument);
    pthread_rwlock_unlock(&list_lock);
}

static bool unlist(cp_registry *registry) {
    if (pthread_rwlock_trywrlock(&list_lock)) return false;
    cp_registry *before = registry;
    if (!atomic_compare_exchange_strong(&registries, &before, registry->next_listed)) {
        while (before->next_listed != registry) before = before->next_listed;
        before->next_listed = registry->next_listed;
    }
    pthread_rwlock_unlock(&list_lock);
    return true;
}

cp_registry *cp_registry_new(const cp_options *options) {
    cp_registry *registry = cp_new(sizeof *registry);
    if (!registry) return NULL;
    registry->on_host = cp_is_host(options->backend);
    registry->options = *options;
    pthread_rwlock_init(&registry->lock, NULL);
    registry->next_listed = registries;
    while (!atomic_compare_exchange_weak(&registries, &registry->next_listed, registry)) continue;
    return registry;
}

void cp_registry_configure(cp_registry *registry, const cp_options *options) {
    pthread_rwlock_wrlock(&registry->lock);
    registry->options = *options;
    for (int device = 0; device < CP_MAX_DEVICES; device++)
        if (registry->pools[device]) cp_pool_configure(registry->pools[device], options);
    pthread_rwlock_unlock(&registry->lock);
}

cp_pool *cp_registry_find(cp_registry *registry, int device) { return cp_registry_peek(registry, device); }

cp_status cp_registry_pool(cp_registry *registry, int device, cp_pool **pool) {
    *pool = cp_registry_peek(registry, device);
    if (*pool) return CP_OK;
    /* This refuses a bad id, and a forked child before it touches a lock. */
    if (!registry->on_host) CP_TRY(cp_device_describe(device, &(cp_device_info){0}));
    if (registry->on_host && device) return cp_fail(CP_BAD_DEVICE, "host memory has only id 0");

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
    return closed && unlist(registry);
}

void cp_registry_destroy(cp_registry *registry) {
    for (int device = 0; device < CP_MAX_DEVICES; device++)
        if (registry->pools[device]) cp_pool_destroy(registry->pools[device]);
    pthread_rwlock_destroy(&registry->lock);
    free(registry);
}
