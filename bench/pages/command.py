"""Measures the generated blocks of the README and of docs/benchmarks.md on the simulator, and prints them.

With --write it puts them into their pages, and draws the README's plot. Use an idle machine, since some are times.
"""

import argparse
import platform
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from bench.memory import bounds, loops, rivals, streams
from bench.pages import blocks, headline
from bench.search import command as search
from bench.timing import scaling, speed
from cupool._cupy import binding
from cupool.cli._bench import _machine

ROOT = Path(__file__).resolve().parents[2]


def _command_output() -> str:
    command = [sys.executable, "-m", "cupool", "bench", "--simulate"]
    printed = subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout
    return f"```console\n$ cupool bench --simulate\n{printed}```"


def _machine_used() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    software = f"Python {platform.python_version()} and CuPy {binding.module().__version__}"
    return f"This page was measured with {software}. The processor was {model[1] if model else platform.machine()}."


def makers(seeds: range) -> dict[str, Callable[[], str]]:
    return {
        "headline": headline.block,
        "command": _command_output,
        "loops": loops.summary,
        "traces": loops.each_trace,
        "streams": streams.table,
        "bounds": lambda: bounds.table(bounds.measure()),
        "search": lambda: search.summary(seeds),
        "rivals": rivals.table,
        "speed": lambda: speed.table(speed.in_child("--simulate")),
        "scaling": lambda: scaling.table(scaling.measure()),
        "machine": _machine_used,
    }


def page_of(name: str) -> Path:
    return ROOT / ("README.md" if name == "headline" else "docs/benchmarks.md")


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", action="append", choices=makers(range(0)), help="this block; it may be repeated")
    parser.add_argument("--write", action="store_true", help="also put the blocks into their pages")
    search.add_seed_options(parser)
    given = parser.parse_args()
    chosen = {name: make for name, make in makers(search.seeds_of(given)).items() if name in (given.only or [name])}
    for name in chosen if given.write else ():
        blocks.check(page_of(name), name)

    _machine.Simulator()  # before anything loads a real driver
    for name, make in chosen.items():
        content = make()
        print(f"{content}\n", flush=True)
        if given.write:
            blocks.replace(page_of(name), name, content)
    if given.write and "headline" in chosen:
        (ROOT / headline.PICTURE).write_bytes(headline.picture())
