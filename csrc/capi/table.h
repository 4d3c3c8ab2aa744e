/* A hash table from an address to what is known of it. The caller locks. */
#pragma once
#include "../core/registry.h"

/* A stream as the C interface names it. */
typedef struct {
    uintptr_t handle;
    int device;
} cp_named_stream;

typedef struct {
    uint64_t address; /* 0: the slot is empty */
    cp_block *block;
    cp_pool *pool;
    struct cp_source *source;
    cp_named_stream stream; /* the one it was allocated on */
    unsigned pins;          /* the calls that are using the block without the lock */
} cp_allocation;

/* Open addressing. 2 * promised <= room, where `promised` counts the entries and those about to be added. */
typedef struct {
    cp_allocation *slots;
    size_t promised, room;
} cp_table;

/* Makes sure that one cp_table_add will succeed. If none follows, call cp_table_cancel. */
cp_status cp_table_reserve(cp_table *table);
static inline void cp_table_cancel(cp_table *table) { table->promised--; }
void cp_table_add(cp_table *table, cp_allocation entry);
/* The entry stays where it is until the table next changes. */
cp_allocation *cp_table_find(const cp_table *table, uint64_t address);
void cp_table_remove(cp_table *table, cp_allocation *entry);
