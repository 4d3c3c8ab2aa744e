"""The memory that a job with several streams takes, on the simulator, when the GPU keeps up and when it is busy."""

import argparse
from pathlib import Path

from bench import markdown
from bench.memory.replays import FOUR_STREAMS, POOLS, replay

PACES = {"the GPU keeps up": False, "the GPU is busy": True}
FIGURES = {"GPU needed": "fit_bytes", "Held in one pass": "peak_bytes", "Held in eight passes": "all_passes_peak_bytes"}


def table(path: Path = FOUR_STREAMS) -> str:
    traces = {pace: replay(path, busy=busy, nearly_full=False) for pace, busy in PACES.items()}
    rows = [
        [f"{title}, when {pace}", *(markdown.gib(trace["pools"][name][key]) for name in POOLS)]
        for title, key in FIGURES.items()
        for pace, trace in traces.items()
    ]
    live = next(iter(traces.values()))["peak_live_bytes"]
    return markdown.table([f"GiB, with {markdown.gib(live)} live", *POOLS.values()], rows)


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", nargs="?", type=Path, default=FOUR_STREAMS, help="default: the one with four streams")
    print(f"On the simulator.\n\n{table(parser.parse_args().trace)}")
