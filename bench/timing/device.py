"""The device that a benchmark runs on, and ways to make it smaller."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from cupool import sim
from cupool._cupy import binding
from cupool._util.sizes import format_bytes
from cupool.cli import _probe

PAGE = 2 * 2**20


class UnavailableError(Exception):
    """This machine cannot run the measurement."""


@dataclass(frozen=True)
class Device:
    name: str
    simulated: bool
    computes: bool
    """False on a simulator whose kernels only take their turn, where no result can be checked."""


def start(simulate: bool, **options: object) -> Device:
    """The GPU, or the simulator with these options. One that runs already, as in a rehearsal, stays as it is."""
    if simulate and not sim.enabled():
        _probe.start_simulator(**options)
    if sim.enabled():
        return Device("simulator", True, int(binding.module().ones(1, "u4").get()[0]) == 1)
    if problem := _probe.driver_problem():
        sys.exit(f"Error: {problem}. --simulate rehearses the benchmark.")
    return Device(_probe.describe_device(binding.module().cuda.runtime.getDevice()).name, False, True)


def free_bytes() -> int:
    return binding.module().cuda.runtime.memGetInfo()[0]


@contextlib.contextmanager
def ballast(room: int) -> Iterator[None]:
    """Takes all of the device's free memory but `room`. It comes in pieces if the driver will not give it in one."""
    cuda = binding.module().cuda
    free, total = cuda.runtime.memGetInfo()
    if cuda.Device().attributes["Integrated"]:
        raise UnavailableError("the device shares the host's memory, and filling it would starve the system")
    if total - free > max(2 * 2**30, total // 16):  # more than a context and its kernels take
        raise UnavailableError(f"{format_bytes(total - free)} is in use, and filling the device could harm its user")
    with contextlib.ExitStack() as taken:
        wanted = piece = max(free - room, 0)
        while size := min(piece, wanted) // PAGE * PAGE:
            try:
                taken.callback(cuda.runtime.free, cuda.runtime.malloc(size))
                wanted -= size
            except cuda.runtime.CUDARuntimeError:
                piece = size // 2
        yield
