"""Who else can give memory back when an allocation runs short."""

from typing import Protocol

from cupool._cupy.interrupts import WeakRegistry


class Reserve(Protocol):
    """Keeps blocks only to save time, as a planned function keeps its arenas between calls."""

    def give_way(self, device: int) -> None:
        """Drop the blocks on `device` that are not in use. It may be called from any thread."""


reserves: WeakRegistry[Reserve] = WeakRegistry()


def release_reserves(device: int) -> None:
    for reserve in reserves.alive():
        reserve.give_way(device)
