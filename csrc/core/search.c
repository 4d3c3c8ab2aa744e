#include "search.h"

enum { LARGEST_RANGES = 32, SMALLEST_HOLES = 4, BARREN_RANGES = 64, CHUNKS_PER_RANGE = 8 };

/* Places */

typedef struct {
    const cp_space *space;
    cp_query query;
    cp_place best;
} place_search;

static bool may_cover(const place_search *search, const cp_span *span) {
    const cp_query *query = &search->query;
    bool at_home = span->home_zone == cp_policy_zone(search->space->policy, query->request.size);
    if (cp_is_hole(search->space, span)) return query->holes && (at_home || query->thorough);
    if (!cp_is_usable(search->space, span, query->request.owner)) return false;
    return query->zones >> span->zone & 1 || (query->from_home && at_home && span->zone != CP_ON_HOST);
}

/* Whether a block should skip the rest of the page in which it would start. */
static bool should_align(const place_search *search, uint64_t address, const cp_span *before) {
    const cp_space *space = search->space;
    uint64_t page = space->backing->page, size = search->query.request.size, offset = address % page;
    if (!offset || search->query.thorough) return false;
    const cp_chunk *chunk = cp_chunk_at(space->backing, address);
    if (chunk->extent.size > page && cp_end(&chunk->extent) - address < page) return true; /* a sliver would pin it */
    if (offset + size <= cp_round_up(size, page)) return false;
    return !cp_policy_may_straddle(space->policy, size, before->state == CP_LIVE ? before->size : 0);
}

/* A chunk that was made for a whole block can be very large. Another block must not pin it for a part. */
static bool pins_too_much(const place_search *search, uint64_t address) {
    const cp_space *space = search->space;
    if (search->query.thorough || space->backing->kind != CP_VMM) return false;
    uint64_t end = address + search->query.request.size, most = 2 * cp_policy_standard_chunk(space->policy);
    const cp_chunk *head = cp_chunk_at(space->backing, address), *tail = cp_chunk_at(space->backing, end - 1);
    return (head && address - head->extent.address > most) || (tail && cp_end(&tail->extent) - end > most);
}

static void keep_if_better(place_search *search, cp_place place) {
    const cp_place *best = &search->best;
    uint64_t lack = place.unmapped + place.on_host, best_lack = best->unmapped + best->on_host;
    bool better = !best->first || lack < best_lack;
    if (best->first && lack == best_lack)
        better = place.unmapped != best->unmapped ? place.unmapped < best->unmapped : place.address < best->address;
    if (better && !pins_too_much(search, place.address)) search->best = place;
}

/* Consecutive spans that a block may cover, and their sums. */
typedef struct {
    cp_span *near, *far;
    uint64_t size, unmapped, on_host;
} window;

static void count(const cp_space *space, window *spans, const cp_span *span, uint64_t bytes) {
    spans->size += bytes;
    if (cp_is_hole(space, span))
        spans->unmapped += bytes;
    else if (span->zone == CP_ON_HOST)
        spans->on_host += bytes;
}

/* Weighs the place that starts where the window starts or, `backwards`, ends where it ends. */
static void weigh(place_search *search, window spans, bool backwards) {
    const cp_space *space = search->space;
    uint64_t size = search->query.request.size, page = space->backing->page, spare = spans.size - size;
    uint64_t address = backwards ? cp_end(spans.near) - size : spans.near->address, shift = 0;
    if (backwards && cp_is_hole(space, spans.far))
        shift = address % page;
    else if (spans.unmapped && should_align(search, address, backwards ? spans.far : spans.near->previous))
        shift = backwards ? address % page : page - address % page;
    if (shift > spare) return;
    count(space, &spans, spans.far, -(spare - shift));
    address = backwards ? address - shift : address + shift;
    keep_if_better(search, (cp_place){backwards ? spans.far : spans.near, address, spans.unmapped, spans.on_host});
}

static cp_span *step(const cp_span *span, bool backwards) { return backwards ? span->previous : span->next; }

/* Slides a window over the places that include part of `anchor`. */
static void slide(place_search *search, cp_span *anchor, bool backwards) {
    uint64_t size = search->query.request.size;
    window spans = {.near = anchor};
    for (uint64_t passed = 0; passed < size && may_cover(search, step(spans.near, !backwards));
         passed += spans.near->size)
        spans.near = step(spans.near, !backwards);
    for (cp_span *next = spans.near;; spans.near = step(spans.near, backwards)) {
        for (; spans.size < size && may_cover(search, next); next = step(next, backwards)) {
            count(search->space, &spans, next, next->size);
            spans.far = next;
        }
        if (spans.size < size) return;
        if (!backwards || !cp_is_hole(search->space, spans.near)) weigh(search, spans, backwards);
        if (spans.near == anchor) return;
        count(search->space, &spans, spans.near, -spans.near->size);
    }
}

static bool is_perfect(const cp_place *place) { return place->first && !place->unmapped && !place->on_host; }

static void look_around(place_search *search, cp_span *anchor) {
    if (is_perfect(&search->best) || !may_cover(search, anchor)) return;
    slide(search, anchor, false);
    slide(search, anchor, true);
}

static void look_around_largest(place_search *search, const cp_free_list *list, int zone) {
    cp_span *range = cp_list_find_before(list, zone, UINT64_MAX, 0);
    for (int i = 0; range && (i < LARGEST_RANGES || search->query.thorough) && !is_perfect(&search->best); i++) {
        look_around(search, range);
        range = cp_list_find_before(list, zone, range->size, range->address);
    }
}

static void look_in_holes(place_search *search, int zone) {
    const cp_free_list *holes = &search->space->holes;
    cp_span *hole = cp_list_find(holes, zone, search->query.request.size, 0);
    for (int i = 0; hole && i < SMALLEST_HOLES; i++, hole = cp_list_after(hole)) look_around(search, hole);
    hole = cp_list_find_before(holes, zone, UINT64_MAX, 0);
    if (hole) look_around(search, hole);
}

cp_span *cp_search_range(const cp_space *space, cp_query query, uint64_t size) {
    place_search search = {space, query, {0}};
    const cp_free_list *lists[] = {query.request.owner ? &query.request.owner->free_list : NULL, &space->order->idle};
    for (int zone = 0; zone < CP_ON_HOST; zone++) {
        for (int i = !lists[0]; i < 2; i++) {
            cp_span *fit = cp_list_find(lists[i], zone, size, 0);
            if (fit && may_cover(&search, fit)) return fit;
        }
    }
    return NULL;
}

cp_place cp_search_place(const cp_space *space, cp_query query) {
    place_search search = {space, query, {0}};
    const cp_free_list *lists[] = {query.request.owner ? &query.request.owner->free_list : NULL, &space->order->idle};
    if (!query.holes && lists[1]->bytes + (lists[0] ? lists[0]->bytes : 0) < query.request.size) return search.best;
    cp_span *fit = cp_search_range(space, query, query.request.size);
    if (fit) return (cp_place){fit, fit->address, 0, 0};
    for (int zone = 0; zone < CP_ZONES; zone++) {
        for (int i = !lists[0]; i < 2 && (query.zones >> zone & 1 || query.from_home); i++)
            look_around_largest(&search, lists[i], zone);
        if (query.holes) look_in_holes(&search, zone);
    }
    return search.best;
}

/* Donors */

/* A graph keeps the addresses that it captured, so a capture's own chunks stay where they are. */
static const cp_owner *donating_owner(const cp_donor_search *search) {
    const cp_owner *owner = search->request.owner;
    return owner && !cp_is_graph(owner) ? owner : NULL;
}

static bool is_wholly_free(const cp_space *space, const cp_owner *owner, cp_donor *donor) {
    donor->busy = false;
    for (const cp_span *part = donor->range; cp_is_usable(space, part, owner); part = part->next) {
        if (!cp_is_idle(space, part)) donor->busy = true;
        if (cp_end(part) >= cp_end(&donor->chunk->extent)) return true;
    }
    return false;
}

/* The largest of the first few chunks in the range that can move. */
static cp_donor donor_in(const cp_space *space, const cp_donor_search *search, cp_span *range, uint64_t most) {
    cp_donor best = {0};
    uint64_t at = range->address, block_end = search->address + search->request.size;
    for (int i = 0; i < CHUNKS_PER_RANGE || (search->thorough && !best.chunk); i++) {
        cp_donor donor = {cp_chunk_from(space->backing, at), range, false};
        if (!donor.chunk || donor.chunk->extent.address >= cp_end(range)) break;
        const cp_span *extent = &donor.chunk->extent;
        at = cp_end(extent);
        if (extent->address < block_end && at > search->address) {
            at = CP_MAX(at, block_end);
            continue;
        }
        bool suits = donor.chunk->handle && donor.chunk->on_host == search->on_host && extent->size <= most;
        bool larger = !best.chunk || extent->size > best.chunk->extent.size;
        if (suits && larger && is_wholly_free(space, donating_owner(search), &donor)) best = donor;
    }
    return best;
}

static cp_span *next_range(const cp_space *space, const cp_donor_search *search) {
    const cp_owner *owner = donating_owner(search);
    const cp_free_list *lists[] = {owner ? &owner->free_list : NULL, &space->order->idle};
    cp_span *next = NULL;
    for (int zone = 0; zone < CP_ZONES; zone++) {
        for (int i = !lists[0]; i < 2 && (zone == CP_ON_HOST) == search->on_host; i++) {
            cp_span *range = cp_list_find(lists[i], zone, search->range_size, search->range_at);
            if (range && (!next || cp_before(range, CP_BY_SIZE, next->size, next->address))) next = range;
        }
    }
    return next;
}

cp_donor cp_search_donor(const cp_space *space, cp_donor_search *search, uint64_t most) {
    cp_donor donor = {0};
    if (search->last && cp_is_usable(space, search->last->next, donating_owner(search)))
        donor = donor_in(space, search, search->last->next, most);
    /* A shorter range can hold the start of a free chunk only together with its neighbours, which is rare. */
    if (!search->thorough) search->range_size = CP_MAX(search->range_size, space->backing->page / 2);
    for (int barren = 1; !donor.chunk; barren++) {
        cp_span *range = next_range(space, search);
        if (!range) break;
        donor = donor_in(space, search, range, most);
        bool skip = !search->thorough && barren % BARREN_RANGES == 0;
        search->range_size = skip ? 2 * range->size : range->size;
        search->range_at = skip ? 0 : range->address + !donor.chunk;
    }
    return donor;
}
