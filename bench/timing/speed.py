"""The cost of a warm `cupy.cuda.alloc` and its free, on cupool and on CuPy's pool in the same run.

Every round times a case and its larger form on both pools, so that a change in the machine's speed reaches all alike.
The best round counts. Times are CPU times, and include the loop. That is in C, but where blocks are replaced or streams
switched. On a device with little free memory, the mixed sizes are smaller and there are fewer streams.
"""

import argparse
import gc
import itertools
import json
import math
import os
import random
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import cupool
from bench import markdown
from bench.timing import device
from cupool import sim
from cupool._cupy import binding
from cupool._util.sizes import format_bytes
from cupool.cli import _probe

SIZE = 4096
SMALLEST, LARGEST = 256, 2 * 2**20
WARM_UPS = 3
MOST_STREAMS = 1000
MOST_BLOCKS = 2 * (10_000 + 100_000)  # alive at once: a case and its larger form, on both pools
ROOM_PER_LIVE_BYTE = 1.6  # together the pools hold about 1.2 times the live bytes, and the rest is a margin


class Scale(NamedTuple):
    pairs: int
    largest: int
    streams: int


def scale_for(free, pairs):
    def mean_size(largest):
        return (largest - SMALLEST) / math.log(largest / SMALLEST)

    largest = LARGEST
    while largest > SIZE and ROOM_PER_LIVE_BYTE * MOST_BLOCKS * mean_size(largest) > free:
        largest //= 2
    # Each stream may take a page of its own in each pool.
    return Scale(pairs, largest, min(MOST_STREAMS, max(free // (3 * device.PAGE), 2)))


def one_size(cuda, scale, stream=None):
    sizes = [SIZE] * scale.pairs

    def loop(alloc=cuda.alloc):
        with stream or cuda.Stream.null:
            all(map(alloc, sizes))

    return loop


def mixed_sizes(cuda, scale, blocks, temporary=False):
    """Each step frees a random block, and allocates one of another size. Sizes are log-uniform.

    With `temporary`, those steps only break up the heap, and each timed step frees the block that it allocated.
    """
    draw = random.Random(0)

    def size():
        return int(SMALLEST * (scale.largest / SMALLEST) ** draw.random())

    live = [cuda.alloc(size()) for _ in range(blocks)]
    steps = [(draw.randrange(blocks), size()) for _ in range(scale.pairs)]
    sizes = [size for _, size in steps]

    def loop(alloc=cuda.alloc):
        for block, size in steps:
            live[block] = None
            live[block] = alloc(size)

    def temporaries(alloc=cuda.alloc, kept=live):
        all(map(alloc, sizes))

    loop()
    return temporaries if temporary else loop


def streams_in_turn(cuda, scale, count=None):
    """Every stream has a block of its own cached, and each step is on the next stream."""
    streams = [cuda.Stream(non_blocking=True) for _ in range(count or scale.streams)]
    live = {}
    for stream in streams:
        with stream:
            live[stream.ptr] = cuda.alloc(SIZE)
    for stream in streams:
        with stream:
            del live[stream.ptr]
    switches = list(itertools.islice(itertools.cycle([stream.use for stream in streams]), scale.pairs))

    def loop(alloc=cuda.alloc):
        for switch in switches:
            switch()
            alloc(SIZE)
        cuda.Stream.null.use()

    return loop


# Each case is its title, its maker, and the case that it is a larger form of.
CASES = {
    "one_size": ("One repeated size", one_size, None),
    "mixed_10k": ("Mixed sizes among 10,000 live blocks", lambda *given: mixed_sizes(*given, 10_000), None),
    "mixed_100k": ("Mixed sizes among 100,000 live blocks", lambda *given: mixed_sizes(*given, 100_000), "mixed_10k"),
    "temp_10k": ("Temporaries among 10,000 live blocks", lambda *given: mixed_sizes(*given, 10_000, True), None),
    "temp_100k": (
        "Temporaries among 100,000 live blocks",
        lambda *given: mixed_sizes(*given, 100_000, True),
        "temp_10k",
    ),
    "stream": ("One size, on a stream of its own", lambda cuda, scale: one_size(cuda, scale, cuda.Stream()), None),
    "streams_1": ("One size, making the stream current each time", lambda *given: streams_in_turn(*given, 1), None),
    "streams_1k": ("One size, on {streams:,} streams in turn", streams_in_turn, "streams_1"),
}


class Trial:
    """One case on a pool of its own."""

    def __init__(self, cuda, pool, make, scale):
        self.cuda, self.pool, self.pairs = cuda, pool, scale.pairs
        cuda.set_allocator(pool.malloc)
        self.loop = make(cuda, scale)
        for _ in range(WARM_UPS):
            self.loop()
        self.nanoseconds = math.inf

    def time(self):
        self.cuda.set_allocator(self.pool.malloc)
        start = time.thread_time_ns()
        self.loop()
        self.nanoseconds = min(self.nanoseconds, (time.thread_time_ns() - start) / self.pairs)

    def driver_calls(self):
        """Per allocation and free, by name. Only the simulator counts them."""
        if not sim.enabled():
            return None
        self.cuda.set_allocator(self.pool.malloc)
        sim.reset()
        self.loop()
        return {name: count / self.pairs for name, count in sim.calls().items()}

    def close(self):
        self.loop = None
        self.cuda.set_allocator(None)
        self.pool.free_all_blocks()


def measure_together(names, rounds, scale):
    cuda = binding.module().cuda
    pools = {"cupool": cupool.MemoryPool, "CuPy": cuda.MemoryPool}
    trials = {(name, pool): Trial(cuda, pools[pool](), CASES[name][1], scale) for name in names for pool in pools}
    for _ in range(rounds):
        for trial in trials.values():
            trial.time()
    rows = []
    for name in names:
        title, _, smaller = CASES[name]
        times = {pool: trials[name, pool].nanoseconds for pool in pools}
        rows.append(
            {
                "case": name,
                "title": title.format(streams=scale.streams),
                "route": binding.route(),
                "nanoseconds": times,
                "times_as_fast": times["CuPy"] / times["cupool"],
                "growth": smaller and {pool: times[pool] / trials[smaller, pool].nanoseconds for pool in pools},
                "driver_calls": {pool: trials[name, pool].driver_calls() for pool in pools},
            }
        )
    for trial in trials.values():
        trial.close()
    return rows


def measure(names, rounds, scale):
    """A case and its larger form give their memory back before the next case begins."""
    gc.disable()
    groups = itertools.groupby(names, lambda name: CASES[name][2] or name)
    return [row for _, group in groups for row in measure_together(list(group), rounds, scale)]


def in_child(*arguments, **variables):
    """The JSON from a new process: the route is chosen once, and earlier work would disturb the times."""
    command = [sys.executable, Path(__file__).parents[1], "speed", "--json", *arguments]
    return json.loads(subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, check=True).stdout)


def table(result):
    def cells(row):
        title = row["title"] + (", through CuPy's public interface" if row["route"] == "public" else "")
        return [title, f"{row['times_as_fast']:.2f}"]

    return markdown.table(["An allocation and its free", "Times as fast as CuPy's pool"], map(cells, result["cases"]))


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--pairs", type=int, default=50_000, help="allocations and frees in one round")
    parser.add_argument("--case", action="append", choices=CASES, help="only these, and only on the route in use")
    parser.add_argument("--simulate", action="store_true", help="use the simulator even if there is a GPU")
    parser.add_argument("--json", action="store_true", help="print the times themselves, and the driver calls")
    given = parser.parse_args()
    if min(given.rounds, given.pairs) < 1:
        parser.error("--rounds and --pairs must be 1 or more")

    wanted = {*(given.case or CASES)}
    wanted |= {CASES[name][2] for name in wanted}
    simulate = given.simulate or sim.enabled() or bool(_probe.driver_problem())
    machine = device.start(simulate, data=False, streams="eager")
    scale = scale_for(device.free_bytes(), given.pairs)
    rows = measure([name for name in CASES if name in wanted], given.rounds, scale)
    if not given.case and binding.route() == "native":
        same = [f"--rounds={given.rounds}", f"--pairs={given.pairs}", *["--simulate"] * machine.simulated]
        rows += in_child(*same, "--case=one_size", CUPOOL_HOOK="public")["cases"]
    result = {
        "device": machine.name,
        "cupy": binding.module().__version__,
        "largest_bytes": scale.largest,
        "cases": rows,
    }
    if given.json:
        print(json.dumps(result, indent=2))
    else:
        print(f"Device: {machine.name}. CuPy {result['cupy']}. Each figure is for one allocation and its free.")
        print(f"Mixed sizes are from {SMALLEST} bytes to {format_bytes(scale.largest)}.\n")
        print(table(result))
