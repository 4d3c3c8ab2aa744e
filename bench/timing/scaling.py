"""How two costs grow with the size of the pool, on cupool and on CuPy's pool in the same run. On the simulator.

The first is an allocation that needs new memory, while many streams are busy with blocks that they have freed. The
second is a trim that releases one block, among many live ones. Times are CPU times, and include the simulator's own
work. The best round counts.
"""

import argparse
import contextlib
import gc
import json
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from bench import markdown
from cupool._cupy import binding
from cupool.cli._bench import _contenders, _machine, _run
from cupool.cli._bench._contenders import OpenPool

KiB, MiB = 2**10, 2**20
REQUEST = 16 * MiB
REPEATS = 50
Case = Callable[[OpenPool, int], contextlib.AbstractContextManager[Callable[[], float]]]
"""Prepares the pool, and gives a function that does the thing once and returns its seconds."""


def _timed(work: Callable[[], object]) -> float:
    start = time.thread_time()
    work()
    return time.thread_time() - start


@contextlib.contextmanager
def among_busy_streams(pool: OpenPool, count: int) -> Iterator[Callable[[], float]]:
    streams = [binding.module().cuda.Stream(non_blocking=True) for _ in range(count)]
    blocks: list[Any] = []
    for stream in streams:
        with stream:
            blocks.append(pool.allocate(4 * KiB))
            blocks[-1].memset_async(0, 1)
    for stream in reversed(streams):
        with stream:
            blocks.pop()
    yield lambda: _timed(lambda: blocks.append(pool.allocate(REQUEST)))
    blocks.clear()


@contextlib.contextmanager
def among_live_blocks(pool: OpenPool, count: int) -> Iterator[Callable[[], float]]:
    blocks = [pool.allocate(512) for _ in range(count)]

    def trim() -> float:
        pool.allocate(REQUEST)
        return _timed(pool.trim)

    yield trim
    blocks.clear()


CASES: dict[str, tuple[Case, tuple[int, int]]] = {
    "New memory among {:,} busy streams": (among_busy_streams, (100, 1000)),
    "A trim among {:,} live blocks": (among_live_blocks, (1000, 1_000_000)),
}


def contenders() -> list[_contenders.Contender]:
    return [_contenders.cupool(), *_contenders.rivals(on_gpu=False)]


def seconds_of(contender: _contenders.Contender, case: Case, count: int, rounds: int) -> float:
    gc.collect()  # the pool before this one must be gone
    with _machine.Simulator(lazy=True).fresh(contender, None) as pool, case(pool, count) as once:
        once()
        return min(sum(once() for _ in range(REPEATS)) for _ in range(rounds)) / REPEATS


def measure(rounds: int = 5, most: int | None = None) -> list[dict[str, Any]]:
    """`most` caps the number of streams and of blocks."""
    _machine.Simulator()
    rows = []
    with _run.quick_collections():
        for title, (case, counts) in CASES.items():
            for count in sorted({min(count, most or count) for count in counts}):
                seconds = {each.name: seconds_of(each, case, count, rounds) for each in contenders()}
                rows.append({"case": title.format(count), "seconds": seconds})
    return rows


def table(rows: Sequence[dict[str, Any]]) -> str:
    cells = ([row["case"], f"{row['seconds']['cupool'] / row['seconds']['CuPy']:.1f}"] for row in rows)
    return markdown.table(["Operation", "cupool's CPU time ÷ that of CuPy's pool"], cells)


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--most", type=int, metavar="N", help="use no more streams or blocks than this")
    parser.add_argument("--json", action="store_true", help="print the seconds themselves")
    given = parser.parse_args()
    if given.rounds < 1 or (given.most is not None and given.most < 1):
        parser.error("--rounds and --most must be 1 or more")
    rows = measure(given.rounds, given.most)
    print(json.dumps(rows, indent=2) if given.json else f"On the simulator.\n\n{table(rows)}")
