/* Moving live memory, as Python reaches it through cffi. */
#pragma once
#include "../core/api.h"

/* The bytes that compaction could gain, beside the idle chunks. */
uint64_t cp_pool_compactable(cp_pool *pool);

/* What stands between a request that has failed and its success. */
typedef struct {
    uint64_t lacking, compactable, room_on_host;
} cp_shortfall;
void cp_pool_shortfall(cp_pool *pool, uint64_t size, cp_shortfall *shortfall);

/* These move live memory and keep its addresses. No other thread may queue GPU work meanwhile. */
cp_status cp_pool_compact(cp_pool *pool, uint64_t wanted, uint64_t *gained);
/* They take `count` addresses, each within a live block. With none, they move everything. */
cp_status cp_pool_offload(cp_pool *pool, const uint64_t *addresses, size_t count);
cp_status cp_pool_restore(cp_pool *pool, const uint64_t *addresses, size_t count);
/* Offloads just enough to leave the device the room that an overflowing pool keeps free. */
cp_status cp_pool_make_headroom(cp_pool *pool);
