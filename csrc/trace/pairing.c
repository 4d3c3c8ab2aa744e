#define _DEFAULT_SOURCE
#include <stdlib.h>
#include <sys/mman.h>

#include "reader.h"

enum { FREED_SIZE = 1 << 16, FIRST_SIZE = 1 << 10, SPARSE_UP_TO = 1 << 16, AHEAD = 16 };

static uint64_t hash(const trace_event *event) {
    uint64_t mixed = (event->pointer ^ (uint64_t)event->device << 52) * 0x9e3779b97f4a7c15u;
    mixed = (mixed ^ mixed >> 32) * 0xd6e8feb86659fd93u;
    return mixed ^ mixed >> 32;
}

/* The index entry of the live block at this event's address, or the empty one where it would go. */
static uint32_t *find(const pairing *self, const trace_event *event) {
    size_t mask = self->index_size - 1, at = hash(event) & mask;
    for (; self->index[at]; at = (at + 1) & mask) {
        const trace_event *block = &self->live[self->index[at] - 1];
        if (block->pointer == event->pointer && block->device == event->device) break;
    }
    return &self->index[at];
}

/* With millions of live blocks, faults on small pages would take longer than the pairing. */
static void prefer_huge_pages(void *memory, size_t size) {
    uintptr_t start = (uintptr_t)memory & ~(uintptr_t)4095;
    if (size >= 4 << 20) madvise((void *)start, (uintptr_t)memory + size - start, MADV_HUGEPAGE);
}

static bool make_room(pairing *self) {
    if (self->live_count < self->live_room) return true;
    size_t room = self->live_room ? 2 * self->live_room : FIRST_SIZE;
    trace_event *live = room < UINT32_MAX ? realloc(self->live, room * sizeof *live) : NULL;
    if (!live) return false;
    self->live = live;
    /* A sparse index rarely probes twice, which is worth its memory while it is small. */
    size_t index_size = room * (room <= SPARSE_UP_TO ? 8 : 2);
    uint32_t *index = calloc(index_size, sizeof *index);
    if (!index) return false;
    prefer_huge_pages(live, room * sizeof *live);
    prefer_huge_pages(index, index_size * sizeof *index);
    free(self->index);
    self->index = index;
    self->index_size = index_size;
    self->live_room = room;
    /* The blocks all differ, so each takes the first empty entry, and none is compared. */
    for (size_t i = 0, mask = index_size - 1; i < self->live_count; i++) {
        if (i + AHEAD < self->live_count) __builtin_prefetch(&index[hash(&live[i + AHEAD]) & mask], 1);
        size_t at = hash(&live[i]) & mask;
        while (index[at]) at = (at + 1) & mask;
        index[at] = (uint32_t)i + 1;
    }
    return true;
}

static void remove_block(pairing *self, uint32_t *entry) {
    size_t position = *entry - 1, mask = self->index_size - 1, hole = (size_t)(entry - self->index);
    self->bytes -= self->live[position].size;
    /* Close the hole, so that probing needs no tombstones. */
    for (size_t at = (hole + 1) & mask; self->index[at]; at = (at + 1) & mask) {
        size_t home = hash(&self->live[self->index[at] - 1]) & mask;
        if (((at - home) & mask) >= ((at - hole) & mask)) {
            self->index[hole] = self->index[at];
            hole = at;
        }
    }
    self->index[hole] = 0;
    self->live_count--;
    if (position != self->live_count) {
        self->live[position] = self->live[self->live_count];
        *find(self, &self->live[position]) = (uint32_t)position + 1;
    }
}

static void note(pairing *self, enum oddity oddity, const trace_event *event) {
    if (self->odd_count[oddity] == 0) self->odd_row[oddity] = event->row;
    self->odd_count[oddity]++;
}

static void end_block(pairing *self, uint32_t *entry, const trace_event *event, trace_event *out) {
    const trace_event *block = &self->live[*entry - 1];
    *out = *event;
    out->kind = EVENT_FREE;
    out->block = block->block;
    out->size = block->size;
    out->stack = block->stack;
    remove_block(self, entry);
}

/* These two return the end of what they wrote. */

static trace_event *on_allocate(pairing *self, const trace_event *event, trace_event *out) {
    uint32_t *entry = find(self, event);
    bool displaced = *entry != 0;
    if (displaced) {
        note(self, ODD_REUSED, event);
        int32_t stream = self->live[*entry - 1].stream;
        end_block(self, entry, event, out);
        out++->stream = stream;
        entry = find(self, event);
    }
    trace_event *block = &self->live[self->live_count++];
    *out = *event;
    *block = *event;
    out->block = block->block = self->blocks++;
    block->displaced = displaced;
    self->bytes += event->size;
    *entry = (uint32_t)self->live_count;
    return out + 1;
}

static trace_event *on_free(pairing *self, const trace_event *event, trace_event *out) {
    if (event->size == 0 && self->empty_blocks > 0) {
        self->empty_blocks--;
        return out;
    }
    uint32_t *entry = find(self, event);
    uint64_t mark = hash(event), *freed = &self->freed[mark % FREED_SIZE];
    if (*entry) {
        trace_event *block = &self->live[*entry - 1];
        if (event->size != block->size && block->displaced) {
            block->displaced = false;
            return out;
        }
        if (event->size != block->size && event->size != 0) note(self, ODD_SIZE, event);
        end_block(self, entry, event, out++);
    } else if (event->size == 0 || event->pointer == 0) {
        return out;
    } else if (*freed == mark) {
        note(self, ODD_FREED_TWICE, event);
    } else {
        note(self, ODD_EARLIER, event);
        *out = *event;
        out->kind = EVENT_FREE_EARLIER;
        out++->block = self->blocks++;
        self->bytes += event->size;
    }
    *freed = mark;
    return out;
}

/* Hides cache misses: fetches the index entry of an event far ahead, and the live block of one half as far. */
static void prefetch(const pairing *self, const trace_event *event) {
    size_t mask = self->index_size - 1;
    __builtin_prefetch(&self->index[hash(event + AHEAD) & mask]);
    uint32_t entry = self->index[hash(event + AHEAD / 2) & mask];
    __builtin_prefetch(&self->live[entry - (entry > 0)]);
}

int64_t pairing_feed(pairing *self, const trace_event *in, size_t count, trace_event *out) {
    trace_event *start = out;
    for (const trace_event *event = in; event < in + count; event++) {
        if (!make_room(self)) return PAIRING_NO_MEMORY;
        if (in + count - event > AHEAD) prefetch(self, event);
        if (event->kind == EVENT_FAILURE) {
            *out = *event;
            out++->block = -1;
        } else if (event->kind != EVENT_FREE && event->size > INT64_MAX - self->bytes) {
            return PAIRING_OVERFLOW;
        } else if (event->kind == EVENT_FREE) {
            if (event->size > INT64_MAX - self->bytes && !*find(self, event)) return PAIRING_OVERFLOW;
            out = on_free(self, event, out);
        } else if (event->size == 0) {
            self->empty_blocks++;
        } else {
            out = on_allocate(self, event, out);
        }
    }
    return out - start;
}

pairing *pairing_new(void) {
    pairing *self = calloc(1, sizeof *self);
    if (!self) return NULL;
    self->freed = calloc(FREED_SIZE, sizeof *self->freed);
    if (!self->freed || !make_room(self)) {
        pairing_delete(self);
        return NULL;
    }
    return self;
}

void pairing_delete(pairing *self) {
    free(self->live);
    free(self->index);
    free(self->freed);
    free(self);
}
