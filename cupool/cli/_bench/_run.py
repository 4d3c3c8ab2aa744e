"""Runs every pool on every trace and program, and gathers the figures."""

import contextlib
import gc
import math
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from cupool._alloc.options import DEFAULT_MOVE_BUDGET, DEFAULT_SLACK, device_options
from cupool._cupy import binding
from cupool._util.errors import CupoolError
from cupool.cli import _probe
from cupool.cli._bench import _compare, _contenders, _machine, _script
from cupool.cli._bench._contenders import CUPY
from cupool.cli._bench._measure import Measurement, measure
from cupool.cli._bench._programs import PROGRAMS

_GEOMETRIC = ("peak", "fit", "all_passes_peak", "cold_vs_cupy", "warm_vs_cupy")
_SUMMED = (
    "mappings",
    "waits",
    "last_pass_mappings",
    "cold_seconds",
    "warm_seconds",
    "driver_seconds",
)
_EVENTS_IN_A_PROGRAM = 10_000  # roughly, for the progress bar
Figures = dict[str, Any]


@dataclass(frozen=True)
class Settings:
    backend: str = "auto"
    slack: float = DEFAULT_SLACK
    passes: int = 8
    busy: bool = False
    catch_up: int | None = None
    fit: bool = True
    rivals: bool = True
    costs: str = "free"
    programs: bool = False
    move_budget: float = DEFAULT_MOVE_BUDGET
    compact: bool = False
    nearly_full: bool = True


@dataclass(frozen=True)
class Results:
    machine: _machine.Machine
    settings: Settings
    traces: list[tuple[_script.Script, dict[str, Measurement]]]
    programs: list[Figures]
    notes: list[str]

    def as_json(self) -> Figures:
        traces: list[Figures] = [
            {
                "name": script.name,
                "events": len(script.trace),
                "streams": len(script.trace.streams),
                "peak_live_bytes": script.trace.peak_live_bytes,
                "pools": {name: self._figures(script, row, rows.get(CUPY)) for name, row in rows.items()},
            }
            for script, rows in self.traces
        ]
        return {
            "simulated": self.machine.simulated,
            "device": self.machine.name,
            "cupool": _probe.own_version(),
            "cupy": binding.module().__version__ if self.machine.has_cupy else None,
            "settings": {name: "inf" if value == math.inf else value for name, value in asdict(self.settings).items()},
            "notes": self.notes,
            "traces": traces,
            "summary": summarise([trace["pools"] for trace in traces]) if traces else {},
            "programs": self.programs,
        }

    def _figures(self, script: _script.Script, row: Measurement, cupy: Measurement | None) -> Figures:
        live, cupy = script.trace.peak_live_bytes, cupy or Measurement()
        return {
            "peak": _ratio(row.peak_bytes, live),
            "fit": _ratio(row.fit_bytes, live),
            "all_passes_peak": _ratio(row.all_passes_peak_bytes, live),
            **{name: value for name, value in asdict(replace(row, held=None)).items() if name != "held"},
            "cold_vs_cupy": _ratio(row.cold_seconds, cupy.cold_seconds),
            "warm_vs_cupy": _ratio(row.warm_seconds, cupy.warm_seconds),
        }


def _ratio(figure: float | None, base: float | None) -> float | None:
    return figure / base if figure and base and figure > 0 else None


def summarise(traces: Sequence[dict[str, Figures]]) -> dict[str, Figures]:
    """Each pool's means, worst cases and totals.

    They are over the same traces for all: those completed by every pool that completed any.
    """
    names = [name for name in traces[0] if not all(pools[name]["problem"] for pools in traces)]
    common = [pools for pools in traces if not any(pools[name]["problem"] for name in names)]
    summary = {}
    for name in names if common else ():
        figures: Figures = {"traces": len(common)}
        for key in _GEOMETRIC + _SUMMED:
            values = [pools[name][key] for pools in common]
            combine: Callable[[list[float]], float] = statistics.geometric_mean if key in _GEOMETRIC else sum
            figures[key] = None if None in values else combine(values)
            if key in ("peak", "fit", "all_passes_peak", "waits"):
                figures[f"worst_{key}"] = None if None in values else max(values)
        summary[name] = figures
    return summary


@contextlib.contextmanager
def quick_collections() -> Iterator[None]:
    """A pool that runs out of memory collects garbage, and the fit search has it do so thousands of times."""
    frozen_before = gc.get_freeze_count()
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        if not frozen_before:
            gc.unfreeze()


@contextlib.contextmanager
def _no_limits_from_environment() -> Iterator[None]:
    """Only some of the pools would heed them, and with overflow a trace fits any device."""
    saved = {name: os.environ.pop(name) for name in ("CUPY_GPU_MEMORY_LIMIT", "CUPOOL_OVERFLOW") if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(saved)


def _load(paths: Sequence[Path], catch_up: int | None) -> tuple[list[_script.Script], list[str]]:
    """The scripts, and the warnings. A process whose workers do all the allocating leaves an empty trace."""
    scripts = []
    notes: list[str] = []
    for path in paths:
        try:
            scripts.append(_script.load(path, catch_up))
            notes += scripts[-1].warnings
        except _script.EmptyTraceError as error:
            if len(paths) == 1:
                raise CupoolError(f"{error}. If the job has worker processes, name their traces instead.") from error
            notes.append(f"{error}. It is skipped.")
    if paths and not scripts:
        raise CupoolError(f"there is no allocation to replay in any of the {len(paths)} traces")
    return scripts, notes


def run(
    paths: Sequence[Path],
    settings: Settings,
    machine: _machine.Machine,
    watch: bool = False,
    on_step: Callable[[str, int, int], None] = lambda label, done, total: None,
) -> Results:
    """Every trace is read before any is replayed, so that a bad one costs no time."""
    try:
        options = device_options(settings.backend, 0, None, settings.slack, move_budget=settings.move_budget)
    except ValueError as error:
        raise CupoolError(str(error)) from error
    scripts, notes = _load(paths, settings.catch_up)
    moves = {"move_budget": options.move_budget, "compact": "always" if settings.compact else "never"}
    contenders = [_contenders.cupool(options.backend, options.slack, machine.has_cupy, **moves)]
    if not machine.has_cupy:
        notes.append(
            "CuPy is not installed, so its figures are missing, and cupool is called directly, with every event on one "
            f"stream. {binding.INSTALL_REMEDY}."
        )
    elif settings.rivals:
        contenders += _contenders.rivals(on_gpu=not machine.simulated)
    if options.debug:
        notes.append("CUPOOL_DEBUG is set, which costs cupool time and memory.")

    traces: list[tuple[_script.Script, dict[str, Measurement]]] = [(script, {}) for script in scripts]
    programs = PROGRAMS if settings.programs else {}
    wanted = {"fit": settings.fit, "nearly_full": settings.nearly_full, "watch": watch}
    done = 0
    total = sum(len(script.trace) for script in scripts) * len(contenders) + len(programs) * _EVENTS_IN_A_PROGRAM
    with quick_collections(), _no_limits_from_environment():
        for script, rows in traces:
            for contender in contenders:
                on_step(f"{script.name} on {contender.name}", done, total)
                rows[contender.name] = measure(machine, script, contender, settings.passes, **wanted)
                done += len(script.trace)
        compared = []
        for name, program in programs.items():
            on_step(name, done, total)
            compared.append({"name": name, **_compare.compare(program, contenders[0], settings.fit)})
            done += _EVENTS_IN_A_PROGRAM
    return Results(machine, replace(settings, backend=options.backend), traces, compared, notes)
