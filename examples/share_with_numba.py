"""CuPy and Numba take turns with the same memory."""

import cupy
import numpy as np
from numba import cuda

import cupool

pool = cupool.install(libraries=["cupy", "numba"])
samples = np.arange(8 * 2**20, dtype="float64")  # 64 MiB

for to_device, to_host in ((cuda.to_device, lambda array: array.copy_to_host()), (cupy.asarray, cupy.asnumpy)):
    array = to_device(samples)
    assert np.array_equal(to_host(array), samples)
    del array

print(f"Two arrays of 64 MiB, one after the other, held {pool.stats().peak_held_bytes / 2**20:.0f} MiB")
