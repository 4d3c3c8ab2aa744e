"""Serving one call's allocations from arenas that were planned on a recording. Importing this imports CuPy.

Each stream of the call has an arena of its own, within which reuse follows the stream's order. The nth request of a
size gets the place of the nth recorded one of that size, so an extra or missing allocation disturbs no other size.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from sys import is_finalizing
from threading import get_ident
from typing import Any

from cupy.cuda import MemoryPointer, UnownedMemory, get_current_stream
from cupy.cuda.runtime import getDevice

from cupool._cupy.interrupts import finalizer
from cupool._native import core
from cupool.plan._buffers import POOL_ALIGNMENT
from cupool.plan._errors import StateError
from cupool.plan._memory import Piece
from cupool.plan._recording import Interposer, captures
from cupool.plan._stream_arena import BUSY, FROM_POOL, IDLE, Place, StreamArena, StreamPlan
from cupool.plan._streams import PER_THREAD, StreamRef


class _Cursor:
    """How far one call has got through one stream's plan. With no arena, every request goes to the pool."""

    def __init__(self, ref: StreamRef, plan: StreamPlan | None, arena: StreamArena | None) -> None:
        self.ref, self.device = ref, ref.device
        self.stream = get_current_stream(ref.device)  # None once the call is over, since a temporary may outlive it
        self.may_capture = ref.handle >= PER_THREAD
        self.thread: int | None = get_ident()  # None once the call is over
        self.places = plan.places if plan else {}
        self.upcoming: dict[int, Iterator[Place]] = {}
        self.arena = arena

    def finish(self) -> None:
        self.thread = None
        if self.arena is not None:
            self.arena.handover.end()
        self.arena = self.stream = None


class _Temporary(Piece, UnownedMemory):  # type: ignore[misc]
    """A block in an arena."""

    __slots__ = ("arena", "cursor", "extra_streams", "place")
    arena: StreamArena
    place: Place
    cursor: _Cursor | None  # None once it has been freed
    extra_streams: tuple[StreamRef, ...]

    def _whole(self) -> Any:
        return self.arena.block.owner

    def _record_stream(self, pool: object, stream: Any) -> None:
        assert self.cursor is not None
        self.extra_streams += tuple(StreamRef.named(stream, self.device_id) - {self.cursor.ref})

    @finalizer
    def __del__(self, finalizing: Callable[[], bool] = is_finalizing) -> None:
        cursor = getattr(self, "cursor", None)  # a Ctrl-C may have come before it was set
        if cursor is None or finalizing():
            return
        arena = self.arena
        if (
            cursor.thread == get_ident()
            and get_current_stream(cursor.device) is cursor.stream
            and getDevice() == cursor.device
            and not (self.extra_streams or (cursor.may_capture and captures(cursor.stream)))
        ):
            _, first, end = self.place
            arena.busy[first:end] = IDLE * (end - first)
        elif arena.process == os.getpid():
            if cursor.thread == get_ident() or core.may_call_cuda():
                arena.free(self.place, self._streams_at_free(cursor))
            else:
                arena.free_without_cuda(self.place, {ref.detached() for ref in (cursor.ref, *self.extra_streams)})
            self.cursor = None

    def _streams_at_free(self, cursor: _Cursor) -> set[StreamRef]:
        current = StreamRef.at_free(cursor.device)
        earlier = {cursor.ref, *self.extra_streams} - current
        return current | {ref if cursor.thread else ref.detached() for ref in earlier}


class Replay(Interposer):
    """One call. `arenas` has an entry for each plan, which is filled on first use."""

    def __init__(self, plans: Sequence[StreamPlan], arenas: list[StreamArena | None]) -> None:
        super().__init__()
        self.hits = self.fallbacks = self._results = 0
        self._plans, self._arenas = plans, arenas
        self._cursors: dict[StreamRef, _Cursor] = {}
        self._cursor: _Cursor | None = None  # of the last request
        self._out_of_memory = False

    @property
    def deviated(self) -> bool:
        """Whether the call's requests differed from the recorded ones, or were fewer."""
        return self.fallbacks > 0 or self.hits + self._results != sum(plan.requests for plan in self._plans)

    def malloc(self, size: int) -> Any:
        thread = self.thread
        if thread != get_ident() or not size:
            return self.pool_malloc(size)
        self.thread = None  # a finalizer or a signal handler that allocates in here goes to the pool
        try:
            cursor = self._cursor
            device = getDevice()
            stream = get_current_stream(device)
            if cursor is None or stream is not cursor.stream or device != cursor.device:
                if captures(stream):
                    return self._from_pool(size)
                cursor = self._cursor = self._cursor_of(StreamRef.of(stream, device))
            elif cursor.may_capture and captures(stream):
                return self._from_pool(size)

            size = int(size)
            rounded = size + -size % POOL_ALIGNMENT
            upcoming = cursor.upcoming.get(rounded)
            if upcoming is None:
                upcoming = cursor.upcoming[rounded] = iter(cursor.places.get(rounded, ()))
            place = next(upcoming, None)
            if place is FROM_POOL:
                self._results += 1
                return self._from_pool(size)
            if place is None or cursor.arena is None or cursor.arena.busy.find(1, place[1], place[2]) >= 0:
                self.fallbacks += 1
                return self._from_pool(size)

            arena = cursor.arena
            offset, first, end = place
            temporary = _Temporary(arena.block.address + offset, size, arena, device)
            temporary.arena = arena
            temporary.place = place
            temporary.extra_streams = ()
            temporary.cursor = cursor
            arena.busy[first:end] = BUSY * (end - first)  # last, once there is a finalizer that undoes it
            self.hits += 1
            return MemoryPointer(temporary, 0)
        finally:
            self.thread = thread

    def _cursor_of(self, ref: StreamRef) -> _Cursor:
        """The nth stream that the call uses gets the nth plan."""
        if ref not in self._cursors:
            number = len(self._cursors)
            known = number < len(self._plans) and self._plans[number].device == ref.device
            plan = self._plans[number] if known else None
            arena = self._open(number, ref) if plan and plan.plan.size else None
            self._cursors[ref] = _Cursor(ref, plan, arena)
        return self._cursors[ref]

    def _open(self, number: int, ref: StreamRef) -> StreamArena | None:
        if self._out_of_memory:
            return None
        with suppress(MemoryError, StateError):  # the pool may yet serve the blocks one by one
            arena = self._arenas[number] or StreamArena(self._plans[number], self.pool_malloc)
            self._arenas[number] = arena
            arena.begin(ref)
            return arena
        return None

    def _from_pool(self, size: int) -> Any:
        try:
            return self.pool_malloc(size)
        except MemoryError:
            if not any(self._arenas):
                raise
        # A call that has deviated may need the very memory that its arenas hold.
        self._out_of_memory = True
        self._finish_cursors()
        self._arenas[:] = [None] * len(self._arenas)
        return self.pool_malloc(size)

    def _finish_cursors(self) -> None:
        for cursor in self._cursors.values():
            cursor.finish()

    def finish(self) -> None:
        super().finish()
        self._finish_cursors()
        self._arenas = []
