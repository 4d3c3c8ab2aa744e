/* One small program for each hazard. It prints what the simulator caught, which with the real core is nothing. */
#include "harness.h"

#define SIZE (16 * CP_MIB)

static cp_pool *pool;
static read_log *reads;
static cp_stream first, second;
static const cp_stream legacy = {0};

/* Everything is written and read by work that stays queued. */
static block take(cp_stream stream) {
    cp_span *span;
    cp_status status = cp_pool_allocate(pool, SIZE, &stream, 0, CP_FIRST_TRY, &span);
    if (status) printf("refused: %s\n", cp_error());
    block taken = block_of(status ? NULL : span, SIZE);
    fill(taken, stream, pool->device < 0);
    queue_read(reads, taken, stream);
    return taken;
}

static void drop(block block, cp_stream stream) {
    if (block.span) cp_pool_free(pool, block.span, &stream, 1);
}

/* The newer stream runs first. If the older work shares its memory, the last read shows that. */
static void overtake(cp_stream stream) {
    block newer = take(stream);
    OK(cusim_drain_stream(handle_of(stream)));
    cusim_drain();
    queue_read(reads, newer, stream);
}

static void reuse_by_another_stream(void) {
    drop(take(first), first);
    overtake(second);
}

static void reuse_when_short(void) {
    configure(2, SIZE);
    reuse_by_another_stream();
}

static block read_on_second_stream(void) {
    block shared = take(first);
    order_after(second, first);
    queue_read(reads, shared, second);
    return shared;
}

/* The pool never hears of the second stream. */
static void reuse_under_unknown_work(void) {
    drop(read_on_second_stream(), first);
    OK(cusim_drain_stream(handle_of(first)));
    overtake(new_stream(true, CU_STREAM_NON_BLOCKING));
}

static void recorded_stream(void) {
    block shared = read_on_second_stream();
    OK(cp_pool_record(pool, shared.span, 0, &second));
    drop(shared, first);
    overtake(first);
}

static void freeing_stream(void) {
    drop(read_on_second_stream(), second);
    overtake(first);
}

static uintptr_t use_and_destroy_a_stream(void) {
    cp_stream foreign = new_stream(false, CU_STREAM_NON_BLOCKING);
    drop(take(foreign), foreign);
    OK(cuStreamDestroy_v2(handle_of(foreign)));
    return foreign.handle;
}

static void reused_handle(void) {
    uintptr_t old = use_and_destroy_a_stream();
    cp_stream heir = new_stream(false, CU_STREAM_NON_BLOCKING);
    CHECK(heir.handle == old);
    overtake(heir);
}

static void dead_handle(void) {
    cp_stream foreign = new_stream(false, CU_STREAM_NON_BLOCKING);
    block taken = take(foreign);
    OK(cuStreamDestroy_v2(handle_of(foreign)));
    drop(taken, first);
    take(first);
}

static void trim_under_unknown_work(void) {
    drop(read_on_second_stream(), first);
    OK(cp_pool_trim(pool, NULL));
}

static block read_from_peer(void) {
    block shared = take(first);
    OK(cusim_drain_stream(handle_of(first)));
    use_device(1);
    cp_stream peer = new_stream(true, CU_STREAM_NON_BLOCKING);
    cuMemsetD8Async(shared.address, 0, 1, handle_of(peer));
    use_device(0);
    return shared;
}

static void peer_access(void) { read_from_peer(); }

static void trim_under_peer_work(void) {
    drop(read_from_peer(), first);
    OK(cp_pool_trim(pool, NULL));
}

static void launch(CUgraphExec graph) {
    if (!graph) return;
    OK(cuGraphLaunch(graph, handle_of(first)));
    OK(cusim_drain_stream(handle_of(first)));
}

static void graph_temporary(void) {
    begin_capture(first, CU_STREAM_CAPTURE_MODE_RELAXED);
    drop(take(first), first);
    CUgraphExec graph = end_capture(first);
    block later = take(second);
    cusim_drain();
    launch(graph);
    queue_read(reads, later, second);
}

static void graph_input(void) {
    block input = take(legacy);
    cusim_drain();
    begin_capture(first, CU_STREAM_CAPTURE_MODE_RELAXED);
    queue_read(reads, input, first);
    drop(input, legacy);
    CUgraphExec graph = end_capture(first);
    overtake(legacy);
    launch(graph);
}

static void pinned_reuse(void) {
    drop(take(first), first);
    take(first);
}

static void miss_during_capture(void) {
    drop(take(first), first);
    OK(cuStreamBeginCapture_v2(handle_of(first), CU_STREAM_CAPTURE_MODE_GLOBAL)); /* unannounced */
    take(second);
    launch(end_capture(first));
}

static void trim_during_capture(void) {
    drop(take(second), second);
    begin_capture(first, CU_STREAM_CAPTURE_MODE_RELAXED);
    cp_pool_trim(pool, NULL);
    launch(end_capture(first));
}

static void another_device_is_current(void) {
    cp_stream foreign = new_stream(false, CU_STREAM_NON_BLOCKING);
    drop(take(foreign), foreign);
    block taken = take(foreign);
    use_device(1);
    drop(taken, foreign);
}

int main(int count, char **arguments) {
    static const struct {
        const char *name;
        void (*run)(void);
    } hazards[] = {
#define X(name) {#name, name}
        X(reuse_by_another_stream),
        X(reuse_when_short),
        X(reuse_under_unknown_work),
        X(recorded_stream),
        X(freeing_stream),
        X(reused_handle),
        X(dead_handle),
        X(trim_under_unknown_work),
        X(peer_access),
        X(trim_under_peer_work),
        X(graph_temporary),
        X(graph_input),
        X(pinned_reuse),
        X(miss_during_capture),
        X(trim_during_capture),
        X(another_device_is_current),
    };
    size_t chosen = 0;
    CHECK(count == 2);
    while (strcmp(hazards[chosen].name, arguments[1])) CHECK(++chosen < COUNT(hazards));
    configure(2, 1024 * CP_MIB);
    use_device(0);
    void (*run)(void) = hazards[chosen].run;
    bool pinned = run == pinned_reuse || run == dead_handle || run == another_device_is_current;
    cp_options options = options_for(pinned ? CP_PINNED : CP_VMM);
    OK(cp_pool_open(&options, 0, &pool));
    reads = new_log();
    first = new_stream(true, CU_STREAM_NON_BLOCKING);
    second = new_stream(true, CU_STREAM_NON_BLOCKING);
    hazards[chosen].run();
    cusim_drain();
    report_violations();
    if (wrong_reads(reads)) printf("corrupted data\n");
}
