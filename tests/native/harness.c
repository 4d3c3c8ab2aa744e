#include "harness.h"

#include <unistd.h>

char doing[160];

void give_up(const char *file, int line, const char *what) {
    report_violations();
    printf("%s:%d: %s does not hold. %s (last error: %s)\n", file, line, what, doing, cp_error());
    fflush(stdout);
    _exit(2);
}

void configure(int devices, uint64_t capacity) {
    OK(cusim_configure(
        &(struct cusim_options){.capacity = capacity, .devices = devices, .peers = 1, .vmm = 1, .data = 1}));
}

void use_device(int device) {
    CUcontext context;
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxRetain(&context, device));
    OK(cuCtxSetCurrent(context));
}

cp_options options_for(cp_backend backend) {
    return (cp_options){.backend = backend, .cache_limit = UINT64_MAX, .slack = 0.01, .move_budget = 0.02};
}

cp_stream new_stream(bool owned, unsigned flags) {
    CUstream handle;
    CUdevice device;
    OK(cuCtxGetDevice(&device));
    OK(cuStreamCreate(&handle, flags));
    return (cp_stream){.handle = (uintptr_t)handle, .device = device, .owned = owned};
}

block block_of(cp_span *span, uint64_t size) {
    static atomic_uint serial;
    unsigned value = 1 + atomic_fetch_add_explicit(&serial, 1, memory_order_relaxed) % 255;
    return span ? (block){span, span->address, size, (unsigned char)value} : (block){0};
}

/* A block's first byte, and then a grid that any other block on the same pages shares. */
#define FOR_EACH_SAMPLE(at, block)                                                                                     \
    for (uint64_t at = (block).address; at < (block).address + (block).size; at = cp_round_up(at + 1, 2 * CP_MIB))

void fill(block block, cp_stream stream, bool by_host) {
    FOR_EACH_SAMPLE(at, block) {
        if (by_host)
            *(unsigned char *)(uintptr_t)at = block.value;
        else
            OK(cuMemsetD8Async(at, block.value, 1, handle_of(stream)));
    }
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

void queue_read(read_log *log, block block, cp_stream stream) {
    FOR_EACH_SAMPLE(at, block) {
        CHECK(log->count < sizeof log->expected);
        log->seen[log->count] = 0;
        log->expected[log->count] = block.value;
        OK(cuMemcpyAsync((uintptr_t)&log->seen[log->count++], at, 1, handle_of(stream)));
    }
}

size_t wrong_reads(read_log *log) {
    size_t wrong = 0;
    for (; log->count; log->count--) wrong += log->seen[log->count - 1] != log->expected[log->count - 1];
    return wrong;
}

void order_after(cp_stream later, cp_stream earlier) {
    CUevent event;
    OK(cuEventCreate(&event, 0));
    OK(cuEventRecord(event, handle_of(earlier)));
    OK(cuStreamWaitEvent(handle_of(later), event, 0));
    OK(cuEventDestroy_v2(event));
}

void begin_capture(cp_stream stream, CUstreamCaptureMode mode) {
    OK(cp_capture_begin(stream.handle, stream.device));
    OK(cuStreamBeginCapture_v2(handle_of(stream), mode));
}

CUgraphExec end_capture(cp_stream stream) {
    CUgraph graph;
    CUgraphExec executable = NULL;
    if (!cuStreamEndCapture(handle_of(stream), &graph)) {
        OK(cuGraphInstantiateWithFlags(&executable, graph, 0));
        OK(cuGraphDestroy(graph));
    }
    cp_capture_end(stream.handle);
    return executable;
}

int report_violations(void) {
    int count = 0;
    for (char message[256]; cusim_take_violation(message, sizeof message); count++) printf("violation: %s\n", message);
    return count;
}

void check_pool(cp_pool *pool) {
    const char *fault = cp_pool_check(pool);
    if (fault) give_up(__FILE__, __LINE__, fault);
}

uint64_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return *state >> 33;
}
