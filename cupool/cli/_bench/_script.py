"""A trace in the form that replays fastest, and the replay itself."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cupool._util.errors import InputError
from cupool._util.text import plural
from cupool.cli._bench import _syncs
from cupool.cli._bench._job import least_gpu_seconds
from cupool.cli._bench._machine import Machine
from cupool.trace import Trace, read_trace

BUNDLED = tuple(sorted(Path(__file__).with_name("traces").glob("*.csv.gz")))
_TICK_SECONDS = 0.002  # the clock moves in steps, so that moving it adds little to the time of a replay


class EmptyTraceError(InputError):
    """The trace is sound, and holds no allocation."""


class Run(NamedTuple):
    """Consecutive events on one stream. A size of 0 frees the block."""

    first_syncs: Sequence[_syncs.Sync]
    stream: int
    blocks: list[int]
    sizes: list[int]
    gpu_seconds: float
    then_catch_up: bool


@dataclass(frozen=True, eq=False)
class Script:
    """Stream 0 is the default stream. The others are numbered from 1, whatever their labels in the file."""

    name: str
    trace: Trace
    streams: int
    runs: list[Run]
    leftovers: list[Run]
    """Frees the blocks that the trace never does, each on the stream that allocated it."""
    warnings: tuple[str, ...]
    own_waits: int
    """How often the program itself waits for the GPU, if the trace says."""


def load(path: Path, catch_up: int | None = None) -> Script:
    """With `catch_up`, a run ends after every so many events."""
    trace = read_trace(path)
    if not trace.blocks:
        cause = "its only requests failed" if trace.failures else "it is empty"
        raise EmptyTraceError(f"{trace.name}: there is no allocation to replay, because {cause}")
    if np.cumsum(np.where(trace.is_allocation, trace.size, -trace.size), dtype=np.float64).max() >= 2**63:
        raise InputError(f"{path}: its live blocks add up to 8 EiB or more")
    warnings = trace.warnings + _failure_warnings(trace)
    if (devices := len(np.unique(trace.device))) > 1:
        warnings += (f"{path}: the events of its {devices} devices are replayed together on one",)

    numbers = {0: 0}

    def number_of(label: str) -> int:
        return numbers.setdefault(int(label, 16), len(numbers))

    stream = np.array([number_of(label) for label in trace.streams])[trace.stream]
    syncs = _syncs.read(path, len(trace), number_of)
    never_freed = np.setdiff1d(np.arange(trace.blocks), trace.block[~trace.is_allocation])
    return Script(
        name=path.name.removesuffix(".gz").removesuffix(".csv"),
        trace=trace,
        streams=len(numbers),
        runs=_runs(stream, trace.block, trace.size * trace.is_allocation, catch_up, syncs),
        leftovers=_runs(stream[trace.is_allocation][never_freed], never_freed, np.zeros_like(never_freed), None, {}),
        warnings=warnings,
        own_waits=sum(sync.blocks_host for listed in syncs.values() for sync in listed),
    )


def _failure_warnings(trace: Trace) -> tuple[str, ...]:
    if trace.ends_in_failure:
        return (
            f"{trace.name} ends with a request that failed, so the figures cover only the part of the job that ran. "
            "To record the whole job, use `cupool run --simulate SIZE --trace FILE` with a size that it fits in.",
        )
    if trace.failures:
        return (f"{trace.name}: the replay leaves out {plural(trace.failures, 'request')} that failed.",)
    return ()


def _runs(stream: Any, block: Any, size: Any, catch_up: int | None, syncs: dict[int, list[_syncs.Sync]]) -> list[Run]:
    pauses = range(catch_up, len(stream) + 1, catch_up) if catch_up else range(0)
    blocks, sizes = block.tolist(), size.tolist()
    seconds = [least_gpu_seconds(size) if size else 0.0 for size in sizes]
    changes = (np.diff(stream) != 0) | (np.diff(np.cumsum(seconds) // _TICK_SECONDS) != 0)
    # A program allocates before it queues more work, so the event after a sync is a run of its own.
    after_syncs = [index + 1 for index in syncs]
    edges = sorted({0, len(stream), *pauses, *syncs, *after_syncs, *(np.flatnonzero(changes) + 1).tolist()})
    return [
        Run(
            syncs.get(start, ()),
            int(stream[start]),
            blocks[start:end],
            sizes[start:end],
            sum(seconds[start:end]),
            end in pauses,
        )
        for start, end in itertools.pairwise(edges)
    ]


def play(
    runs: list[Run],
    live: list[object],
    allocate: Callable[[int], object],
    switches: Sequence[Callable[[], object]],
    machine: Machine,
) -> None:
    """`live` holds each block's only reference, so dropping it is the free. `switches` make each stream current."""
    events: dict[int | None, Any] = {}
    for syncs, stream, blocks, sizes, gpu_seconds, then_catch_up in runs:
        if syncs and machine.has_cupy:
            _syncs.perform(syncs, events, switches)
        switches[stream]()
        if not syncs:
            machine.queue_work()
        for block, size in zip(blocks, sizes, strict=True):
            live[block] = allocate(size) if size else None
        machine.advance(gpu_seconds)
        if then_catch_up:
            machine.catch_up()
