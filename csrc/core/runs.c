#include "runs.h"

#include <stdlib.h>

/* Sizes that never repeat would fill the cache for nothing. No loop that was measured needs a tenth of this. */
enum { MOST_CACHED_RUNS = 16384 };

typedef struct {
    cp_node by_size; /* and then by age */
    cp_run run;
} cached_run;

static uint64_t home_of(const cp_mapping *alias, uint64_t address) {
    return alias->chunk->address + (address - alias->address);
}

/* Reads the heap for one request. Neighbours in a lane are often neighbours at home, so it keeps the last range. */
typedef struct {
    const cp_space *space;
    const cp_request *request;
    const cp_span *range;
} reader;

static const cp_span *usable_range(reader *heap, uint64_t home) {
    if (!heap->range || home - heap->range->address >= heap->range->size)
        heap->range = cp_heap_range_at(&heap->space->heap, home);
    return cp_may_take(heap->request, heap->range) ? heap->range : NULL;
}

/* Where the usable bytes end that start at `address` in the alias. It may be past the alias. */
static uint64_t usable_until(reader *heap, const cp_mapping *alias, uint64_t address) {
    const cp_span *range = usable_range(heap, home_of(alias, address));
    return range ? address + (cp_end(range) - home_of(alias, address)) : address;
}

/* Where the usable bytes start that reach the alias's end. */
static uint64_t usable_since(reader *heap, const cp_mapping *alias) {
    const cp_span *range = usable_range(heap, cp_chunk_end(alias->chunk) - 1);
    return range ? alias->address + cp_excess(range->address, alias->chunk->address) : cp_alias_end(alias);
}

/* Follows a run for the request's size. Returns the alias in which it ends or is cut short, and tells which. */
static cp_mapping *follow(reader *heap, cp_run run, bool *fits) {
    uint64_t end = run.address + heap->request->size, on_host = 0;
    for (cp_mapping *alias = run.alias;; alias = cp_alias_after(alias)) {
        uint64_t from = CP_MAX(run.address, alias->address), to = CP_MIN(end, cp_alias_end(alias));
        if (cp_is_on_host(alias->chunk)) on_host += to - from;
        bool usable = from == to || (usable_until(heap, alias, from) >= to && on_host <= heap->request->host_bytes);
        *fits = usable && to == end;
        if (!usable || to == end || !cp_alias_after(alias)) return alias;
    }
}

static cp_run first_run(reader *heap, const cp_lane *lane, uint64_t *serial) {
    for (cp_mapping *alias = lane->first; alias && lane->end - alias->address >= heap->request->size;) {
        cp_run run = {alias, usable_since(heap, alias)};
        bool fits = false;
        cp_mapping *last = run.address < cp_alias_end(alias) ? follow(heap, run, &fits) : alias;
        *serial = last->serial;
        if (fits) return run;
        alias = last == alias ? alias->next_in_lane : last;
    }
    return (cp_run){0};
}

/* A run is as old as its last alias. */
static cp_run oldest_run(reader *heap) {
    cp_run best = {0};
    uint64_t oldest = UINT64_MAX, serial;
    for (const cp_lane *lane = heap->space->lanes.oldest; lane; lane = lane->next) {
        cp_run run = lane->first && lane->first->serial < oldest ? first_run(heap, lane, &serial) : (cp_run){0};
        if (!run.alias || serial >= oldest) continue;
        best = run;
        oldest = serial;
    }
    return best;
}

void cp_run_cache_clear(cp_run_cache *cache) {
    while (cache->runs) {
        cp_node *node = cache->runs;
        cp_tree_remove(&cache->runs, node);
        free(CP_RECORD(node, cached_run, by_size));
    }
    cache->count = 0;
}

bool cp_run_has_served(const cp_run_cache *cache, uint64_t size) {
    const cp_node *node = cp_tree_from(cache->runs, size, 0);
    return node && node->key == size;
}

void cp_run_remember(cp_run_cache *cache, cp_run run, uint64_t size) {
    cached_run *entry = cp_new(sizeof *entry);
    if (!entry) return;
    entry->run = run;
    cp_tree_insert(&cache->runs, &entry->by_size, size, cache->count++);
}

cp_run cp_run_find(const cp_space *space, cp_run_cache *cache, const cp_request *request) {
    if (cache->removals != space->lanes.removals || cache->count >= MOST_CACHED_RUNS) cp_run_cache_clear(cache);
    cache->removals = space->lanes.removals;
    reader heap = {space, request, NULL};
    cp_node *node = cp_tree_from(cache->runs, request->size, 0);
    for (; node && node->key == request->size; node = cp_tree_next(cache->runs, node)) {
        bool fits;
        cp_run run = CP_RECORD(node, cached_run, by_size)->run;
        follow(&heap, run, &fits);
        if (fits) return run;
    }
    cp_run run = oldest_run(&heap);
    if (run.alias) cp_run_remember(cache, run, request->size);
    return run;
}

cp_run cp_run_at_end(const cp_space *space, const cp_lane *lane, const cp_request *request) {
    reader heap = {space, request, NULL};
    cp_run run = {NULL, lane->end};
    for (cp_mapping *alias = lane->last; alias && cp_alias_end(alias) == run.address; alias = alias->previous_in_lane) {
        uint64_t start = cp_is_on_host(alias->chunk) ? run.address : usable_since(&heap, alias);
        if (start < run.address) run = (cp_run){alias, start};
    }
    return run;
}

cp_status cp_run_take(cp_space *space, cp_run run, cp_block *block) {
    uint64_t end = run.address + block->size;
    size_t aliases = 0;
    for (const cp_mapping *alias = run.alias; alias && alias->address < end; alias = alias->next_in_lane) aliases++;
    CP_TRY(cp_heap_reserve(&space->heap, 2 * aliases));
    block->address = run.address;
    block->lane = run.alias->lane;
    block->lane->blocks++;
    cp_span **link = &block->pieces;
    cp_mapping *alias = run.alias;
    for (uint64_t at = run.address; at < end; link = &(*link)->next_piece) {
        uint64_t home = home_of(alias, at), start = at;
        cp_span *range = cp_heap_range_at(&space->heap, home);
        /* One piece serves all the aliases that follow each other in this range. */
        do {
            at = CP_MIN(end, cp_alias_end(alias));
            alias = alias->next_in_lane;
        } while (at < end && alias->chunk->address == home + (at - start) && alias->chunk->address < cp_end(range));
        *link = cp_heap_take(&space->heap, range, home, at - start);
        (*link)->block = block;
    }
    return CP_OK;
}
