/* Cases that need the core's own view of lanes, or an order of events that Python cannot arrange. */
#include "harness.h"

#define PAGES(count) ((count) * CP_PAGE)
enum { UNKNOWN_ERROR = 999 };

static cp_pool *pool;
static read_log *reads;
static cp_stream_name first;
static int steps;

static block take(uint64_t size) {
    block taken = allocate(pool, first, size);
    OK(taken.status);
    return taken;
}

static void drop(block block) {
    queue_read(reads, block, first);
    release(pool, block, first);
}

static const char *failing;
static int failures; /* that are still to come */

static int fail_call(const char *call) {
    if (!failures || strcmp(call, failing)) return 0;
    failures--;
    return UNKNOWN_ERROR;
}

/* Lanes */

/* Fills the device with blocks of one page, and frees every other one. No two free pages are neighbours at home. */
static void chequer(block *pages, int count) {
    configure(1, PAGES(count));
    pool = open_pool(options_for(CP_VMM));
    for (int i = 0; i < count; i++) pages[i] = take(PAGES(1));
    for (int i = 0; i < count; i += 2) drop(pages[i]);
}

static void drop_the_rest(const block *pages, int count) {
    for (int i = 1; i < count; i += 2) drop(pages[i]);
}

static void memory_returns_after_its_last_alias(void) {
    block pages[4];
    chequer(pages, 4);
    drop(take(PAGES(2)));
    CHECK(stats().mappings == 6);
    /* The first chunk's alias or its home goes, and the other stays. */
    OK(cusim_fail("cuMemUnmap", 2, true, 0));
    CHECK(cp_pool_trim(pool, NULL) == CP_DRIVER_ERROR);
    CHECK(stats().mappings == 5 && stats().held[0] == PAGES(4) && counters_of(pool).held_bytes == PAGES(4));
    check_pool(pool);
    OK(cusim_fail("cuMemUnmap", 0, false, 0));
    OK(cp_pool_trim(pool, NULL));
    CHECK(stats().mappings == 2 && stats().held[0] == PAGES(2) && counters_of(pool).held_bytes == PAGES(2));
    CHECK(stats().reservations == 1);
    drop_the_rest(pages, 4);
}

static void a_trim_leaves_the_aliases_of_a_live_block(void) {
    block pages[8];
    chequer(pages, 8);
    drop(take(PAGES(4)));
    block across = take(PAGES(2));
    OK(cp_pool_trim(pool, NULL));
    CHECK(stats().mappings == 4 + 2 * 2 && stats().held[0] == PAGES(6));
    drop(across);
    drop_the_rest(pages, 8);
}

/* Each round frees two other pages, so it needs a new run. The driver has room for the aliases of three. */
static void idle_lanes_make_way_at_the_limit_on_mappings(void) {
    enum { COUNT = 16 };
    block pages[COUNT];
    configure(1, PAGES(COUNT));
    SET_OPTION(max_mappings, COUNT + 3 * 2);
    pool = open_pool(options_for(CP_VMM));
    for (int i = 0; i < COUNT; i++) pages[i] = take(PAGES(1));
    drop(pages[0]), drop(pages[COUNT - 1]);
    block lasting = take(PAGES(2));
    for (int i = 1; i + 2 < COUNT - 1; i++) {
        drop(pages[i]), drop(pages[i + 2]);
        block across = take(PAGES(2));
        CHECK(cp_chunk_at(cp_backing_of(pool), across.record->pieces->address)->handle); /* plain ones come last */
        drop(across);
        pages[i] = take(PAGES(1)), pages[i + 2] = take(PAGES(1));
        queue_read(reads, lasting, first);
        check_pool(pool);
    }
    CHECK(cp_space_of(pool)->lanes.removals > 0);
    drop(lasting);
    for (int i = 1; i < COUNT - 1; i++) drop(pages[i]);
}

static void a_request_fits_when_no_mapping_is_left(void) {
    block pages[4];
    chequer(pages, 4);
    SET_OPTION(max_mappings, 2);
    block plain = take(PAGES(2));
    CHECK(stats().mappings == 2 && cp_chunk_at(cp_backing_of(pool), plain.address)->base);
    drop(plain);
    drop_the_rest(pages, 4);
}

/* The pool has a bound of its own, far below the driver's. */
static void lanes_are_bounded(void) {
    enum { COUNT = 128, MOST_LANES = 1024 };
    block pages[COUNT];
    configure(1, PAGES(COUNT));
    pool = open_pool(options_for(CP_VMM));
    const cp_lanes *lanes = &cp_space_of(pool)->lanes;
    for (int i = 0; i < COUNT; i++) pages[i] = take(PAGES(1));
    for (uint64_t random = 0, round = 0; !lanes->removals; round++) {
        uint64_t a = next_random(&random) % COUNT, b = (a + 1 + next_random(&random) % (COUNT - 1)) % COUNT;
        release(pool, pages[a], first), release(pool, pages[b], first);
        drop(take(PAGES(2)));
        pages[a] = take(PAGES(1)), pages[b] = take(PAGES(1));
        CHECK(lanes->count <= MOST_LANES && round < 4 * MOST_LANES);
    }
    CHECK(lanes->count < MOST_LANES && stats().reservations == 1 + lanes->count);
    for (int i = 0; i < COUNT; i++) drop(pages[i]);
}

/* Random sizes make lanes of all shapes, and moves rebuild the chunks under them. */
static void blocks_in_lanes_survive_random_moves(void) {
    enum { SLOTS = 24 };
    block blocks[SLOTS] = {0};
    uint64_t random = 1, in_lanes = 0, gained;
    configure(1, PAGES(1 << 13));
    cp_options options = options_for(CP_VMM);
    options.limit = options.overflow = PAGES(64);
    pool = open_pool(options);
    for (int step = 0; step < steps; step++) {
        snprintf(doing, sizeof doing, "Step %d", step);
        block *slot = &blocks[next_random(&random) % SLOTS];
        uint64_t choice = next_random(&random) % 64, most = next_random(&random) % 4 ? PAGES(10) : CP_MIB;
        cp_status status = CP_OK;
        if (choice == 0) {
            status = cp_pool_compact(pool, UINT64_MAX, &gained);
        } else if (choice == 1) {
            status = cp_pool_restore(pool, NULL, 0);
        } else if (choice == 2) {
            OK(cp_pool_trim(pool, NULL));
        } else if (choice == 3 && slot->record) {
            status = cp_pool_offload(pool, &slot->address, 1);
        } else if (slot->record) {
            drop(*slot);
            *slot = (block){0};
        } else {
            *slot = allocate(pool, first, 1 + next_random(&random) % most);
            status = slot->status;
            in_lanes += slot->record && slot->record->lane;
        }
        CHECK(status == CP_OK || status == CP_NO_MEMORY);
        check_pool(pool);
        if (choice > 3) continue;
        for (int i = 0; i < SLOTS; i++) queue_read(reads, blocks[i], first);
        cusim_drain();
        CHECK(!wrong_reads(reads) && stats().held[0] <= options.limit);
    }
    CHECK(in_lanes && counters_of(pool).copied_bytes && counters_of(pool).overflowed_bytes);
    for (int i = 0; i < SLOTS; i++) drop(blocks[i]);
}

/* Orders of events */

/* However late the marker for a stream's copy comes, the host must not write to the block before that has run. */
static void a_pinned_block_waits_for_a_late_marker(void) {
    cp_options options = options_for(CP_PINNED);
    options.limit = PAGES(2);
    pool = open_pool(options);
    failing = "cuEventRecord";
    intercept(fail_call);
    for (int refusals = 0; refusals < 6; refusals++) {
        block staged = take(PAGES(2));
        queue_read(reads, staged, first);
        failures = refusals;
        release(pool, staged, first);
        staged = take(PAGES(2));
        failures = 0;
        cusim_drain();
        drop(staged);
        cusim_drain();
    }
}

static void *free_on_stream(void *arguments) {
    cp_pool_free(pool, ((void **)arguments)[0], ((void **)arguments)[1], 1);
    return NULL;
}

/* A read that stays queued, and a free that may not ask the driver about its stream. */
static void read_and_free_unasked(block shared, cp_stream_name owner, cp_stream_name reader) {
    pthread_t thread;
    order_after(reader, owner);
    queue_read(reads, shared, reader);
    OK(pthread_create(&thread, NULL, free_on_stream, (void *[]){shared.record, &reader}));
    OK(pthread_join(thread, NULL));
}

static void overwrite_if_reused(cp_stream_name owner) {
    block later = allocate(pool, owner, PAGES(1));
    finish(owner);
    release(pool, later, owner);
}

static void the_end_of_a_stream_says_nothing_of_an_earlier_one_with_its_handle(void) {
    pool = open_pool(options_for(CP_VMM));
    cp_stream_name earlier = new_stream(BORROWED);
    read_and_free_unasked(take(PAGES(1)), first, earlier);
    destroy_stream(earlier);
    cp_stream_name later = new_stream(LASTING);
    CHECK(later.handle == earlier.handle);
    destroy_stream(later);
    overwrite_if_reused(first);
}

static void a_stream_is_not_blocking_because_an_earlier_one_with_its_handle_was(void) {
    pool = open_pool(options_for(CP_VMM));
    CUstream handle;
    OK(cuStreamCreate(&handle, 0));
    cp_stream_name earlier = {.handle = (uintptr_t)handle};
    release(pool, allocate(pool, earlier, 512), earlier);
    destroy_stream(earlier);
    cp_stream_name later = new_stream(BORROWED);
    CHECK(later.handle == earlier.handle);
    read_and_free_unasked(allocate(pool, LEGACY, PAGES(1)), LEGACY, later);
    overwrite_if_reused(LEGACY);
    destroy_stream(later);
}

/* The later stream waits for the earlier one's work. A graph that it captures does not. */
static void a_graph_takes_no_inherited_memory_that_is_still_in_use(void) {
    configure(1, PAGES(4));
    pool = open_pool(options_for(CP_VMM));
    cp_stream_name earlier = new_stream(LASTING);
    block busy = allocate(pool, earlier, PAGES(4));
    finish(earlier);
    queue_read(reads, busy, earlier);
    release(pool, busy, earlier);
    destroy_stream(earlier);
    cp_stream_name later = new_stream(LASTING);
    block kept = allocate(pool, later, PAGES(1));
    OK(kept.status || begin_capture(later, CU_STREAM_CAPTURE_MODE_RELAXED, 0));
    block temporary = allocate(pool, later, PAGES(2));
    OK(temporary.status);
    release(pool, temporary, later);
    CUgraphExec graph = end_capture(later);
    OK(cuGraphLaunch(graph, handle_of(first)) || cuGraphExecDestroy(graph));
    finish(first);
    release(pool, kept, later);
    destroy_stream(later);
}

static void *begin_capture_on(void *stream) {
    use_device(0);
    OK(begin_capture(*(cp_stream_name *)stream, CU_STREAM_CAPTURE_MODE_RELAXED, 0));
    return NULL;
}

/* No wait for a whole device is allowed, so it is easy to forget a stream on another one. */
static void a_shortage_during_a_capture_respects_a_peers_recorded_stream(void) {
    configure(2, PAGES(4));
    pool = open_pool(options_for(CP_VMM));
    cp_stream_name capturing = new_stream(LASTING), asking = new_stream(LASTING);
    block shared = take(PAGES(3));
    finish(first);
    pthread_t thread; /* a capture of this thread's would keep the block for its graph */
    OK(pthread_create(&thread, NULL, begin_capture_on, &capturing));
    OK(pthread_join(thread, NULL));
    use_device(1);
    cp_stream_name peer = new_stream(LASTING);
    queue_read(reads, shared, peer);
    use_device(0);
    OK(cp_pool_record(pool, shared.record, 0, peer, false));
    release(pool, shared, first);
    block later = allocate(pool, asking, PAGES(3));
    finish(asking);
    release(pool, later, asking);
    OK(cuGraphExecDestroy(end_capture(capturing)));
    destroy_stream(capturing), destroy_stream(asking), destroy_stream(peer);
}

/* While one thread has the lock, a free is queued, its graph ends, and the holder looks at the graphs. */
static void scratch_memory_that_is_freed_late_is_not_stranded(void) {
    pool = open_pool(options_for(CP_VMM));
    OK(begin_capture(first, CU_STREAM_CAPTURE_MODE_RELAXED, 0));
    block temporary = take(PAGES(1));
    OK(cp_pool_lock(pool));
    release(pool, temporary, first);
    CUgraph graph;
    OK(cuStreamEndCapture(handle_of(first), &graph));
    cp_announce_capture_end(first.handle, false);
    OK(cuGraphDestroy(graph));
    CHECK(cp_order_collect_graphs(&pool->order));
    cp_pool_unlock(pool);
    OK(cp_pool_trim(pool, NULL));
    CHECK(stats().held[0] == 0);
}

static int observed[CP_FAILED + 1];

static void observe(const cp_event *event) { observed[event->action]++; }

/* The free finds the lock taken by the allocation that then takes the same block again. */
static block freed_meanwhile;

static int free_meanwhile(const char *call) {
    (void)call;
    block freed = freed_meanwhile;
    freed_meanwhile = (block){0};
    release(pool, freed, first);
    return 0;
}

static void the_observer_sees_a_block_that_is_taken_again(void) {
    pool = open_pool(options_for(CP_VMM));
    cp_observer = observe;
    drop(take(1000));
    freed_meanwhile = take(1000);
    uint64_t address = freed_meanwhile.address;
    intercept(free_meanwhile);
    block again = take(1000);
    drop(again);
    CHECK(again.address == address && observed[CP_ALLOCATED] == 3 && observed[CP_FREED] == 3);
}

int main(int count, char **arguments) {
    const test_case cases[] = {
        CASE(memory_returns_after_its_last_alias),
        CASE(a_trim_leaves_the_aliases_of_a_live_block),
        CASE(idle_lanes_make_way_at_the_limit_on_mappings),
        CASE(a_request_fits_when_no_mapping_is_left),
        CASE(lanes_are_bounded),
        CASE(blocks_in_lanes_survive_random_moves),
        CASE(a_pinned_block_waits_for_a_late_marker),
        CASE(the_end_of_a_stream_says_nothing_of_an_earlier_one_with_its_handle),
        CASE(a_stream_is_not_blocking_because_an_earlier_one_with_its_handle_was),
        CASE(a_shortage_during_a_capture_respects_a_peers_recorded_stream),
        CASE(a_graph_takes_no_inherited_memory_that_is_still_in_use),
        CASE(scratch_memory_that_is_freed_late_is_not_stranded),
        CASE(the_observer_sees_a_block_that_is_taken_again),
    };
    CHECK(count == 3);
    steps = atoi(arguments[2]);
    configure(1, PAGES(64));
    use_device(0);
    reads = new_log();
    struct cusim_stats before = stats();
    first = new_stream(LASTING);
    find_case(cases, COUNT(cases), arguments[1]).run();
    check_pool(pool);
    cusim_drain();
    CHECK(!wrong_reads(reads));
    destroy_stream(first);
    close_pool(pool);
    CHECK(cp_markers_clear());
    check_no_leak(before);
    CHECK(!report_violations());
    free_log(reads);
}
