#include "placement.h"

#include "search.h"
#include "../platform/system.h"

enum { DEVICE_ZONES = (1 << CP_ON_HOST) - 1, UNMAPS_PER_MOVE = 2 };

static cp_span *take(cp_space *space, cp_place place, uint64_t size) {
    if (!place.first || !cp_heap_reserve(space->heap, 2)) return NULL;
    cp_span *block = cp_heap_take(space->heap, place.first, place.address, size);
    block->zone = place.on_host ? CP_ON_HOST : cp_policy_zone(space->policy, size);
    return block;
}

cp_span *cp_place_cached(cp_space *space, cp_request request) {
    cp_space_sort_host_zone(space, request.owner);
    cp_span *block = cp_place_fit(space, request);
    if (block) return block;
    return take(space,
                cp_search_place(space, (cp_query){request, .zones = 1u << cp_policy_zone(space->policy, request.size)}),
                request.size);
}

/* Takes memory from another zone where it lies. Unless memory is short it looks for whole pages, so that small and
 * large blocks do not end up in each other's gaps. A small block's page then serves the next ones too. */
static cp_span *take_from_other_zone(cp_space *space, cp_query query) {
    uint64_t size = query.request.size, page = space->backing->page;
    if (!query.thorough && size > CP_MIB) query.request.size = cp_round_up(size, page);
    if (query.thorough || size > CP_MIB) return take(space, cp_search_place(space, query), size);
    cp_span *range = cp_search_range(space, query, page);
    if (range && cp_round_up(range->address, page) + page > cp_end(range))
        range = cp_search_range(space, query, 2 * page);
    if (!range || !cp_heap_reserve(space->heap, 4)) return NULL;
    cp_free_list *list = range->list;
    cp_span *piece = cp_heap_take(space->heap, range, cp_round_up(range->address, page), page);
    piece->zone = CP_SMALL;
    range = cp_heap_put(space->heap, piece, list, piece->freed_at);
    return take(space, (cp_place){.first = range, .address = range->address}, size);
}

/* Filling the holes under one block */

typedef struct {
    cp_space *space;
    cp_request request;
    cp_effort effort;
    cp_place place;
    uint64_t device_free, host_room;
    int new_chunks;
    cp_donor_search donors, host_donors;
} filling;

/* One step: the block still lacks `need` bytes at `address`, where `room` are unmapped. */
typedef struct {
    cp_span **span;
    uint64_t address, need, room;
} gap;

static uint64_t device_room(const filling *job) {
    const cp_space *space = job->space;
    bool overflowing = job->effort == CP_OVERFLOW || (space->overflow && space->backing->host_held);
    uint64_t room = cp_excess(job->device_free, overflowing ? cp_policy_headroom(space->policy) : 0);
    return CP_MIN(room, cp_space_room(space));
}

static bool has_large_range(const filling *job, uint64_t size) {
    const cp_owner *owner = job->request.owner;
    return cp_list_find(&job->space->order->idle, CP_LARGE, size, 0) ||
           (owner && cp_list_find(&owner->free_list, CP_LARGE, size, 0));
}

static cp_status create(filling *job, gap hole) {
    cp_space *space = job->space;
    cp_backing *backing = space->backing;
    uint64_t end = job->place.address + job->request.size, room = device_room(job);
    uint64_t unused = cp_excess(hole.address + hole.need, end);
    uint64_t size = cp_policy_chunk_size(space->policy, job->request.size, hole.need, unused, backing->held, room);
    int zone = cp_policy_zone(space->policy, job->request.size);
    uint64_t slab = zone == CP_LARGE ? 0 : CP_MIN(cp_policy_slab_size(space->policy, room), hole.room);
    if (slab > size && has_large_range(job, 2 * slab)) size = slab;
    /* Some systems grant more than they report as free, so only the headroom is refused without asking. */
    if (size > room && size <= job->device_free) return cp_fail(CP_NO_MEMORY, "the pool may not grow any further");
    uint64_t started = backing->nanoseconds;
    CP_TRY(cp_space_create(space, hole.span, hole.address, size, zone));
    cp_policy_note_chunk(space->policy, zone, backing->held, job->new_chunks++ > 0, backing->nanoseconds - started);
    job->device_free = cp_excess(job->device_free, size);
    return CP_OK;
}

static cp_status create_on_host(filling *job, gap hole) {
    cp_space *space = job->space;
    uint64_t size = CP_MIN(hole.need, CP_MAX(16 * CP_MIB, cp_policy_standard_chunk(space->policy)));
    if (space->backing->host_held + size > space->overflow)
        return cp_fail(CP_NO_MEMORY, "the overflow budget is used up");
    if (size > job->host_room) job->host_room = cp_host_memory_left(space->backing->host_held);
    if (size > job->host_room) return cp_fail(CP_NO_MEMORY, "the host, or its container, has too little free memory");
    job->host_room -= size;
    return cp_space_create(space, hole.span, hole.address, size, CP_ON_HOST);
}

static cp_status move(filling *job, gap hole, cp_donor_search *search, cp_donor donor) {
    cp_space *space = job->space;
    uint64_t started = space->backing->nanoseconds;
    cp_free_list *list = donor.busy ? &job->request.owner->free_list : &space->order->idle;
    int zone = search->on_host ? CP_ON_HOST : cp_policy_zone(space->policy, job->request.size);
    CP_TRY(cp_space_move(space, hole.span, hole.address, zone, donor.chunk, donor.range, list));
    search->last = space->backing->last_deferred->stale;
    cp_policy_note_move(space->policy, space->backing->nanoseconds - started);
    return CP_OK;
}

static uint64_t largest_donor(const filling *job, gap hole) {
    const cp_space *space = job->space;
    if (job->effort == CP_OVERFLOW) return hole.room;
    if (job->effort == CP_TIGHT) return hole.need;
    uint64_t held = space->backing->held + hole.need;
    return CP_MIN(hole.room, hole.need + cp_policy_overshoot(space->policy,
                                                             cp_policy_zone(space->policy, job->request.size), held));
}

static bool should_move(const filling *job, gap hole) {
    const cp_policy *policy = job->space->policy;
    uint64_t growth = CP_MIN(hole.need, cp_policy_standard_chunk(policy));
    if (cp_policy_may_grow(policy, job->space->backing->held + growth)) return false;
    return cp_policy_can_afford_move(policy) || cp_policy_is_crowded(policy, cp_excess(job->device_free, hole.need));
}

/* Maps one chunk. */
static cp_status fill(filling *job, gap hole) {
    cp_space *space = job->space;
    bool moving = should_move(job, hole);
    cp_donor donor = moving ? cp_search_donor(space, &job->donors, largest_donor(job, hole)) : (cp_donor){0};
    if (donor.chunk) return move(job, hole, &job->donors, donor);
    size_t deferred = space->backing->deferred_count;
    cp_status status = create(job, hole);
    if (status != CP_NO_MEMORY || space->backing->deferred_count > deferred) return status;
    if (!moving) donor = cp_search_donor(space, &job->donors, largest_donor(job, hole));
    if (donor.chunk) return move(job, hole, &job->donors, donor);
    if (job->effort != CP_OVERFLOW) return status;
    donor = cp_search_donor(space, &job->host_donors, hole.room);
    return donor.chunk ? move(job, hole, &job->host_donors, donor) : create_on_host(job, hole);
}

static cp_status fill_holes(filling *job) {
    cp_space *space = job->space;
    uint64_t page = space->backing->page, start = job->place.address, end = start + job->request.size;
    job->device_free = cp_backing_device_free(space->backing);
    job->donors = (cp_donor_search){job->request, start, .thorough = job->effort != CP_ROOMY};
    job->host_donors = (cp_donor_search){job->request, start, .on_host = true, .thorough = true};
    cp_span *span = job->place.first;
    for (;; span = span->next) {
        if (cp_is_hole(space, span) && cp_end(span) > start) {
            uint64_t address = CP_MAX(span->address, cp_round_down(start, page)), room = cp_end(span) - address;
            CP_TRY(fill(job, (gap){&span, address, CP_MIN(room, cp_round_up(end - address, page)), room}));
        }
        if (cp_end(span) >= end) break;
    }
    job->place.on_host = 0;
    for (;; span = span->previous) {
        if (span->zone == CP_ON_HOST) job->place.on_host += CP_MIN(cp_end(span), end) - CP_MAX(span->address, start);
        if (span->address <= start) break;
    }
    job->place.first = span;
    return CP_OK;
}

/* Choosing the way */

static bool has_donor(const cp_space *space, cp_request request, uint64_t held) {
    uint64_t need = cp_round_up(request.size, space->backing->page);
    uint64_t most = need + cp_policy_overshoot(space->policy, cp_policy_zone(space->policy, request.size), held);
    return cp_search_donor(space, &(cp_donor_search){.request = request}, most).chunk != NULL;
}

/* The zones must not make the pool hold much more than it would without them. */
static cp_span *avoid_growth(cp_space *space, cp_request request, uint64_t growth) {
    uint64_t held = space->backing->held + cp_round_up(growth, space->backing->page);
    int zone = cp_policy_zone(space->policy, request.size);
    bool pins = cp_is_host(space->backing->kind) && zone != CP_SMALL; /* which is very slow */
    if (!pins && cp_policy_may_grow(space->policy, held)) return NULL;
    cp_span *block = take_from_other_zone(space, (cp_query){request, .zones = (2u << zone) - 1, .from_home = true});
    if (block || zone == CP_LARGE || !(pins || cp_policy_should_share(space->policy, held))) return block;
    if (cp_policy_can_afford_move(space->policy) && has_donor(space, request, held)) return NULL;
    return take_from_other_zone(space, (cp_query){request, .zones = DEVICE_ZONES});
}

static cp_status place_virtual(cp_space *space, cp_request request, cp_effort effort, cp_span **block) {
    unsigned zones = effort == CP_ROOMY ? 1u << cp_policy_zone(space->policy, request.size) : DEVICE_ZONES;
    if (effort == CP_OVERFLOW) zones |= 1u << CP_ON_HOST;
    filling job = {.space = space, .request = request, .effort = effort};
    job.place = cp_search_place(space, (cp_query){request, zones, .holes = true, .thorough = effort != CP_ROOMY});
    *block =
        effort == CP_ROOMY ? avoid_growth(space, request, job.place.first ? job.place.unmapped : request.size) : NULL;
    if (*block) return CP_OK;
    if (!job.place.first) {
        CP_TRY(cp_space_find_hole(space, request.size, &job.place.first));
        job.place.address = job.place.first->address;
    }
    size_t deferred = space->backing->deferred_count;
    CP_TRY(fill_holes(&job));
    *block = take(space, job.place, request.size);
    if (!*block) return CP_NO_HOST_MEMORY;
    (*block)->seam = cp_policy_wants_seam(space->policy, request.size);
    uint64_t page = space->backing->page;
    (*block)->straddles =
        request.size < 64 * page && job.place.address % page + request.size > cp_round_up(request.size, page);
    space->overflowed_bytes += job.place.on_host;
    /* A failure here is harmless: the entry stays, and a trim reports it. */
    if (!cp_captures_hold())
        cp_space_unmap_deferred(space, UNMAPS_PER_MOVE * (space->backing->deferred_count - deferred));
    cp_captures_let_go();
    return CP_OK;
}

static cp_status place_plain(cp_space *space, cp_request request, cp_effort effort, cp_span **block) {
    if (effort == CP_ROOMY)
        *block = avoid_growth(space, request, request.size);
    else
        *block = take_from_other_zone(space, (cp_query){request, .zones = DEVICE_ZONES, .thorough = true});
    if (*block) return CP_OK;
    uint64_t size = cp_round_up(request.size, space->backing->page);
    if (size > cp_space_room(space) || size - request.size > space->cache_limit) size = request.size;
    cp_span *range;
    CP_TRY(cp_space_allocate(space, size, cp_policy_zone(space->policy, request.size), &range));
    cp_policy_note_chunk(space->policy, cp_policy_zone(space->policy, request.size), space->backing->held, false,
                         UINT64_MAX);
    *block = take(space, (cp_place){.first = range, .address = range->address}, request.size);
    return *block ? CP_OK : CP_NO_HOST_MEMORY;
}

static bool has_no_addresses(const cp_space *space, cp_request request) {
    return !cp_search_place(space, (cp_query){request, DEVICE_ZONES, .holes = true, .thorough = true}).first;
}

cp_status cp_place_new(cp_space *space, cp_request request, cp_effort effort, cp_span **block) {
    cp_backing *backing = space->backing;
    /* A limit can leave room for a block, but not for its pages. */
    uint64_t room = cp_space_room(space);
    bool no_pages = effort == CP_TIGHT && request.size <= room && cp_round_up(request.size, backing->page) > room;
    while (backing->kind == CP_VMM && !no_pages) {
        cp_status status = place_virtual(space, request, effort, block);
        if (!status || status == CP_NO_HOST_MEMORY || (backing->proven && effort != CP_TIGHT)) return status;
        bool refused = status == CP_NO_MEMORY && !backing->deferred_count;
        bool no_addresses = refused && has_no_addresses(space, request);
        if (refused && !no_addresses) return status;
        if (!cp_backing_fall_back(backing)) {
            if (effort == CP_TIGHT && no_addresses) break; /* a plain chunk needs none of ours */
            return status;
        }
        /* Nothing virtual was ever handed out, so there is no work to wait for. */
        CP_TRY(cp_space_release(space, 0, false));
    }
    return place_plain(space, request, effort, block);
}
