"""Whether loops settle: each trace is replayed eight times on one pool, on the simulator.

The roomy GPU has 80 GiB, and the nearly full one has 1.04 times the trace's peak of live bytes.
"""

import argparse
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

from bench import markdown
from bench.memory import replays
from bench.memory.replays import POOLS, replay
from cupool.cli._bench._measure import NEARLY_FULL
from cupool.cli._bench._run import Figures

TRACES = replays.PROGRAMS + replays.OTHERS


def _total_seconds(series: Figures) -> float:
    return float(sum(each["driver_seconds"] for each in series["passes"]))


def _last_cpu_seconds(pool: Figures) -> float:
    """The best of the last three passes, since other programs can only slow one down."""
    return float(min(each["seconds"] - each["driver_seconds"] for each in pool["roomy"]["passes"][-3:]))


def _held(pools: Sequence[Figures]) -> list[float]:
    return [pool["all_passes_peak"] for pool in pools]


def _last_mappings(pools: Sequence[Figures], device: str) -> str:
    """Over the traces that complete there."""
    counts = [pool[device]["passes"][-1]["mappings"] for pool in pools if not pool[device]["ran_out"]]
    return f"{sum(counts):,}" if counts else "-"


def _fitting(pools: Sequence[Figures]) -> str:
    return f"{sum(not pool['nearly_full']['ran_out'] for pool in pools)} of {len(pools)}"


def _most_seconds(pools: Sequence[Figures]) -> str:
    return f"{max(_total_seconds(pool['roomy']) for pool in pools):.2f} s"


def summary(paths: Sequence[Path] = TRACES) -> str:
    typical = [replay(path)["pools"] for path in paths]
    slow = [replay(path, costs="slow", fit=False, nearly_full=False)["pools"] for path in paths]

    def row(title: str, cell: Callable[[Sequence[Figures]], str], traces: Sequence[Figures] = typical) -> list[str]:
        return [title, *(cell([pools[name] for pools in traces]) for name in POOLS)]

    def cpu_ratio(name: str) -> str:
        ratios = (_last_cpu_seconds(pools[name]) / _last_cpu_seconds(pools["CuPy"]) for pools in typical)
        return f"{statistics.geometric_mean(ratios):.2f}"

    rows = [
        row("Held ÷ live on the roomy GPU, mean", lambda pools: f"{statistics.geometric_mean(_held(pools)):.3f}"),
        row("Held ÷ live on the roomy GPU, worst trace", lambda pools: f"{max(_held(pools)):.3f}"),
        row(f"Traces that fit in {NEARLY_FULL} × live", _fitting),
        row("Mappings in the eighth pass on the roomy GPU", lambda pools: _last_mappings(pools, "roomy")),
        row("Mappings in the eighth pass of the traces that fit", lambda pools: _last_mappings(pools, "nearly_full")),
        row("Driver time on the roomy GPU, worst trace", _most_seconds),
        row("The same with a slow driver", _most_seconds, slow),
        ["CPU time of a warm pass ÷ that of CuPy's pool, mean", *map(cpu_ratio, POOLS)],
    ]
    return markdown.table([f"{len(paths)} traces, eight passes", *POOLS.values()], rows)


def each_trace(paths: Sequence[Path] = TRACES) -> str:
    """cupool's figures alone."""

    def mappings(series: Figures) -> list[str]:
        counts = [f"{each['mappings']:,}" for each in series["passes"]]
        return [counts[0] if counts else "fails", "fails" if series["ran_out"] else counts[-1]]

    def row(trace: Figures) -> list[str]:
        pool = trace["pools"]["cupool"]
        sizes = map(markdown.gib, (trace["peak_live_bytes"], pool["all_passes_peak_bytes"]))
        return [f"`{trace['name']}`", *sizes, *mappings(pool["roomy"]), *mappings(pool["nearly_full"])]

    passes = [f"{device}, pass {number}" for device in ("Roomy", "Nearly full") for number in (1, 8)]
    return markdown.table(["Trace", "Live, GiB", "Held, GiB", *passes], (row(replay(path)) for path in paths))


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("traces", nargs="*", type=Path, metavar="TRACE", help="default: those in bench/traces")
    paths = parser.parse_args().traces or TRACES
    print(f"On the simulator.\n\n{summary(paths)}\n\ncupool's memory, and its mappings:\n\n{each_trace(paths)}")
