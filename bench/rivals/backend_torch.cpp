// PyTorch's caching allocator, from the wheel's libc10_cuda.so. Settings: PYTORCH_CUDA_ALLOC_CONF.
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/PeerToPeerAccess.h>
#include <c10/util/Logging.h>

#include "backend.h"

namespace caching = c10::cuda::CUDACachingAllocator;

void backend_init() {
    FLAGS_caffe2_log_level = 2; // torch warns at every failed cudaMalloc that it retries
    caching::init(1);
    c10::cuda::detail::init_p2p_access_cache(1);
}

void *backend_alloc(size_t size, cudaStream_t stream) {
    try {
        return caching::raw_alloc_with_stream(size, stream);
    } catch (const c10::OutOfMemoryError &) {
        return nullptr;
    }
}

void backend_free(void *p, size_t, cudaStream_t) { caching::raw_delete(p); }

size_t backend_reserved() { return caching::getDeviceStats(0).reserved_bytes[0].current; }
