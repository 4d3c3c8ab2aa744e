"""Which bounds a program breaks, and the simplest program that still breaks one."""

from collections.abc import Iterator
from dataclasses import dataclass

import cupool
from bench.search import compose
from cupool._util.sizes import format_bytes
from cupool.cli._bench import _compare, _contenders
from cupool.cli._bench._contenders import Contender
from cupool.cli._bench._job import Program

SHRINK_ATTEMPTS = 80


@dataclass(frozen=True)
class Breach:
    kind: str
    """One of fit, held and time, or rule for a rule of the driver."""
    excess: float
    """The figure ÷ its bound."""
    detail: str


def _fit_breach(
    program: Program, device: int, ours: Contender, theirs: Contender, run: _compare.Outcome
) -> Breach | None:
    if _compare.run(program, ours, _compare.fit_bound(run.live_bytes)):
        return None  # no pool needs less than is live
    their_fit = _compare.smallest_device(program, theirs, run, device)
    bound = _compare.fit_bound(their_fit)
    if _compare.run(program, ours, bound):
        return None
    roomy = _compare.run(program, ours, 4 * device)
    our_fit = _compare.smallest_device(program, ours, roomy, 4 * device) if roomy else 4 * device
    sizes = map(format_bytes, (bound, our_fit, their_fit, run.live_bytes))
    return Breach("fit", max(our_fit / bound, 1), "fails on {}; runs on {}, and CuPy on {}; {} live".format(*sizes))


def _breaches(program: Program, device: int, ours: Contender, only: str | None) -> Iterator[Breach | None]:
    (theirs,) = _contenders.rivals(on_gpu=False)
    their_run = _compare.run(program, theirs, device)
    if their_run is None:
        return
    our_run = None if only == "fit" else _compare.run(program, ours, device)
    if our_run:
        sizes = map(format_bytes, (our_run.held_bytes, their_run.held_bytes, our_run.live_bytes))
        held = our_run.held_bytes / _compare.held_bound(their_run)
        if held > 1:
            yield Breach("held", held, "holds {}, and CuPy {}; {} live".format(*sizes))
        time = our_run.driver_seconds / _compare.time_bound(their_run)
        if time > 1:
            calls = f"{our_run.driver_seconds:.2f} s in {our_run.mappings:,} mappings"
            yield Breach("time", time, f"{calls}, and CuPy {their_run.driver_seconds:.2f} s in {their_run.mappings:,}")
    elif only in (None, "fit") and not _compare.run(program, ours, _compare.fit_bound(device)):
        yield Breach("fit", 1, f"fails on {format_bytes(_compare.fit_bound(device))}; CuPy runs on the device")
        return
    if only in (None, "fit", "rule"):
        yield _fit_breach(program, device, ours, theirs, their_run)


def breaches(program: Program, device: int, ours: Contender, only: str | None = None) -> list[Breach]:
    """The bounds that the program breaks, of all kinds or of one. There are none where CuPy's pool fails too."""
    try:
        found = list(_breaches(program, device, ours, only))
    except cupool.DriverError as error:
        found = [Breach("rule", 1, str(error))]
    return [breach for breach in found if breach and only in (None, breach.kind)]


def shrink(program: compose.Composed, breach: Breach, ours: Contender) -> tuple[compose.Composed, Breach]:
    """A simpler program that breaks the same bound by at least a third as much, so that the cause stays in view."""
    least = 1 + (breach.excess - 1) / 3
    tried: set[str] = set()
    candidates = program.simpler()
    while len(tried) < SHRINK_ATTEMPTS:
        candidate = next((other for other in candidates if other.source() not in tried), None)
        if candidate is None:
            break
        tried.add(candidate.source())
        found = breaches(candidate, candidate.device, ours, breach.kind)
        if found and found[0].excess >= least:
            program, breach = candidate, found[0]
            candidates = program.simpler()
    return program, breach
