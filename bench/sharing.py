"""A job that alternates between CuPy and a second library: the memory held with one pool, and with one each.

python bench/sharing.py [--jobs 20]

It runs on the simulator, with streams that stay busy until somebody waits. A job's figure is the most that the device
ever held, divided by the most that was ever live. The table has the mean over the jobs, and the worst.
"""

import argparse
import ctypes
import random
import statistics
import subprocess
import sys
import types

import cupool
from cupool import sim

MIB = 2**20
ROUNDS = 10
PHASE_BYTES = 4096 * MIB
SECONDS = {"numba": "Numba", "c": "PyTorch's entry points"}
SETUPS = {
    "one": "one cupool pool",
    "two": "two cupool pools",
    "own": "CuPy's pool beside cupool's",
}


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


def measure(second, setup, seed):
    sim.enable(data=False, streams="busy")
    import cupy

    libraries = ["numba"] if second == "numba" else []
    cupool.install(libraries=[*libraries, "cupy"] if setup == "one" else libraries)
    if setup == "two":
        cupy.cuda.set_allocator(cupool.MemoryPool().malloc)
    if second == "numba":
        from numba import cuda

        def other(size):
            return cuda.device_array(size, "u1")
    else:
        other = pytorch_storage()
    live = job([lambda size: cupy.empty(size, "u1"), other], int(seed))
    return sim.peak_bytes() / live


def cell(second, setup, jobs):
    """Each job has a process of its own, because Numba's allocator is chosen once."""
    command = [sys.executable, __file__, "--measure", second, setup]
    figures = [float(subprocess.check_output([*command, str(seed)])) for seed in range(jobs)]
    return f"{statistics.mean(figures):.3f} ({max(figures):.3f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=20, help="how many random jobs to run")
    parser.add_argument("--measure", nargs=3, metavar=("SECOND", "SETUP", "SEED"), help="print one figure")
    options = parser.parse_args()
    if options.measure:
        print(measure(*options.measure))
        return
    print(f"| CuPy and | {' | '.join(SETUPS.values())} |\n|---|{'---:|' * len(SETUPS)}")
    for second, title in SECONDS.items():
        print(f"| {title} | {' | '.join(cell(second, setup, options.jobs) for setup in SETUPS)} |")


if __name__ == "__main__":
    main()
