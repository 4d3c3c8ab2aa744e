/* Runs one scenario again and again, with each driver call or host allocation of the core failing in turn.
 * Prints how many runs there were, and the names of the driver calls that were made to fail. */
#include "harness.h"

#define CAPACITY (48 * CP_MIB)
enum { ANY = -1, HOST = -2, MOST_CALLS = 256 };

static struct {
    int call; /* the simulator's number for it, ANY or HOST */
    uint64_t left;
    bool forever, fired, fired_in_capture;
} fault;

static cp_backend backend;
static cp_registry *registry;
static cp_pool *pool;
static read_log *reads;
static uint64_t live_bytes, count_on_entry, host_allocations, made_by_core[MOST_CALLS];
static bool tallying, capturing, relocating;
static int calls;

/* The core's only source of host memory. */
void *__real_aligned_alloc(size_t alignment, size_t size);
void *__wrap_aligned_alloc(size_t alignment, size_t size) {
    uint64_t nth = ++host_allocations - count_on_entry;
    bool due = fault.call == HOST && fault.left && (fault.forever ? nth >= fault.left : nth == fault.left);
    return due ? NULL : __real_aligned_alloc(alignment, size);
}

static uint64_t count_calls(void) {
    if (fault.call == HOST) return host_allocations;
    uint64_t count = fault.call == ANY ? 0 : cusim_call_count(fault.call);
    for (int call = 0; fault.call == ANY && call < calls; call++) count += cusim_call_count(call);
    return count;
}

/* Only the core's own calls fail. It is entered with another device current, so that it has to switch. */
static void enter_core(void) {
    if (backend != CP_PINNED) use_device(1);
    /* With no spare records, every place that may need one has to allocate. */
    while (fault.call == HOST && pool && pool->heap.spares) cp_heap_new_record(&pool->heap);
    for (int call = 0; tallying && call < calls; call++) made_by_core[call] -= cusim_call_count(call);
    cp_fail(CP_OK, "%s", "");
    count_on_entry = count_calls();
    if (fault.call != HOST) OK(cusim_fail(cusim_call_name(fault.call), fault.left, fault.forever, 0));
}

static void check_thread_was_restored(bool excused) {
    CUdevice device;
    CUcontext context;
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
    OK(cuThreadExchangeStreamCaptureMode(&mode));
    OK(cuCtxGetDevice(&device));
    CHECK(excused || (mode == CU_STREAM_CAPTURE_MODE_GLOBAL && device == (backend != CP_PINNED)));
    while (!cuCtxGetCurrent(&context) && context) OK(cuCtxPopCurrent_v2(&context));
    use_device(0);
}

static cp_status leave_core(cp_status status) {
    uint64_t made = count_calls() - count_on_entry;
    bool fired = fault.left && made >= fault.left, first = fired && !fault.fired;
    if (fault.call != HOST) OK(cusim_fail(cusim_call_name(fault.call), 0, false, 0));
    for (int call = 0; tallying && call < calls; call++) made_by_core[call] += cusim_call_count(call);
    if (fault.left) fault.left = fired ? fault.forever : fault.left - made;
    fault.fired |= fired;
    fault.fired_in_capture |= fired && capturing;
    CHECK(!status || (status != CP_CAPTURING && *cp_error()));
    CHECK(!status || fault.fired);
    check_thread_was_restored(fired && fault.forever);
    if (first && pool) check_pool(pool);
    return status;
}

#define CORE(call) (enter_core(), leave_core(call))

static block take(cp_stream stream, uint64_t size) {
    cp_span *span = NULL;
    if (CORE(cp_registry_pool(registry, 0, &pool))) return (block){0};
    enter_core();
    span = cp_pool_try_allocate(pool, size, stream.handle, 0);
    cp_status status = span ? CP_OK : cp_pool_allocate(pool, size, &stream, 0, CP_LAST_TRY, &span);
    /* While a capture is open, memory cannot be released to make a larger piece. */
    leave_core(capturing && status == CP_NO_MEMORY ? CP_OK : status);
    block taken = block_of(status ? NULL : span, size);
    if (!status) live_bytes += span->size;
    fill(taken, stream, backend == CP_PINNED);
    queue_read(reads, taken, stream);
    return taken;
}

static void drop(block block, cp_stream stream) {
    if (!block.span) return;
    queue_read(reads, block, stream);
    live_bytes -= block.span->size;
    enter_core();
    if (!cp_pool_try_free(pool, block.span, stream.handle)) cp_pool_free(pool, block.span, &stream, 1);
    leave_core(CP_OK);
    CHECK(pool->counters.live_bytes == live_bytes);
}

static void share(block block, cp_stream owner, cp_stream reader) {
    if (!block.span || CORE(cp_pool_record(pool, block.span, 0, &reader))) return;
    order_after(reader, owner);
    queue_read(reads, block, reader);
}

static void trim(const uintptr_t *stream) {
    if (pool) CORE(cp_pool_trim(pool, stream));
}

static CUgraphExec capture(cp_stream stream, block input, block *output) {
    if (pool) CORE((cp_pool_poll(pool), CP_OK));
    if (CORE(cp_capture_begin(stream.handle, 0))) {
        drop(input, stream);
        return NULL;
    }
    OK(cuStreamBeginCapture_v2(handle_of(stream), CU_STREAM_CAPTURE_MODE_GLOBAL));
    capturing = true;
    drop(take(stream, 4000), stream);
    drop(input, stream);
    *output = take(stream, 20 * CP_MIB); /* only a busy stream has this much */
    trim(NULL);
    capturing = false;
    CUgraphExec graph = end_capture(stream);
    CHECK(graph);
    return graph;
}

static void scenario(cp_stream first, cp_stream second, cp_stream foreign) {
    cp_stream legacy = {0}, per_thread = {.handle = CU_STREAM_PER_THREAD_HANDLE}, any_stream = {.any_stream = true};
    int version, devices;
    cp_survey survey;
    CORE(cp_driver_describe(&version, &devices));
    block kept = take(legacy, 1000), shared = take(first, 8 * CP_MIB), fenced = take(foreign, 8 * CP_MIB);
    share(shared, first, second);
    drop(shared, first);
    drop(take(per_thread, 3000), per_thread);
    OK(cusim_drain_stream(handle_of(second)));
    drop(take(second, 16 * CP_MIB), second); /* a chunk moves past the fence */
    drop(fenced, foreign);
    drop(take(first, 40 * CP_MIB), first); /* short of memory */
    if (pool) CORE(cp_pool_survey(pool, &survey));
    trim(NULL);

    block input = take(second, 2000), output = {0};
    drop(take(first, 30 * CP_MIB), first);
    CUgraphExec graph = capture(second, input, &output);
    drop(take(any_stream, 2000), any_stream);
    trim(&first.handle);
    block later = take(first, 2000);
    OK(cusim_drain_stream(handle_of(first)));
    if (graph) OK(cuGraphLaunch(graph, handle_of(second)));
    if (graph) OK(cuGraphExecDestroy(graph));
    drop(output, second);
    OK(cusim_drain_stream(handle_of(second)));
    drop(later, first);
    drop(kept, legacy);
}

static void read_all(const block *blocks, int count, cp_stream stream) {
    cusim_drain();
    for (int i = 0; i < count; i++) queue_read(reads, blocks[i], stream);
}

/* Whatever fails, every live byte is read back after each step. */
static void relocation_scenario(cp_stream first, cp_stream second) {
    block blocks[4];
    uint64_t gained;
    for (int i = 0; i < 2; i++) blocks[i] = take(first, 8 * CP_MIB);
    for (int i = 0; i < 2; i++) drop(blocks[i], first);
    for (int i = 0; i < 3; i++) blocks[i] = take(first, i == 1 ? 6 * CP_MIB : 2 * CP_MIB);
    drop(blocks[1], first);
    blocks[1] = take(second, 4000);
    if (!pool) return;
    CORE(cp_pool_compact(pool, 1, &gained));
    read_all(blocks, 3, second);
    cp_pool_set_limit(pool, pool->backing.held); /* so the rest goes by way of the host */
    CORE(cp_pool_compact(pool, UINT64_MAX, &gained));
    CHECK(fault.fired || (gained && pool->space.copied_bytes && !pool->backing.host_held));
    read_all(blocks, 3, first);
    blocks[3] = take(first, 8 * CP_MIB);
    CHECK(fault.fired || (pool->backing.host_held && pool->backing.host_held < 8 * CP_MIB));
    cp_pool_set_limit(pool, 0);
    if (blocks[0].span) CORE(cp_pool_offload(pool, &blocks[0].address, 1));
    read_all(blocks, 4, first);
    CORE(cp_pool_restore(pool, NULL, 0));
    CHECK(fault.fired || !pool->backing.host_held);
    read_all(blocks, 4, first);
    cusim_drain();
    for (int i = 0; i < 4; i++) drop(blocks[i], first);
    cp_pool_set_limit(pool, 0);
}

/* A block that was freed into a graph which the driver would not let the pool watch is never reused, by design. */
static void forgive_unwatched_blocks(void) {
    cp_span *span = pool ? pool->order.captured : NULL;
    if (span) pool->order.captured = NULL;
    for (cp_span *next; span; span = next) {
        CHECK(!span->forever || (fault.forever && fault.fired_in_capture));
        next = span->next_pending;
        span->forever = false;
        if (span->any_stream) pool->order.any_stream_bytes -= span->size;
        pool->order.tick++;
        cp_order_hold(&pool->order, span);
    }
}

static bool close_registry(void) {
    enter_core();
    bool closed = cp_registry_close(registry);
    if (pool && !pool->legacy) pool = NULL; /* too far gone to validate */
    leave_core(CP_OK);
    return closed;
}

static void run(int call, uint64_t nth, bool forever) {
    const char *name = call == HOST ? "host allocation" : call == ANY ? "call" : cusim_call_name(call);
    snprintf(doing, sizeof doing, "Failing %s %llu %s", name, (unsigned long long)nth, forever ? "for good" : "once");
    memset(&fault, 0, sizeof fault);
    struct cusim_stats before, after;
    cusim_get_stats(&before);
    cp_options options = options_for(backend);
    if (backend == CP_MANAGED || backend == CP_PINNED) options.limit = CAPACITY;
    if (relocating) options.overflow = CAPACITY;
    CHECK((registry = cp_registry_new(&options)));
    pool = NULL;
    fault.call = call;
    fault.left = nth;
    fault.forever = forever;
    cp_stream streams[] = {new_stream(true, 1), new_stream(true, 1), new_stream(false, 1)};
    if (relocating)
        relocation_scenario(streams[0], streams[1]);
    else
        scenario(streams[0], streams[1], streams[2]);
    cusim_drain();
    CHECK(!wrong_reads(reads));
    forgive_unwatched_blocks();

    bool fired = fault.fired;
    if (fired) { /* the pool works afterwards */
        fault.left = fault.fired = false;
        drop(take(streams[0], CAPACITY), streams[0]);
        check_pool(pool);
    }
    if (!close_registry()) {
        CHECK(fault.fired);
        fault.left = 0;
        CHECK(close_registry());
    }
    CHECK(fired || fault.fired || !nth);
    cp_registry_destroy(registry);
    for (size_t i = 0; i < COUNT(streams); i++) OK(cuStreamDestroy_v2(handle_of(streams[i])));
    cusim_drain();
    CHECK(!wrong_reads(reads));
    CHECK(!report_violations());
    cusim_get_stats(&after);
    CHECK(after.held[0] == before.held[0] && after.pinned == before.pinned && after.reserved == before.reserved);
    CHECK(after.host == before.host);
    CHECK(after.events == before.events && after.handles == before.handles && after.mappings == before.mappings);
    CHECK(after.user_objects == before.user_objects || (call == ANY && forever));
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    relocating = !strcmp(arguments[1], "relocation");
    backend = relocating ? CP_VMM : (cp_backend)atoi(arguments[1]);
    while (cusim_call_name(calls)) CHECK(++calls < MOST_CALLS);
    configure(2, relocating ? 16384 * CP_MIB : CAPACITY); /* a small device has one-page chunks */
    use_device(0);
    reads = new_log();
    run(ANY, 0, false); /* the first run alone retains contexts */
    tallying = true;
    run(ANY, 0, false);
    tallying = false;
    uint64_t total = 0, runs = 0;
    for (int call = 0; call < calls; call++) {
        if (made_by_core[call]) printf("%s\n", cusim_call_name(call));
        for (uint64_t nth = 1; nth <= made_by_core[call]; nth++, runs += 3) {
            run(call, nth, false);
            /* Once the old mapping is undone, nothing helps against a driver that never maps again. */
            const char *name = cusim_call_name(call);
            bool maps = !strcmp(name, "cuMemMap") || !strcmp(name, "cuMemSetAccess");
            if (!relocating || !maps) run(call, nth, true);
            if (!relocating) run(ANY, ++total, true);
        }
    }
    total = host_allocations + 1; /* the registry's own is made outside the scenario */
    run(HOST, 0, false);
    total = host_allocations - total;
    for (uint64_t nth = 1; nth <= total; nth++, runs += 2) {
        run(HOST, nth, false);
        run(HOST, nth, true);
    }
    printf("%llu runs, %llu host allocations\n", (unsigned long long)runs, (unsigned long long)total);
    free_log(reads);
}
