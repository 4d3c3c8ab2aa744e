/* Gives a block its addresses, and gets chunks under them: new ones, moved ones, or as a last resort host ones. */
#pragma once
#include "space.h"

typedef enum {
    CP_ROOMY,    /* quickly, and within the budget for moves */
    CP_TIGHT,    /* memory is short: look everywhere, and take no more than the block needs */
    CP_OVERFLOW, /* as that, with host memory for what the device lacks */
} cp_effort;

/* A hit: the best fit among the owner's ranges and the idle ones. */
static inline cp_span *cp_place_fit(cp_space *space, cp_request request) {
    int zone = cp_policy_zone(space->policy, request.size);
    cp_span *best = request.owner ? cp_list_find(&request.owner->free_list, zone, request.size, 0) : NULL;
    if (!best || best->size > request.size) {
        cp_span *idle = cp_list_find(&space->order->idle, zone, request.size, 0);
        if (idle && (!best || idle->size < best->size)) best = idle;
    }
    if (!best || !cp_heap_reserve(space->heap, 2)) return NULL;
    const cp_span *before = best->previous;
    bool far = zone != CP_SMALL && before->state == CP_LIVE &&
               cp_policy_prefers_far_end(space->policy, request.size, before->size);
    return cp_heap_take(space->heap, best, far ? cp_end(best) - request.size : best->address, request.size);
}

/* As a hit, but the block may join several neighbouring ranges. It calls no driver function. */
cp_span *cp_place_cached(cp_space *space, cp_request request);
cp_status cp_place_new(cp_space *space, cp_request request, cp_effort effort, cp_span **block);
