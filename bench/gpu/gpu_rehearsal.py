"""The simulated machine on which the GPU check rehearses. It is no kinder than a real one."""

import contextlib
import sys

from cupool import DriverError, sim

MACHINE = {"devices": 2, "context_bytes": "512MiB", "streams": "busy", "fresh_fences": "pending"}


def start(capacity: str, purpose: str) -> None:
    """Every process of a step calls this as it starts. `purpose` is "tests", "benchmark" or "disguised".

    For tests, kernels compute. A benchmark runs at its full size, so its memory is only counted. One that would set up
    a roomier simulator for itself is run disguised: it is told that this is a GPU.
    """
    sys.modules["torch"] = sys.modules["rmm"] = None  # they cannot run on the simulator
    if purpose == "tests":
        with contextlib.suppress(DriverError):  # there is no C++ compiler, so the tests that need results are skipped
            sim.enable(capacity=capacity, kernels=True, **MACHINE)
    sim.enable(capacity=capacity, data=purpose == "tests", **MACHINE)
    if purpose == "disguised":
        sim.enabled = lambda: False
