/* The CUDA runtime functions that CuPy calls, over the simulated driver.
 *
 * NVIDIA's runtime needs private interfaces of the real driver, so it cannot run here. It reaches CuPy statically
 * linked, and cupool.sim redirects each of its functions to the one below. The two APIs share their error codes and
 * handles.
 */
#include "work.h"

#include <strings.h>

enum { CPU_DEVICE_ID = -1, MEMORY_TYPE_MANAGED = 3 };

static CUresult initialise(void) {
    static atomic_bool done;
    if (atomic_load_explicit(&done, memory_order_acquire)) return CUDA_SUCCESS;
    TRY(cuInit(0));
    done = true;
    return CUDA_SUCCESS;
}

static int current_device(void) { return sim_top_context() ? sim_device_of(sim_top_context()) : 0; }

/* The runtime gives a thread a context when it first needs one, and retains a context again that was reset. */
static CUresult bind_context(void) {
    TRY(initialise());
    CUcontext context = sim_top_context();
    return context && context->id ? CUDA_SUCCESS : sim_bind(current_device());
}

static CUcontext context_of(int device) { return (unsigned)device < CUSIM_MAX_DEVICES ? &sim_contexts[device] : NULL; }

static CUdeviceptr address(const void *pointer) { return (uintptr_t)pointer; }

static CUmemLocation location(int device) {
    if (device == CPU_DEVICE_ID) return (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_HOST};
    return (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device};
}

static CUresult cudaGetDevice(int *device) {
    TRY(initialise());
    CUresult result = cuCtxGetDevice(device);
    if (result != CUDA_ERROR_INVALID_CONTEXT && result != CUDA_ERROR_CONTEXT_IS_DESTROYED) return result;
    *device = current_device();
    return CUDA_SUCCESS;
}

static CUresult cudaSetDevice(int device) {
    TRY(initialise());
    TRY(sim_enter(CALL_cuCtxSetCurrent));
    return sim_bind(device);
}

static CUresult cudaGetLastError(void) { return CUDA_SUCCESS; }

/* Gives both devices a context, and leaves the current one as it is. */
static CUresult retain_pair(int first, int second) {
    TRY(sim_retain_for_runtime(first));
    return sim_retain_for_runtime(second);
}

static CUresult cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
    TRY(bind_context());
    TRY(sim_retain_for_runtime(peer));
    return cuCtxEnablePeerAccess(context_of(peer), flags);
}

static CUresult cudaMemcpyPeer(void *to, int to_device, void *from, int from_device, size_t size) {
    TRY(bind_context());
    TRY(retain_pair(to_device, from_device));
    return cuMemcpyPeer(address(to), context_of(to_device), address(from), context_of(from_device), size);
}

static CUresult cudaMemcpyPeerAsync(void *to, int to_device, void *from, int from_device, size_t size,
                                    CUstream stream) {
    TRY(bind_context());
    TRY(retain_pair(to_device, from_device));
    return cuMemcpyPeerAsync(address(to), context_of(to_device), address(from), context_of(from_device), size, stream);
}

static CUresult cudaDeviceGetByPCIBusId(int *device, const char *wanted) {
    TRY(initialise());
    char text[32];
    for (*device = 0;; ++*device) {
        TRY(cuDeviceGetPCIBusId(text, sizeof text, *device));
        if (!strcasecmp(text, wanted)) return CUDA_SUCCESS;
    }
}

/* The head of cudaDeviceProp. CUDA 13 dropped some fields, of which one comes before the multiprocessor count. */
struct properties {
    char name[256];
    CUuuid uuid;
    char luid[12];
    size_t total_memory, shared_per_block;
    int registers_per_block, warp_size;
    size_t max_pitch;
    int max_threads, max_block[3], max_grid[3];
    size_t constant_memory;
    int major, minor;
    size_t texture_alignment, texture_pitch_alignment;
    int multiprocessors[2]; /* [0] in CUDA 13, [1] in CUDA 12 */
};

static CUresult get_properties(struct properties *out, int device, int major) {
    TRY(initialise());
    memset(out, 0, major == 12 ? 1032 : 1008);
    TRY(cuDeviceGetName(out->name, sizeof out->name, device));
    TRY(cuDeviceGetUuid_v2(&out->uuid, device));
    TRY(cuDeviceTotalMem_v2(&out->total_memory, device));
#define ATTRIBUTE(name) sim_attribute(CU_DEVICE_ATTRIBUTE_##name, device)
    out->shared_per_block = (size_t)ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK);
    out->registers_per_block = ATTRIBUTE(MAX_REGISTERS_PER_BLOCK);
    out->warp_size = ATTRIBUTE(WARP_SIZE);
    out->max_pitch = (size_t)ATTRIBUTE(MAX_PITCH);
    out->max_threads = ATTRIBUTE(MAX_THREADS_PER_BLOCK);
    for (unsigned axis = 0; axis < 3; axis++) {
        out->max_block[axis] = ATTRIBUTE(MAX_BLOCK_DIM_X + axis);
        out->max_grid[axis] = ATTRIBUTE(MAX_GRID_DIM_X + axis);
    }
    out->constant_memory = (size_t)ATTRIBUTE(TOTAL_CONSTANT_MEMORY);
    out->major = ATTRIBUTE(COMPUTE_CAPABILITY_MAJOR);
    out->minor = ATTRIBUTE(COMPUTE_CAPABILITY_MINOR);
    out->texture_alignment = (size_t)ATTRIBUTE(TEXTURE_ALIGNMENT);
    out->texture_pitch_alignment = (size_t)ATTRIBUTE(TEXTURE_PITCH_ALIGNMENT);
    out->multiprocessors[major == 12] = ATTRIBUTE(MULTIPROCESSOR_COUNT);
    return CUDA_SUCCESS;
}

struct pointer_attributes {
    unsigned type;
    int device;
    void *device_pointer, *host_pointer;
};

static CUresult cudaPointerGetAttributes(struct pointer_attributes *out, const void *pointer) {
    TRY(initialise());
    unsigned managed;
    CUpointer_attribute names[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                                   CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_HOST_POINTER,
                                   CU_POINTER_ATTRIBUTE_IS_MANAGED};
    void *values[] = {&out->type, &out->device, &out->device_pointer, &out->host_pointer, &managed};
    TRY(cuPointerGetAttributes(sizeof names / sizeof *names, names, values, address(pointer)));
    if (managed) out->type = MEMORY_TYPE_MANAGED;
    return CUDA_SUCCESS;
}

/* Code that nvcc compiled launches by pushing a configuration, popping it in a stub, and making one last call. */
struct dim3 {
    unsigned x, y, z;
};

static _Thread_local struct launch {
    struct dim3 grid, block;
    size_t shared;
    CUstream stream;
} pushed;

static CUresult cudaPushCallConfiguration(struct dim3 grid, struct dim3 block, size_t shared, CUstream stream) {
    pushed = (struct launch){grid, block, shared, stream};
    return CUDA_SUCCESS;
}

static CUresult cudaPopCallConfiguration(struct dim3 *grid, struct dim3 *block, size_t *shared, CUstream *stream) {
    *grid = pushed.grid, *block = pushed.block, *shared = pushed.shared, *stream = pushed.stream;
    return CUDA_SUCCESS;
}

static CUresult cudaGetKernel(const void **kernel, const void *stub) {
    *kernel = stub;
    return CUDA_SUCCESS;
}

static CUresult cudaLaunchKernel(const void *kernel, struct dim3 grid, struct dim3 block, void **arguments,
                                 size_t shared, CUstream stream) {
    (void)kernel, (void)grid, (void)block, (void)arguments, (void)shared;
    TRY(bind_context());
    return sim_launch(stream);
}

/* F(name, what it needs first, parameters, the driver call). The direction of a copy follows from its addresses. */
/* clang-format off */
#define FORWARDED(F) \
    F(cudaDriverGetVersion, initialise, (int *v), cuDriverGetVersion(v)) \
    F(cudaGetDeviceCount, initialise, (int *n), cuDeviceGetCount(n)) \
    F(cudaGetDeviceProperties, initialise, (struct properties *p, int d), get_properties(p, d, 13)) \
    F(cudaGetDeviceProperties_12, initialise, (struct properties *p, int d), get_properties(p, d, 12)) \
    F(cudaGetDeviceProperties_v2, initialise, (struct properties *p, int d), get_properties(p, d, 12)) \
    F(cudaDeviceGetAttribute, initialise, (int *v, CUdevice_attribute a, int d), cuDeviceGetAttribute(v, a, d)) \
    F(cudaDeviceGetPCIBusId, initialise, (char *s, int n, int d), cuDeviceGetPCIBusId(s, n, d)) \
    F(cudaDeviceCanAccessPeer, initialise, (int *v, int d, int peer), cuDeviceCanAccessPeer(v, d, peer)) \
    F(cudaDeviceDisablePeerAccess, bind_context, (int peer), cuCtxDisablePeerAccess(context_of(peer))) \
    F(cudaDeviceSynchronize, bind_context, (void), cuCtxSynchronize()) \
    F(cudaProfilerStart, bind_context, (void), CUDA_SUCCESS) \
    F(cudaProfilerStop, bind_context, (void), CUDA_SUCCESS) \
    F(cudaMemGetInfo, bind_context, (size_t *f, size_t *t), cuMemGetInfo_v2(f, t)) \
    F(cudaMalloc, bind_context, (CUdeviceptr *p, size_t n), (*p = 0, n ? cuMemAlloc_v2(p, n) : 0)) \
    F(cudaMallocManaged, bind_context, (CUdeviceptr *p, size_t n, unsigned f), (*p = 0, n ? cuMemAllocManaged(p, n, f) : 0)) \
    F(cudaHostAlloc, bind_context, (void **p, size_t n, unsigned f), (*p = NULL, n ? cuMemHostAlloc(p, n, f) : 0)) \
    F(cudaFree, bind_context, (void *p), cuMemFree_v2(address(p))) \
    F(cudaFreeHost, bind_context, (void *p), cuMemFreeHost(p)) \
    F(cudaHostRegister, bind_context, (void *p, size_t n, unsigned f), cuMemHostRegister_v2(p, n, f)) \
    F(cudaHostUnregister, bind_context, (void *p), cuMemHostUnregister(p)) \
    F(cudaIpcGetMemHandle, bind_context, (CUipcMemHandle *h, void *p), cuIpcGetMemHandle(h, address(p))) \
    F(cudaIpcOpenMemHandle, bind_context, (CUdeviceptr *p, CUipcMemHandle h, unsigned f), cuIpcOpenMemHandle_v2(p, h, f)) \
    F(cudaIpcCloseMemHandle, bind_context, (void *p), cuIpcCloseMemHandle(address(p))) \
    F(cudaIpcGetEventHandle, bind_context, (CUipcEventHandle *h, CUevent e), cuIpcGetEventHandle(h, e)) \
    F(cudaMemAdvise, bind_context, (void *p, size_t n, CUmem_advise a, CUmemLocation l), cuMemAdvise_v2(address(p), n, a, l)) \
    F(cudaMemAdvise_v2, bind_context, (void *p, size_t n, CUmem_advise a, CUmemLocation l), cudaMemAdvise(p, n, a, l)) \
    F(cudaMemAdvise_12, bind_context, (void *p, size_t n, CUmem_advise a, int d), cuMemAdvise_v2(address(p), n, a, location(d))) \
    F(cudaMemPrefetchAsync, bind_context, (void *p, size_t n, CUmemLocation l, unsigned f, CUstream s), \
      cuMemPrefetchAsync_v2(address(p), n, l, f, s)) \
    F(cudaMemPrefetchAsync_v2, bind_context, (void *p, size_t n, CUmemLocation l, unsigned f, CUstream s), \
      cudaMemPrefetchAsync(p, n, l, f, s)) \
    F(cudaMemPrefetchAsync_12, bind_context, (void *p, size_t n, int d, CUstream s), \
      cuMemPrefetchAsync_v2(address(p), n, location(d), 0, s)) \
    F(cudaMemcpy, bind_context, (void *to, void *from, size_t n, int k), sim_copy(to, from, n, k, NULL, false)) \
    F(cudaMemcpyAsync, bind_context, (void *to, void *from, size_t n, int k, CUstream s), \
      sim_copy(to, from, n, k, s, true)) \
    F(cudaMemcpy2D, bind_context, (void *to, size_t tp, void *from, size_t fp, size_t w, size_t h, int k), \
      sim_copy_2d(to, tp, from, fp, w, h, k, NULL, false)) \
    F(cudaMemcpy2DAsync, bind_context, (void *to, size_t tp, void *from, size_t fp, size_t w, size_t h, int k, CUstream s), \
      sim_copy_2d(to, tp, from, fp, w, h, k, s, true)) \
    F(cudaMemset, bind_context, (void *p, int v, size_t n), cuMemsetD8_v2(address(p), (unsigned char)v, n)) \
    F(cudaMemsetAsync, bind_context, (void *p, int v, size_t n, CUstream s), cuMemsetD8Async(address(p), (unsigned char)v, n, s)) \
    F(cudaStreamCreate, bind_context, (CUstream *s), cuStreamCreate(s, 0)) \
    F(cudaStreamCreateWithFlags, bind_context, (CUstream *s, unsigned f), cuStreamCreate(s, f)) \
    F(cudaStreamCreateWithPriority, bind_context, (CUstream *s, unsigned f, int p), cuStreamCreateWithPriority(s, f, p)) \
    F(cudaStreamDestroy, initialise, (CUstream s), cuStreamDestroy_v2(s)) \
    F(cudaStreamGetFlags, bind_context, (CUstream s, unsigned *f), cuStreamGetFlags(s, f)) \
    F(cudaStreamGetPriority, bind_context, (CUstream s, int *p), cuStreamGetPriority(s, p)) \
    F(cudaStreamQuery, bind_context, (CUstream s), cuStreamQuery(s)) \
    F(cudaStreamSynchronize, bind_context, (CUstream s), cuStreamSynchronize(s)) \
    F(cudaStreamWaitEvent, bind_context, (CUstream s, CUevent e, unsigned f), cuStreamWaitEvent(s, e, f)) \
    F(cudaStreamAddCallback, bind_context, (CUstream s, CUstreamCallback c, void *a, unsigned f), cuStreamAddCallback(s, c, a, f)) \
    F(cudaLaunchHostFunc, bind_context, (CUstream s, CUhostFn c, void *a), cuLaunchHostFunc(s, c, a)) \
    F(cudaStreamBeginCapture, bind_context, (CUstream s, CUstreamCaptureMode m), cuStreamBeginCapture_v2(s, m)) \
    F(cudaStreamEndCapture, bind_context, (CUstream s, CUgraph *g), cuStreamEndCapture(s, g)) \
    F(cudaStreamIsCapturing, bind_context, (CUstream s, CUstreamCaptureStatus *c), cuStreamIsCapturing(s, c)) \
    F(cudaEventCreate, bind_context, (CUevent *e), cuEventCreate(e, 0)) \
    F(cudaEventCreateWithFlags, bind_context, (CUevent *e, unsigned f), cuEventCreate(e, f)) \
    F(cudaEventDestroy, initialise, (CUevent e), cuEventDestroy_v2(e)) \
    F(cudaEventRecord, bind_context, (CUevent e, CUstream s), cuEventRecord(e, s)) \
    F(cudaEventQuery, initialise, (CUevent e), cuEventQuery(e)) \
    F(cudaEventSynchronize, initialise, (CUevent e), cuEventSynchronize(e)) \
    F(cudaEventElapsedTime, initialise, (float *t, CUevent a, CUevent b), cuEventElapsedTime_v2(t, a, b)) \
    F(cudaGraphInstantiate, bind_context, (CUgraphExec *x, CUgraph g, unsigned long long f), cuGraphInstantiateWithFlags(x, g, f)) \
    F(cudaGraphUpload, bind_context, (CUgraphExec x, CUstream s), cuGraphUpload(x, s)) \
    F(cudaGraphLaunch, bind_context, (CUgraphExec x, CUstream s), cuGraphLaunch(x, s)) \
    F(cudaGraphDestroy, initialise, (CUgraph g), cuGraphDestroy(g)) \
    F(cudaGraphExecDestroy, initialise, (CUgraphExec x), cuGraphExecDestroy(x))

#define WRITTEN_OUT(F) \
    F(cudaGetDevice) F(cudaSetDevice) F(cudaGetLastError) F(cudaDeviceEnablePeerAccess) F(cudaDeviceGetByPCIBusId) \
    F(cudaPointerGetAttributes) F(cudaPushCallConfiguration) F(cudaPopCallConfiguration) F(cudaGetKernel) \
    F(cudaLaunchKernel) F(cudaMemcpyPeer) F(cudaMemcpyPeerAsync)

#define REFUSED(F) \
    F(cudaMallocAsync) F(cudaMallocFromPoolAsync) F(cudaFreeAsync) F(cudaDeviceGetDefaultMemPool) \
    F(cudaDeviceGetMemPool) F(cudaDeviceSetMemPool) F(cudaMemPoolCreate) F(cudaMemPoolDestroy) F(cudaMemPoolTrimTo) \
    F(cudaMemPoolGetAttribute) F(cudaMemPoolSetAttribute) F(cudaMallocArray) F(cudaMalloc3DArray) F(cudaMemcpy3D) \
    F(cudaMemcpy3DAsync) F(cudaCreateTextureObject) F(cudaCreateSurfaceObject) \
    F(cudaIpcOpenEventHandle) F(cudaDeviceGetLimit) \
    F(cudaDeviceSetLimit) F(cudaGraphDebugDotPrint)

#define FORWARD(name, prepare, parameters, call) static CUresult name parameters { TRY(prepare()); return call; }
#define REFUSE(name) static CUresult name(void) { return sim_unsupported(#name); }
#define ENTRY(name) {#name, (void (*)(void))name},
#define FORWARDED_ENTRY(name, ...) ENTRY(name)

FORWARDED(FORWARD)
REFUSED(REFUSE)

static const struct {
    const char *name;
    void (*function)(void);
} functions[] = {FORWARDED(FORWARDED_ENTRY) WRITTEN_OUT(ENTRY) REFUSED(ENTRY)};
/* clang-format on */

/* A name that ends in _12 is the CUDA 12 form of a function whose parameters changed in CUDA 13. */
void *cusim_runtime_function(const char *name, int major) {
    void *found = NULL;
    size_t length = strlen(name);
    for (size_t i = 0; i < sizeof functions / sizeof *functions; i++) {
        if (strncmp(functions[i].name, name, length)) continue;
        const char *suffix = functions[i].name + length;
        if (!*suffix || (major == 12 && !strcmp(suffix, "_12"))) memcpy(&found, &functions[i].function, sizeof found);
    }
    return found;
}
