// RMM's pool_memory_resource over cuda_memory_resource: initial size 0, no maximum.
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

#include "backend.h"

// librmm.so's own version asks a statically linked CUDA runtime, which the mock cannot replace.
rmm::cuda_device_id rmm::get_current_cuda_device() { return cuda_device_id{0}; }

using Pool = rmm::mr::pool_memory_resource<rmm::mr::cuda_memory_resource>;
static Pool *pool;

void backend_init() {
    rmm::default_logger().set_level(rapids_logger::level_enum::off);
    pool = new Pool(new rmm::mr::cuda_memory_resource, 0);
}

void *backend_alloc(size_t size, cudaStream_t stream) {
    try {
        return pool->allocate(rmm::cuda_stream_view{stream}, size);
    } catch (const rmm::out_of_memory &) {
        return nullptr;
    }
}

void backend_free(void *p, size_t size, cudaStream_t stream) {
    pool->deallocate(rmm::cuda_stream_view{stream}, p, size);
}

size_t backend_reserved() { return pool->pool_size(); }
