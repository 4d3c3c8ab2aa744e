/* Runs a scenario again and again, with each driver call and host allocation of the core failing in turn.
 *
 * Arguments: the scenario, the backend, and a stride. Of the calls that only switch or identify the context, which are
 * most, one in each stride is tried. So is one call in each stride as the first of a driver that refuses all.
 * It prints the name of each call that it has made to fail. */
#include "harness.h"

#define PAGES(count) ((count) * CP_PAGE)
#define SMALL_DEVICE PAGES(8)       /* its chunks have one page each */
#define LARGE_DEVICE PAGES(1 << 13) /* and these up to eight */
enum { MOST_CALLS = 4096, UNKNOWN_ERROR = 999 };

typedef enum { ONCE, FOR_GOOD, SHORT_FOR_GOOD, ALL_FOR_GOOD } fault_kind;

static struct {
    size_t nth; /* from 1; 0 for none */
    fault_kind kind;
    const char *call; /* NULL until it has fired */
    bool lifted;      /* the driver works for now */
} fault;

static const char *census[MOST_CALLS];
static size_t calls;
static cp_backend backend;
static cp_registry *registry;
static cp_pool *pool;
static read_log *reads;
static cp_stream_name first, second, borrowed;
static uint64_t live_bytes;
static bool rehearsing, saw_unmapped;

/* Failing */

static bool is_one_of(const char *call, const char *names) {
    const char *found = strstr(names, call);
    return found && found[strlen(call)] == ' ';
}

static bool keeps_failing(const char *call) {
    if (!fault.call || fault.kind == ONCE) return false;
    return call == fault.call || (fault.kind == ALL_FOR_GOOD && call != HOST_ALLOCATION);
}

static int decide(const char *call) {
    if (fault.lifted) return 0;
    CHECK(calls < MOST_CALLS); /* so an endless loop is no hang */
    if (!fault.nth) census[calls] = call;
    if (++calls == fault.nth) fault.call = call;
    if (calls != fault.nth && !keeps_failing(call)) return 0;
    return fault.kind == SHORT_FOR_GOOD ? CU_OUT_OF_MEMORY : UNKNOWN_ERROR;
}

/* Whether the fault can keep the core from undoing what that call undoes. */
static bool excuses(const char *call) {
    return fault.call && fault.kind != ONCE && (fault.kind == ALL_FOR_GOOD || !strcmp(fault.call, call));
}

static void before_call(void) {
    cp_fail(CP_OK, "%s", "");
    /* With no spare records, every step that may need one has to allocate. */
    cp_heap *heap = pool ? &cp_space_of(pool)->heap : NULL;
    while (heap && heap->spares) cp_heap_new_record(heap);
}

static void check_thread_was_restored(void) {
    CUdevice device;
    CUcontext context;
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
    OK(cuThreadExchangeStreamCaptureMode(&mode));
    CHECK(mode == CU_STREAM_CAPTURE_MODE_GLOBAL || excuses("cuThreadExchangeStreamCaptureMode"));
    OK(cuCtxGetDevice(&device));
    CHECK(device == 0 || (fault.call && fault.kind == ALL_FOR_GOOD));
    if (!excuses("cuCtxPopCurrent")) return;
    while (!cuCtxGetCurrent(&context) && context) OK(cuCtxPopCurrent_v2(&context));
    use_device(0);
}

static cp_status after_call(cp_status status) {
    CHECK(!status || fault.call);
    CHECK(!status || *cp_error());
    check_thread_was_restored();
    if (!pool || !(fault.call || rehearsing)) return status;
    check_pool(pool);
    CHECK(counters_of(pool).live_bytes == live_bytes);
    return status;
}

#define CORE(call) (before_call(), after_call(call))

/* The steps of a program that carries on past any error */

static bool start(uint64_t capacity, uint64_t overflow) {
    SET_OPTION(capacity, capacity);
    cp_options options = options_for(backend);
    options.overflow = overflow;
    if (backend == CP_MANAGED || backend == CP_PINNED) options.limit = capacity;
    cp_registry_configure(registry, &options);
    return CORE(cp_registry_pool(registry, 0, &pool)) == CP_OK;
}

static block take(cp_stream_name stream, uint64_t size) {
    before_call();
    block taken = allocate(pool, stream, size);
    live_bytes += cp_round_up(taken.size, CP_ALIGNMENT);
    after_call(taken.status);
    queue_read(reads, taken, stream);
    return taken;
}

static void drop(block block, cp_stream_name stream) {
    queue_read(reads, block, stream);
    live_bytes -= cp_round_up(block.size, CP_ALIGNMENT);
    CORE((release(pool, block, stream), CP_OK));
}

static void use(cp_stream_name stream, uint64_t size) { drop(take(stream, size), stream); }

static void share(block block, cp_stream_name owner, cp_stream_name reader) {
    if (!block.record || CORE(cp_pool_record(pool, block.record, 0, reader, false))) return;
    order_after(reader, owner);
    queue_read(reads, block, reader);
}

static void trim(const uintptr_t *stream) { CORE(cp_pool_trim(pool, stream)); }

/* Scenarios */

static void streams(void) {
    int version, devices;
    cp_survey survey;
    CORE(cp_driver_describe(&version, &devices));
    if (!start(SMALL_DEVICE, 0)) return;
    block kept = take(LEGACY, 1000), shared = take(first, PAGES(2));
    share(shared, first, second);
    share(shared, first, borrowed);
    drop(shared, first);
    use(borrowed, PAGES(1));
    use(PER_THREAD, 3000);
    shared = take(first, PAGES(3));
    order_after(second, first);
    drop(shared, second);
    use(first, PAGES(4)); /* it must follow the other streams */
    finish(first);
    use(second, PAGES(7)); /* and this one must wait for the device */
    use(ANY_STREAM, 2000);
    CORE(cp_pool_survey(pool, &survey));
    trim(&second.handle);
    drop(kept, LEGACY);
}

static void graphs(void) {
    if (!start(SMALL_DEVICE, 0)) return;
    block input = take(second, 2000);
    use(first, PAGES(6));
    if (backend == CP_PINNED) finish(first);
    if (CORE(begin_capture(second, CU_STREAM_CAPTURE_MODE_GLOBAL, 0))) {
        drop(input, second);
        return;
    }
    use(second, 4000);
    drop(input, second);
    block output = take(second, PAGES(2)); /* only a busy stream has this much */
    trim(NULL);
    CUgraphExec graph = end_capture(second);
    CHECK(graph);
    after_call(CP_OK);
    block later[] = {take(second, 2000), take(first, 4000)};
    finish(first);
    OK(cuGraphLaunch(graph, handle_of(second)));
    OK(cuGraphExecDestroy(graph));
    drop(output, second);
    finish(second);
    drop(later[0], second);
    drop(later[1], first);
}

/* Memory that changes stream while there is room: to a new stream with the same handle, and when much lies idle. */
static void idle_memory(void) {
    if (!start(LARGE_DEVICE, 0)) return;
    cp_stream_name passing = new_stream(LASTING);
    block shared = take(passing, PAGES(1));
    share(shared, passing, second);
    use(passing, PAGES(1));
    drop(shared, passing);
    cusim_drain();
    destroy_stream(passing);
    passing = new_stream(LASTING);
    use(passing, PAGES(2));
    CHECK(fault.call || counters_of(pool).held_bytes == PAGES(2));
    use(first, PAGES(128));
    cusim_drain();
    use(second, PAGES(4));
    CHECK(fault.call || counters_of(pool).held_bytes == PAGES(130));
    destroy_stream(passing);
}

static void lanes(void) {
    if (!start(SMALL_DEVICE, 0)) return;
    block pages[8];
    for (int i = 0; i < 8; i++) pages[i] = take(first, PAGES(1));
    for (int i = 0; i < 8; i += 2) drop(pages[i], first);
    for (int count = 2; count <= 3; count++) { /* the second continues the lane */
        block across = take(first, PAGES(count));
        CHECK(fault.call || (across.record->lane && cp_space_of(pool)->lanes.count == 1));
        drop(across, first);
    }
    pages[0] = take(first, PAGES(1));
    SET_OPTION(max_mappings, 8 + 3); /* the old lane must go */
    block across = take(first, PAGES(3));
    SET_OPTION(max_mappings, 0);
    trim(NULL);
    drop(across, first);
    drop(pages[0], first);
    for (int i = 1; i < 8; i += 2) drop(pages[i], first);
}

/* Whatever has failed, every live byte can be read again, at the latest when the driver has relented. */
static void check_move(cp_status status, block moved) {
    if (counters_of(pool).needs_repair) {
        CHECK(status == CP_UNMAPPED && fault.kind != ONCE);
        CHECK(take(first, 1000).status);
        saw_unmapped = fault.lifted = true;
        CHECK(!counters_of(pool).needs_repair);
        fault.lifted = false;
    }
    cusim_drain();
    queue_read(reads, moved, first);
    cusim_drain();
    CHECK(!wrong_reads(reads));
}

/* Two chunks of two pages, with one block in a lane across a page of each. Other scenarios test these steps. */
static block scatter(void) {
    fault.lifted = true;
    CHECK(start(LARGE_DEVICE, 0));
    block left = take(first, PAGES(2)), between = take(first, PAGES(1)), right = take(first, PAGES(2));
    OK(cp_host_chunks_test(&pool->placer.host, cp_space_of(pool), false));
    drop(left, first), drop(right, first);
    block pages[4];
    for (int i = 0; i < 4; i++) pages[i] = take(first, PAGES(1));
    drop(pages[1], first), drop(pages[2], first);
    block across = take(first, PAGES(2));
    CHECK(across.record->lane);
    drop(pages[0], first), drop(between, first), drop(pages[3], first);
    OK(cp_pool_trim(pool, NULL));
    fault.lifted = false;
    return across;
}

static void compaction(void) {
    block across = scatter();
    uint64_t gained;
    check_move(CORE(cp_pool_compact(pool, 1, &gained)), across);
    CHECK(fault.call || gained == PAGES(1));
    cp_pool_set_limit(pool, counters_of(pool).held_bytes); /* so the rest goes by way of the host */
    check_move(CORE(cp_pool_compact(pool, UINT64_MAX, &gained)), across);
    CHECK(fault.call || (gained == PAGES(1) && !counters_of(pool).host_bytes));
    cp_pool_set_limit(pool, 0);
    drop(across, first);
}

static void offloading(void) {
    block across = scatter();
    check_move(CORE(cp_pool_offload(pool, &across.address, 1)), across);
    CHECK(fault.call || (counters_of(pool).host_bytes == PAGES(2) && !counters_of(pool).held_bytes));
    check_move(CORE(cp_pool_restore(pool, NULL, 0)), across);
    CHECK(fault.call || (!counters_of(pool).host_bytes && counters_of(pool).held_bytes == PAGES(2)));
    drop(across, first);
}

/* With no page to spare, host memory is tested beside a chunk that has data. */
static void offloading_when_full(void) {
    if (!start(PAGES(1), 0)) return;
    block whole = take(first, PAGES(1));
    check_move(CORE(cp_pool_offload(pool, NULL, 0)), whole);
    CHECK(fault.call || !counters_of(pool).held_bytes);
    drop(whole, first);
}

static void overflow(void) {
    if (!start(PAGES(4), PAGES(4))) return;
    block blocks[] = {take(first, PAGES(2)), take(first, PAGES(3)), take(first, PAGES(1))};
    CHECK(fault.call || (blocks[1].record->lane && counters_of(pool).host_bytes == PAGES(3)));
    for (int i = 0; i < 3; i++) drop(blocks[i], first);
}

/* Running */

/* What is in a graph whose end the driver would not let the pool see is never reused, by design. */
static void forgive(cp_graph *graph) {
    if (!graph || !graph->living) return;
    CHECK(excuses("cuGraphRetainUserObject") || excuses("cuUserObjectCreate") || excuses("cuStreamGetCaptureInfo") ||
          excuses("cuThreadExchangeStreamCaptureMode") || excuses("cuCtxGetCurrent"));
    graph->living = 0;
    cp_graph_deaths++;
}

static void forgive_unwatched_graphs(void) {
    CP_FOR_EACH_OWNER (owner, &pool->order.owners) forgive(owner->graph);
    for (cp_block *block = pool->order.captured; block; block = block->next) {
        CHECK(!block->is_lost || excuses(HOST_ALLOCATION));
        cp_graph_deaths += block->is_lost;
        block->is_lost = false;
        for (cp_use *use = block->uses; use; use = use->next) forgive(use->graph);
    }
}

/* Some waits make an allocation of one byte. If the driver refuses to free it, the core gives it up. */
static uint64_t probes[MOST_CALLS];
static size_t probe_count;
static int (*inner_allocate)(uint64_t *, size_t), (*inner_free)(uint64_t);

static int note_probe(uint64_t *address, size_t size) {
    int result = inner_allocate(address, size);
    if (!result && size == 1) probes[probe_count++] = *address;
    return result;
}

static int forget_probe(uint64_t address) {
    int result = inner_free(address);
    if (!result && probe_count && probes[probe_count - 1] == address) probe_count--;
    return result;
}

static void forgive_refused_probes(void) {
    for (; probe_count; probe_count--) {
        CHECK(fault.call && (!strcmp(fault.call, "cuMemFree") || fault.kind == ALL_FOR_GOOD));
        OK(cuMemFree_v2(probes[probe_count - 1]));
    }
}

static void check_all_memory_can_be_had(void) {
    struct cusim_options options;
    cusim_get_options(&options);
    fault.lifted = true;
    block all = allocate(pool, first, CP_MIN(options.capacity, SMALL_DEVICE));
    OK(all.status);
    release(pool, all, first);
    check_pool(pool);
}

static void run(test_case scenario, size_t nth, fault_kind kind) {
    static const char *const kinds[] = {"once", "for good", "for good, as out of memory", "and all later calls"};
    snprintf(doing, sizeof doing, "Failing call %zu, %s, %s", nth, nth ? census[nth - 1] : "none", kinds[kind]);
    struct cusim_stats before = stats();
    cp_options options = options_for(backend);
    CHECK((registry = cp_registry_new(&options)));
    first = new_stream(LASTING), second = new_stream(LASTING), borrowed = new_stream(BORROWED);
    pool = NULL;
    calls = 0;
    fault = (typeof(fault)){.nth = nth, .kind = kind};

    scenario.run();
    cusim_drain();
    CHECK(!wrong_reads(reads));
    forgive_refused_probes();
    if (pool) forgive_unwatched_graphs();
    if (pool && fault.call) check_all_memory_can_be_had();
    destroy_stream(first), destroy_stream(second), destroy_stream(borrowed);
    bool closed = cp_registry_close(registry);
    check_thread_was_restored();
    CHECK(closed || (fault.call && !fault.lifted));
    fault.lifted = true;
    CHECK(closed || cp_registry_close(registry));
    cp_registry_destroy(registry);
    CHECK(cp_markers_clear());

    CHECK(!nth || fault.call == census[nth - 1]);
    cusim_drain();
    CHECK(!report_violations());
    /* These two are given up after a second try. */
    if (excuses("cuStreamDestroy")) before.streams = stats().streams;
    if (excuses("cuUserObjectRelease")) before.user_objects = stats().user_objects;
    check_no_leak(before);
}

int main(int count, char **arguments) {
    const test_case scenarios[] = {CASE(streams),    CASE(graphs),     CASE(idle_memory),          CASE(lanes),
                                   CASE(compaction), CASE(offloading), CASE(offloading_when_full), CASE(overflow)};
    const char *routine = "cuCtxGetCurrent cuCtxGetId cuCtxPushCurrent cuCtxPopCurrent cuDevicePrimaryCtxGetState "
                          "cuThreadExchangeStreamCaptureMode cuStreamIsCapturing ";
    const char *can_run_out = "cuMemAlloc cuMemAllocManaged cuMemHostAlloc cuMemAddressReserve cuMemCreate cuMemMap "
                              "cuMemSetAccess ";
    CHECK(count == 4);
    test_case scenario = find_case(scenarios, COUNT(scenarios), arguments[1]);
    backend = (cp_backend)atoi(arguments[2]);
    size_t stride = (size_t)atoi(arguments[3]);
    configure(2, SMALL_DEVICE);
    use_device(1); /* so that every wait has to switch contexts */
    use_device(0);
    reads = new_log();
    fault.lifted = true;
    intercept(decide);
    inner_allocate = cp_cu.MemAlloc, cp_cu.MemAlloc = note_probe;
    inner_free = cp_cu.MemFree, cp_cu.MemFree = forget_probe;
    rehearsing = true; /* the first run alone retains contexts, and checks the steps that come before a fault */
    run(scenario, 0, ONCE);
    rehearsing = false;
    run(scenario, 0, ONCE);
    size_t total = calls, routine_calls = 0, tried = 0;
    for (size_t nth = 1; nth <= total; nth++) {
        const char *call = census[nth - 1];
        if (is_one_of(call, routine) && routine_calls++ % stride) continue;
        run(scenario, nth, ONCE);
        run(scenario, nth, FOR_GOOD);
        if (is_one_of(call, can_run_out)) run(scenario, nth, SHORT_FOR_GOOD);
        if (call != HOST_ALLOCATION && tried++ % stride == 0) run(scenario, nth, ALL_FOR_GOOD);
        puts(call);
    }
    if (saw_unmapped) puts("repaired");
    free_log(reads);
}
