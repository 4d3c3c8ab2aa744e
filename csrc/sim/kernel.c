/* Modules and kernels. Any image loads and has every function; a launch takes its turn and computes nothing.
 * Once kernels compute, only the functions from cusim_function can be launched. */
#include "compute.h"
#include "uploads.h"
#include "work.h"

#define MODULE ((CUmodule)0x100)
#define FUNCTION ((CUfunction)0x200)

bool sim_kernels_launched;

static CUresult load(CUmodule *module) {
    CUcontext context;
    TRY(sim_need_context(&context));
    *module = MODULE;
    return CUDA_SUCCESS;
}

static const struct cusim_kernel *kernel_of(CUfunction function) {
    return sim_object(KIND_FUNCTION, (uintptr_t)function);
}

static CUresult check_function(CUfunction function) {
    REQUIRE(function == FUNCTION || kernel_of(function), CUDA_ERROR_INVALID_HANDLE, "%p is not a function",
            (void *)function);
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
    *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? CUSIM_MAX_THREADS : 0;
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
    *threads = limit > 0 && limit < CUSIM_MAX_THREADS ? limit : CUSIM_MAX_THREADS;
    return check_function(function);
}

static CUresult submit_task(struct stream *stream, const struct cusim_kernel *kernel, struct cusim_xyz grid,
                            struct cusim_xyz shape, void **arguments) {
    REQUIRE_VALUE(arguments || !kernel->count, "the kernel's arguments are missing");
    struct task *task = sim_new_task(kernel, arguments);
    if (!task) return CUDA_ERROR_OUT_OF_MEMORY;
    task->grid = grid;
    task->shape = shape;
    task->device = sim_device_of(stream->context);
    task->issued = sim_new_id();
    CUresult result = sim_submit(stream, &(struct op){.type = OP_TASK, .compute = {.task = task}});
    if (result) free(task);
    return result;
}

static CUresult launch(CUfunction function, struct cusim_xyz grid, struct cusim_xyz shape, unsigned shared,
                       CUstream handle, void **arguments) {
    CUcontext context;
    struct stream *stream;
    TRY(check_function(function));
    TRY(sim_need_context(&context));
    TRY(sim_use_stream(handle, &stream));
    REQUIRE(stream->context == context, CUDA_ERROR_INVALID_HANDLE, "the stream belongs to another context");
    uint64_t threads = (uint64_t)shape.x * shape.y * shape.z;
    REQUIRE_VALUE(grid.x && grid.y && grid.z && threads && threads <= CUSIM_MAX_THREADS,
                  "the grid is empty, or a block is too large");
    if (sim_computing) {
        if (function == FUNCTION) return sim_unsupported("a kernel that comes as PTX or machine code");
        REQUIRE_VALUE(shared <= CUSIM_SHARED_BYTES, "%u bytes of shared memory are too many", shared);
        return submit_task(stream, kernel_of(function), grid, shape, arguments);
    }
    sim_uploads_see_kernel();
    sim_kernels_launched = true;
    return sim_submit(stream, NULL);
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned x, unsigned y,
                        unsigned z, unsigned shared, CUstream stream, void **arguments, void **extra) {
    ENTER(cuLaunchKernel);
    (void)extra;
    return launch(function, (struct cusim_xyz){grid_x, grid_y, grid_z}, (struct cusim_xyz){x, y, z}, shared, stream,
                  arguments);
}

CUresult cuLaunchCooperativeKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned x,
                                   unsigned y, unsigned z, unsigned shared, CUstream stream, void **arguments) {
    ENTER(cuLaunchCooperativeKernel);
    if (sim_computing) return sim_unsupported("a cooperative launch");
    return launch(function, (struct cusim_xyz){grid_x, grid_y, grid_z}, (struct cusim_xyz){x, y, z}, shared, stream,
                  arguments);
}

CUresult sim_launch(CUstream stream) {
    /* Code that nvcc compiled often ignores a launch's result. */
    if (sim_computing) sim_fail_task("a kernel that nvcc compiled cannot compute here, and left no result");
    return cuLaunchKernel(FUNCTION, 1, 1, 1, 1, 1, 1, 0, stream, NULL, NULL);
}
