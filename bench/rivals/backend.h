// What replay.cpp needs from an allocator.
#pragma once
#include <cuda_runtime_api.h>

#include <cstddef>

void backend_init();
void *backend_alloc(size_t size, cudaStream_t stream); // null when out of memory
void backend_free(void *p, size_t size, cudaStream_t stream);
size_t backend_reserved(); // the allocator's own count of the bytes it holds
