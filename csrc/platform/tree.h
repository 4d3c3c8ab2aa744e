/* A search tree of records that embed a node, ordered by (key, tie). It is a treap: also a heap by a hash of each
 * node's own address, which keeps it shallow. Its shape never affects a result. */
#pragma once
#include "base.h"

typedef struct cp_node {
    uint64_t key, tie;
    struct cp_node *left, *right;
} cp_node;

static inline void *cp_record_at(const cp_node *node, size_t offset) {
    return node ? (void *)((uintptr_t)node - offset) : NULL;
}
/* The record whose `member` is `node`, or NULL. */
#define CP_RECORD(node, type, member) ((type *)cp_record_at(node, offsetof(type, member)))

static inline bool cp_is_before(const cp_node *node, uint64_t key, uint64_t tie) {
    return (node->key < key) | ((node->key == key) & (node->tie < tie)); /* a branch here would be mispredicted */
}

static inline uint64_t cp_priority(const cp_node *node) {
    const uint64_t golden_ratio = 0x9E3779B97F4A7C15u;
    uint64_t bits = (uintptr_t)node * golden_ratio;
    return (bits ^ bits >> 32) * golden_ratio;
}

static inline cp_node **cp_towards(cp_node *from, const cp_node *node) {
    return cp_is_before(from, node->key, node->tie) ? &from->right : &from->left;
}

static inline void cp_tree_insert(cp_node **link, cp_node *node, uint64_t key, uint64_t tie) {
    node->key = key;
    node->tie = tie;
    while (*link && cp_priority(*link) > cp_priority(node)) link = cp_towards(*link, node);
    /* The subtree that was here is split into the nodes before the new one and those after it. */
    cp_node **left = &node->left, **right = &node->right;
    for (cp_node *each = *link; each;) {
        if (cp_is_before(each, key, tie)) {
            *left = each;
            left = &each->right;
            each = each->right;
        } else {
            *right = each;
            right = &each->left;
            each = each->left;
        }
    }
    *left = *right = NULL;
    *link = node;
}

static inline void cp_tree_remove(cp_node **link, cp_node *node) {
    while (*link != node) link = cp_towards(*link, node);
    cp_node *left = node->left, *right = node->right;
    while (left && right) {
        if (cp_priority(left) > cp_priority(right)) {
            *link = left;
            link = &left->right;
            left = left->right;
        } else {
            *link = right;
            link = &right->left;
            right = right->left;
        }
    }
    *link = left ? left : right;
}

/* The first node at or after (key, tie), or NULL. */
static inline cp_node *cp_tree_from(cp_node *node, uint64_t key, uint64_t tie) {
    cp_node *best = NULL;
    while (node) {
        bool before = cp_is_before(node, key, tie);
        if (!before) best = node;
        node = before ? node->right : node->left;
    }
    return best;
}

/* The last node before (key, tie), or NULL. */
static inline cp_node *cp_tree_before(cp_node *node, uint64_t key, uint64_t tie) {
    cp_node *best = NULL;
    while (node) {
        bool before = cp_is_before(node, key, tie);
        if (before) best = node;
        node = before ? node->right : node->left;
    }
    return best;
}

static inline cp_node *cp_tree_next(cp_node *root, const cp_node *node) {
    return cp_tree_from(root, node->key, node->tie + 1);
}
