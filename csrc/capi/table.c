#include "table.h"

#include <stdlib.h>

static size_t home_of(const cp_table *table, uint64_t address) {
    return (size_t)(address * 0x9E3779B97F4A7C15u >> (64 - __builtin_ctzll(table->room)));
}

static size_t after(const cp_table *table, size_t slot) { return (slot + 1) & (table->room - 1); }

/* The entry for `address`, or the empty slot where it belongs. */
static cp_allocation *probe(const cp_table *table, uint64_t address) {
    size_t slot = home_of(table, address);
    while (table->slots[slot].address && table->slots[slot].address != address) slot = after(table, slot);
    return &table->slots[slot];
}

cp_status cp_table_reserve(cp_table *table) {
    if (2 * (table->promised + 1) > table->room) {
        cp_table larger = {NULL, table->promised, CP_MAX(64, 2 * table->room)};
        larger.slots = cp_new(larger.room * sizeof *larger.slots);
        if (!larger.slots) return CP_NO_HOST_MEMORY;
        for (size_t slot = 0; slot < table->room; slot++)
            if (table->slots[slot].address) cp_table_add(&larger, table->slots[slot]);
        free(table->slots);
        *table = larger;
    }
    table->promised++;
    return CP_OK;
}

void cp_table_add(cp_table *table, cp_allocation entry) {
    cp_allocation *slot = probe(table, entry.address);
    if (slot->address) table->promised--;
    *slot = entry;
}

cp_allocation *cp_table_find(const cp_table *table, uint64_t address) {
    cp_allocation *slot = table->room ? probe(table, address) : NULL;
    return slot && slot->address ? slot : NULL;
}

/* Later entries of the same run move up, so that no search stops short at the gap. */
void cp_table_remove(cp_table *table, cp_allocation *entry) {
    size_t gap = (size_t)(entry - table->slots), mask = table->room - 1;
    for (size_t slot = after(table, gap); table->slots[slot].address; slot = after(table, slot)) {
        if (((slot - home_of(table, table->slots[slot].address)) & mask) < ((slot - gap) & mask)) continue;
        table->slots[gap] = table->slots[slot];
        gap = slot;
    }
    table->slots[gap].address = 0;
    table->promised--;
}
