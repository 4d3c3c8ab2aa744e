"""The pools that an installed pool has replaced: CuPy's own, or one with another backend.

Arrays that are older than the installed pool still live in them, so its limit counts them too.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from cupool._alloc.base import Allocator
from cupool._cupy import binding
from cupool._cupy.interrupts import WeakRegistry
from cupool._native import active_devices, ffi, lib


@dataclass
class Predecessors:
    ours: WeakRegistry[Allocator] = field(default_factory=WeakRegistry)  # each closes when its last block dies
    cupys: list[Any] = field(default_factory=list)

    def held_bytes(self, device: int) -> int:
        held = 0
        counters = ffi.new("cp_counters *")
        for pool in self._handles(device):
            if not lib.cp_pool_is_lost(pool) and lib.cp_pool_counters(pool, counters) == lib.CP_OK:
                held += counters.held_bytes
        if self.cupys and device in active_devices():
            with binding.on_device(device):
                held += sum(pool.total_bytes() for pool in self.cupys)
        return held

    def share_of(self, limit: int, device: int) -> int:
        """The part of a limit that they leave. It grows as their arrays die."""
        return max(1, limit - self.held_bytes(device)) if limit else 0

    def trim(self, device: int) -> None:
        for pool in self._handles(device):
            lib.cp_pool_trim(pool, ffi.NULL)
        for theirs in self.cupys:
            binding.trim(theirs, device)

    def _handles(self, device: int) -> Iterator[Any]:
        for allocator in self.ours.alive():  # which keeps it open meanwhile
            if pool := lib.cp_registry_find(allocator._registry, device):
                yield pool
