"""Searches for a program on which cupool is much worse than CuPy's pool. On the simulator.

Each seed gives a program and a device. A program that breaks a bound is shrunk, and printed as Python. The exit status
is 1 if there was one.
"""

import argparse
import collections
import runpy
import sys
from collections.abc import Iterable, Iterator

import cupool
from bench import markdown
from bench.search import compose, phases
from bench.search.judge import Breach, breaches, shrink
from cupool._util.sizes import format_bytes
from cupool.cli._bench import _compare, _contenders, _details, _machine, _run
from cupool.cli._bench._contenders import Contender
from cupool.cli._bench._programs import PROGRAMS

QUICK, LONG = 40, 2000
BOUNDS = {"fit": "GPU needed", "held": "Memory held", "time": "Driver time"}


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
    program, device = names["program"], names.get("DEVICE", _machine.ROOMY)
    print("\n".join(_details.program_lines([{"name": path, **_compare.compare(program, ours)}])))
    found = breaches(program, device, ours)
    for breach in found:
        print(f"On {format_bytes(device)}, {breach.kind} is at {breach.excess:.2f} × its bound: {breach.detail}")
    return bool(found)


def summary(seeds: range) -> str:
    """The result as the manual gives it."""
    with _run.quick_collections():
        found = search(seeds, _contenders.cupool())
    count = len({seed for seed, _ in found})
    command = f"`python -m bench search --first {seeds.start} --count {len(seeds)}`"
    if not found:
        return f"None of the {len(seeds):,} programs of {command} breaks a bound."
    rows = []
    for kind, title in BOUNDS.items():
        excesses = [breach.excess for _, breach in found if breach.kind == kind]
        rows.append([title, str(len(excesses)), f"{max(excesses):.2f}" if excesses else "-"])
    if unruly := sum(breach.kind == "rule" for _, breach in found):
        rows.append(["A rule of the driver", str(unruly), "-"])
    table = markdown.table(["Bound", "Programs that break it", "Worst figure ÷ its bound"], rows)
    verb = "breaks" if count == 1 else "break"
    return f"Of the {len(seeds):,} programs of {command}, {count} {verb} a bound.\n\n{table}"


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text!r}")
    return int(text)


def add_seed_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--count", type=_count, default=QUICK, help=f"how many programs to try; default: {QUICK}")
    parser.add_argument(
        "--long", action="store_const", const=LONG, dest="count", help=f"try {LONG:,}, which takes minutes"
    )
    parser.add_argument("--first", type=int, default=0, metavar="SEED", help="the first program's seed")


def seeds_of(given: argparse.Namespace) -> range:
    return range(given.first, given.first + given.count)


def main(parser: argparse.ArgumentParser) -> bool:
    add_seed_options(parser)
    parser.add_argument("--seed", type=int, nargs="+", help="these seeds only")
    parser.add_argument("--only", choices=["fit", "held", "time", "rule"])
    parser.add_argument("--shrink", type=int, default=2, metavar="N", help="how many programs of each kind to shrink")
    parser.add_argument("--compact", action="store_true", help="let cupool move live memory")
    parser.add_argument("--run", metavar="FILE", help="every figure for a program that was printed, or a bundled one")
    given = parser.parse_args()

    _machine.Simulator()
    ours = _contenders.cupool(compact="always" if given.compact else "never")
    with _run.quick_collections():
        if given.run:
            return run_file(given.run, ours)
        seeds = given.seed or seeds_of(given)
        found = search(seeds, ours, given.only)
        print(f"# {len({seed for seed, _ in found})} of {len(seeds)} programs break a bound, on the simulator.\n")
        for text in report(found, ours, given.shrink):
            print(text, flush=True)
    return bool(found)
