"""The smallest GPU that a job needs with each pool, found by replaying its allocations on the simulator."""

import contextlib
import gc
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cupool._util.errors import CupoolError
from cupool.cli import _output, _probe
from cupool.cli._bench import _contenders, _measure, _script
from cupool.cli._bench._machine import PAGE, Simulator
from cupool.cli._run._outcome import Outcome, Usage

_PRECISION = 1.005
_USUAL_REPLAYS = 10
_EVENTS_WITHOUT_PROGRESS = 100_000
# They would cap or change the pools that are replayed.
_VARIABLES = ("CUPY_GPU_MEMORY_LIMIT", "CUPOOL_OVERFLOW", "CUPOOL_DEBUG", "CUPOOL_BACKEND")


@dataclass
class Savings:
    """With several processes or devices, each figure is for the one that needs most."""

    cupy: int
    cupool: int
    with_vmm: int | None
    """Where cupool had chosen its malloc backend because of MPI."""


def work_out(outcome: Outcome) -> Savings:
    processes = sorted((usage for usage in outcome.processes if usage.allocations), key=lambda it: -it.peak_live_bytes)
    if not processes:
        raise CupoolError("the job allocated nothing through cupool")
    if not _probe.cupy_is_installed():
        raise CupoolError("CuPy is not installed, so there is no pool to compare with")
    for name in _VARIABLES:
        os.environ.pop(name, None)
    machine = Simulator()
    gc.freeze()  # each replay collects garbage, and need not walk CuPy's modules every time

    needs: dict[str, int] = {}
    for usage in processes:
        contenders = {"cupy": _contenders.rivals(on_gpu=False)[0], "cupool": _cupool(usage, outcome)}
        if outcome.pools[usage.pid].is_for_mpi:
            contenders["vmm"] = _contenders.cupool("vmm", **outcome.pools[usage.pid].options)
        for script in _scripts(usage):
            with _progress(len(script.trace), _USUAL_REPLAYS * len(contenders)) as advance:
                for name, contender in contenders.items():
                    is_managed = name == "cupool" and usage.backend == "managed"
                    search = _Search(machine, script, contender, advance)
                    needs[name] = search.smallest_device(at_least=needs.get(name, 0), is_managed=is_managed)
    return Savings(needs["cupy"], needs["cupool"], needs.get("vmm"))


def _cupool(usage: Usage, outcome: Outcome) -> Any:
    backend = "vmm" if usage.backend in (None, "auto") else usage.backend
    return _contenders.cupool(str(backend), **outcome.pools[usage.pid].options)


class _Search:
    def __init__(self, machine: Simulator, script: Any, contender: Any, advance: Callable[[], None]) -> None:
        self._machine, self._script, self._contender, self._advance = machine, script, contender, advance

    def _completes(self, capacity: int) -> bool:
        self._advance()
        return _measure.completes(self._machine, self._script, self._contender, capacity)

    def smallest_device(self, at_least: int, is_managed: bool) -> int:
        """Managed memory never runs out, so its figure is the device on which nothing moves to the host."""
        if at_least and not is_managed and self._completes(at_least):
            return at_least
        if not self._completes(self._machine.room()):
            raise CupoolError("the job is too large for the simulator")
        peak = max(_whole_pages(self._machine.peak()), at_least)
        low = max(_whole_pages(self._script.trace.peak_live_bytes), at_least)
        if is_managed or peak <= low:
            return peak
        if low > at_least and self._completes(low):
            return low
        # A pool may fail on one device and complete on a smaller one, so the result is a size that was seen to work.
        high = peak
        while high > max(low * _PRECISION, low + PAGE):
            middle = _whole_pages(math.isqrt(low * high) - PAGE // 2)
            low, high = (low, middle) if self._completes(middle) else (middle, high)
        return high


def _whole_pages(size: int) -> int:
    return -(-size // PAGE) * PAGE


def _scripts(usage: Usage) -> Iterator[Any]:
    """One for each device that the process used."""
    if not usage.trace or not Path(usage.trace).is_file():
        raise CupoolError("the trace cannot be read back")
    whole = _script.load(Path(usage.trace))
    trace = whole.trace
    devices = np.unique(trace.device)
    if len(devices) == 1:
        yield whole
        return
    with tempfile.TemporaryDirectory() as folder:
        for device in devices:
            columns = (
                column[trace.device == device]
                for column in (trace.is_allocation, trace.block, trace.size, trace.stream)
            )
            rows = (
                f"{'allocate' if is_allocation else 'free'},{block + 1:#x},{size},{trace.streams[stream]}\n"
                for is_allocation, block, size, stream in zip(*columns, strict=True)
            )
            path = Path(folder, f"gpu{device}.csv")
            path.write_text("Action,Pointer,Size,Stream\n" + "".join(rows), "utf-8")
            yield _script.load(path)


@contextlib.contextmanager
def _progress(events: int, replays: int) -> Iterator[Callable[[], None]]:
    if events <= _EVENTS_WITHOUT_PROGRESS:
        yield lambda: None
        return
    with _output.progress() as bar:
        task = bar.add_task(f"Replaying {events:,} events", total=replays)
        yield lambda: bar.advance(task)
