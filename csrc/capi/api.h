/* What Python needs of the C interface, through cffi. */
#pragma once
#include "../core/api.h"

/* Allocates from `registry` from now on, or from none if it is NULL. Unless it is `installed`, it serves only the
 * libraries that cannot be given another allocator. Its owner keeps it open until cp_capi_release agrees. */
cp_status cp_capi_switch(cp_registry *registry, bool installed);
/* Forgets a registry that is no longer the current one. False while a block or a running call needs it. */
bool cp_capi_release(cp_registry *registry);
/* `handler`, which may be NULL, is called with no lock held before an allocation is tried for the last time. */
void cp_capi_on_shortage(void (*handler)(int device));
/* Promises that a stream is never destroyed. */
cp_status cp_capi_trust_stream(uintptr_t stream, int device);

/* The recorder's number for the calling line of Python. It needs the GIL, which a call through cffi lets go of. */
uint32_t cp_capi_site(void);
/* For a library that names no stream. The block is ready for any stream, and any may still be using it at its free. */
cp_status cp_capi_allocate_any_stream(uint64_t size, int device, uint32_t site, uint64_t *address);
cp_status cp_capi_free_any_stream(uint64_t address);

/* Whether the pool's context has been reset. */
bool cp_pool_is_lost(cp_pool *pool);
/* The context of `device` is about to be reset. A pinned pool cannot tell whether its memory goes too, and assumes so.
 */
void cp_pool_before_reset(cp_pool *pool, int device);
