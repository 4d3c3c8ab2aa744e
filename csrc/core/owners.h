/* An owner is a stream or a graph, with the free memory that it alone may reuse. */
#pragma once
#include "../platform/captures.h"
#include "block.h"

typedef struct cp_owner {
    cp_node node;      /* by the stream's key and serial, so streams that have had one handle are neighbours */
    cp_stream *stream; /* at most one of these two is set */
    cp_graph *graph;
    size_t references;  /* by blocks and running calls */
    uint64_t last_free; /* no range on its list was freed after this tick */
    /* Of the blocks that it allocated. The pending ones are in a queue, the oldest first. */
    uint64_t live_bytes, peak_bytes, pending_bytes;
    cp_block *first_pending, *last_pending;
    uint64_t epoch; /* in which it was made */
    bool unordered; /* a graph that took memory on which its stream may still have had work */
    cp_free_list list;
} cp_owner;

typedef struct {
    cp_node *tree;
    size_t count, streams;
    size_t count_at_sweep;
} cp_owners;

static inline cp_owner *cp_owner_at(const cp_node *node) { return CP_RECORD(node, cp_owner, node); }
#define CP_FOR_EACH_OWNER(owner, owners)                                                                               \
    for (cp_owner *owner = cp_owner_at(cp_tree_from((owners)->tree, 0, 0)); owner;                                     \
         owner = cp_owner_at(cp_tree_next((owners)->tree, &owner->node)))

/* The owner of the lasting stream that has this key now, or NULL. */
static inline cp_owner *cp_owners_peek(const cp_owners *owners, uint64_t key) {
    cp_owner *owner = cp_owner_at(cp_tree_before(owners->tree, key, UINT64_MAX));
    return owner && owner->node.key == key && owner->stream->lasting && !owner->stream->destroyed ? owner : NULL;
}

/* Finds or makes the owner for a stream or a graph, and adds a reference to it. */
cp_status cp_owners_get(cp_owners *owners, cp_stream *stream, cp_graph *graph, cp_owner **owner);
/* The same for one that has neither. `number` tells them apart. */
cp_status cp_owners_get_special(cp_owners *owners, uint64_t number, cp_owner **owner);
/* The oldest owner whose destroyed stream had the same handle, or NULL. */
cp_owner *cp_owners_predecessor(const cp_owners *owners, const cp_owner *owner);
/* Forgets the owner if it has no references and no memory. */
void cp_owners_forget_if_unused(cp_owners *owners, cp_owner *owner);
void cp_owners_sweep(cp_owners *owners);
void cp_owners_destroy(cp_owners *owners);
