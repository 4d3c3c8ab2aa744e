"""Who else can give memory back when an allocation runs short."""

from typing import Protocol

from cupool._cupy import fft_plans
from cupool._cupy.interrupts import WeakRegistry


class Reserve(Protocol):
    """Keeps blocks only to save time, as a planned function keeps its arenas between calls."""

    def give_way(self, device: int) -> None:
        """Drop the blocks on `device` that are not in use. It may be called from any thread."""


reserves: WeakRegistry[Reserve] = WeakRegistry()


def release_reserves(device: int) -> None:
    for reserve in reserves.alive():
        reserve.give_way(device)


def release_fft_plans(device: int, lacking: int) -> bool:
    """For a request that still lacks this many bytes after everything cheaper was tried. Plans are slow to make.

    Returns whether the request is worth another try. If that fails too, call this again.
    """
    return fft_plans.drop_idle(device, lacking)
