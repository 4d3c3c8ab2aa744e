"""The bundled programs on both pools, on the simulator. The exit status is 1 if one breaks a bound."""

import argparse
from collections.abc import Iterable, Sequence

from bench import markdown
from bench.memory.replays import POOLS
from cupool.cli._bench import _compare, _contenders, _machine, _run
from cupool.cli._bench._programs import PROGRAMS
from cupool.cli._bench._run import Figures


def measure(names: Iterable[str] = PROGRAMS) -> list[Figures]:
    _machine.Simulator()
    with _run.quick_collections():
        return [{"name": name, **_compare.compare(PROGRAMS[name], _contenders.cupool())} for name in names]


def table(programs: Sequence[Figures]) -> str:
    def row(program: Figures) -> list[str]:
        pools = [program["pools"][name] for name in POOLS]
        sizes = [pool[key] for key in ("fit_bytes", "held_bytes") for pool in pools]
        seconds = [pool["driver_seconds"]["typical"] for pool in pools]
        return [
            f"`{program['name']}`",
            *("fails" if size is None else markdown.gib(size) for size in sizes),
            *("fails" if each is None else f"{each:.2f}" for each in seconds),
            "no" if program["broken"] else "yes",
        ]

    figures = {"needs": "GiB", "holds": "GiB", "in the driver": "s"}
    titles = [f"{name} {figure}, {unit}" for figure, unit in figures.items() for name in POOLS]
    return markdown.table(["Program", *titles, "Within the bounds"], map(row, programs))


def main(parser: argparse.ArgumentParser) -> int:
    parser.parse_args()
    programs = measure()
    print(f"On the simulator.\n\n{table(programs)}")
    return int(any(program["broken"] for program in programs))
