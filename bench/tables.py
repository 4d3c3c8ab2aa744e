"""Measures every table of docs/benchmarks.md on the simulator, and prints them as Markdown.

python bench/tables.py [EXTRA_TRACE...] [--rivals CSV] [--only TABLE] [--write]

The traces are those in bench/traces, and any that are given. PyTorch's and RMM's rows come from the output of
bench/rivals/run.sh, and are left out unless it covers every trace.
"""

import argparse
import csv
import functools
import platform
import re
import statistics
import sys
from pathlib import Path

import speed
import streams

import cupool
from cupool._cupy import binding
from cupool.cli._bench import _machine, _run

HERE = Path(__file__).resolve().parent
PAGE = HERE.parent / "docs" / "benchmarks.md"
PASSES = 10
RIVALS = {
    "torch_expandable": "PyTorch, `expandable_segments`",
    "torch": "PyTorch",
    "rmm_pool": "RMM's pool, growing from 0",
}


def line(*cells):
    return f"| {' | '.join(cells)} |"


def header(*titles):
    return [line(*titles), "|---|" + "--:|" * (len(titles) - 1)]


def with_worst(figures, name):
    return f"{figures[name]:.3f} ({figures[f'worst_{name}']:.3f})"


class Tables:
    """Each table is a method that yields its lines. A replay that several need is made once."""

    NAMES = ("memory", "traces", "passes", "time", "streams", "speed", "machine")

    def __init__(self, paths, rivals_file):
        with rivals_file.open(newline="") as file:
            self.rival_rows = {(row["trace"], row["allocator"]): row for row in csv.DictReader(file)}
        self.paths = paths
        self.replay = functools.cache(self._replay)

    def _replay(self, **options):
        print(f"Replaying {len(self.paths)} traces with {options or 'the defaults'}", file=sys.stderr)
        settings = _run.Settings(passes=PASSES, rivals=not options, **options)
        result = _run.run(self.paths, settings, _machine.Simulator(settings.busy)).as_json()
        for trace in result["traces"]:
            for pool, figures in trace["pools"].items():
                if figures["problem"]:
                    raise cupool.CupoolError(f"{trace['name']} on {pool}: {figures['problem']}")
        return result

    def _variants(self):
        yield "cupool", self.replay()["summary"]["cupool"]
        yield "cupool, GPU busy", self.replay(busy=True)["summary"]["cupool"]
        yield "cupool, `slack=math.inf`", self.replay(slack=float("inf"))["summary"]["cupool"]
        yield 'cupool, `backend="malloc"`', self.replay(backend="malloc")["summary"]["cupool"]
        yield "CuPy's pool", self.replay()["summary"]["CuPy"]

    def _rival(self, allocator, names):
        """Its figures on each of those traces, or None if one is missing."""
        rows = [self.rival_rows.get((name, allocator)) for name in names]
        if None in rows:
            print(f"No figures for {allocator} on {names[rows.index(None)]}: see --rivals", file=sys.stderr)
            return None
        return [
            {"peak": float(row["peak"]), "fit": float(row["fit"]), "mappings": int(row["mappings"])} for row in rows
        ]

    def _names(self):
        return [trace["name"] for trace in self.replay()["traces"]]

    def memory(self):
        pools = list(self._variants())
        for allocator, title in RIVALS.items():
            if rows := self._rival(allocator, self._names()):
                figures = {"mappings": sum(row["mappings"] for row in rows)}
                for name in ("peak", "fit"):
                    values = [row[name] for row in rows]
                    figures |= {name: statistics.geometric_mean(values), f"worst_{name}": max(values)}
                pools.append((title, figures))
        count = f"{len(self.paths)} traces"
        yield from header(count, "peak (worst)", "fit (worst)", "mappings", "waits (worst)")
        for title, row in pools:
            waits = "{waits:,} ({worst_waits:,})".format(**row) if "waits" in row else "-"
            yield line(title, with_worst(row, "peak"), with_worst(row, "fit"), f"{row['mappings']:,}", waits)

    def traces(self):
        best = self._rival("torch_expandable", self._names())
        yield from header("peak / fit / mappings", "cupool", "CuPy's pool", *[RIVALS["torch_expandable"]] * bool(best))
        for number, trace in enumerate(self.replay()["traces"]):
            pools = [*trace["pools"].values(), *([best[number]] if best else [])]
            yield line(f"`{trace['name']}`", *("{peak:.3f} / {fit:.3f} / {mappings:,}".format(**row) for row in pools))

    def passes(self):
        yield from header("Pool", f"mappings in pass {PASSES}", f"peak over all {PASSES} (worst)")
        for title, row in self._variants():
            yield line(title, f"{row['last_pass_mappings']:,}", with_worst(row, "all_passes_peak"))

    def time(self):
        ours = self.replay()["summary"]["cupool"]
        yield from header("Time ÷ CuPy's", "cold pass", "warm pass")
        yield line("cupool", f"{ours['cold_vs_cupy']:.2f}", f"{ours['warm_vs_cupy']:.2f}")

    def streams(self):
        rows = streams.measure()
        unknown = {"waits": None, "completes_on_small_device": None}
        for allocator, title in reversed(RIVALS.items()):
            if figures := self._rival(allocator, [streams.TRACE.name.removesuffix(".csv.gz")]):
                rows.insert(2, {"streams": rows[0]["streams"], "pool": title, **figures[0], **unknown})
        return streams.table(rows)

    def speed(self):
        return speed.table(speed.in_child("--simulate"))

    def machine(self):
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        software = f"Python {platform.python_version()}, CuPy {binding.module().__version__}"
        yield f"Measured on the simulator, with {software}, on {model[1] if model else platform.machine()}."


def with_table(page, name, table):
    """A table stands in the page between `<!-- NAME -->` and `<!-- end -->`."""
    pattern = rf"(<!-- {name} -->).*?(<!-- end -->)"
    page, found = re.subn(pattern, lambda marks: f"{marks[1]}\n\n{table}\n\n{marks[2]}", page, flags=re.DOTALL)
    if found != 1:
        raise cupool.CupoolError(f"{PAGE} has {found} places for the table {name!r}, and needs one")
    return page


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("traces", nargs="*", type=Path, metavar="EXTRA_TRACE")
    parser.add_argument("--rivals", type=Path, default=HERE / "rivals" / "results.csv", metavar="CSV")
    parser.add_argument("--only", action="append", choices=Tables.NAMES)
    parser.add_argument("--write", action="store_true", help="also put the tables into docs/benchmarks.md")
    given = parser.parse_args()
    if given.write and given.traces:
        parser.error("the page's figures are over the traces that ship, so --write takes no others")

    _machine.Simulator()  # before anything loads a real driver
    tables = Tables([*sorted((HERE / "traces").glob("*.csv.gz")), *given.traces], given.rivals)
    for name in given.only or Tables.NAMES:
        table = "\n".join(getattr(tables, name)())
        print(f"{table}\n", flush=True)
        if given.write:
            PAGE.write_text(with_table(PAGE.read_text(encoding="utf-8"), name, table), encoding="utf-8")


if __name__ == "__main__":
    try:
        main()
    except (cupool.CupoolError, OSError) as error:
        sys.exit(f"Error: {error}")
