"""A plan's memory, allocated on first use."""

import threading
from collections.abc import Mapping
from typing import Any, Self

from cupool.plan._buffers import Name
from cupool.plan._errors import StateError
from cupool.plan._memory import Array, Block, NamedMemory, Source, allocate_blobs
from cupool.plan._plan import Plan, require_plan
from cupool.plan._streams import Handover


class Arena(NamedMemory):
    """The memory of one plan: for an offset plan, a single allocation.

    Taking an array orders the current stream after the arena's last one. To keep arrays and run them on changing
    streams, put each pass in `with arena:`.

    Args:
        source: None for CuPy's current allocator, a `MemoryPool`, or `cupool.host_pool()` for NumPy arrays.
    """

    def __init__(self, plan: Plan, *, source: Any = None) -> None:
        self._plan, self._source = require_plan(plan), Source(source)
        self._handover = Handover(self._source.host)
        self._blocks: list[Block] = []
        self._lock = threading.RLock()
        self._entered = False

    @property
    def plan(self) -> Plan:
        return self._plan

    @property
    def total_bytes(self) -> int:
        """0 before the first use and after `clear`, and otherwise the plan's size."""
        return sum(block.size for block in self._blocks)

    def _names(self) -> Mapping[Name, object]:
        return self._plan

    def __getitem__(self, name: Name) -> Array:
        place = self._plan[name]
        with self._lock:
            self._begin()
            return self._blocks[place.blob].view(place.offset, place.size)

    def _begin(self) -> None:
        if not self._blocks:
            self._blocks = allocate_blobs(self._source, self._plan.blobs, self._handover)
        self._source.begin(self._handover)

    def __enter__(self) -> Self:
        with self._lock:
            if self._entered:
                raise StateError("the arena is already in a pass; use a PoolSet to run several at once")
            self._begin()
            self._entered = True
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._entered = False
            self._source.end(self._handover)

    def clear(self) -> None:
        """Give the memory back, once no array refers to it. The next use allocates anew."""
        with self._lock:
            if self._entered:
                raise StateError("the arena cannot be cleared in the middle of a pass")
            self._blocks = []
            self._handover = Handover(self._source.host)
