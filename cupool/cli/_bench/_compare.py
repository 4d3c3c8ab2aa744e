"""Runs a program on cupool and on CuPy's pool, and holds cupool to its bounds. This needs the simulator."""

import gc
from dataclasses import dataclass
from typing import Any

from cupool import sim
from cupool._util.errors import CupoolError, DriverError
from cupool.cli._bench import _contenders
from cupool.cli._bench._contenders import Contender
from cupool.cli._bench._job import Job, Program
from cupool.cli._bench._machine import PAGE, PROFILES, ROOMY, Simulator
from cupool.cli._bench._measure import FIT_STEP

_MARGIN = 16 * 2**20


@dataclass(frozen=True)
class Outcome:
    """One run that completed."""

    live_bytes: int
    gpu_seconds: float
    crosses_streams: bool
    held_bytes: int
    driver_seconds: float
    mappings: int | None
    waits: int | None


def fit_bound(cupys_fit: int) -> int:
    return int(1.03 * cupys_fit) + _MARGIN


def held_bound(cupys: Outcome) -> int:
    return int((2.5 if cupys.crosses_streams else 1.1) * cupys.held_bytes) + _MARGIN


def time_bound(cupys: Outcome) -> float:
    return 2 * cupys.driver_seconds + 0.3 + 0.02 * cupys.gpu_seconds


def run(program: Program, contender: Contender, device: int = ROOMY, costs: str = "typical") -> Outcome | None:
    """None if it runs out of memory. The GPU finishes work only when the program or the pool waits for it."""
    machine = Simulator(costs=costs, lazy=True)
    gc.collect()  # the pool before this one must be gone
    with machine.fresh(contender, device) as pool:
        job = Job(pool)
        try:
            program(job)
        except MemoryError:
            return None
        else:
            asked = job.peak_live_bytes, job.gpu_seconds, job.crosses_streams
            return Outcome(*asked, machine.peak(), sim.driver_seconds(), *machine.counts(pool))
        finally:
            job.kept.clear()


def smallest_device(program: Program, contender: Contender, known: Outcome, device: int = ROOMY) -> int:
    """`known` is a run that completed on `device`. Success need not be monotonic, but the answer was seen to work."""
    fails, works = (known.live_bytes - 1) // PAGE, device // PAGE
    # Most pools need little more than is live, or else about what they hold.
    for pages in fails + 1, int(fails * 1.02) + 2, -(-known.held_bytes // PAGE):
        if fails < pages < works:
            fails, works = (fails, pages) if run(program, contender, pages * PAGE) else (pages, works)
    while works > max(fails * FIT_STEP, fails + 1):
        pages = (fails + works) // 2
        fails, works = (fails, pages) if run(program, contender, pages * PAGE) else (pages, works)
    return works * PAGE


def _pool_figures(program: Program, contender: Contender, fit: bool) -> tuple[Outcome | None, dict[str, Any]]:
    outcomes: dict[str, Outcome | None] = dict.fromkeys(PROFILES)
    problems = []
    for costs in PROFILES:
        try:
            outcomes[costs] = run(program, contender, costs=costs)
        except DriverError as error:
            problems.append(f"{costs}: {error}")
    typical = outcomes["typical"]
    return typical, {
        "fit_bytes": smallest_device(program, contender, typical) if fit and typical else None,
        "held_bytes": typical and typical.held_bytes,
        "mappings": typical and typical.mappings,
        "driver_seconds": {costs: outcome and outcome.driver_seconds for costs, outcome in outcomes.items()},
        "waits": {costs: outcome and outcome.waits for costs, outcome in outcomes.items()},
        "problems": problems,
    }


def compare(program: Program, cupool: Contender, fit: bool = True) -> dict[str, Any]:
    """Every figure. Memory is measured under the typical profile."""
    (cupy,) = _contenders.rivals(on_gpu=False)
    theirs, their_figures = _pool_figures(program, cupy, fit)
    ours, our_figures = _pool_figures(program, cupool, fit)
    if theirs is None:
        raise CupoolError("CuPy's pool does not complete the program on 80 GiB, so there are no bounds")
    bounds = {
        "fit_bytes": fit_bound(their_figures["fit_bytes"]) if fit else None,
        "held_bytes": held_bound(theirs),
        "driver_seconds": time_bound(theirs),
    }
    judged = our_figures | {"driver_seconds": our_figures["driver_seconds"]["typical"]}
    return {
        "live_bytes": theirs.live_bytes,
        "least_gpu_seconds": theirs.gpu_seconds,
        "pools": {cupool.name: our_figures, cupy.name: their_figures},
        "bounds": bounds,
        "broken": [name for name, bound in bounds.items() if bound and (ours is None or judged[name] > bound)],
    }
