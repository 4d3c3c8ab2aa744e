/* What Linux leaves for this process. */
#pragma once
#include "base.h"

/* The addresses that RLIMIT_AS still allows, or UINT64_MAX. */
uint64_t cp_addresses_left(void);
/* The host memory that may still be pinned, with a margin, by the free RAM and the container's limit. The kernel
 * does not charge the container for the `uncharged` bytes that the driver has pinned already. */
uint64_t cp_host_memory_left(uint64_t uncharged);

enum { CP_MAX_NODES = 64 };
/* The same for one NUMA node. It is 0 for a node without CPUs, which may be a GPU's own memory, and `otherwise` for one
 * that Linux does not list. */
uint64_t cp_node_memory_left(int node, uint64_t otherwise);
