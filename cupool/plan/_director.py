"""Deciding whether a call of a planned function is recorded, served from arenas or left alone."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from cupool.plan._plan import Plan
from cupool.plan._planned_stats import PlannedStats
from cupool.plan._recording import Recording, captures, interposed
from cupool.plan._replay import Lane, LaneArena, Replay, plan_lanes
from cupool.plan._streams import Use

_FIRST_PATIENCE = 3


@dataclass(eq=False)
class _Seat:
    """The arenas for one call at a time."""

    arenas: list[LaneArena | None]
    last: Use | None = None
    taken: bool = False


@dataclass(eq=False)
class _Program:
    """What is known of the calls that begin on one device."""

    lanes: list[Lane] | None = None
    seats: list[_Seat] = field(default_factory=list)  # the least recently used is first
    recording: bool = False
    strayed: int = 0  # calls in a row
    patience: int = _FIRST_PATIENCE  # doubles, so that a function that never repeats itself is seldom planned


class Director:
    def __init__(self, seats: int, time_limit: float) -> None:
        self._most_seats, self._time_limit = seats, time_limit
        self._lock = threading.RLock()
        self._programs: dict[int, _Program] = {}
        self._calls = self._recordings = self._hits = self._fallbacks = 0

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        use = Use.current()
        # An outer planned call plans this one's blocks with its own. A graph's blocks are the pool's to keep.
        left_alone = interposed() or captures(use.stream)
        with self._lock:
            self._calls += 1
            program = self._programs.get(use.device) or self._programs.setdefault(use.device, _Program())
            lanes, seat, record = program.lanes, None, False
            if not left_alone and lanes is not None:
                seat = self._take_seat(program, len(lanes), use)
            elif not left_alone and not program.recording:
                record = program.recording = True
        if record:
            return self._record(program, function, args, kwargs)
        if seat is None or lanes is None:
            return function(*args, **kwargs)

        replay = Replay(lanes, seat.arenas)
        try:
            return replay.run(function, args, kwargs)
        finally:
            with self._lock:
                seat.taken = False
                self._hits += replay.hits
                self._fallbacks += replay.fallbacks
                if program.lanes is lanes:
                    program.strayed = program.strayed + 1 if replay.strayed else 0
                if program.strayed == program.patience:
                    program.lanes, program.seats, program.strayed = None, [], 0
                    program.patience *= 2

    def _take_seat(self, program: _Program, lanes: int, use: Use) -> _Seat | None:
        idle = [seat for seat in program.seats if not seat.taken]
        seat = next((seat for seat in idle if seat.last == use), None)
        if seat is None and len(program.seats) < self._most_seats:
            seat = _Seat([None] * lanes)
        elif seat or idle:
            program.seats.remove(seat := seat or idle[0])
        else:
            return None
        program.seats.append(seat)
        seat.taken, seat.last = True, use
        return seat

    def _record(
        self, program: _Program, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        recording = Recording()
        try:
            result = recording.run(function, args, kwargs)
            lanes = plan_lanes(recording.notes, self._time_limit)
            with self._lock:
                program.lanes = lanes
                self._recordings += 1
            return result
        finally:
            recording.notes = []  # its results refer to it for as long as they live
            program.recording = False

    def stats(self) -> PlannedStats:
        with self._lock:
            seats = [seat for program in self._programs.values() for seat in program.seats]
            held = sum(arena.block.size for seat in seats for arena in seat.arenas if arena)
            return PlannedStats(self._calls, self._recordings, self._hits, self._fallbacks, held)

    def plans(self) -> tuple[Plan, ...]:
        with self._lock:
            return tuple(lane.plan for program in self._programs.values() for lane in program.lanes or ())

    def clear(self) -> None:
        with self._lock:
            for program in self._programs.values():
                program.seats = []

    def reset(self) -> None:
        with self._lock:
            self._programs = {}
