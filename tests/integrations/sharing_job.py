"""A job that alternates between CuPy and a second library on one pool: python sharing_job.py numba|c SEED

It runs on the simulator, with streams that stay busy until somebody waits. It prints the most that the device ever
held, divided by the most that was ever live.
"""

import ctypes
import random
import sys
import types

import cupool
from cupool import sim

MIB = 2**20
ROUNDS = 10
PHASE_BYTES = 4096 * MIB


def job(allocators, seed):
    """Each phase builds a working set out of temporaries, and leaves one result to the next. Returns the live peak."""
    rng, peak, inherited = random.Random(seed), 0, []
    for allocate in allocators * ROUNDS:
        arrays, goal = [], rng.uniform(0.7, 1) * PHASE_BYTES
        while sum(size for size, _ in arrays) < goal:
            size = int(MIB * 2 ** rng.uniform(-2, 8))
            arrays.append((size, allocate(size)))
            peak = max(peak, sum(size for size, _ in arrays + inherited))
            if rng.random() < 0.4:
                del arrays[rng.randrange(len(arrays))]
        inherited = [rng.choice(arrays)]
    return peak


def pytorch_storage():
    """What PyTorch does for a tensor on the default stream."""
    library = ctypes.CDLL(cupool.library_path())
    where = ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p
    library.cupool_torch_alloc.restype, library.cupool_torch_alloc.argtypes = ctypes.c_void_p, where
    library.cupool_torch_free.argtypes = ctypes.c_void_p, *where

    class Storage(types.SimpleNamespace):
        def __del__(self):
            library.cupool_torch_free(self.pointer, self.size, 0, None)

    return lambda size: Storage(pointer=library.cupool_torch_alloc(size, 0, None), size=size)


def measure(second, seed):
    sim.enable(data=False, streams="busy")
    import cupy

    cupool.install(libraries=["numba", "cupy"] if second == "numba" else ["cupy"])
    if second == "numba":
        from numba import cuda

        def other(size):
            return cuda.device_array(size, "u1")
    else:
        other = pytorch_storage()
    live = job([lambda size: cupy.empty(size, "u1"), other], int(seed))
    return sim.peak_bytes() / live


if __name__ == "__main__":
    print(measure(*sys.argv[1:]))
