/* A run is a stretch of a lane whose bytes are all free at home. These functions find one, and take it. */
#pragma once
#include "space.h"

/* A block that is wanted, and the free memory that it may have. */
typedef struct {
    uint64_t size;          /* a multiple of CP_ALIGNMENT */
    cp_free_list *lists[3]; /* the unused ones, at the end, are NULL */
    cp_free_list *fresh;    /* the one of them that new chunks go on */
    uint64_t host_bytes;    /* how much of it may be in host memory */
    uint64_t least_chunk;   /* for a new plain chunk */
    bool plain;             /* new chunks must be plain ones */
} cp_request;

#define CP_FOR_EACH_LIST(list, request)                                                                                \
    for (cp_free_list *const *list = (request)->lists; list < (request)->lists + 3 && *list; list++)

static inline bool cp_may_take(const cp_request *request, const cp_span *range) {
    if (!range || (range->zone == CP_ON_HOST && !request->host_bytes)) return false;
    CP_FOR_EACH_LIST (list, request)
        if (range->list == *list) return true;
    return false;
}

typedef struct {
    cp_mapping *alias; /* the one that it starts in; NULL if there is no run */
    uint64_t address;
} cp_run;

/* The runs that have served each size, in the order in which they were found. A loop finds its runs here. */
typedef struct {
    cp_node *runs;
    size_t count;
    uint64_t removals; /* as in cp_lanes, when the first of them was found */
} cp_run_cache;

/* A run of the request's size: the first that has served that size before, or else the oldest. So a new run never
 * changes what an earlier step of a loop chooses. */
cp_run cp_run_find(const cp_space *space, cp_run_cache *cache, const cp_request *request);
/* For a run that was just made. Otherwise one that a later step finds would come before it in the next pass. */
void cp_run_remember(cp_run_cache *cache, cp_run run, uint64_t size);
/* The run that reaches the lane's end. */
cp_run cp_run_at_end(const cp_space *space, const cp_lane *lane, const cp_request *request);
/* Gives the block its address and pieces. */
cp_status cp_run_take(cp_space *space, cp_run run, cp_block *block);
bool cp_run_has_served(const cp_run_cache *cache, uint64_t size);
void cp_run_cache_clear(cp_run_cache *cache);
