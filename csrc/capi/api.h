/* What Python needs of the C interface, through cffi. */
#ifndef CUPOOL_CAPI_API_H
#define CUPOOL_CAPI_API_H
#include "../core/api.h"

/* Lends from `registry` from now on, or from none if it is NULL. Unless it is `installed`, it serves only the
 * libraries that cannot be given another allocator. Its owner keeps it open until cp_lender_release agrees. */
cp_status cp_lender_switch(cp_registry *registry, bool installed);
/* Forgets a registry that is no longer lent from. False while a block or a running call needs it. */
bool cp_lender_release(cp_registry *registry);
/* Promises that a stream is never destroyed. */
cp_status cp_lender_trust_stream(uintptr_t stream, int device);

/* The recorder's number for the calling line of Python. It needs the GIL, which a call through cffi lets go of. */
uint32_t cp_lender_site(void);
/* For a library that names no stream. The block is ready for any stream, and any may still be using it at its free. */
cp_status cp_lend_unseen(uint64_t size, int device, uint32_t site, uint64_t *address);
cp_status cp_take_back_unseen(uint64_t address);

/* Whether the pool's context has been reset. */
bool cp_pool_is_lost(cp_pool *pool);
/* The context of `device` is about to be reset. A pinned pool cannot tell whether its memory goes too, and assumes so.
 */
void cp_pool_before_reset(cp_pool *pool, int device);

#endif
