"""What a planned function's allocations cost on the host, beside the pools. Pass --simulate where there is no GPU."""

import sys
import time

import cupool
import cupool.sim
from cupool.plan import planned

if "--simulate" in sys.argv:
    cupool.sim.enable(data=False, streams="eager")

import cupy


def temporaries(count: int) -> None:
    for index in range(count):
        held = cupy.empty(1024 << index % 8, cupy.uint8)
    del held


def microseconds(function, count: int) -> float:
    best = float("inf")
    for _ in range(7):
        start = time.process_time()
        for _ in range(200):
            function(count)
        best = min(best, time.process_time() - start)
    return best / 200 * 1e6


def report(name: str, make) -> None:
    one, many = microseconds(make(), 1), microseconds(make(), 101)
    each = (many - one) / 100
    print(f"{name:14} {each:5.2f} µs for each cupy.empty and its free, and {one - each:5.1f} µs a call")


report("CuPy's pool", lambda: temporaries)
cupool.install()
report("cupool", lambda: temporaries)
report("planned", lambda: planned(temporaries))
