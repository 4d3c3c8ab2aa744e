"""What this process's pools, and in a dry run its simulated devices, hold now."""

import contextlib
import sys
from collections.abc import Iterator

from cupool._alloc.base import Stats, allocators
from cupool._alloc.pool import MemoryPool
from cupool._native import ffi, lib
from cupool._util.errors import CupoolError


def pools() -> Iterator[tuple[int, str, Stats]]:
    """The device, backend and counters of each pool that has been used."""
    for pool in (each for each in allocators() if isinstance(each, MemoryPool)):
        for device in pool._handles():
            with contextlib.suppress(CupoolError):  # the program may have reset the device
                part = pool.device(device)
                yield device, part.backend, part.stats()


def device_bytes(device: int) -> int:
    """All that the device has, or 0 if the driver will not say."""
    info = ffi.new("cp_device_info *")
    return int(info.total_bytes) if lib.cp_device_describe(device, info) == lib.CP_OK else 0


def is_in_use() -> bool:
    from cupool import sim

    return bool(sim.active_contexts())


def take_refused_bytes() -> int:
    from cupool.sim._control import _driver

    return int(_driver().cusim_take_refused_bytes())


def on_current_device() -> tuple[int, int, int]:
    """The bytes that are live, idle in cupool's cache, and free."""
    from cupool import sim

    cupy = sys.modules.get("cupy")
    current = cupy.cuda.runtime.getDevice() if cupy else 0
    own = [stats for device, _, stats in pools() if device == current]
    idle = sum(stats.held_bytes + stats.host_bytes - stats.live_bytes for stats in own)
    held = sim.held_bytes(current)
    return held - idle, idle, device_bytes(current) - held
