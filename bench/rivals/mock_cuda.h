// Control and counters of the mock CUDA runtime.
#pragma once
#include <cstddef>

struct MockDevice {
    size_t capacity, used, peak; // physical bytes
    size_t calls;                // mappings made: cudaMalloc and cuMemMap
};
extern MockDevice mock_device;
