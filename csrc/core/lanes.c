#include "lanes.h"

#include "../platform/captures.h"

#include <stdlib.h>

cp_status cp_lane_open(cp_lanes *lanes, uint64_t least, uint64_t wish, cp_lane **result) {
    cp_lane *lane = cp_new(sizeof *lane);
    if (!lane) return CP_NO_HOST_MEMORY;
    cp_status status = cp_backing_reserve(lanes->backing, least, wish, &lane->address, &lane->size);
    if (status) {
        free(lane);
        return status;
    }
    lane->end = lane->address;
    lane->epoch = cp_epoch;
    *(lanes->newest ? &lanes->newest->next : &lanes->oldest) = lane;
    lanes->newest = lane;
    lanes->count++;
    lanes->reserved += lane->size;
    *result = lane;
    return CP_OK;
}

static void link_alias(cp_lanes *lanes, cp_lane *lane, cp_mapping *alias, cp_mapping *previous, cp_mapping *next) {
    alias->lane = lane;
    alias->previous_in_lane = previous;
    alias->next_in_lane = next;
    *(previous ? &previous->next_in_lane : &lane->first) = alias;
    *(next ? &next->previous_in_lane : &lane->last) = alias;
    lanes->aliases++;
}

cp_status cp_lane_append(cp_lanes *lanes, cp_lane *lane, cp_chunk *chunk) {
    CP_ASSERT(lane->end + chunk->size <= lane->address + lane->size && !cp_lane_has(lane, chunk));
    cp_mapping *alias;
    CP_TRY(cp_backing_map(lanes->backing, chunk, lane->end, &alias));
    alias->serial = ++lanes->serials;
    link_alias(lanes, lane, alias, lane->last, NULL);
    lane->end += chunk->size;
    return CP_OK;
}

void cp_lane_insert(cp_lanes *lanes, cp_mapping *alias, cp_mapping *next) {
    alias->serial = next->serial;
    link_alias(lanes, next->lane, alias, next->previous_in_lane, next);
}

bool cp_lane_has(const cp_lane *lane, const cp_chunk *chunk) {
    for (const cp_mapping *mapping = chunk->mappings; mapping; mapping = mapping->next)
        if (mapping->lane == lane) return true;
    return false;
}

static void remove_alias(cp_lanes *lanes, cp_mapping *alias) {
    cp_mapping *previous = alias->previous_in_lane, *next = alias->next_in_lane;
    *(previous ? &previous->next_in_lane : &alias->lane->first) = next;
    *(next ? &next->previous_in_lane : &alias->lane->last) = previous;
    lanes->aliases--;
    lanes->removals++;
    cp_backing_discard_mapping(lanes->backing, alias);
}

void cp_lanes_remove_chunk(cp_lanes *lanes, cp_chunk *chunk) {
    for (cp_mapping *mapping = chunk->mappings, *next; mapping; mapping = next) {
        next = mapping->next;
        if (mapping->lane) remove_alias(lanes, mapping);
    }
}

void cp_lane_clear(cp_lanes *lanes, cp_lane *lane) {
    CP_ASSERT(!lane->blocks);
    while (lane->last) remove_alias(lanes, lane->last);
}

/* The tick by which half of the lanes had freed their last block. */
static uint64_t median_tick(const cp_lanes *lanes, uint64_t latest) {
    uint64_t low = 0;
    while (low < latest) {
        uint64_t middle = low + (latest - low) / 2;
        size_t older = 0;
        for (const cp_lane *lane = lanes->oldest; lane; lane = lane->next)
            older += !lane->blocks && lane->freed_at <= middle;
        if (2 * older < lanes->count)
            low = middle + 1;
        else
            latest = middle;
    }
    return low;
}

void cp_lanes_evict(cp_lanes *lanes, uint64_t done, uint64_t horizon, bool only_older_half) {
    uint64_t until = only_older_half ? median_tick(lanes, done) : done;
    for (cp_lane *lane = lanes->oldest; lane; lane = lane->next)
        if (!lane->blocks && lane->freed_at <= until && lane->epoch >= horizon) cp_lane_clear(lanes, lane);
}

cp_status cp_lanes_sweep(cp_lanes *lanes) {
    CP_TRY(cp_backing_flush(lanes->backing));
    cp_lane *previous = NULL;
    for (cp_lane **link = &lanes->oldest; *link;) {
        cp_lane *lane = *link;
        if (lane->first) {
            previous = lane;
            link = &lane->next;
            continue;
        }
        CP_TRY(cp_backing_unreserve(lanes->backing, lane->address, lane->size));
        *link = lane->next;
        if (lanes->newest == lane) lanes->newest = previous;
        lanes->count--;
        lanes->reserved -= lane->size;
        free(lane);
    }
    return CP_OK;
}

void cp_lanes_destroy(cp_lanes *lanes) {
    for (cp_lane *lane = lanes->oldest, *next; lane; lane = next) {
        next = lane->next;
        free(lane);
    }
}
