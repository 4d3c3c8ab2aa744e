#include "source.h"

#include <stdlib.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static cp_source *sources, *current;
static atomic_bool installed;

void cp_capi_lock(void) { pthread_mutex_lock(&lock); }
void cp_capi_unlock(void) { pthread_mutex_unlock(&lock); }

/* A child that was forked before CUDA started may use the pool, so it must find the lock free. */
__attribute__((constructor)) static void hold_across_forks(void) {
    pthread_atfork(cp_capi_lock, cp_capi_unlock, cp_capi_unlock);
}

static cp_source **link_to(const cp_registry *registry) {
    cp_source **link = &sources;
    while (*link && (*link)->registry != registry) link = &(*link)->next;
    return link;
}

cp_status cp_capi_switch(cp_registry *registry, bool is_installed) {
    cp_capi_lock();
    cp_source **link = link_to(registry);
    if (registry && !*link) *link = cp_new(sizeof **link);
    if (*link) (*link)->registry = registry;
    cp_status status = registry && !*link ? CP_NO_HOST_MEMORY : CP_OK;
    if (!status) {
        current = *link;
        installed = is_installed;
    }
    cp_capi_unlock();
    return status;
}

bool cp_capi_release(cp_registry *registry) {
    cp_capi_lock();
    cp_source **link = link_to(registry), *source = *link;
    bool released = !source || (source != current && !source->holds);
    if (source && released) {
        *link = source->next;
        free(source);
    }
    cp_capi_unlock();
    return released;
}

cp_source *cp_source_hold(void) {
    if (current) current->holds++;
    return current;
}

void cp_source_let_go(cp_source *source) {
    cp_capi_lock();
    if (source != current && source->holds == 1 && cp_may_call_cuda()) {
        cp_capi_unlock();
        for (int device = 0; device < CP_MAX_DEVICES; device++) {
            cp_pool *pool = cp_registry_peek(source->registry, device);
            if (pool) cp_pool_trim(pool, NULL);
        }
        cp_capi_lock();
    }
    source->holds--;
    cp_capi_unlock();
}

bool cp_source_is_installed(void) { return installed; }

cp_status cp_fail_not_installed(void) {
    return cp_fail(CP_NOT_INSTALLED, "no pool is installed: call cupool.install()");
}

cp_status cp_sources_trim(int device, const cp_source *except) {
    cp_status result = CP_OK;
    cp_capi_lock();
    for (cp_source *source = sources; source && !result; source = source->next) {
        cp_pool *pool = source == except ? NULL : cp_registry_peek(source->registry, device);
        if (!pool) continue;
        source->holds++; /* which keeps it in the list */
        cp_capi_unlock();
        cp_status status = cp_pool_trim(pool, NULL);
        cp_capi_lock();
        source->holds--;
        if (source == current) result = status;
    }
    cp_capi_unlock();
    return result;
}
