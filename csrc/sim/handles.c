/* Tables from handles to objects. They are static, so that a look-up is one load and needs no lock. */
#include "sim.h"

/* A handle is (kind + 1) << KIND_SHIFT | slot << SLOT_SHIFT. */
enum { SLOTS = 1 << 20, SLOT_SHIFT = 4, KIND_SHIFT = 28 };

static struct table {
    _Atomic uintptr_t slots[SLOTS]; /* an object, or in a closed slot, the previous `closed` << 1 | 1 */
    uintptr_t used, closed;         /* closed is the last closed slot + 1, or 0 */
    uint64_t open;
} tables[KIND_COUNT];

static uintptr_t handle_of(enum kind kind, uintptr_t slot) {
    return (uintptr_t)(kind + 1) << KIND_SHIFT | slot << SLOT_SHIFT;
}

static uintptr_t slot_of(uintptr_t handle) { return (handle >> SLOT_SHIFT) % SLOTS; }

uintptr_t sim_open(enum kind kind, void *object) {
    struct table *table = &tables[kind];
    if (!object || table->open == SLOTS) return 0;
    uintptr_t slot = table->closed ? table->closed - 1 : table->used++;
    table->closed = table->slots[slot] >> 1;
    table->slots[slot] = (uintptr_t)object;
    table->open++;
    return handle_of(kind, slot);
}

void sim_close(enum kind kind, uintptr_t handle) {
    struct table *table = &tables[kind];
    table->slots[slot_of(handle)] = table->closed << 1 | 1;
    table->closed = slot_of(handle) + 1;
    table->open--;
}

void *sim_object(enum kind kind, uintptr_t handle) {
    if (handle != handle_of(kind, slot_of(handle))) return NULL;
    uintptr_t entry = atomic_load_explicit(&tables[kind].slots[slot_of(handle)], memory_order_relaxed);
    return entry & 1 ? NULL : (void *)entry;
}

uintptr_t sim_next_open(enum kind kind, uintptr_t handle) {
    for (uintptr_t slot = handle ? slot_of(handle) + 1 : 0; slot < tables[kind].used; slot++)
        if (sim_object(kind, handle_of(kind, slot))) return handle_of(kind, slot);
    return 0;
}

uint64_t sim_open_count(enum kind kind) { return tables[kind].open; }
