/* One small program for each hazard. It prints what the simulator caught, which with the real core is nothing.
 *
 * Arguments: the program, and the number of the safety step that test_hazards.py has made removable, or 0. */
#include "harness.h"

#define SIZE (4 * CP_PAGE)

int mutation;
static cp_pool *pool;
static read_log *reads;
static cp_stream_name first, second;

/* Everything is written and read by work that stays queued. */
static block take_bytes(cp_stream_name stream, uint64_t size) {
    block taken = allocate(pool, stream, size);
    if (taken.status) printf("refused: %s\n", cp_error());
    queue_read(reads, taken, stream);
    return taken;
}

static block take(cp_stream_name stream) { return take_bytes(stream, SIZE); }

static void drop(block block, cp_stream_name stream) { release(pool, block, stream); }

/* The newer work runs first. If older work shares its memory, a read of one or the other shows that. */
static void overtake(cp_stream_name stream) {
    block newer = take(stream);
    finish(stream);
    cusim_drain();
    queue_read(reads, newer, stream);
}

static void leave_room_for(int blocks) { SET_OPTION(capacity, blocks * SIZE); }

static void use_pinned_pool(void) {
    cp_options options = options_for(CP_PINNED);
    options.limit = SIZE;
    pool = open_pool(options);
}

/* Streams */

static void reuse_by_another_stream(void) {
    drop(take(first), first);
    overtake(second);
}

static void reuse_when_short(void) {
    leave_room_for(1);
    reuse_by_another_stream();
}

static void reuse_when_much_is_idle(void) {
    drop(take_bytes(first, 150 * CP_MIB), first);
    cp_stream_name third = new_stream(LASTING);
    drop(take_bytes(third, 150 * CP_MIB), third);
    overtake(second);
}

static block read_on(cp_stream_name reader) {
    block shared = take(first);
    order_after(reader, first);
    queue_read(reads, shared, reader);
    return shared;
}

static void recorded_stream(void) {
    block shared = read_on(second);
    OK(cp_pool_record(pool, shared.record, 0, second, false));
    drop(shared, first);
    overtake(first);
}

static void recorded_stream_when_short(void) {
    leave_room_for(1);
    recorded_stream();
}

static void freeing_stream(void) {
    drop(read_on(second), second);
    overtake(first);
}

static void unnamed_stream(void) {
    drop(read_on(second), ANY_STREAM);
    overtake(first);
}

/* The second stream has a mark from before its read. */
static void earlier_mark(void) {
    take_bytes(second, 512);
    drop(take_bytes(first, 512), second);
    cusim_drain();
    freeing_stream();
}

static void legacy_stream(void) {
    drop(read_on(LEGACY), LEGACY);
    overtake(first);
}

static void reuse_handle(bool lasting) {
    cp_stream_name earlier = new_stream(lasting);
    drop(take(earlier), earlier);
    destroy_stream(earlier);
    cp_stream_name later = new_stream(lasting);
    CHECK(later.handle == earlier.handle);
    overtake(later);
}

static void handle_of_a_borrowed_stream(void) { reuse_handle(BORROWED); }

static void handle_of_a_lasting_stream(void) { reuse_handle(LASTING); }

static void dead_handle(void) {
    cp_stream_name borrowed = new_stream(BORROWED);
    block shared = read_on(borrowed);
    OK(cp_pool_record(pool, shared.record, 0, borrowed, false));
    destroy_stream(borrowed);
    drop(shared, first);
    overtake(first);
}

static void another_device_is_current(void) {
    block shared = read_on(second);
    use_device(1);
    drop(shared, second);
}

static void pinned_reuse(void) {
    use_pinned_pool();
    drop(take(first), first);
    take(first);
}

/* Releasing */

static void trim_under_unknown_work(void) {
    drop(read_on(second), first);
    OK(cp_pool_trim(pool, NULL));
}

static block write_from_peer(void) {
    block shared = take(first);
    finish(first);
    use_device(1);
    cuMemsetD8Async(shared.address, 0, 1, handle_of(new_stream(LASTING)));
    use_device(0);
    return shared;
}

static void peer_access(void) { write_from_peer(); }

static void trim_under_peer_work(void) {
    drop(write_from_peer(), first);
    OK(cp_pool_trim(pool, NULL));
}

/* Graphs */

static void launch(CUgraphExec graph, cp_stream_name stream) {
    if (!graph) return;
    OK(cuGraphLaunch(graph, handle_of(stream)));
    finish(stream);
}

static CUgraphExec capture_a_temporary(uint64_t size) {
    OK(begin_capture(first, CU_STREAM_CAPTURE_MODE_RELAXED, 0));
    drop(take_bytes(first, size), first);
    return end_capture(first);
}

static void graph_temporary(void) {
    CUgraphExec graph = capture_a_temporary(SIZE);
    block later = take(first);
    cusim_drain();
    launch(graph, first);
    queue_read(reads, later, first);
}

static void trim_under_a_graph(void) {
    CUgraphExec graph = capture_a_temporary(SIZE);
    OK(cp_pool_trim(pool, NULL));
    launch(graph, first);
}

static void graph_on_another_stream(void) {
    block busy = take(first);
    finish(first);
    queue_read(reads, busy, first);
    drop(busy, first);
    launch(capture_a_temporary(SIZE), second);
}

static void graph_input(void) {
    block input = take(second);
    cusim_drain();
    OK(begin_capture(first, CU_STREAM_CAPTURE_MODE_RELAXED, 0));
    queue_read(reads, input, first);
    drop(input, second);
    CUgraphExec graph = end_capture(first);
    overtake(second);
    launch(graph, first);
}

static void miss_during_capture(void) {
    OK(cuStreamBeginCapture_v2(handle_of(first), CU_STREAM_CAPTURE_MODE_GLOBAL)); /* unannounced */
    allocate(pool, first, SIZE);
    end_capture(first);
}

static void trim_during_capture(void) {
    drop(take(first), first);
    OK(cuStreamBeginCapture_v2(handle_of(first), CU_STREAM_CAPTURE_MODE_RELAXED)); /* unannounced */
    cp_pool_trim(pool, NULL);
    end_capture(first);
}

/* Lanes */

/* The device is full, and every other page is free. */
static void chequer(block pages[4]) {
    leave_room_for(1);
    for (int i = 0; i < 4; i++) pages[i] = take_bytes(first, CP_PAGE);
    drop(pages[0], first), drop(pages[2], first);
}

static void alias_of_another_streams_memory(void) {
    block pages[4];
    chequer(pages);
    drop(take_bytes(first, 2 * CP_PAGE), first);
    block newer = take_bytes(second, 2 * CP_PAGE);
    finish(second);
    cusim_drain();
    queue_read(reads, newer, second);
}

/* The limit on mappings makes the pool give up the lanes that have no block, but a graph has addresses in this one. */
static void lane_of_a_graph(void) {
    block pages[4];
    chequer(pages);
    cusim_drain();
    CUgraphExec graph = capture_a_temporary(2 * CP_PAGE);
    drop(pages[1], first), drop(pages[3], first);
    SET_OPTION(max_mappings, stats().mappings);
    take_bytes(first, 2 * CP_PAGE);
    launch(graph, first);
}

/* Moves */

static void offload(block moved) {
    OK(cp_pool_offload(pool, NULL, 0));
    finish(first);
    queue_read(reads, moved, second);
}

static void move_under_work(void) { offload(take(first)); }

static void move_of_a_block_in_a_lane(void) {
    block pages[4];
    chequer(pages);
    offload(take_bytes(first, 2 * CP_PAGE));
}

/* It shares a chunk with a live block. */
static void move_of_a_graphs_temporary(void) {
    drop(take(first), first);
    take_bytes(first, SIZE / 2);
    cusim_drain();
    CUgraphExec graph = capture_a_temporary(SIZE / 2);
    OK(cp_pool_offload(pool, NULL, 0));
    launch(graph, first);
}

int main(int count, char **arguments) {
    const test_case hazards[] = {
        CASE(reuse_by_another_stream),
        CASE(reuse_when_short),
        CASE(reuse_when_much_is_idle),
        CASE(recorded_stream),
        CASE(recorded_stream_when_short),
        CASE(freeing_stream),
        CASE(unnamed_stream),
        CASE(earlier_mark),
        CASE(legacy_stream),
        CASE(handle_of_a_borrowed_stream),
        CASE(handle_of_a_lasting_stream),
        CASE(dead_handle),
        CASE(another_device_is_current),
        CASE(pinned_reuse),
        CASE(trim_under_unknown_work),
        CASE(peer_access),
        CASE(trim_under_peer_work),
        CASE(graph_temporary),
        CASE(trim_under_a_graph),
        CASE(graph_on_another_stream),
        CASE(graph_input),
        CASE(miss_during_capture),
        CASE(trim_during_capture),
        CASE(alias_of_another_streams_memory),
        CASE(lane_of_a_graph),
        CASE(move_under_work),
        CASE(move_of_a_block_in_a_lane),
        CASE(move_of_a_graphs_temporary),
    };
    CHECK(count == 3);
    mutation = atoi(arguments[2]);
    configure(2, 16384 * CP_MIB);
    use_device(0);
    pool = open_pool(options_for(CP_VMM));
    reads = new_log();
    first = new_stream(LASTING), second = new_stream(LASTING);
    find_case(hazards, COUNT(hazards), arguments[1]).run();
    cusim_drain();
    report_violations();
    if (wrong_reads(reads)) puts("corrupted data");
}
