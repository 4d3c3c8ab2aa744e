"""Measures one pool on one trace."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from cupool._util.sizes import format_bytes
from cupool.cli._bench._contenders import CUPOOL, Contender, OpenPool
from cupool.cli._bench._machine import PAGE, Machine
from cupool.cli._bench._script import Script, play

FIT_STEP = 1.0025
NEARLY_FULL = 1.04
"""The size of the nearly full device, as a multiple of the peak of live bytes."""


@dataclass(frozen=True)
class Pass:
    """One replay of the trace. Its seconds include `driver_seconds`, the modelled cost of driver calls."""

    seconds: float
    driver_seconds: float | None
    mappings: int | None
    waits: int | None


@dataclass(frozen=True)
class Series:
    """The passes that one pool completed on one device."""

    device_bytes: int
    passes: list[Pass]
    ran_out: bool = False
    """Whether the next pass ran out of memory."""


@dataclass(frozen=True)
class Measurement:
    """A figure is None where it was not asked for, or the machine cannot tell. Unless named, the pass is the first."""

    peak_bytes: int | None = None
    fit_bytes: int | None = None
    mappings: int | None = None
    waits: int | None = None
    cold_seconds: float | None = None
    warm_seconds: float | None = None
    """The fastest of the later passes."""
    driver_seconds: float | None = None
    """The part of `cold_seconds` that is the modelled cost of driver calls."""
    last_pass_mappings: int | None = None
    all_passes_peak_bytes: int | None = None
    roomy: Series | None = None
    """The passes from which the figures above come."""
    nearly_full: Series | None = None
    held: list[int] | None = None
    """The bytes held after each allocation."""
    problem: str | None = None
    """Why there are no figures."""


class _Replay:
    """One pool, and the trace to play on it any number of times."""

    def __init__(self, machine: Machine, script: Script, pool: OpenPool, switches: list[Callable[[], object]]) -> None:
        self._machine, self._script, self._pool, self._switches = machine, script, pool, switches
        self.live: list[object] = [None] * script.trace.blocks

    def timed(self) -> Pass:
        before = self._machine.counts(self._pool)
        seconds, driver_seconds = self._play(self._pool.allocate)
        mappings, waits = (
            None if now is None or then is None else now - then
            for now, then in zip(self._machine.counts(self._pool), before, strict=True)
        )
        if waits is not None and self._machine.simulated and self._machine.has_cupy:
            waits -= self._script.own_waits
        return Pass(seconds + (driver_seconds or 0), driver_seconds, mappings, waits)

    def watched(self) -> list[int]:
        """One pass: the bytes held after each allocation."""
        held = []

        def allocate(size: int) -> object:
            block = self._pool.allocate(size)
            held.append(self._machine.held())
            return block

        self._play(allocate)
        return held

    def _play(self, allocate: Callable[[int], object]) -> tuple[float, float | None]:
        """The seconds measured, and the seconds modelled."""
        modelled = self._machine.modelled_seconds()
        start = self._machine.clock()
        play(self._script.runs, self.live, allocate, self._switches, self._machine)
        seconds = self._machine.clock() - start
        if modelled is not None:
            modelled = (self._machine.modelled_seconds() or 0) - modelled
        play(self._script.leftovers, self.live, allocate, self._switches, self._machine)
        return seconds, modelled


@contextlib.contextmanager
def _replay(machine: Machine, script: Script, contender: Contender, capacity: int | None = None) -> Iterator[_Replay]:
    gc.collect()  # the pool before this one must be gone
    with machine.streams(script.streams) as switches, machine.fresh(contender, capacity) as pool:
        replay = _Replay(machine, script, pool, switches)
        try:
            yield replay
        finally:
            replay.live.clear()


def _suited(machine: Machine, script: Script) -> Machine:
    return machine.paced_by_program() if script.own_waits else machine


def measure(
    machine: Machine,
    script: Script,
    contender: Contender,
    passes: int,
    *,
    fit: bool = True,
    nearly_full: bool = True,
    watch: bool = False,
) -> Measurement:
    """With `watch`, the result has the bytes held over time."""
    gc.collect()
    machine = _suited(machine, script)
    room, live = machine.room(), script.trace.peak_live_bytes
    too_large = f"out of memory: {format_bytes(live)} is live at the peak, and the device has {format_bytes(room)} free"
    if live > room:
        return Measurement(problem=too_large)
    try:
        found = _with_room(machine, script, contender, passes, watch)
        if not (machine.simulated or contender.takes_limit):
            return found
        assert found.peak_bytes is not None
        return replace(
            found,
            fit_bytes=_fit(machine, script, contender, found.peak_bytes) if fit else None,
            nearly_full=_nearly_full(machine, script, contender, passes) if nearly_full else None,
        )
    except MemoryError:
        return Measurement(problem=too_large)
    except Exception as error:
        # A rival may be broken or unsupported here in any way, and must not cost the other rows.
        if contender.name == CUPOOL:
            raise
        return Measurement(problem=f"{type(error).__name__}: {error}")


def _with_room(machine: Machine, script: Script, contender: Contender, passes: int, watch: bool) -> Measurement:
    """A pool that runs out of memory on the usual roomy device gets all the room there is."""
    if capacity := machine.roomy(script.trace.peak_live_bytes):
        with contextlib.suppress(MemoryError):
            return _on_device(machine, script, contender, passes, watch, capacity)
    return _on_device(machine, script, contender, passes, watch, None)


def _on_device(
    machine: Machine, script: Script, contender: Contender, passes: int, watch: bool, capacity: int | None
) -> Measurement:
    device_bytes = capacity or machine.room()
    with _replay(machine, script, contender, capacity) as replay:
        cold = replay.timed()
        peak = machine.peak()
        later = [replay.timed() for _ in range(passes - 1)]
        all_passes_peak = machine.peak()
    held = None
    if watch or peak is None:
        with _replay(machine, script, contender, capacity) as replay:
            held = replay.watched()
            if peak is None:
                peak = max(held)
                all_passes_peak = max([peak, *(max(replay.watched()) for _ in later)])
    return Measurement(
        peak_bytes=peak,
        mappings=cold.mappings,
        waits=cold.waits,
        cold_seconds=cold.seconds,
        warm_seconds=min((warm.seconds for warm in later), default=None),
        driver_seconds=cold.driver_seconds,
        last_pass_mappings=[cold, *later][-1].mappings,
        all_passes_peak_bytes=all_passes_peak,
        roomy=Series(device_bytes, [cold, *later]),
        held=held if watch else None,
    )


def _nearly_full(machine: Machine, script: Script, contender: Contender, passes: int) -> Series:
    live = script.trace.peak_live_bytes
    capacity = max(int(NEARLY_FULL * live), -(-live // PAGE) * PAGE)  # no pool can do with less than whole pages
    completed = []
    with contextlib.suppress(MemoryError), _replay(machine, script, contender, capacity) as replay:
        for _ in range(passes):
            completed.append(replay.timed())
    return Series(capacity, completed, ran_out=len(completed) < passes)


def completes(machine: Machine, script: Script, contender: Contender, capacity: int) -> bool:
    """Whether a new pool gets through the trace on a device of that size."""
    try:
        with _replay(_suited(machine, script), script, contender, capacity) as replay:
            replay.timed()
    except MemoryError:
        return False
    return True


def _fit(machine: Machine, script: Script, contender: Contender, peak: int) -> int | None:
    """Bisect for the smallest device. Success need not be monotonic, but the size returned was seen to work."""
    low = script.trace.peak_live_bytes
    high = max(peak, low)
    while not completes(machine, script, contender, high):
        if high >= machine.room():
            return None
        low, high = high, high + high // 10 + 1
    while high > max(low * FIT_STEP, low + 1):
        middle = (low + high) // 2
        low, high = (low, middle) if completes(machine, script, contender, middle) else (middle, high)
    return high
