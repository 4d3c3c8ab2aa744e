#include "owners.h"

#include <stdlib.h>

/* No stream has these keys. */
enum { SPECIAL_KEY, GRAPH_KEY };
/* So many owners are kept without a look at whether they are still needed. */
enum { FEW_OWNERS = 64 };

static cp_status get(cp_owners *owners, uint64_t key, uint64_t serial, cp_stream *stream, cp_graph *graph,
                     cp_owner **result) {
    cp_owner *owner = cp_owner_at(cp_tree_from(owners->tree, key, serial));
    if (!owner || owner->node.key != key || owner->node.tie != serial) {
        if (owners->count > 2 * owners->count_at_sweep + FEW_OWNERS) cp_owners_sweep(owners);
        owner = cp_new(sizeof *owner);
        if (!owner) return CP_NO_HOST_MEMORY;
        owner->stream = cp_stream_share(stream);
        owner->graph = cp_graph_share(graph);
        owner->epoch = cp_epoch;
        cp_tree_insert(&owners->tree, &owner->node, key, serial);
        owners->count++;
        owners->streams += stream != NULL;
    }
    owner->references++;
    *result = owner;
    return CP_OK;
}

cp_status cp_owners_get(cp_owners *owners, cp_stream *stream, cp_graph *graph, cp_owner **owner) {
    return stream ? get(owners, stream->node.key, stream->serial, stream, NULL, owner)
                  : get(owners, GRAPH_KEY, graph->serial, NULL, graph, owner);
}

cp_status cp_owners_get_special(cp_owners *owners, uint64_t number, cp_owner **owner) {
    return get(owners, SPECIAL_KEY, number, NULL, NULL, owner);
}

cp_owner *cp_owners_predecessor(const cp_owners *owners, const cp_owner *owner) {
    cp_owner *oldest = cp_owner_at(cp_tree_from(owners->tree, owner->node.key, 0));
    while (oldest != owner && !oldest->list.bytes && !oldest->first_pending)
        oldest = cp_owner_at(cp_tree_next(owners->tree, &oldest->node));
    return oldest == owner ? NULL : oldest;
}

static void forget(cp_owners *owners, cp_owner *owner) {
    cp_tree_remove(&owners->tree, &owner->node);
    owners->count--;
    owners->streams -= owner->stream != NULL;
    cp_stream_drop(owner->stream);
    cp_graph_drop(owner->graph);
    free(owner);
}

void cp_owners_forget_if_unused(cp_owners *owners, cp_owner *owner) {
    if (!owner->references && !owner->list.bytes) forget(owners, owner);
}

void cp_owners_sweep(cp_owners *owners) {
    for (cp_node *node = cp_tree_from(owners->tree, 0, 0), *next; node; node = next) {
        next = cp_tree_next(owners->tree, node);
        cp_owners_forget_if_unused(owners, cp_owner_at(node));
    }
    owners->count_at_sweep = owners->count;
}

void cp_owners_destroy(cp_owners *owners) {
    while (owners->tree) forget(owners, cp_owner_at(owners->tree));
}
