"""Serving a call's allocations from arenas that were planned on a recording. Importing this imports CuPy.

The plan only suggests where a block goes. Each arena knows which of its bytes are in use, and a block is placed only
on bytes that are not, so no difference between this call and the recorded one can make two live blocks overlap.

Each stream of a call has a *lane*: a plan and an arena of its own, within which reuse follows the stream's order. A
request gets the place of the recorded one that had its size and its turn among that size, so an extra or missing
allocation disturbs only those of the same size.
"""

import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from sys import is_finalizing
from threading import get_ident
from typing import Any

import numpy as np
from cupy.cuda import MemoryPointer, get_current_stream
from cupy.cuda.runtime import getDevice

from cupool.plan._buffers import POOL_ALIGNMENT, Table
from cupool.plan._device_bytes import Piece
from cupool.plan._errors import StateError
from cupool.plan._memory import Block, Source, allocate_blobs
from cupool.plan._plan import Blob
from cupool.plan._recording import Interposer, Note, captures
from cupool.plan._search import search
from cupool.plan._streams import PER_THREAD, Handover, Use, keep_alive

# An offset, and the cells [first, end) that the block covers. The arena is cut into cells at every block's edges.
Place = tuple[int, int, int]
_POOL: Place = (-1, 0, 0)  # the recorded block was not a temporary, so this one is expected to come from the pool
_BUSY, _IDLE = bytearray([1]), bytearray([0])
_in_graphs: list[Block] = []


def _rounded(size: int) -> int:
    return size + -size % POOL_ALIGNMENT


class Lane:
    """The plan for one stream's allocations."""

    def __init__(self, notes: Sequence[Note], seconds: float) -> None:
        self.device, self.requests = notes[0].use.device, len(notes)
        rows = [(note.lower, note.upper, _rounded(note.size), POOL_ALIGNMENT) for note in notes if note.temporary]
        table = Table(range(len(rows)), *np.array(rows, np.int64).reshape(-1, 4).T)
        self.plan = search(table, "offsets", seconds)
        start, end = self.plan._place, self.plan._place + table.size
        edges = np.unique(np.concatenate([start, end]))
        self.cells = len(edges)
        places = zip(start.tolist(), edges.searchsorted(start).tolist(), edges.searchsorted(end).tolist(), strict=True)
        self.places: dict[int, list[Place]] = {}
        for note in notes:
            self.places.setdefault(_rounded(note.size), []).append(next(places) if note.temporary else _POOL)


def plan_lanes(notes: Sequence[Note], seconds: float) -> list[Lane]:
    """One lane for each stream, in order of first use."""
    by_stream: dict[Use, list[Note]] = {}
    for note in notes:
        by_stream.setdefault(note.use, []).append(note)
    deadline = time.monotonic() + seconds
    return [
        Lane(own, (deadline - time.monotonic()) / (len(by_stream) - done))
        for done, own in enumerate(by_stream.values())
    ]


class _Allocator:
    """What `Source` takes for a pool."""

    def __init__(self, malloc: Callable[[int], Any]) -> None:
        self.malloc = malloc


class LaneArena:
    """A lane's memory, and which of its cells are in use."""

    def __init__(self, lane: Lane, malloc: Callable[[int], Any]) -> None:
        self.handover = Handover()
        [self.block] = allocate_blobs(Source(_Allocator(malloc)), [Blob(lane.plan.size, 256)], self.handover)
        self.busy = bytearray(lane.cells)
        self.returned: deque[Place] = deque()  # freed out of turn: busy until a later call has waited for them
        self.process = os.getpid()

    def begin(self, use: Use) -> None:
        fenced = len(self.returned)
        self.handover.begin(use)
        for _ in range(fenced):
            _, first, end = self.returned.popleft()
            self.busy[first:end] = _IDLE * (end - first)

    def free_out_of_turn(self, place: Place, uses: set[Use]) -> None:
        if any(use.reachable() and captures(use.stream) for use in uses):
            # A graph has the address, and may be launched at any time from now on.
            if self.block not in _in_graphs:
                _in_graphs.append(self.block)
            return
        for use in uses:
            self.handover.also(use)
        self.returned.append(place)
        if self.block.finalized:  # by the garbage collector, just before the piece that held it
            self.block.drain()


class _Turn:
    """One call's use of one lane. With no arena, it has no places but those that are the pool's anyway."""

    def __init__(self, use: Use, lane: Lane | None, arena: LaneArena | None) -> None:
        self.use, self.stream, self.device = use, use.stream, use.device
        self.may_capture = use.stream.ptr >= PER_THREAD
        self.thread: int | None = get_ident()
        self.places = lane.places if lane else {}
        self.upcoming: dict[int, Iterator[Place]] = {}
        self.arena = arena

    def finish(self) -> None:
        self.thread = None
        if (arena := self.arena) is not None:
            self.arena = None
            if 1 in arena.busy:  # some piece outlives the call, and its finalizer needs the stream
                keep_alive(self, self.use)
            arena.handover.end()


class _Temporary(Piece):
    __slots__ = ("__weakref__", "guests", "place", "turn")
    place: Place
    turn: _Turn
    guests: tuple[Use, ...]

    def _whole(self) -> Any:
        return self._owner.block.owner

    def _record_stream(self, pool: object, stream: Any) -> None:
        for use in Use.named(stream, self.device_id) - {self.turn.use}:
            self.guests += (use,)
            keep_alive(self, use)

    def __del__(self, finalizing: Callable[[], bool] = is_finalizing) -> None:
        if finalizing():
            return
        turn = self.turn
        if (
            turn.thread == get_ident()
            and get_current_stream(turn.device) is turn.stream
            and getDevice() == turn.device
            and not (self.guests or (turn.may_capture and captures(turn.stream)))
        ):
            _, first, end = self.place
            self._owner.busy[first:end] = _IDLE * (end - first)
        elif self._owner.process == os.getpid():
            current = Use.at_free(turn.device)
            earlier = (use if turn.thread or use in current else use.lapsed() for use in (turn.use, *self.guests))
            self._owner.free_out_of_turn(self.place, {*current, *earlier})


class Replay(Interposer):
    """One call. `arenas` has a place for each lane, which is filled on first use."""

    def __init__(self, lanes: Sequence[Lane], arenas: list[LaneArena | None]) -> None:
        super().__init__()
        self.hits = self.fallbacks = self._results = 0
        self._lanes, self._arenas = lanes, arenas
        self._turns: dict[Use, _Turn] = {}
        self._turn: _Turn | None = None
        self._starved = False

    @property
    def strayed(self) -> bool:
        """A missing request counts too: later ones of its size took the wrong places, which may be the pool's."""
        return self.fallbacks > 0 or self.hits + self._results != sum(lane.requests for lane in self._lanes)

    def malloc(self, size: int) -> Any:
        thread = self.thread
        if thread != get_ident() or not size:
            return self.pool_malloc(size)
        self.thread = None  # a finalizer or a signal handler that allocates in here goes to the pool
        try:
            turn, device = self._turn, getDevice()
            stream = get_current_stream(device)
            if turn is None or stream is not turn.stream or device != turn.device:
                if captures(stream):
                    return self._from_pool(size)
                turn = self._turn = self._turn_of(Use.of(stream, device))
            elif turn.may_capture and captures(stream):
                return self._from_pool(size)

            rounded = size + -size % POOL_ALIGNMENT
            upcoming = turn.upcoming.get(rounded)
            if upcoming is None:
                upcoming = turn.upcoming[rounded] = iter(turn.places.get(rounded, ()))
            place, arena = next(upcoming, None), turn.arena
            if place is None or place is _POOL or arena is None or arena.busy.find(1, place[1], place[2]) >= 0:
                self.fallbacks += place is not _POOL
                self._results += place is _POOL
                del arena
                return self._from_pool(size)

            offset, first, end = place
            arena.busy[first:end] = _BUSY * (end - first)
            piece = _Temporary(arena.block.address + offset, size, arena, device)
            piece.turn, piece.place, piece.guests = turn, place, ()
            self.hits += 1
            return MemoryPointer(piece, 0)
        finally:
            self.thread = thread

    def _turn_of(self, use: Use) -> _Turn:
        if use not in self._turns:
            number = len(self._turns)
            known = number < len(self._lanes) and self._lanes[number].device == use.device
            lane = self._lanes[number] if known else None
            self._turns[use] = _Turn(use, lane, self._open(number, use) if lane and lane.plan.size else None)
        return self._turns[use]

    def _open(self, number: int, use: Use) -> LaneArena | None:
        if self._starved:
            return None
        with suppress(MemoryError, StateError):  # the pool may yet serve the blocks one by one
            arena = self._arenas[number] = self._arenas[number] or LaneArena(self._lanes[number], self.pool_malloc)
            arena.begin(use)
            return arena
        return None

    def _from_pool(self, size: int) -> Any:
        try:
            return self.pool_malloc(size)
        except MemoryError:
            if not any(self._arenas):
                raise
        # A call that has strayed may need the very memory that its arenas hold.
        self._starved = True
        self._end_turns()
        self._arenas[:] = [None] * len(self._arenas)
        return self.pool_malloc(size)

    def _end_turns(self) -> None:
        for turn in self._turns.values():
            turn.finish()

    def finish(self) -> None:
        super().finish()
        self._end_turns()
        self._arenas = []
