#include "placement.h"

/* A lane gets addresses for this many times its first run, so that an array that grows can continue it. */
enum { LANE_ROOM = 4 };
/* A range has a far end if it is this many times the size of the block. */
enum { FAR_END = 4 };
/* The pool grows ahead of need only while the device has room for this many such steps. */
enum { ROOM_PER_STEP_AHEAD = 16 };

/* Free memory */

static cp_span *best_fit(const cp_request *request, cp_zone zone, uint64_t size) {
    cp_span *best = NULL;
    CP_FOR_EACH_LIST (list, request) {
        cp_span *range = cp_list_find(*list, zone, size, 0);
        if (range && (!best || range->size < best->size)) best = range;
    }
    return best;
}

static cp_span *fit_in_any_zone(const cp_request *request, uint64_t size) {
    cp_span *range = NULL;
    for (cp_zone zone = 0; zone <= CP_LARGE && !range; zone++) range = best_fit(request, zone, size);
    return range;
}

static cp_status take_at(cp_space *space, cp_span *range, uint64_t address, cp_block *block) {
    CP_TRY(cp_heap_reserve(&space->heap, 2));
    block->address = address;
    block->pieces = cp_heap_take(&space->heap, range, address, block->size);
    block->pieces->block = block;
    return CP_OK;
}

/* By what factor a block's size differs from its neighbour's. No neighbour is as good as one of twice the size. */
static double unlikeness(const cp_span *neighbour, uint64_t size) {
    double ratio = cp_is_taken(neighbour) ? (double)neighbour->block->size / (double)size : 2;
    return CP_MAX(ratio, 1 / ratio);
}

/* Blocks of like size tend to die together. If large and small ones took turns along a range, the small ones could be
 * left pinning all its chunks. So one that is smaller than a chunk goes to the far end, away from a larger one. */
static bool belongs_at_end(const cp_placer *placer, const cp_span *range, uint64_t size) {
    const cp_span *before = range->previous;
    if (range->zone != CP_LARGE || range->size < FAR_END * size || !cp_is_taken(before) || before->size <= 2 * size)
        return false;
    return placer->space.backing.kind == CP_VMM &&
           size < cp_policy_standard_chunk(&placer->policy, &placer->space, 0) &&
           unlikeness(range->next, size) < unlikeness(before, size);
}

static cp_status take(cp_placer *placer, cp_span *range, cp_block *block) {
    uint64_t address = belongs_at_end(placer, range, block->size) ? cp_end(range) - block->size : range->address;
    return take_at(&placer->space, range, address, block);
}

/* A block that is cut from another stream's plain chunk pins all of it. */
static bool would_pin_much(const cp_space *space, const cp_span *range, uint64_t size) {
    return space->backing.kind == CP_MALLOC && range->list == &space->idle &&
           range->size > 2 * size + space->backing.page;
}

cp_status cp_place_cached(cp_placer *placer, const cp_request *request, cp_block *block) {
    cp_space *space = &placer->space;
    cp_zone zone = cp_zone_of(request->size);
    cp_span *range = best_fit(request, zone, request->size);
    if (range && !would_pin_much(space, range, request->size)) return take(placer, range, block);
    if (zone != CP_LARGE && cp_policy_keeps_small_apart(&placer->policy, space, zone, placer->live + request->size))
        return CP_NOT_CACHED;
    /* The rest of the page that small blocks are filling is not for a large one. */
    range = fit_in_any_zone(request, CP_MAX(request->size, zone == CP_LARGE ? space->backing.page : 0));
    if (range && !would_pin_much(space, range, request->size)) return take(placer, range, block);
    cp_run run = zone == CP_LARGE && space->lanes.count ? cp_run_find(space, &placer->runs, request) : (cp_run){0};
    return run.alias ? cp_run_take(space, run, block) : CP_NOT_CACHED;
}

/* New chunks */

/* Chunks that are linked by `next`. */
typedef struct {
    cp_chunk *first, *last;
    uint64_t bytes, count;
} chunk_list;

static void append(chunk_list *chunks, cp_chunk *chunk) {
    chunk->next = NULL;
    *(chunks->first ? &chunks->last->next : &chunks->first) = chunk;
    chunks->last = chunk;
    chunks->bytes += chunk->size;
    chunks->count++;
}

typedef struct {
    cp_placer *placer;
    const cp_request *request;
    uint64_t live; /* with the new block */
    uint64_t device_free;
    uint64_t room; /* what the pool may take of that */
} miss;

static miss begin_miss(cp_placer *placer, const cp_request *request, bool overflowing) {
    cp_space *space = &placer->space;
    uint64_t device_free = cp_backing_device_free(&space->backing);
    uint64_t headroom =
        overflowing || (placer->policy.overflow && space->backing.host_held) ? cp_policy_headroom(space) : 0;
    uint64_t room = CP_MIN(cp_excess(device_free, headroom), cp_space_room(space));
    return (miss){placer, request, placer->live + request->size, device_free, cp_round_down(room, space->backing.page)};
}

/* Fills the start of a hole with chunks of equal size, at most `most` each. */
static cp_status fill(const miss *job, cp_zone zone, uint64_t address, uint64_t size, uint64_t most, chunk_list *made) {
    cp_space *space = &job->placer->space;
    while (size) {
        uint64_t count = (size + most - 1) / most, each = cp_round_up(size / count, space->backing.page);
        cp_chunk *chunk;
        CP_TRY(zone == CP_ON_HOST ? cp_host_chunk_create(&job->placer->host, &space->backing, each, &chunk)
                                  : cp_backing_create(&space->backing, each, CP_ON_DEVICE, &chunk));
        CP_TRY(cp_space_add(space, chunk, address, job->request->fresh));
        append(made, chunk);
        address += each;
        size -= each;
    }
    return CP_OK;
}

/* Some systems grant more than they report as free. Asking for all of it at once tells, and never fills the device. */
static cp_status check_room(const miss *job, uint64_t growth) {
    cp_space *space = &job->placer->space;
    if (growth <= job->room) return CP_OK;
    bool may_ask = growth > job->device_free && growth <= cp_space_room(space);
    return may_ask ? cp_backing_try(&space->backing, growth)
                   : cp_fail(CP_NO_MEMORY, "the pool may not grow any further");
}

/* Makes chunks for `bytes` at the start of a hole. The next block will share the last page, so that is a chunk of its
 * own, and neither block pins the other's memory. */
static cp_status grow(const miss *job, const cp_span *hole, uint64_t bytes, chunk_list *made) {
    cp_space *space = &job->placer->space;
    cp_policy *policy = &job->placer->policy;
    cp_zone zone = hole->zone;
    uint64_t page = space->backing.page, address = hole->address, growth = cp_round_up(bytes, page);
    if (zone != CP_ON_HOST) CP_TRY(check_room(job, growth));
    uint64_t most = cp_policy_chunk_size(policy, space, job->live, growth, job->room),
             whole = cp_round_down(bytes, page);
    uint64_t ahead = CP_MIN(cp_policy_least_growth(policy, space, job->live, growth), hole->size);
    ahead = CP_MIN(ahead, cp_round_down(job->room / ROOM_PER_STEP_AHEAD, page));
    if (zone != CP_ON_HOST && growth && !made->count && ahead > growth) whole = growth = ahead;
    CP_TRY(fill(job, zone, address, whole, most, made));
    CP_TRY(fill(job, zone, address + whole, growth - whole, page, made));
    if (growth) cp_policy_note_growth(policy, growth);
    return CP_OK;
}

static cp_status find_hole(cp_space *space, cp_zone zone, uint64_t bytes, cp_span **hole) {
    return cp_space_find_hole(space, zone, cp_round_up(bytes, space->backing.page), cp_policy_segment_size(space, zone),
                              hole);
}

/* The free bytes just before a hole, which a block can start in. */
static uint64_t usable_before(const cp_request *request, const cp_span *hole) {
    bool usable = hole && cp_may_take(request, hole->previous) && hole->previous->zone == hole->zone;
    return usable ? CP_MIN(hole->previous->size, request->size) : 0;
}

static uint64_t growth_at_home(const miss *job, cp_zone zone) {
    const cp_space *space = &job->placer->space;
    uint64_t missing = job->request->size - usable_before(job->request, cp_list_descend(&space->holes, zone, NULL));
    return cp_round_up(missing, space->backing.page);
}

/* A block that shares a page with the one before can pin that page too. Tiles of one size are packed all the same, and
 * any other block starts on a page of its own if the slack allows. */
static bool starts_on_own_page(const miss *job, const cp_span *hole, uint64_t before) {
    const cp_space *space = &job->placer->space;
    uint64_t page = space->backing.page, growth = cp_round_up(job->request->size - cp_round_down(before, page), page);
    const cp_span *last = hole->previous->previous;
    if (before % page == 0 || !cp_is_taken(last) || last->block->size == job->request->size) return false;
    return growth <= CP_MIN(job->room, hole->size) &&
           cp_policy_may_grow(&job->placer->policy, space, job->live, growth);
}

static cp_status place_at_home(const miss *job, cp_zone zone, cp_block *block) {
    cp_space *space = &job->placer->space;
    cp_span *hole;
    CP_TRY(find_hole(space, zone, growth_at_home(job, zone), &hole));
    if (hole->size + usable_before(job->request, hole) < block->size)
        CP_TRY(find_hole(space, zone, block->size, &hole));
    uint64_t before = usable_before(job->request, hole);
    if (zone == CP_LARGE && starts_on_own_page(job, hole, before)) before = cp_round_down(before, space->backing.page);
    uint64_t address = hole->address - before;
    CP_TRY(grow(job, hole, block->size - before, &(chunk_list){0}));
    return take_at(space, cp_heap_range_at(&space->heap, address), address, block);
}

static cp_status place_plain(cp_placer *placer, const cp_request *request, cp_block *block) {
    cp_space *space = &placer->space;
    uint64_t size = cp_round_up(CP_MAX(request->size, request->least_chunk), space->backing.page);
    /* A limit counts the whole chunk, so that gets no end that a like block could not use. */
    if (space->limit) size = cp_round_down(size, request->size);
    if (size > cp_space_room(space) || size - request->size > placer->policy.cache_limit) size = request->size;
    if (size > cp_space_room(space)) return cp_fail(CP_NO_MEMORY, "the pool's limit was reached");
    cp_span *range;
    CP_TRY(cp_space_allocate(space, size, cp_zone_of(request->size), request->fresh, &range));
    return take(placer, range, block);
}

/* New runs */

/* What a new run will consist of: the free end of a lane, if it continues one, and then more chunks. */
typedef struct {
    cp_lane *lane;
    cp_run start;
    chunk_list chunks;
    uint64_t skipped;      /* the bytes at the start of the first chunk that are in use */
    cp_chunk *final_chunk; /* one whose first `final_bytes` are free, to go after all the others */
    uint64_t final_bytes;
} run_plan;

static uint64_t planned_bytes(const run_plan *plan) {
    return (plan->lane ? plan->lane->end - plan->start.address : 0) + plan->chunks.bytes - plan->skipped +
           plan->final_bytes;
}

/* Adds wholly free chunks. Those of the longest ranges go first, so that the block has few pieces. */
static void choose_chunks(const miss *job, cp_zone zone, run_plan *plan) {
    const cp_backing *backing = &job->placer->space.backing;
    CP_FOR_EACH_LIST (list, job->request) {
        const cp_span *range = cp_list_descend(*list, zone, NULL);
        for (; range && range->size >= backing->page; range = cp_list_descend(*list, zone, range)) {
            cp_chunk *chunk = cp_chunk_from(backing, range->address);
            for (; chunk && cp_chunk_end(chunk) <= cp_end(range); chunk = cp_chunk_from(backing, cp_chunk_end(chunk))) {
                if (planned_bytes(plan) >= job->request->size) return;
                if (chunk->handle && !(plan->lane && cp_lane_has(plan->lane, chunk))) append(&plan->chunks, chunk);
            }
        }
    }
}

static run_plan plan_with_free_chunks(const miss *job, cp_lane *lane, cp_run start) {
    run_plan plan = {.lane = lane, .start = start};
    for (int zone = CP_LARGE; zone >= 0; zone--) choose_chunks(job, (cp_zone)zone, &plan);
    return plan;
}

/* The chunk that has the most free bytes at its end, or at its start, and is not wholly free. */
static cp_chunk *most_free_at(const miss *job, bool at_end, const cp_chunk *except, uint64_t *most) {
    const cp_backing *backing = &job->placer->space.backing;
    cp_chunk *best = NULL;
    *most = 0;
    CP_FOR_EACH_LIST (list, job->request) {
        const cp_span *range = cp_list_descend(*list, CP_LARGE, NULL);
        for (; range && range->size > CP_MAX(*most, CP_MIB); range = cp_list_descend(*list, CP_LARGE, range)) {
            cp_chunk *chunk = cp_chunk_at(backing, at_end ? range->address : cp_end(range) - 1);
            bool reaches = at_end ? cp_chunk_end(chunk) <= cp_end(range) : chunk->address >= range->address;
            uint64_t bytes = at_end ? cp_chunk_end(chunk) - range->address : cp_end(range) - chunk->address;
            if (!reaches || bytes == chunk->size || bytes <= *most || !chunk->handle || chunk == except) continue;
            best = chunk;
            *most = bytes;
        }
    }
    return best;
}

/* A new lane can start in the free end of one chunk, and stop in the free start of another. */
static void add_partly_free_chunks(const miss *job, run_plan *plan) {
    uint64_t bytes;
    cp_chunk *first = most_free_at(job, true, NULL, &bytes);
    if (first) {
        first->next = plan->chunks.first;
        plan->chunks = (chunk_list){first, first->next ? plan->chunks.last : first, plan->chunks.bytes + first->size,
                                    plan->chunks.count + 1};
        plan->skipped = first->size - bytes;
    }
    if (planned_bytes(plan) < job->request->size)
        plan->final_chunk = most_free_at(job, false, first, &plan->final_bytes);
}

/* Continues the lane with the most free bytes at its end, if the free chunks suffice for that. */
static run_plan plan_run(const miss *job) {
    const cp_space *space = &job->placer->space;
    run_plan best = {0};
    for (cp_lane *lane = space->lanes.oldest; lane; lane = lane->next) {
        run_plan plan = {.lane = lane, .start = cp_run_at_end(space, lane, job->request)};
        if (planned_bytes(&plan) > planned_bytes(&best)) best = plan;
    }
    if (best.lane) {
        best = plan_with_free_chunks(job, best.lane, best.start);
        bool has_room = best.lane->end + best.chunks.bytes <= best.lane->address + best.lane->size;
        if (has_room && planned_bytes(&best) >= job->request->size) return best;
    }
    best = plan_with_free_chunks(job, NULL, (cp_run){0});
    if (planned_bytes(&best) < job->request->size) add_partly_free_chunks(job, &best);
    return best;
}

static uint64_t missing_bytes(const miss *job, const run_plan *plan) {
    return cp_round_up(cp_excess(job->request->size, planned_bytes(plan)), job->placer->space.backing.page);
}

static cp_status add_new_chunks(const miss *job, cp_zone zone, uint64_t bytes, run_plan *plan) {
    cp_span *hole;
    if (!bytes) return CP_OK;
    CP_TRY(find_hole(&job->placer->space, zone, bytes, &hole));
    return grow(job, hole, bytes, &plan->chunks);
}

static cp_status place_in_new_run(cp_placer *placer, run_plan *plan, cp_block *block) {
    cp_space *space = &placer->space;
    if (plan->final_chunk) append(&plan->chunks, plan->final_chunk);
    if (!plan->lane)
        CP_TRY(cp_lane_open(&space->lanes, plan->chunks.bytes, LANE_ROOM * plan->chunks.bytes, &plan->lane));
    for (cp_chunk *chunk = plan->chunks.first; chunk; chunk = chunk->next)
        CP_TRY(cp_lane_append(&space->lanes, plan->lane, chunk));
    cp_run run = plan->start.alias ? plan->start : (cp_run){plan->lane->first, plan->lane->address + plan->skipped};
    cp_run_remember(&placer->runs, run, block->size);
    return cp_run_take(space, run, block);
}

/* Choosing */

/* New chunks change the next pass's choices, which can leave it a page short again. So a pool that lacks a little below
 * its peak takes a whole chunk. */
static uint64_t with_margin(const miss *job, uint64_t missing) {
    const cp_placer *placer = job->placer;
    uint64_t chunk = cp_policy_standard_chunk(&placer->policy, &placer->space, job->live);
    bool may_add = missing && job->live <= placer->policy.peak_live && chunk <= job->room / ROOM_PER_STEP_AHEAD;
    return may_add ? CP_MAX(missing, chunk) : missing;
}

static cp_status place_virtual(cp_placer *placer, const cp_request *request, cp_block *block) {
    cp_space *space = &placer->space;
    miss job = begin_miss(placer, request, false);
    cp_zone zone = cp_zone_of(request->size);
    uint64_t growth = growth_at_home(&job, zone);
    bool may_grow = growth <= job.room && cp_policy_may_grow(&placer->policy, space, job.live, growth);
    if (may_grow || zone != CP_LARGE || cp_policy_lanes_are_full(space)) return place_at_home(&job, zone, block);

    run_plan plan = plan_run(&job);
    uint64_t missing = missing_bytes(&job, &plan);
    bool forced = growth > job.room || cp_policy_is_crowded(space, job.device_free, growth);
    bool worth_it = forced || cp_policy_can_afford(&placer->policy, space, plan.chunks.count * CP_MAP_COST);
    if (missing >= growth || !worth_it) return place_at_home(&job, zone, block);
    CP_TRY(add_new_chunks(&job, zone, with_margin(&job, missing), &plan));
    bool size_repeats = cp_run_has_served(&placer->runs, request->size);
    cp_policy_note_run(&placer->policy, request->size - missing, plan.chunks.count, size_repeats);
    return place_in_new_run(placer, &plan, block);
}

cp_status cp_place_new(cp_placer *placer, const cp_request *request, cp_block *block) {
    cp_backing *backing = &placer->space.backing;
    cp_status status;
    do {
        bool plain = request->plain || backing->kind != CP_VMM;
        status = plain ? place_plain(placer, request, block) : place_virtual(placer, request, block);
        /* A mapping that was refused, even for want of memory, shows a fault in this way of getting memory. */
        bool suspect = status == CP_DRIVER_ERROR || (status == CP_NO_MEMORY && backing->discarded_chunks);
        if (status) cp_space_sweep(&placer->space);
        if (plain || !suspect) break;
    } while (cp_backing_fall_back(backing));
    cp_span *range = status == CP_NO_MEMORY ? fit_in_any_zone(request, request->size) : NULL; /* for a small block */
    return range && !would_pin_much(&placer->space, range, request->size) ? take(placer, range, block) : status;
}

static cp_status place_partly_on_host(const miss *job, run_plan *plan, uint64_t budget, cp_block *block) {
    cp_space *space = &job->placer->space;
    bool all_on_host = job->request->host_bytes == block->size;
    cp_span *range = all_on_host ? best_fit(job->request, CP_ON_HOST, block->size) : NULL;
    if (range) return take(job->placer, range, block);
    cp_run run = cp_run_find(space, &job->placer->runs, job->request);
    if (run.alias) return cp_run_take(space, run, block);

    CP_TRY(add_new_chunks(job, CP_LARGE, CP_MIN(job->room, missing_bytes(job, plan)), plan));
    choose_chunks(job, CP_ON_HOST, plan);
    uint64_t growth = plan->chunks.count ? missing_bytes(job, plan) : growth_at_home(job, CP_ON_HOST);
    if (growth && space->backing.host_held + growth > budget)
        return cp_fail(CP_NO_MEMORY, "the overflow budget is used up");
    if (!plan->chunks.count) return place_at_home(job, CP_ON_HOST, block);
    CP_TRY(add_new_chunks(job, CP_ON_HOST, growth, plan));
    return place_in_new_run(job->placer, plan, block);
}

cp_status cp_place_overflow(cp_placer *placer, cp_request request, uint64_t budget, cp_block *block) {
    CP_TRY(cp_host_chunks_test(&placer->host, &placer->space, false));
    miss job = begin_miss(placer, &request, true);
    run_plan plan = plan_with_free_chunks(&job, NULL, (cp_run){0});
    request.host_bytes = cp_excess(request.size, plan.chunks.bytes + job.room);
    cp_status status = place_partly_on_host(&job, &plan, budget, block);
    if (status) cp_space_sweep(&placer->space);
    for (const cp_span *piece = status ? NULL : block->pieces; piece; piece = piece->next_piece)
        if (piece->zone == CP_ON_HOST) placer->overflowed_bytes += piece->size;
    return status;
}
