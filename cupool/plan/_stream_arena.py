"""The plan and the arena for the allocations that a planned function makes on one stream. Importing this imports CuPy.

The plan only suggests where a block goes. The arena knows which of its bytes are in use, and a block is placed only on
bytes that are not. So no difference between a call and the recorded one can make two live blocks overlap.
"""

import os
import time
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from cupool._native import lib
from cupool.plan._buffers import POOL_ALIGNMENT, Table
from cupool.plan._memory import Block, Source, allocate_blobs
from cupool.plan._plan import Blob
from cupool.plan._recording import Allocation
from cupool.plan._search import search
from cupool.plan._streams import PER_THREAD, Handover, StreamRef

# An offset, and the cells [first, end) that the block covers. The arena is cut into cells at every block's edges.
Place = tuple[int, int, int]
FROM_POOL: Place = (-1, 0, 0)  # the recorded block was not a temporary, so this one is expected to come from the pool
BUSY, IDLE = bytearray([1]), bytearray([0])
_in_graphs: list[Block] = []


def _rounded(size: int) -> int:
    return size + -size % POOL_ALIGNMENT


class StreamPlan:
    """`places` lists, for each rounded size, where the first request of that size goes, then the second, and so on."""

    def __init__(self, allocations: Sequence[Allocation], seconds: float) -> None:
        self.device = allocations[0].ref.device
        self.requests = len(allocations)
        rows = [(each.lower, each.upper, _rounded(each.size), POOL_ALIGNMENT) for each in allocations if each.temporary]
        table = Table(range(len(rows)), *np.array(rows, np.int64).reshape(-1, 4).T)
        self.plan = search(table, "offsets", seconds)
        start = self.plan._place
        end = start + table.size
        edges = np.unique(np.concatenate([start, end]))
        self.cells = len(edges)
        places = zip(start.tolist(), edges.searchsorted(start).tolist(), edges.searchsorted(end).tolist(), strict=True)
        self.places: dict[int, list[Place]] = {}
        for each in allocations:
            self.places.setdefault(_rounded(each.size), []).append(next(places) if each.temporary else FROM_POOL)


def plan_streams(allocations: Sequence[Allocation], seconds: float) -> list[StreamPlan]:
    """One plan for each stream, in order of first use."""
    by_stream: dict[StreamRef, list[Allocation]] = {}
    for allocation in allocations:
        by_stream.setdefault(allocation.ref, []).append(allocation)
    deadline = time.monotonic() + seconds
    return [
        StreamPlan(own, (deadline - time.monotonic()) / (len(by_stream) - done))
        for done, own in enumerate(by_stream.values())
    ]


class StreamArena:
    """The memory of a `StreamPlan`, and which of its cells are in use."""

    def __init__(self, plan: StreamPlan, malloc: Callable[[int], Any]) -> None:
        self.handover = Handover()
        source = Source(SimpleNamespace(malloc=malloc))
        [self.block] = allocate_blobs(source, [Blob(plan.plan.size, 256)], self.handover)
        self.busy = bytearray(plan.cells)
        # Places that stay busy until a later call has waited for their streams, and those that have no fence yet.
        self._freed: dict[Place, set[StreamRef]] = {}
        self.process = os.getpid()

    def begin(self, ref: StreamRef) -> None:
        ready = []
        for place, unfenced in self._freed.copy().items():
            if not any(each.capturing() for each in unfenced):
                ready.append(place)
                for each in unfenced:
                    self.handover.fence(each)
        self.handover.begin(ref)
        for place in ready:
            _, first, end = place
            self.busy[first:end] = IDLE * (end - first)
            del self._freed[place]

    def free(self, place: Place, users: set[StreamRef]) -> None:
        """Let a later call have the place, once it has waited for these streams."""
        if any(ref.handle >= PER_THREAD and ref.capturing() for ref in users):
            self._keep_for_graph()
            return
        for ref in users:
            self.handover.fence(ref)
        self._put_back(place, set())

    def free_without_cuda(self, place: Place, users: set[StreamRef]) -> None:
        """The same in a host callback, where there is no asking which stream a capture is on."""
        if lib.cp_capture_is_open():
            self._keep_for_graph()
            return
        for ref in users:
            self.handover.add_stream(ref)  # for when no call comes before the arena's own free
        self._put_back(place, users)

    def _put_back(self, place: Place, unfenced: set[StreamRef]) -> None:
        if self.block.finalized:  # the garbage collector took the arena just before the temporary that held it
            self.block.drain()
        self._freed[place] = unfenced

    def _keep_for_graph(self) -> None:
        """A graph has an address in the arena, and may be launched at any time from now on."""
        if self.block not in _in_graphs:
            _in_graphs.append(self.block)
