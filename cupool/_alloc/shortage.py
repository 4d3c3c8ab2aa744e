"""Who else can give memory back when an allocation runs short. The core asks; see csrc/relocate/recover.c."""

from typing import Protocol

from cupool._alloc.base import Allocator, allocators
from cupool._cupy import binding, fft_plans
from cupool._cupy.interrupts import WeakRegistry
from cupool._native import ffi, lib


class Reserve(Protocol):
    """Keeps blocks only to save time, as a planned function keeps its arenas between calls."""

    def give_way(self, device: int) -> None:
        """Drop the blocks on `device` that are not in use. It may be called from any thread."""


reserves: WeakRegistry[Reserve] = WeakRegistry()


def release_reserves(device: int) -> None:
    for reserve in reserves.alive():
        reserve.give_way(device)


def trim_other_pools(asking: Allocator, device: int) -> None:
    """Return the idle memory of this process's other pools on the device, CuPy's own included."""
    for other in allocators():
        if other is not asking and other._options.backend not in ("pinned", "pageable") and device in other._handles():
            lib.cp_pool_trim(other._handles()[device], ffi.NULL)
    if binding.loaded() and device == binding.current_device():
        default = binding.module().get_default_memory_pool()
        if binding.is_cupys_pool(default):
            binding.trim(default, device)


def release_fft_plans(device: int, lacking: int) -> bool:
    """For a request that still lacks this many bytes after everything cheaper was tried. Plans are slow to make.

    Returns whether the request is worth another try. If that fails too, call this again.
    """
    return fft_plans.drop_idle(device, lacking)
