"""Measures the tables of docs/benchmarks.md and of the README on the simulator, and prints them as Markdown.

python bench/tables.py [EXTRA_TRACE...] [--rivals CSV] [--only TABLE] [--write]

The traces are those in bench/traces, and any that are given. PyTorch's and RMM's rows come from the output of
bench/rivals/run.sh, and are left out unless it covers every trace.
"""

import argparse
import csv
import functools
import math
import platform
import re
import statistics
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import beyond
import misses
import speed
import streams

import cupool
from cupool._cupy import binding
from cupool.cli._bench import _machine, _run
from cupool.cli._bench._run import Figures

HERE = Path(__file__).resolve().parent
PAGE = HERE.parent / "docs" / "benchmarks.md"
README = HERE.parent / "README.md"
PASSES = 10
RIVALS = {
    "torch_expandable": "PyTorch, `expandable_segments`",
    "torch": "PyTorch",
    "rmm_pool": "RMM's pool",
}


def line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def header(*titles: str) -> list[str]:
    return [line(*titles), "|---|" + "--:|" * (len(titles) - 1)]


def with_worst(figures: Figures, name: str) -> str:
    return f"{figures[name]:.3f} ({figures[f'worst_{name}']:.3f})"


def beside_cupy(pools: dict[str, Figures]) -> list[str]:
    """Peak, fit and the seconds in the driver, each with CuPy's in brackets."""
    ours, theirs = pools["cupool"], pools["CuPy"]
    return [f"{ours[name]:.2f} ({theirs[name]:.2f})" for name in ("peak", "fit", "driver_seconds")]


def as_trace(program: Figures) -> dict[str, Figures]:
    """A program's figures, under the names that a trace's have."""
    return {
        name: {
            "peak": row["held_bytes"] / program["live_bytes"],
            "fit": row["fit_bytes"] / program["live_bytes"],
            "driver_seconds": row["driver_seconds"]["typical"],
        }
        for name, row in program["pools"].items()
    }


def mean_time(summary: dict[str, Figures]) -> dict[str, Figures]:
    return {name: row | {"driver_seconds": row["driver_seconds"] / row["traces"]} for name, row in summary.items()}


def extra_seconds(pools: dict[str, Figures]) -> float:
    return pools["cupool"]["driver_seconds"] - pools["CuPy"]["driver_seconds"]


def memory_ratio(pools: dict[str, Figures]) -> float:
    return max(pools["cupool"][name] / pools["CuPy"][name] for name in ("peak", "fit"))


@functools.cache
def replay(paths: tuple[Path, ...], **options: Any) -> Figures:
    """A replay that several tables need is made once."""
    print(f"Replaying {len(paths)} traces with {options or 'the defaults'}", file=sys.stderr)
    settings = _run.Settings(**{"passes": PASSES, "costs": "typical", **options})
    result = _run.run(paths, settings, _machine.Simulator(settings.busy, settings.costs)).as_json()
    for trace in result["traces"]:
        for pool, figures in trace["pools"].items():
            if figures["problem"]:
                raise cupool.CupoolError(f"{trace['name']} on {pool}: {figures['problem']}")
    return result


class Tables:
    """Each table is a method that yields its lines."""

    NAMES = ("headline", "libraries", "programs", "memory", "time", "streams", "beyond", "speed", "misses", "machine")

    def __init__(self, traces: Sequence[Path], libraries: Sequence[Path], rivals_file: Path) -> None:
        with rivals_file.open(newline="") as file:
            self._rival_rows = {(row["trace"], row["allocator"]): row for row in csv.DictReader(file)}
        self._traces, self._libraries = tuple(traces), tuple(libraries)

    def _programs(self) -> list[Figures]:
        return replay((), programs=True)["programs"]

    def _rival(self, allocator: str, names: list[str]) -> list[Figures]:
        """Its figures on each of those traces, or none if one is missing."""
        missing = [name for name in names if (name, allocator) not in self._rival_rows]
        if missing:
            print(f"No figures for {allocator} on {missing[0]}: see --rivals", file=sys.stderr)
            return []
        rows = [self._rival_rows[name, allocator] for name in names]
        return [
            {"peak": float(row["peak"]), "fit": float(row["fit"]), "mappings": int(row["mappings"])} for row in rows
        ]

    def headline(self) -> Iterator[str]:
        libraries, traces = replay(self._libraries), replay(self._traces)
        each = {trace["name"]: trace["pools"] for trace in libraries["traces"] + traces["traces"]}
        each |= {program["name"]: as_trace(program) for program in self._programs()}
        slowest = max(each, key=lambda name: extra_seconds(each[name]))
        largest = max(each, key=lambda name: memory_ratio(each[name]))
        yield from header(
            "cupool (CuPy's pool)", "Bytes held ÷ live", "Smallest device ÷ live", "Seconds in the driver"
        )
        yield line(
            f"{len(self._libraries)} programs on CuPy libraries, mean", *beside_cupy(mean_time(libraries["summary"]))
        )
        yield line(
            f"{len(self._traces)} traces, mostly of PyTorch and NumPy, mean", *beside_cupy(mean_time(traces["summary"]))
        )
        yield line(f"Worst of {len(each)} for memory: `{largest}`", *beside_cupy(each[largest]))
        yield line(f"Worst for time: `{slowest}`", *beside_cupy(each[slowest]))

    def libraries(self) -> Iterator[str]:
        yield from header("cupool (CuPy)", "peak", "fit", "driver s")
        for trace in replay(self._libraries)["traces"]:
            yield line(f"`{trace['name']}`", *beside_cupy(trace["pools"]))

    def programs(self) -> Iterator[str]:
        others = [costs for costs in _machine.PROFILES if costs != "typical"]
        yield from header("cupool (CuPy)", "peak", "fit", "driver s", *others)
        for program in self._programs():
            ours, theirs = (row["driver_seconds"] for row in program["pools"].values())
            title = f"`{program['name']}`" + (", past its bounds" if program["broken"] else "")
            yield line(title, *beside_cupy(as_trace(program)), *(f"{ours[c]:.2f} ({theirs[c]:.2f})" for c in others))

    def _variants(self) -> Iterator[tuple[str, Figures]]:
        yield "cupool", replay(self._traces)["summary"]["cupool"]
        for title, options in [
            ("free calls", {"costs": "free"}),
            ("`slack=math.inf`", {"slack": math.inf}),
            ('`backend="malloc"`', {"backend": "malloc"}),
        ]:
            yield f"cupool, {title}", replay(self._traces, rivals=False, **options)["summary"]["cupool"]
        yield "CuPy's pool", replay(self._traces)["summary"]["CuPy"]

    def memory(self) -> Iterator[str]:
        titles = "peak (worst)", "fit (worst)", "mappings", "driver s", f"peak in {PASSES} passes (worst)"
        yield from header(f"{len(self._traces)} traces", *titles)
        for title, row in self._variants():
            costs = f"{row['mappings']:,}", f"{row['driver_seconds']:.2f}"
            yield line(
                title, with_worst(row, "peak"), with_worst(row, "fit"), *costs, with_worst(row, "all_passes_peak")
            )
        names = [trace["name"] for trace in replay(self._traces)["traces"]]
        for allocator, title in RIVALS.items():
            rows = self._rival(allocator, names)
            if rows:
                ratios = ([row[name] for row in rows] for name in ("peak", "fit"))
                cells = (f"{statistics.geometric_mean(values):.3f} ({max(values):.3f})" for values in ratios)
                yield line(title, *cells, f"{sum(row['mappings'] for row in rows):,}", "", "")

    def time(self) -> Iterator[str]:
        yield from header("Seconds: cupool (CuPy)", "cold pass", "warm pass")
        for costs in "free", "typical", "slow":
            ours, theirs = replay(self._traces, passes=3, fit=False, costs=costs)["summary"].values()
            yield line(costs, *(f"{ours[name]:.2f} ({theirs[name]:.2f})" for name in ("cold_seconds", "warm_seconds")))

    def streams(self) -> Iterable[str]:
        rows = streams.measure()
        unknown = {"waits": None, "completes_on_small_device": None}
        for figures in self._rival("torch_expandable", [streams.TRACE.name.removesuffix(".csv.gz")]):
            rows.insert(2, {"streams": rows[0]["streams"], "pool": RIVALS["torch_expandable"], **figures, **unknown})
        return streams.table(rows)

    def beyond(self) -> Iterable[str]:
        return beyond.table(beyond.measure(self._traces))

    def speed(self) -> Iterable[str]:
        return speed.table(speed.in_child("--simulate"))

    def misses(self) -> Iterable[str]:
        return misses.table(misses.measure())

    def machine(self) -> Iterator[str]:
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        software = f"Python {platform.python_version()} and CuPy {binding.module().__version__}"
        yield f"Measured with {software}, on {model[1] if model else platform.machine()}."


def page_of(name: str) -> Path:
    return README if name == "headline" else PAGE


def with_table(page: str, name: str, table: str) -> str:
    """A table stands in its page between `<!-- NAME -->` and `<!-- end -->`."""
    pattern = rf"(<!-- {name} -->).*?(<!-- end -->)"
    page, found = re.subn(pattern, lambda marks: f"{marks[1]}\n\n{table}\n\n{marks[2]}", page, flags=re.DOTALL)
    if found != 1:
        raise cupool.CupoolError(f"{page_of(name)} has {found} places for the table {name!r}, and needs one")
    return page


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("traces", nargs="*", type=Path, metavar="EXTRA_TRACE")
    parser.add_argument("--rivals", type=Path, default=HERE / "rivals" / "results.csv", metavar="CSV")
    parser.add_argument("--only", action="append", choices=Tables.NAMES)
    parser.add_argument("--write", action="store_true", help="also put the tables into their pages")
    given = parser.parse_args()
    if given.write and given.traces:
        parser.error("the page's figures are over the traces that ship, so --write takes no others")

    _machine.Simulator()  # before anything loads a real driver
    traces, libraries = (sorted(folder.glob("*.csv.gz")) for folder in (HERE / "traces", HERE / "traces" / "programs"))
    tables = Tables([*traces, *given.traces], libraries, given.rivals)
    for name in given.only or Tables.NAMES:
        table = "\n".join(getattr(tables, name)())
        print(f"{table}\n", flush=True)
        if given.write:
            page = page_of(name)
            page.write_text(with_table(page.read_text(encoding="utf-8"), name, table), encoding="utf-8")


if __name__ == "__main__":
    try:
        main()
    except (cupool.CupoolError, OSError) as error:
        sys.exit(f"Error: {error}")
