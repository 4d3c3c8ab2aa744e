/* An ordered set of address spans that do not overlap. Spans are embedded in their owners. */
#ifndef SIM_TREE_H
#define SIM_TREE_H

#include <stdint.h>

struct span {
    uint64_t start, size;
    struct span *left, *right;
};

static inline uint64_t span_end(const struct span *span) { return span->start + span->size; }

void sim_tree_insert(struct span **root, struct span *span);
void sim_tree_remove(struct span **root, struct span *span);
/* The last span that overlaps [start, start + size), or NULL. The size is not 0. */
struct span *sim_tree_overlap(struct span *root, uint64_t start, uint64_t size);

#endif
