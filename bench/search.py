"""Searches for a program on which cupool is much worse than CuPy's pool. On the simulator.

python bench/search.py                  the quick setting, which the tests run
python bench/search.py --long           2,000 programs
python bench/search.py --run FILE       every figure for a program that a search printed, or a bundled one by name

Each seed gives a program and a device. A program that breaks a bound is shrunk, and printed as Python. The exit status
is 1 if there was one.
"""

import argparse
import collections
import runpy
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import compose
import phases

import cupool
from cupool._util.sizes import format_bytes
from cupool.cli._bench import _compare, _contenders, _machine, _run, _terminal
from cupool.cli._bench._contenders import Contender
from cupool.cli._bench._job import Program
from cupool.cli._bench._programs import PROGRAMS

QUICK, LONG = 40, 2000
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


def search(seeds: Iterable[int], ours: Contender, only: str | None = None) -> list[tuple[int, Breach]]:
    """Every breach with its seed, the worst first."""
    found = []
    for seed in seeds:
        if sys.stderr.isatty():
            print(f"Seed {seed}: {len(found)} so far", end="\r", file=sys.stderr)
        program = compose.from_seed(seed)
        found += [(seed, breach) for breach in breaches(program, program.device, ours, only)]
    return sorted(found, key=lambda pair: -pair[1].excess)


def report(found: list[tuple[int, Breach]], ours: Contender, shrunk: int) -> Iterator[str]:
    """The worst `shrunk` programs of each kind are shrunk, and the rest only listed."""
    by_kind = collections.defaultdict(list)
    for seed, breach in found:
        by_kind[breach.kind].append((seed, breach))
    for kind, pairs in by_kind.items():
        listed = " ".join(f"{seed} ({breach.excess:.2f})" for seed, breach in pairs)
        yield f"# {kind}: {len(pairs)} programs. Seeds (figure ÷ bound): {listed}\n"
        for seed, breach in pairs[:shrunk]:
            program, breach = shrink(compose.from_seed(seed), breach, ours)
            yield f"# From seed {seed}, {kind} at {breach.excess:.2f} × its bound: {breach.detail}"
            yield program.source() + "\n"


def run_file(path: str, ours: Contender) -> bool:
    names = {"program": PROGRAMS[path]} if path in PROGRAMS else runpy.run_path(path, vars(phases))
    if "program" not in names:
        raise cupool.CupoolError(f"{path} defines no program(job)")
    program, device = names["program"], names.get("DEVICE", _compare.DEVICE)
    print("\n".join(_terminal.program_lines([{"name": path, **_compare.compare(program, ours)}])))
    found = breaches(program, device, ours)
    for breach in found:
        print(f"On {format_bytes(device)}, {breach.kind} is at {breach.excess:.2f} × its bound: {breach.detail}")
    return bool(found)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=QUICK, help="how many seeds")
    parser.add_argument("--long", action="store_const", const=LONG, dest="count")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seed", type=int, nargs="+", help="these seeds only")
    parser.add_argument("--only", choices=["fit", "held", "time", "rule"])
    parser.add_argument("--shrink", type=int, default=2, metavar="N", help="how many programs of each kind to shrink")
    parser.add_argument("--compact", action="store_true", help="let cupool move live memory")
    parser.add_argument("--run", metavar="FILE")
    given = parser.parse_args()

    _machine.Simulator()
    ours = _contenders.cupool(compact="always" if given.compact else "never")
    with _run.quick_collections():
        if given.run:
            return run_file(given.run, ours)
        seeds = given.seed or range(given.first, given.first + given.count)
        found = search(seeds, ours, given.only)
        print(f"# {len({seed for seed, _ in found})} of {len(seeds)} programs break a bound, on the simulator.\n")
        for text in report(found, ours, given.shrink):
            print(text, flush=True)
    return bool(found)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (cupool.CupoolError, OSError) as error:
        sys.exit(f"Error: {error}")
