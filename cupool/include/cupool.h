/* cupool's C interface: device memory from the pool that cupool.install() made.
 *
 * The functions are in the shared object that cupool.library_path() names, and work in any thread of the Python
 * process, with or without the GIL. No CUDA header is needed: a `stream` is a cudaStream_t or CUstream, and the
 * `device` beside it is the device of that stream. NULL is the legacy default stream, also in code compiled for
 * per-thread default streams, which should pass cudaStreamPerThread. */
#ifndef CUPOOL_H
#define CUPOOL_H
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

#define CUPOOL_API __attribute__((visibility("default")))

/* Rises when functions are added. None is ever changed or removed. */
#define CUPOOL_API_VERSION 1
CUPOOL_API int cupool_api_version(void);

typedef enum {
    CUPOOL_SUCCESS = 0,
    CUPOOL_ERROR_OUT_OF_MEMORY = 1,   /* on the device, under the pool's limit, or on the host */
    CUPOOL_ERROR_NOT_INSTALLED = 2,   /* call cupool.install() first */
    CUPOOL_ERROR_INVALID_POINTER = 3, /* null, foreign or already freed */
    CUPOOL_ERROR_INVALID_DEVICE = 4,
    CUPOOL_ERROR_DRIVER = 5,        /* it is missing, refused a call, or is shutting down */
    CUPOOL_ERROR_FORKED = 6,        /* this process was forked after CUDA started */
    CUPOOL_ERROR_CONTEXT_RESET = 7, /* the pool's memory went with its context: install a new pool */
} cupool_status;

/* Why this thread's last failed call failed. The text lasts until the thread next uses cupool. */
CUPOOL_API const char *cupool_last_error(void);

/* Allocates a block aligned to 512 bytes, ready for work queued on `stream`. Even a size of 0 gives a block to free.
 * On failure, *pointer is NULL. */
CUPOOL_API cupool_status cupool_malloc(void **pointer, size_t size, int device, void *stream);

/* Frees a block from cupool_malloc, even if its pool has been uninstalled since. Work already queued on `stream`, or
 * on the stream it was allocated on, may go on using it. It is quickest when those two are the same. It may be called
 * in a host callback. */
CUPOOL_API cupool_status cupool_free(void *pointer, int device, void *stream);

/* The block that contains `pointer` is also in use on `stream`, which must exist until the block is freed. The block
 * may be CuPy's. */
CUPOOL_API cupool_status cupool_record_stream(void *pointer, int device, void *stream);

/* Waits for the GPU, and returns the device's idle memory to the driver. During a capture, that happens when the
 * capture ends. */
CUPOOL_API cupool_status cupool_trim(int device);

/* The bytes in live blocks, and the bytes held, for all libraries together. Either pointer may be NULL. */
CUPOOL_API cupool_status cupool_usage(int device, size_t *live_bytes, size_t *held_bytes);

/* Call these before cudaStreamBeginCapture and after cudaStreamEndCapture. In between, no pool waits for the device,
 * which would ruin the capture. */
CUPOOL_API cupool_status cupool_begin_capture(int device, void *stream);
CUPOOL_API void cupool_end_capture(void *stream);

/* PyTorch's pluggable allocator, which cupool.install(libraries=["torch"]) wires up. They report a failure by throwing
 * a C++ exception, except for cupool_torch_free, which runs in destructors and ignores a pointer that is not live. */
CUPOOL_API void *cupool_torch_alloc(size_t size, int device, void *stream);
CUPOOL_API void cupool_torch_free(void *pointer, size_t size, int device, void *stream);
CUPOOL_API void cupool_torch_record_stream(void *pointer, void *stream);
CUPOOL_API void cupool_torch_reset(void);

#ifdef __cplusplus
}
#endif
#endif
