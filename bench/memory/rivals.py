"""cupool and CuPy's pool beside the allocators of PyTorch and RMM, over one pass of each trace.

The first two are replayed on the simulator. The others' figures are those that bench/rivals/run.sh has saved.
"""

import argparse
import csv
import statistics
from collections.abc import Sequence
from pathlib import Path

import cupool
from bench import markdown
from bench.memory import replays
from cupool.cli._bench._run import Figures

RESULTS = replays.FOLDER.parent / "rivals" / "results.csv"
RIVALS = {"torch": "PyTorch", "torch_expandable": "PyTorch with `expandable_segments`", "rmm_pool": "RMM's pool"}


def table(paths: Sequence[Path] = replays.OTHERS, results: Path = RESULTS) -> str:
    with results.open(newline="", encoding="utf-8") as file:
        saved = {(row["trace"], row["allocator"]): row for row in csv.DictReader(file)}
    traces = [replays.replay(path) for path in paths]
    for trace in traces:
        for rival in RIVALS:
            if int(saved.get((trace["name"], rival), {}).get("peak_live", 0)) != trace["peak_live_bytes"]:
                raise cupool.CupoolError(f"{results} has no figures for {rival} on {trace['name']}; see bench/rivals")

    def row(title: str, figures: Sequence[Figures]) -> list[str]:
        ratios = ([float(each[key]) for each in figures] for key in ("fit", "peak"))
        cells = [f"{combine(values):.2f}" for values in ratios for combine in (statistics.geometric_mean, max)]
        return [title, *cells, f"{sum(int(each['mappings']) for each in figures):,}"]

    rows = [row(title, [trace["pools"][name] for trace in traces]) for name, title in reversed(replays.POOLS.items())]
    rows += [row(title, [saved[trace["name"], name] for trace in traces]) for name, title in RIVALS.items()]
    titles = [f"{figure} ÷ live, {which}" for figure in ("GPU needed", "Held") for which in ("mean", "worst")]
    return markdown.table(["Allocator", *titles, "Mappings"], rows)


def main(parser: argparse.ArgumentParser) -> None:
    parser.parse_args()
    print(f"On the simulator and a mock runtime.\n\n{table()}")
