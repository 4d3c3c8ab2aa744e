"""The pools that an installed pool has replaced. Arrays that are older than it still live in them."""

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
        for allocator in self.ours.alive():
            pool = lib.cp_registry_find(allocator._registry, device)
            if pool and not lib.cp_pool_is_lost(pool) and lib.cp_pool_counters(pool, counters) == lib.CP_OK:
                held += counters.held_bytes
        if self.cupys and device in active_devices():
            with binding.on_device(device):
                held += sum(pool.total_bytes() for pool in self.cupys)
        return held
