/* A treap. A span's rank is a hash of its address, so the shape depends only on the contents. */
#include "tree.h"

#include <stddef.h>

static uint64_t rank(const struct span *span) {
    uint64_t mixed = span->start * 0x9E3779B97F4A7C15u;
    return (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93u;
}

static struct span **towards(struct span *parent, const struct span *span) {
    return span->start < parent->start ? &parent->left : &parent->right;
}

void sim_tree_insert(struct span **root, struct span *span) {
    while (*root && rank(*root) > rank(span)) root = towards(*root, span);
    struct span *rest = *root, **below = &span->left, **above = &span->right;
    while (rest) {
        struct span *next = *towards(rest, span);
        if (rest->start < span->start) {
            *below = rest;
            below = &rest->right;
        } else {
            *above = rest;
            above = &rest->left;
        }
        rest = next;
    }
    *below = *above = NULL;
    *root = span;
}

void sim_tree_remove(struct span **root, struct span *span) {
    while (*root != span) root = towards(*root, span);
    struct span *below = span->left, *above = span->right;
    while (below && above) {
        if (rank(below) > rank(above)) {
            *root = below;
            root = &below->right;
            below = below->right;
        } else {
            *root = above;
            root = &above->left;
            above = above->left;
        }
    }
    *root = below ? below : above;
}

struct span *sim_tree_overlap(struct span *root, uint64_t start, uint64_t size) {
    uint64_t last = size - 1 > UINT64_MAX - start ? UINT64_MAX : start + size - 1;
    struct span *best = NULL;
    while (root) {
        if (root->start <= last) best = root;
        root = root->start <= last ? root->right : root->left;
    }
    return best && span_end(best) > start ? best : NULL;
}
