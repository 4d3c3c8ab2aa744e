/* Looks for a place for a block, and for chunks to move there. It changes nothing.
 *
 * Unless it is told to be thorough, it looks at a fixed number of ranges, so a miss costs the same in any heap. */
#pragma once
#include "space.h"

typedef struct {
    cp_request request;
    unsigned zones; /* one bit for each zone whose ranges may be used */
    bool from_home; /* so may a device range of any zone, in a segment that was made for the request's */
    bool holes;     /* the place may include unmapped addresses */
    bool thorough;
} cp_query;

typedef struct {
    cp_span *first; /* a span at or before the address; NULL if there is no place */
    uint64_t address, unmapped, on_host;
} cp_place;

/* One range of at least `size`, or NULL. */
cp_span *cp_search_range(const cp_space *space, cp_query query, uint64_t size);
/* The place with the most device memory under it already. */
cp_place cp_search_place(const cp_space *space, cp_query query);

typedef struct {
    cp_chunk *chunk; /* NULL if there is none */
    cp_span *range;  /* where it starts */
    bool busy;       /* the request's owner may still be using it */
} cp_donor;

/* One search for a block's donors. It goes through the free ranges from the smallest up. */
typedef struct {
    cp_request request;
    uint64_t address; /* of the block, whose own chunks must stay */
    bool on_host, thorough;
    const cp_span *last;           /* the addresses that the last donor left, or NULL */
    uint64_t range_size, range_at; /* the ranges before this have no donor */
} cp_donor_search;

/* A wholly free chunk of at most `most` bytes. */
cp_donor cp_search_donor(const cp_space *space, cp_donor_search *search, uint64_t most);
