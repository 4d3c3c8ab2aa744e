/* Modules and kernels. Any image loads and has every function; a launch takes its turn and computes nothing. */
#include "work.h"

#define MODULE ((CUmodule)0x100)
#define FUNCTION ((CUfunction)0x200)

enum { MAX_THREADS = 1024 };

bool sim_kernels_launched;

static CUresult load(CUmodule *module) {
    CUcontext context;
    TRY(sim_need_context(&context));
    *module = MODULE;
    return CUDA_SUCCESS;
}

static CUresult check_function(CUfunction function) {
    REQUIRE(function == FUNCTION, CUDA_ERROR_INVALID_HANDLE, "%p is not a function", (void *)function);
    return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule *module, const char *path) {
    ENTER_UNLOCKED(cuModuleLoad);
    return path ? load(module) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    ENTER_UNLOCKED(cuModuleLoadData);
    return image ? load(module) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuModuleUnload(CUmodule module) {
    ENTER_UNLOCKED(cuModuleUnload);
    return module == MODULE ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    ENTER_UNLOCKED(cuModuleGetFunction);
    if (module != MODULE || !name) return CUDA_ERROR_INVALID_VALUE;
    *function = FUNCTION;
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    ENTER_UNLOCKED(cuFuncGetAttribute);
    *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MAX_THREADS : 0;
    return check_function(function);
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    ENTER_UNLOCKED(cuFuncSetAttribute);
    (void)attribute, (void)value;
    return check_function(function);
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction function, int threads, size_t shared) {
    ENTER_UNLOCKED(cuOccupancyMaxActiveBlocksPerMultiprocessor);
    (void)shared;
    if (threads <= 0) return CUDA_ERROR_INVALID_VALUE;
    *blocks = sim_attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, 0) / threads;
    return check_function(function);
}

CUresult cuOccupancyMaxPotentialBlockSize(int *blocks, int *threads, CUfunction function, CUoccupancyB2DSize shared_for,
                                          size_t shared, int limit) {
    ENTER_UNLOCKED(cuOccupancyMaxPotentialBlockSize);
    (void)shared_for, (void)shared;
    *blocks = sim_attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 0);
    *threads = limit > 0 && limit < MAX_THREADS ? limit : MAX_THREADS;
    return check_function(function);
}

static CUresult launch(CUfunction function, bool has_blocks, uint64_t threads, CUstream handle) {
    CUcontext context;
    struct stream *stream;
    TRY(check_function(function));
    TRY(sim_need_context(&context));
    TRY(sim_use_stream(handle, &stream));
    REQUIRE(stream->context == context, CUDA_ERROR_INVALID_HANDLE, "the stream belongs to another context");
    REQUIRE_VALUE(has_blocks && threads && threads <= MAX_THREADS, "the grid is empty, or a block is too large");
    sim_kernels_launched = true;
    return sim_submit(stream, NULL);
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned x, unsigned y,
                        unsigned z, unsigned shared, CUstream stream, void **arguments, void **extra) {
    ENTER(cuLaunchKernel);
    (void)shared, (void)arguments, (void)extra;
    return launch(function, grid_x && grid_y && grid_z, (uint64_t)x * y * z, stream);
}

CUresult cuLaunchCooperativeKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned x,
                                   unsigned y, unsigned z, unsigned shared, CUstream stream, void **arguments) {
    ENTER(cuLaunchCooperativeKernel);
    (void)shared, (void)arguments;
    return launch(function, grid_x && grid_y && grid_z, (uint64_t)x * y * z, stream);
}

CUresult sim_launch(CUstream stream) { return cuLaunchKernel(FUNCTION, 1, 1, 1, 1, 1, 1, 0, stream, NULL, NULL); }
