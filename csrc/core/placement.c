#include "placement.h"

/* Each move raises the allowance a little, so that a job which keeps moving the same memory settles down. A rising
 * peak brings new memory of its own, and takes that back. */
#define EARNED_PER_BYTE_MOVED 0.0175
#define MOST_EARNED 0.25 /* of the peak */

static bool is_usable(const cp_space *space, const cp_span *span, const cp_user *taker) {
    return span->state == CP_FREE &&
           (span->shelf == &space->order.idle.shelf || (taker && span->shelf == &taker->shelf));
}

static bool is_hole(const cp_space *space, const cp_span *span) {
    return span->state == CP_FREE && span->shelf == &space->holes;
}

static bool within_limit(const cp_space *space, uint64_t more) {
    return !space->limit || space->backing.held + more <= space->limit;
}

static cp_status check_limit(const cp_space *space, uint64_t more) {
    return within_limit(space, more) ? CP_OK : cp_fail(CP_NO_MEMORY, "the pool's limit was reached");
}

static double earned(const cp_space *space) {
    double bytes = space->earned - (double)(space->high_live - CP_MIN(space->high_live, space->earned_at)) / 2;
    return CP_MAX(0, CP_MIN(bytes, (double)space->high_live * MOST_EARNED));
}

static void earn(cp_space *space, uint64_t moved) {
    space->earned = earned(space) + (double)moved * EARNED_PER_BYTE_MOVED;
    space->earned_at = space->high_live;
}

uint64_t cp_allowance(const cp_space *space) {
    double bytes = (double)space->high_live * (1 + space->slack) + earned(space);
    return bytes < 0x1p63 ? CP_MAX((uint64_t)bytes, space->high_held) : UINT64_MAX;
}

void cp_forget_peaks(cp_space *space, uint64_t live) {
    space->high_live = live;
    space->high_held = 0;
    space->earned = 0;
}

bool cp_debris_has_piled_up(const cp_space *space) {
    return space->backing.debris.count > 4 * space->backing.chunks.count + 4096;
}

/* Choosing the place */

typedef struct {
    cp_span *first; /* NULL: there is no place */
    uint64_t address, unmapped;
} place;

/* Weighs the place that starts where `span` starts or, `backwards`, ends where it ends. */
static void consider(const cp_space *space, cp_request request, cp_span *span, bool backwards, place *best) {
    place here = {span, backwards ? cp_end(span) - request.size : span->address, 0};
    for (uint64_t left = request.size; left; span = backwards ? span->previous : span->next) {
        uint64_t part = CP_MIN(left, span->size);
        if (is_hole(space, span))
            here.unmapped += part;
        else if (!is_usable(space, span, request.taker))
            return;
        if (here.unmapped > best->unmapped) return;
        if (backwards) here.first = span;
        left -= part;
    }
    if (!best->first || here.unmapped < best->unmapped || here.address < best->address) *best = here;
}

/* Weighs the places that include part of `anchor`. */
static void consider_around(const cp_space *space, cp_request request, cp_span *anchor, place *best) {
    for (int backwards = 0; backwards < 2; backwards++) {
        cp_span *span = anchor;
        for (uint64_t passed = 0; passed < request.size; passed += span->size) {
            if (!is_hole(space, span) && !is_usable(space, span, request.taker)) break;
            if (!backwards || !is_hole(space, span)) consider(space, request, span, backwards, best);
            span = backwards ? span->next : span->previous;
        }
    }
}

static void consider_shelf(cp_space *space, cp_request request, cp_shelf *shelf, int zone, uint64_t least,
                           place *best) {
    for (cp_span *span = cp_shelf_find(shelf, zone, least, 0); span; span = cp_shelf_after(shelf, span))
        consider_around(space, request, span, best);
}

/* The place with the fewest unmapped bytes, next to the holes. */
static place choose(cp_space *space, cp_request request) {
    place best = {.unmapped = UINT64_MAX};
    consider_shelf(space, request, &space->holes, cp_zone_of(request.size), 0, &best);
    return best;
}

/* Finds mapped room in one range or several. Several always include an idle one and one of the taker's, so the shorter
 * shelf is enough to search. If both are long, runs made only of slivers are left for a wait to merge. */
static cp_span *gather(cp_space *space, cp_request request, int zone) {
    cp_shelf *idle = &space->order.idle.shelf, *own = request.taker ? &request.taker->shelf : idle;
    cp_shelf *shorter = own->count < idle->count ? own : idle;
    uint64_t least = own == idle ? request.size : request.size / 8;
    place best = {0};
    if (own != idle && shorter->count <= 256) {
        consider_shelf(space, request, shorter, zone, 0, &best);
        least = request.size;
    }
    consider_shelf(space, request, idle, zone, least, &best);
    if (own != idle) consider_shelf(space, request, own, zone, least, &best);
    if (!best.first || !cp_heap_reserve(&space->order.heap, 2)) return NULL;
    return cp_heap_take(&space->order.heap, best.first, best.address, request.size);
}

cp_span *cp_place_cached(cp_space *space, cp_request request) {
    cp_span *block = cp_place_fit(space, request);
    return block ? block : gather(space, request, cp_zone_of(request.size));
}

/* Finding a chunk to move */

typedef struct {
    cp_request request;
    uint64_t address; /* of the block */
    bool tight;
    uint64_t no_donor; /* no chunk of this size or less is left to move */
} filling;

typedef struct {
    cp_span *span; /* where the chunk starts; NULL if there is none */
    cp_chunk chunk;
    bool busy; /* the taker may still be using it */
} donor;

/* The largest chunk that starts in `span` and can move. */
static donor donor_in(const cp_space *space, const filling *job, cp_span *span, const cp_user *taker, uint64_t most) {
    const cp_chunks *chunks = &space->backing.chunks;
    donor best = {0};
    for (size_t i = cp_backing_find(&space->backing, span->address); i < chunks->count; i++) {
        cp_chunk chunk = chunks->items[i];
        uint64_t end = chunk.address + chunk.size;
        if (chunk.address >= cp_end(span)) break;
        if (!chunk.handle || chunk.size > most || chunk.size <= best.chunk.size) continue;
        if (end > job->address && chunk.address < job->address + job->request.size) continue;
        bool busy = false;
        for (const cp_span *part = span; part->address < end && is_usable(space, part, taker); part = part->next) {
            busy |= part->shelf != &space->order.idle.shelf;
            if (cp_end(part) >= end) best = (donor){span, chunk, busy};
        }
    }
    return best;
}

/* A whole free chunk of at most `most` bytes, from the smallest range that has one. */
static donor find_donor(cp_space *space, filling *job, uint64_t most) {
    /* A graph keeps the addresses it captured, so a capture's own chunks stay where they are. */
    cp_user *taker = job->request.taker && job->request.taker->kind != CP_GRAPH ? job->request.taker : NULL;
    cp_shelf *shelves[] = {&space->order.idle.shelf, taker ? &taker->shelf : NULL};
    donor best = {0};
    for (int i = 0; i < 2 && shelves[i] && most > job->no_donor; i++) {
        for (int zone = 0; zone < CP_ZONES; zone++) {
            cp_span *span = cp_shelf_find(shelves[i], zone, space->backing.granule, 0);
            for (; span && (!best.span || span->size < best.span->size); span = cp_shelf_after(shelves[i], span)) {
                donor found = donor_in(space, job, span, taker, most);
                if (found.span) best = found;
            }
        }
    }
    if (!best.span) job->no_donor = CP_MAX(job->no_donor, most);
    return best;
}

/* Filling the holes */

/* Maps a new chunk or the donor's into the hole `*span`, which becomes the range that holds it. */
static cp_status map(cp_space *space, const filling *job, cp_span **span, uint64_t at, uint64_t size, donor from) {
    cp_heap *heap = &space->order.heap;
    cp_shelf *shelf = from.busy ? &job->request.taker->shelf : &space->order.idle.shelf;
    bool spoiled;
    if (!from.span) CP_TRY(check_limit(space, size));
    if (!cp_heap_reserve(heap, 4)) return CP_NO_HOST_MEMORY;
    cp_status status = cp_backing_map(&space->backing, at, size, from.chunk.address, &spoiled);
    if (spoiled) cp_heap_put(heap, cp_heap_take(heap, *span, at, size), &space->stale, 0);
    if (status) return status;
    if ((*span)->zone == CP_SMALL) space->small_held += size;
    if (from.span) {
        if (from.span->zone == CP_SMALL) space->small_held -= size;
        cp_heap_put(heap, cp_heap_take(heap, from.span, from.chunk.address, size), &space->stale, 0);
        earn(space, size);
    }
    *span = cp_heap_put(heap, cp_heap_take(heap, *span, at, size), shelf, from.busy ? job->request.taker->freed : 0);
    return CP_OK;
}

/* A driver call costs about the same for any chunk size, so small chunks waste time, while each live block can strand
 * parts of two large ones. So the size follows the program's peak, and a block is cut into equal chunks that end with
 * it. Only the least size may reach past the block. */
static uint64_t chunk_size(const cp_space *space, const filling *job, uint64_t need) {
    uint64_t granule = space->backing.granule;
    if (cp_zone_of(job->request.size) == CP_SMALL) return granule;
    uint64_t cap = space->backing.total / 768; /* on a small device, stranded parts decide what fits */
    uint64_t least = CP_MIN(CP_MIN(32 * CP_MIB, cap), space->record_live / 384);
    uint64_t most = CP_MIN(CP_MIN(128 * CP_MIB, cap), space->record_live / 160);
    least = cp_round_up(CP_MAX(4 * CP_MIB, least), granule);
    uint64_t size = cp_round_up(CP_MAX(least, CP_MIN(job->request.size, most)), granule);
    uint64_t count = (need + size / 2) / size;
    if (count && job->request.size > size) return cp_round_up(need / count, granule);
    return job->tight || need > least || least - need > space->most_overshoot ? need : least;
}

/* One small block can pin a whole chunk, so the small zone takes big ones only once it is big itself. */
static uint64_t largest_donor(const cp_space *space, const filling *job) {
    if (cp_zone_of(job->request.size) == CP_LARGE) return UINT64_MAX;
    return CP_MAX(space->backing.granule, space->small_held / 4);
}

/* Maps one chunk into the hole `*span`. */
static cp_status fill(cp_space *space, filling *job, cp_span **span) {
    uint64_t granule = space->backing.granule;
    uint64_t at = CP_MAX((*span)->address, cp_round_down(job->address, granule));
    uint64_t room = cp_end(*span) - at;
    uint64_t need = CP_MIN(room, cp_round_up(job->address + job->request.size - at, granule));
    uint64_t size = CP_MIN(room, chunk_size(space, job, need));
    bool allowed = space->backing.held + size <= cp_allowance(space);
    if (allowed) {
        size_t debris = space->backing.debris.count;
        cp_status status = map(space, job, span, at, size, (donor){0});
        if (status != CP_NO_MEMORY || space->backing.debris.count > debris) return status;
    }
    donor from = find_donor(space, job, CP_MIN(room, largest_donor(space, job)));
    if (from.span) return map(space, job, span, at, from.chunk.size, from);
    return map(space, job, span, at, allowed || !within_limit(space, size) ? CP_MIN(size, need) : size, (donor){0});
}

static cp_status place_virtual(cp_space *space, cp_request request, bool tight, cp_span **block) {
    cp_heap *heap = &space->order.heap;
    place best = choose(space, request);
    if (!best.first) {
        uint64_t size;
        if (!cp_heap_reserve(heap, 2)) return CP_NO_HOST_MEMORY;
        CP_TRY(cp_backing_reserve(&space->backing, request.size, &best.address, &size));
        best.first = cp_heap_add(heap, best.address, size, cp_zone_of(request.size), &space->holes);
    }
    filling job = {request, best.address, tight, 0};
    cp_span *span = best.first;
    for (;; span = span->next) {
        if (is_hole(space, span)) CP_TRY(fill(space, &job, &span));
        if (cp_end(span) >= best.address + request.size) break;
    }
    while (span->address > best.address) span = span->previous;
    if (!cp_heap_reserve(heap, 2)) return CP_NO_HOST_MEMORY;
    *block = cp_heap_take(heap, span, best.address, request.size);
    return CP_OK;
}

static cp_status place_plain(cp_space *space, cp_request request, cp_span **block) {
    cp_heap *heap = &space->order.heap;
    uint64_t address, size = cp_round_up(request.size, space->backing.granule);
    if (!within_limit(space, size) || size - request.size > space->most_overshoot) size = request.size;
    CP_TRY(check_limit(space, size));
    if (!cp_heap_reserve(heap, 4)) return CP_NO_HOST_MEMORY;
    CP_TRY(cp_backing_allocate(&space->backing, size, &address));
    /* The rest of the page goes on the stream's shelf, to merge with the block later. Its stamp says that it is done.
     */
    cp_user *owner = request.taker && request.taker->kind != CP_GRAPH ? request.taker : &space->order.idle;
    cp_span *span = cp_heap_add(heap, address, size, cp_zone_of(request.size), &owner->shelf);
    *block = cp_heap_take(heap, span, address, request.size);
    return CP_OK;
}

static cp_status place_new(cp_space *space, cp_request request, bool tight, cp_span **block) {
    cp_backing *backing = &space->backing;
    while (backing->kind == CP_VMM) {
        cp_status status = place_virtual(space, request, tight, block);
        if (!status || status == CP_NO_HOST_MEMORY) return status;
        bool no_addresses = !choose(space, request).first && !backing->debris.count;
        bool full = status == CP_NO_MEMORY && !no_addresses && !backing->debris.count;
        if (full || !cp_backing_fall_back(backing)) {
            /* A plain chunk needs no addresses of ours, and a limit can leave room for a block but not its pages. */
            bool no_pages = !within_limit(space, cp_round_up(request.size, backing->granule));
            if (tight && status == CP_NO_MEMORY && (no_addresses || no_pages)) break;
            return status;
        }
        /* Nothing virtual was ever handed out, so there is no work to wait for. */
        CP_TRY(cp_release(space, UINT64_MAX));
    }
    return place_plain(space, request, block);
}

cp_status cp_place_new(cp_space *space, cp_request request, bool tight, cp_span **block) {
    cp_status status = place_new(space, request, tight, block);
    /* The zones keep small blocks from pinning large chunks, which is no reason to fail. */
    if (tight && status == CP_NO_MEMORY && (*block = gather(space, request, !cp_zone_of(request.size)))) return CP_OK;
    return status;
}

/* Releasing */

/* Releases the chunks that lie wholly in the idle range `*span`, which becomes the span to go on from. */
static cp_status release_in(cp_space *space, cp_span **span, uint64_t keep) {
    cp_heap *heap = &space->order.heap;
    size_t index = cp_backing_find(&space->backing, (*span)->address);
    if (index == space->backing.chunks.count || space->backing.held <= keep) return CP_OK;
    cp_chunk chunk = space->backing.chunks.items[index];
    if (chunk.address + chunk.size > cp_end(*span)) return CP_OK;
    if (!cp_heap_reserve(heap, 2)) return CP_NO_HOST_MEMORY;
    CP_TRY(cp_backing_release(&space->backing, index));
    if (chunk.base) {
        cp_span *previous = (*span)->previous->previous;
        cp_heap_remove(heap, *span);
        *span = previous;
    } else {
        if ((*span)->zone == CP_SMALL) space->small_held -= chunk.size;
        *span = cp_heap_put(heap, cp_heap_take(heap, *span, chunk.address, chunk.size), &space->holes, 0);
    }
    return CP_OK;
}

cp_status cp_release(cp_space *space, uint64_t keep) {
    cp_heap *heap = &space->order.heap;
    CP_TRY(cp_backing_clear_debris(&space->backing));
    cp_heap_reshelve(heap, &space->stale, UINT64_MAX, &space->holes, 0);
    for (cp_span *span = heap->ring.next; span != &heap->ring; span = span->next) {
        if (is_usable(space, span, NULL)) CP_TRY(release_in(space, &span, keep));
        if (!is_hole(space, span) || !cp_is_whole(span)) continue;
        CP_TRY(cp_backing_unreserve(span->address, span->size));
        cp_span *previous = span->previous->previous;
        cp_heap_remove(heap, span);
        span = previous;
    }
    return CP_OK;
}

bool cp_is_reclaimable(const cp_space *space, const cp_span *span) {
    return span->state != CP_LIVE && cp_is_mapped(space, span) && !cp_is_in_graph(span);
}

uint64_t cp_releasable_around(const cp_space *space, const cp_span **span) {
    const cp_span *first = *span;
    if (!cp_is_reclaimable(space, first)) return 0;
    while (cp_is_reclaimable(space, first->previous)) first = first->previous;
    while (cp_is_reclaimable(space, (*span)->next)) *span = (*span)->next;
    const cp_chunks *chunks = &space->backing.chunks;
    uint64_t bytes = 0;
    for (size_t i = cp_backing_find(&space->backing, first->address); i < chunks->count; i++) {
        if (chunks->items[i].address + chunks->items[i].size > cp_end(*span)) break;
        bytes += chunks->items[i].size;
    }
    return bytes;
}

uint64_t cp_releasable(const cp_space *space) {
    const cp_span *ring = &space->order.heap.ring;
    uint64_t bytes = 0;
    for (const cp_span *span = ring->next; span != ring; span = span->next) bytes += cp_releasable_around(space, &span);
    return bytes;
}
