"""What a miss costs as the pool's holes and busy streams multiply, on cupool and on CuPy's pool. On the simulator.

python bench/misses.py [--scale 1000] [--rounds 5] [--json]

Each timed request is larger than any hole, and stays alive. Times are CPU times, and include the simulator's own work.
The best round counts.
"""

import argparse
import gc
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

from cupool import sim
from cupool._cupy import binding
from cupool.cli._bench import _contenders, _machine, _run

KiB, MiB = 2**10, 2**20
MISSES = 100
REQUEST = 16 * MiB
Allocate = Callable[[int], Any]


def holes(size: int) -> Callable[[Allocate, int], list[Any]]:
    return lambda allocate, count: [allocate(size) for _ in range(2 * count)][::2]


def busy_streams(allocate: Allocate, count: int) -> list[Any]:
    """Each has freed a block, and has not finished its work on it."""
    streams = [binding.module().cuda.Stream(non_blocking=True) for _ in range(count)]
    blocks = []
    for stream in streams:
        with stream:
            blocks.append(allocate(4 * KiB))
            blocks[-1].memset_async(0, 1)
    for stream in reversed(streams):
        with stream:
            blocks.pop()
    return streams


# Each case is its title, what prepares the pool, and its smaller count as a share of the scale.
CASES = [
    ("holes of 4 KiB", holes(4 * KiB), 1),
    ("holes of 3 MiB", holes(3 * MiB), 1),
    ("holes of 8 MiB", holes(8 * MiB), 1),
    ("busy streams", busy_streams, 0.1),
]


def one_round(
    contender: _contenders.Contender, prepare: Callable[[Allocate, int], Any], count: int
) -> tuple[float, float]:
    """Microseconds and driver calls for each miss."""
    gc.collect()
    with _machine.Simulator(lazy=True).fresh(contender, None) as pool:
        kept = [prepare(pool.allocate, count), pool.allocate(REQUEST)]
        calls, start = sim.calls().total(), time.thread_time()
        kept += [pool.allocate(REQUEST) for _ in range(MISSES)]
        seconds, calls = time.thread_time() - start, sim.calls().total() - calls
        kept.clear()
    return seconds / MISSES * 1e6, calls / MISSES


def measure(scale: int = 1000, rounds: int = 5) -> list[dict[str, Any]]:
    _machine.Simulator()
    rows = []
    with _run.quick_collections():
        for title, prepare, share in CASES:
            counts = [max(1, int(scale * share)) * factor for factor in (1, 10)]
            for contender in _contenders.cupool(), *_contenders.rivals(on_gpu=False):
                runs = [[one_round(contender, prepare, count) for count in counts] for _ in range(rounds)]
                microseconds, calls = zip(*map(min, zip(*runs, strict=True)), strict=True)
                figures = {"counts": counts, "microseconds": microseconds, "driver_calls": calls}
                rows.append({"case": title, "pool": contender.name, **figures})
    return rows


def table(rows: list[dict[str, Any]]) -> Iterator[str]:
    yield "| A miss among | µs (CuPy) | with ten times as many | driver calls, few and many |"
    yield "|---|--:|--:|--:|"
    for ours, theirs in zip(rows[::2], rows[1::2], strict=True):
        times = [f"{a:.1f} ({b:.1f})" for a, b in zip(ours["microseconds"], theirs["microseconds"], strict=True)]
        calls = "{:.1f}, {:.1f}".format(*ours["driver_calls"])
        yield f"| {ours['counts'][0]:,} {ours['case']} | {times[0]} | {times[1]} | {calls} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scale", type=int, default=1000, help="the smaller number of holes")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    if min(given.scale, given.rounds) < 1:
        parser.error("--scale and --rounds must be 1 or more")
    rows = measure(given.scale, given.rounds)
    print(json.dumps(rows, indent=2) if given.json else "\n".join(table(rows)))


if __name__ == "__main__":
    main()
