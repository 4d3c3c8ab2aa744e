#include "harness.h"

#include "platform/system.h"

#include <unistd.h>

char doing[160];

void give_up(const char *file, int line, const char *what) {
    report_violations();
    printf("%s:%d: %s does not hold. %s (last error: %s)\n", file, line, what, doing, cp_error());
    fflush(stdout);
    _exit(2);
}

uint64_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return *state >> 33;
}

test_case find_case(const test_case *cases, size_t count, const char *name) {
    size_t found = 0;
    while (strcmp(cases[found].name, name)) CHECK(++found < count);
    return cases[found];
}

/* The simulator */

void configure(int devices, uint64_t capacity) {
    cp_set_system_root("/dev/null"); /* nothing is under it, so the machine's free memory has no say */
    OK(cusim_configure(
        &(struct cusim_options){.capacity = capacity, .devices = devices, .peers = 1, .vmm = 1, .data = 1}));
}

void use_device(int device) {
    CUcontext context;
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxRetain(&context, device));
    OK(cuCtxSetCurrent(context));
}

struct cusim_stats stats(void) {
    struct cusim_stats now;
    cusim_get_stats(&now);
    return now;
}

int report_violations(void) {
    int count = 0;
    for (char message[256]; cusim_take_violation(message, sizeof message); count++) printf("violation: %s\n", message);
    return count;
}

void check_no_leak(struct cusim_stats before) {
    struct cusim_stats now = stats();
    CHECK(now.held[0] == before.held[0] && now.pinned == before.pinned && now.host == before.host);
    CHECK(now.reserved == before.reserved && now.handles == before.handles && now.mappings == before.mappings);
    CHECK(now.events == before.events);
    CHECK(now.streams == before.streams);
    CHECK(now.user_objects == before.user_objects);
}

/* Interception */

const char HOST_ALLOCATION[] = "host allocation";
static int (*interceptor)(const char *call);
static cp_driver_table real;

/* Every parameter is an integer or a pointer, and there are at most six, so they pass through in their registers. */
typedef int any_call(uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t);
#define X(name, suffix, parameters)                                                                                    \
    static int intercept_##name(uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d, uintptr_t e, uintptr_t f) {        \
        int error = interceptor("cu" #name);                                                                           \
        return error ? error : ((any_call *)(void *)real.name)(a, b, c, d, e, f);                                      \
    }
CP_DRIVER_CALLS(X)
#undef X

void intercept(int (*before)(const char *call)) {
    CHECK(!interceptor);
    OK(cp_driver_find());
    interceptor = before;
    real = cp_cu;
#define X(name, suffix, parameters) cp_cu.name = (void *)intercept_##name;
    CP_DRIVER_CALLS(X)
#undef X
}

/* The core's only source of host memory. The linker sends its calls here. */
void *__real_aligned_alloc(size_t alignment, size_t size);
void *__wrap_aligned_alloc(size_t alignment, size_t size) {
    return interceptor && interceptor(HOST_ALLOCATION) ? NULL : __real_aligned_alloc(alignment, size);
}

/* Streams */

cp_stream_name new_stream(bool lasting) {
    CUstream handle;
    CUdevice device;
    OK(cuCtxGetDevice(&device));
    OK(cuStreamCreate(&handle, CU_STREAM_NON_BLOCKING));
    return (cp_stream_name){.handle = (uintptr_t)handle, .device = device, .lasting = lasting};
}

void destroy_stream(cp_stream_name stream) {
    if (stream.handle <= CU_STREAM_PER_THREAD_HANDLE) return;
    if (stream.lasting) cp_announce_stream_end(stream.handle);
    OK(cuStreamDestroy_v2(handle_of(stream)));
}

void order_after(cp_stream_name later, cp_stream_name earlier) {
    CUevent event;
    OK(cuEventCreate(&event, 0));
    OK(cuEventRecord(event, handle_of(earlier)));
    OK(cuStreamWaitEvent(handle_of(later), event, 0));
    OK(cuEventDestroy_v2(event));
}

void finish(cp_stream_name stream) { OK(cusim_drain_stream(handle_of(stream))); }

cp_status begin_capture(cp_stream_name stream, CUstreamCaptureMode mode, uint64_t group) {
    CP_TRY(cp_announce_capture(stream.handle, stream.device, stream.lasting, group));
    OK(cuStreamBeginCapture_v2(handle_of(stream), mode));
    cp_announce_capture_begun(stream.handle, stream.device);
    return CP_OK;
}

CUgraphExec end_capture(cp_stream_name stream) {
    CUgraph graph;
    CUgraphExec executable = NULL;
    if (!cuStreamEndCapture(handle_of(stream), &graph)) {
        OK(cuGraphInstantiateWithFlags(&executable, graph, 0));
        OK(cuGraphDestroy(graph));
    }
    cp_announce_capture_end(cp_announced_stream_key(stream.handle, stream.device), true);
    return executable;
}

/* Pools and blocks */

cp_options options_for(cp_backend backend) {
    return (cp_options){.backend = backend, .cache_limit = UINT64_MAX, .slack = 0.01, .move_budget = 0.02};
}

/* Only a pool in a registry hears of captures. */
static cp_registry *latest_registry;

cp_pool *open_pool(cp_options options) {
    cp_pool *pool;
    CHECK((latest_registry = cp_registry_new(&options)));
    OK(cp_registry_pool(latest_registry, 0, &pool));
    return pool;
}

void close_pool(cp_pool *pool) {
    CHECK(pool == cp_registry_find(latest_registry, 0) && cp_registry_close(latest_registry));
    cp_registry_destroy(latest_registry);
}

void check_pool(cp_pool *pool) {
    const char *fault = cp_pool_check(pool);
    if (fault) give_up(__FILE__, __LINE__, fault);
}

cp_counters counters_of(cp_pool *pool) {
    cp_counters counters;
    OK(cp_pool_counters(pool, &counters));
    return counters;
}

/* A block's first byte, and then the first of each page, which any other block on that page would share. */
#define FOR_EACH_SAMPLE(at, block)                                                                                     \
    for (uint64_t at = (block).address; at < (block).address + (block).size; at = cp_round_up(at + 1, CP_PAGE))

static bool make_no_room(void *context, int device, uint64_t size, int round) {
    (void)context, (void)device, (void)size, (void)round;
    return false;
}

block allocate(cp_pool *pool, cp_stream_name stream, uint64_t size) {
    static atomic_uint serial;
    cp_block *record = stream.any_stream ? NULL : cp_pool_try_allocate(pool, size, stream.handle, 0);
    cp_status status =
        record ? CP_OK : cp_allocate(pool, size, stream, 0, (cp_room_maker){make_no_room, NULL}, &record);
    if (status) return (block){.status = status};
    unsigned value = 1 + atomic_fetch_add_explicit(&serial, 1, memory_order_relaxed) % 255;
    block made = {record, record->address, size, (unsigned char)value, CP_OK};
    FOR_EACH_SAMPLE(at, made) {
        if (pool->device < 0)
            *(unsigned char *)(uintptr_t)at = made.value;
        else
            OK(cuMemsetD8Async(at, made.value, 1, handle_of(stream)));
    }
    return made;
}

void release(cp_pool *pool, block block, cp_stream_name stream) {
    if (!block.record || (!stream.any_stream && cp_pool_try_free(pool, block.record, stream.handle))) return;
    cp_pool_free(pool, block.record, &stream, 1);
}

void release_blindly(cp_pool *pool, block block) {
    if (block.record) cp_pool_free(pool, block.record, NULL, 0);
}

read_log *new_log(void) {
    read_log *log = calloc(1, sizeof *log);
    CHECK(log);
    OK(cuMemHostAlloc((void **)&log->seen, sizeof log->expected, 1));
    return log;
}

void free_log(read_log *log) {
    OK(cuMemFreeHost(log->seen));
    free(log);
}

void queue_read(read_log *log, block block, cp_stream_name stream) {
    FOR_EACH_SAMPLE(at, block) {
        CHECK(log->count < sizeof log->expected);
        log->seen[log->count] = 0;
        log->expected[log->count] = block.value;
        cuMemcpyAsync((uintptr_t)&log->seen[log->count++], at, 1, handle_of(stream)); /* a refusal leaves the 0 */
    }
}

size_t wrong_reads(read_log *log) {
    size_t wrong = 0;
    for (; log->count; log->count--) wrong += log->seen[log->count - 1] != log->expected[log->count - 1];
    return wrong;
}
