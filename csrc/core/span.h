/* The record that describes a stretch of addresses, and a search tree of such records. */
#pragma once
#include "../platform/base.h"
#include "api.h"

enum { CP_ALIGNMENT = 512, CP_THREAD_BITS = 23 };
/* Blocks of very different sizes are kept apart, so that a small one that lives long does not pin a large one's
 * memory. A span with any part in host memory is in the last zone, where no hit looks. */
enum { CP_SMALL, CP_MEDIUM, CP_LARGE, CP_ON_HOST, CP_ZONES };
enum { CP_FREE, CP_LIVE, CP_PENDING, CP_STALE, CP_EDGE };

typedef struct cp_span cp_span;

/* One cache line. */
struct cp_span {
    uint64_t address, size;
    cp_span *previous, *next; /* within a segment, address + size == next->address */
    union {
        struct cp_free_list *list; /* if it is free */
        struct cp_owner *owner;    /* if it is live or pending: the first of its owners, or NULL */
    };
    uint64_t freed_at : 52; /* the pool's tick at its free; a merge keeps the later */
    uint64_t state : 3, zone : 2;
    uint64_t home_zone : 2;  /* the zone that its segment was made for */
    uint64_t seam : 1;       /* it does not merge with the span before it */
    uint64_t straddles : 1;  /* a live block that a miss put on one page more than its size needs */
    uint64_t any_stream : 1; /* a live or pending block that may be in use on streams that nobody named */
    uint64_t forever : 1;    /* one in a graph whose end cannot be seen, so that it is never reused */
    uint64_t watched : 1;    /* one whose holder frees it only after the GPU has finished with it */
    union {
        struct { /* free */
            cp_span *left, *right;
        };
        struct {
            struct cp_use *uses; /* live or pending: its other owners */
            union {
                struct { /* live */
                    uint32_t site;
                    uint32_t thread : CP_THREAD_BITS; /* the low bits of the allocating thread's serial */
                    uint32_t padding : 9;             /* size - padding == the size asked for */
                };
                cp_span *next_pending;
            };
        };
    };
};
_Static_assert(sizeof(cp_span) == 64, "a span fills one cache line");

static inline uint64_t cp_end(const cp_span *span) { return span->address + span->size; }

/* The tree is a treap: a search tree by key, and a heap by a hash of each record's own address, which keeps it
 * shallow. The key is (size, address) or the address alone. */
typedef enum { CP_BY_SIZE, CP_BY_ADDRESS } cp_key;

static inline bool cp_before(const cp_span *span, cp_key key, uint64_t size, uint64_t address) {
    if (key == CP_BY_SIZE && span->size != size) return span->size < size;
    return span->address < address;
}

static inline uint64_t cp_priority(const cp_span *span) {
    uint64_t bits = (uintptr_t)span * 0x9E3779B97F4A7C15u;
    return (bits ^ bits >> 32) * 0x9E3779B97F4A7C15u;
}

static inline cp_span **cp_towards(cp_span *node, cp_key key, const cp_span *span) {
    return cp_before(node, key, span->size, span->address) ? &node->right : &node->left;
}

static inline void cp_tree_insert(cp_span **link, cp_key key, cp_span *span) {
    while (*link && cp_priority(*link) > cp_priority(span)) link = cp_towards(*link, key, span);
    /* The subtree that was here is split into the nodes before the span and those after it. */
    cp_span **left = &span->left, **right = &span->right;
    for (cp_span *node = *link; node;) {
        if (cp_before(node, key, span->size, span->address)) {
            *left = node;
            left = &node->right;
            node = node->right;
        } else {
            *right = node;
            right = &node->left;
            node = node->left;
        }
    }
    *left = *right = NULL;
    *link = span;
}

static inline void cp_tree_remove(cp_span **link, cp_key key, cp_span *span) {
    while (*link != span) link = cp_towards(*link, key, span);
    cp_span *left = span->left, *right = span->right;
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

/* The first record at or after the key, or with `backwards` the last one before it. */
static inline cp_span *cp_tree_find(cp_span *node, cp_key key, uint64_t size, uint64_t address, bool backwards) {
    cp_span *best = NULL;
    while (node) {
        bool before = cp_before(node, key, size, address);
        if (before == backwards) best = node;
        node = before ? node->right : node->left;
    }
    return best;
}
