/* What Linux leaves for this process. */
#pragma once
#include "base.h"

/* The addresses that RLIMIT_AS still allows, or UINT64_MAX. */
uint64_t cp_addresses_left(void);
/* The host memory that may still be pinned, with a margin, by the free RAM and the container's limit. The kernel
 * does not charge the container for the `uncharged` bytes that the driver has pinned already. */
uint64_t cp_host_memory_left(uint64_t uncharged);
