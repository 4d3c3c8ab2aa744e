/* What a caller holds. */
#pragma once
#include "heap.h"

typedef enum {
    CP_LIVE,
    CP_PENDING,  /* freed, but another stream may still be using it */
    CP_CAPTURED, /* freed, but a graph holds its addresses */
} cp_block_state;

/* size == the sizes of its pieces. If it is in no lane, they are adjacent and start at `address`. */
typedef struct cp_block {
    uint64_t address, size;
    cp_span *pieces; /* taken spans at home, in the order of the block's bytes */
    struct cp_block *next;
    struct cp_lane *lane;
    struct cp_owner *owner; /* the stream that allocated it */
    struct cp_use *uses;    /* the other streams, and the graphs, that use it */
    uint32_t site;
    uint32_t thread;  /* that allocated it */
    uint16_t padding; /* size - padding == the size asked for */
    uint8_t state;
    bool untracked;           /* it may be in use on a stream that cannot be asked */
    bool watched;             /* its holder frees it only after its owner has finished with it */
    bool is_lost;             /* it is in a graph that it could not be tied to, so it is never reused */
    bool is_scratch;          /* the capture that allocated it has freed it too */
    struct cp_owner *capture; /* the graph in whose capture it was allocated, or NULL */
    uint64_t freed_at;
    uintptr_t freed_on; /* the stream's handle, for the recorder */
} cp_block;
_Static_assert(sizeof(cp_block) <= sizeof(cp_span), "a block takes one of the heap's records");
