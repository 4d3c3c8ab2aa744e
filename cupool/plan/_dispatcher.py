"""Decides whether a call of a planned function is recorded, served from arenas or left alone."""

import gc
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from cupy import cuda

from cupool._alloc import capi, shortage
from cupool._alloc.pool import DevicePool, MemoryPool
from cupool._cupy import watch
from cupool._cupy.interrupts import finalizer
from cupool._native import active_devices, core
from cupool.plan._plan import Plan
from cupool.plan._planned_stats import PlannedStats
from cupool.plan._recording import Interposer, Recording, captures, interposed
from cupool.plan._replay import Replay
from cupool.plan._stream_arena import StreamArena, StreamPlan, plan_streams
from cupool.plan._streams import StreamRef


@dataclass(eq=False)
class _ArenaSet:
    """An arena for each stream of one call. Calls that run at once need a set each."""

    arenas: list[StreamArena | None]
    last_stream: StreamRef | None = None
    replay: Replay | None = None  # the call that is using it


@dataclass(eq=False)
class _DeviceState:
    """What is known of the calls that begin on one device."""

    plans: list[StreamPlan] | None = None
    arena_sets: list[_ArenaSet] = field(default_factory=list)  # the least recently used is first
    recording: Recording | None = None  # the call that is being recorded
    deviations: int = 0  # calls in a row that differed from the recording
    most_deviations: int = 3  # then it is recorded again. This doubles, in case the function never repeats itself.


@dataclass(eq=False)
class _Call:
    """What one call has claimed, and must give up however it ends."""

    state: _DeviceState
    recording: Recording | None = None
    replay: Replay | None = None
    plans: list[StreamPlan] | None = None
    arena_set: _ArenaSet | None = None
    interrupted: bool = False  # then it was cut short, which says nothing about the plan


class Dispatcher:
    def __init__(self, most_arena_sets: int, time_limit: float) -> None:
        self._most_arena_sets, self._time_limit = most_arena_sets, time_limit
        self._lock = threading.RLock()
        self._states: dict[int, _DeviceState] = {}
        self._calls = self._recordings = self._hits = self._fallbacks = 0
        shortage.reserves.add(self)
        capi.ask_python_when_short()

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        ref = StreamRef.current()
        with self._lock:
            self._calls += 1
            call = _Call(self._states.get(ref.device) or self._states.setdefault(ref.device, _DeviceState()))
        # An outer planned call plans this one's blocks with its own. A graph's blocks are the pool's to keep.
        if interposed() or captures(cuda.get_current_stream()):
            return function(*args, **kwargs)
        try:
            self._begin(call, ref)
            if call.replay:
                return call.replay.run(function, args, kwargs)
            if not call.recording:
                return function(*args, **kwargs)
            result = call.recording.run(function, args, kwargs)
            plans = plan_streams(call.recording.allocations, self._time_limit)
            with self._lock:
                call.state.plans = plans
                self._recordings += 1
            return result
        except KeyboardInterrupt:
            call.interrupted = True
            raise
        finally:
            self._end(call)

    def _begin(self, call: _Call, ref: StreamRef) -> None:
        """Claim the recording or a set of arenas, if either is to be had."""
        state = call.state
        with self._lock:
            if state.plans is None:
                if state.recording is None:
                    state.recording = call.recording = Recording()
                return
            call.plans = state.plans
            arena_set = call.arena_set = self._idle_arena_set(state, len(call.plans), ref)
            if arena_set is not None:
                arena_set.replay = call.replay = Replay(call.plans, arena_set.arenas)
                arena_set.last_stream = ref
                state.arena_sets = [each for each in state.arena_sets if each is not arena_set] + [arena_set]

    def _idle_arena_set(self, state: _DeviceState, streams: int, ref: StreamRef) -> _ArenaSet | None:
        """The one that this stream used last; or else a new one; or else the one that has been idle longest."""
        idle = [each for each in state.arena_sets if each.replay is None]
        for arena_set in idle:
            if arena_set.last_stream == ref:
                return arena_set
        if len(state.arena_sets) < self._most_arena_sets:
            return _ArenaSet([None] * streams)
        return idle[0] if idle else None

    @finalizer
    def _end(self, call: _Call) -> None:
        state, replay, arena_set = call.state, call.replay, call.arena_set
        if call.recording:
            call.recording.allocations = []  # the call's results refer to the recording for as long as they live
            state.recording = call.recording = None
        if replay is None or arena_set is None:
            return
        deviated = replay.deviated
        with self._lock:
            # The traceback of an exception keeps `call`, which must not keep the arenas.
            arena_set.replay = call.replay = call.arena_set = None
            self._hits += replay.hits
            self._fallbacks += replay.fallbacks
            if state.plans is call.plans and not call.interrupted:
                state.deviations = state.deviations + 1 if deviated else 0
            if state.deviations == state.most_deviations:
                state.plans, state.arena_sets, state.deviations = None, [], 0
                state.most_deviations *= 2

    def give_way(self, device: int) -> None:
        """Drop the arenas on `device` that no call is using. Not during a capture, which their waits would spoil."""
        dropped = []
        with self._lock:
            for state in list(self._states.values()):
                for arena_set in state.arena_sets:
                    for number, arena in enumerate(arena_set.arenas):
                        if arena and arena.block.device == device and arena_set.replay is None and not _capturing():
                            dropped.append(arena)
                            arena_set.arenas[number] = None
        dropped.clear()  # this may wait for other streams, so the lock is not held

    def stats(self) -> PlannedStats:
        with self._lock:
            arena_sets = [each for state in self._states.values() for each in state.arena_sets]
            held = sum(arena.block.size for each in arena_sets for arena in each.arenas if arena)
            return PlannedStats(self._calls, self._recordings, self._hits, self._fallbacks, held)

    def plans(self) -> tuple[Plan, ...]:
        with self._lock:
            return tuple(each.plan for state in self._states.values() for each in state.plans or ())

    def clear(self) -> None:
        with self._lock:
            for state in self._states.values():
                state.arena_sets = []

    def reset(self) -> None:
        with self._lock:
            self._states = {}


def _capturing() -> bool:
    return watch.capturing(cuda.get_current_stream())


@finalizer
def _give_way_to_cupys_pool(phase: str, details: dict[str, int]) -> None:
    """CuPy's own pool tells nobody that it has run short, but it does call `gc.collect()` before its last try."""
    if details["generation"] < 2 or phase != "start" or gc.get_count()[0] > gc.get_threshold()[0] > 0:
        return  # not a collection that someone asked for
    if not core.may_call_cuda():
        return
    owner = getattr(cuda.get_allocator(), "__self__", None)
    while isinstance(owner, Interposer):
        owner = getattr(owner.pool_malloc, "__self__", None)
    if not isinstance(owner, (MemoryPool, DevicePool)):
        for device in active_devices():
            shortage.release_reserves(device)


gc.callbacks.append(_give_way_to_cupys_pool)
