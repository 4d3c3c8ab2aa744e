/* Many threads in the simulator at once, for the sanitizers. Each checks the data that it moves. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "api.h"
#include "control.h"

enum { THREADS = 32, ROUNDS = 30, PAGE = 2 << 20 };

#define CHECK(condition)                                                                                               \
    do {                                                                                                               \
        if (!(condition)) fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1);                             \
    } while (0)
#define OK(call) CHECK((call) == CUDA_SUCCESS)

static atomic_int callbacks;

static void count(void *unused) {
    (void)unused;
    callbacks++;
}

static CUgraphExec capture_copy(CUstream stream, CUdeviceptr to, CUdeviceptr from) {
    CUgraph graph;
    CUgraphExec executable;
    CUuserObject object;
    CUstreamCaptureStatus status;
    OK(cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    OK(cuStreamGetCaptureInfo_v2(stream, &status, NULL, &graph, NULL, NULL));
    OK(cuUserObjectCreate(&object, NULL, count, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
    OK(cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE));
    OK(cuMemcpyAsync(to, from, 1, stream));
    OK(cuStreamEndCapture(stream, &graph));
    OK(cuGraphInstantiateWithFlags(&executable, graph, 0));
    OK(cuGraphDestroy(graph));
    return executable;
}

static void round_trip(int device, unsigned char value) {
    CUmemLocation location = {CU_MEM_LOCATION_TYPE_DEVICE, device};
    CUmemGenericAllocationHandle handle;
    CUdeviceptr plain, mapped;
    CUstream stream;
    CUevent event;
    OK(cuMemAlloc_v2(&plain, 1000u * value));
    OK(cuMemAddressReserve(&mapped, (size_t)1 << 42, 0, 0, 0));
    OK(cuMemCreate(&handle, PAGE, &(CUmemAllocationProp){.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = location},
                   0));
    OK(cuMemMap(mapped, PAGE, 0, handle, 0));
    OK(cuMemSetAccess(mapped, PAGE, &(CUmemAccessDesc){location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE}, 1));
    OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    OK(cuEventCreate(&event, 0));

    CUgraphExec copy = capture_copy(stream, mapped, plain);
    OK(cuMemcpyHtoDAsync_v2(plain, &value, 1, stream));
    OK(cuLaunchHostFunc(stream, count, NULL));
    OK(cuGraphLaunch(copy, stream));
    OK(cuEventRecord(event, stream));
    CUstream reader = value % 2 ? CU_STREAM_LEGACY : CU_STREAM_PER_THREAD;
    OK(cuStreamWaitEvent(reader, event, 0));
    OK(cuGraphExecDestroy(copy));
    OK(cuEventDestroy_v2(event));
    OK(cuStreamDestroy_v2(stream));
    unsigned char seen = 0;
    OK(cuMemcpyDtoHAsync_v2(&seen, mapped, 1, reader));
    CHECK(seen == value);

    OK(cuMemRelease(handle));
    OK(cuMemUnmap(mapped, PAGE));
    OK(cuMemAddressFree(mapped, (size_t)1 << 42));
    OK(cuMemFree_v2(plain));
}

static void *work(void *argument) {
    int number = (int)(intptr_t)argument, device = number / 2 % 2;
    CUcontext context;
    OK(cuDevicePrimaryCtxRetain(&context, device));
    OK(cuCtxPushCurrent_v2(context));
    for (int round = 0; round < ROUNDS; round++) round_trip(device, (unsigned char)(1 + number + round));
    OK(cuCtxPopCurrent_v2(NULL));
    OK(cuDevicePrimaryCtxRelease_v2(device));
    return NULL;
}

int main(void) {
    struct cusim_options options;
    cusim_get_options(&options);
    options.devices = 2;
    OK(cuInit(0));
    for (options.streams = CUSIM_LAZY; options.streams <= CUSIM_BUSY; options.streams++) {
        OK(cusim_configure(&options));
        pthread_t threads[THREADS];
        for (intptr_t i = 0; i < THREADS; i++) CHECK(!pthread_create(&threads[i], NULL, work, (void *)i));
        for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
        CHECK(atomic_exchange(&callbacks, 0) == 2 * THREADS * ROUNDS);
    }
    struct cusim_stats stats;
    cusim_get_stats(&stats);
    CHECK(!stats.held[0] && !stats.held[1] && !stats.reserved && !stats.active_contexts && !stats.graphs);
    CHECK(!cusim_take_violation(NULL, 0));
    return 0;
}
