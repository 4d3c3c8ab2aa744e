"""The cost of a warm `cupy.cuda.alloc` and its free, on cupool and on CuPy's pool in the same run.

python bench/speed.py [--rounds 15] [--pairs 50000] [--simulate] [--json]

Every round times every case on both pools, so that a change in the machine's speed reaches all alike. The best round
counts. Times are CPU times, and include the loop. That is in C, but where blocks are replaced or streams switched.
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

import cupool
from cupool import sim
from cupool._cupy import binding
from cupool.cli._bench import _machine

SIZE = 4096
SMALLEST, LARGEST = 256, 2 * 2**20
WARM_UPS = 3


def one_size(cuda, pairs, stream=None):
    sizes = [SIZE] * pairs

    def loop(alloc=cuda.alloc):
        with stream or cuda.Stream.null:
            all(map(alloc, sizes))

    return loop


def mixed_sizes(cuda, pairs, blocks, temporary=False):
    """Each step frees a random block, and allocates one of another size. Sizes are log-uniform.

    With `temporary`, those steps only break up the heap, and each timed step frees the block that it allocated.
    """
    draw = random.Random(0)

    def size():
        return int(SMALLEST * (LARGEST / SMALLEST) ** draw.random())

    live = [cuda.alloc(size()) for _ in range(blocks)]
    steps = [(draw.randrange(blocks), size()) for _ in range(pairs)]
    sizes = [size for _, size in steps]

    def loop(alloc=cuda.alloc):
        for block, size in steps:
            live[block] = None
            live[block] = alloc(size)

    def temporaries(alloc=cuda.alloc, kept=live):
        all(map(alloc, sizes))

    loop()
    return temporaries if temporary else loop


def streams_in_turn(cuda, pairs, count):
    """Every stream has a block of its own cached, and each step is on the next stream."""
    streams = [cuda.Stream(non_blocking=True) for _ in range(count)]
    live = {}
    for stream in streams:
        with stream:
            live[stream.ptr] = cuda.alloc(SIZE)
    for stream in streams:
        with stream:
            del live[stream.ptr]
    switches = list(itertools.islice(itertools.cycle([stream.use for stream in streams]), pairs))

    def loop(alloc=cuda.alloc):
        for switch in switches:
            switch()
            alloc(SIZE)
        cuda.Stream.null.use()

    return loop


# Each case is its title, its maker, and the case that it is a larger form of.
CASES = {
    "one_size": ("one repeated size", one_size, None),
    "mixed_10k": ("mixed sizes among 10,000 live blocks", lambda *given: mixed_sizes(*given, 10_000), None),
    "mixed_100k": ("mixed sizes among 100,000 live blocks", lambda *given: mixed_sizes(*given, 100_000), "mixed_10k"),
    "temp_10k": ("temporaries among 10,000", lambda *given: mixed_sizes(*given, 10_000, True), None),
    "temp_100k": ("temporaries among 100,000", lambda *given: mixed_sizes(*given, 100_000, True), "temp_10k"),
    "stream": ("one size on an explicit stream", lambda cuda, pairs: one_size(cuda, pairs, cuda.Stream()), None),
    "streams_1": ("a stream switch, then one size: 1 stream", lambda *given: streams_in_turn(*given, 1), None),
    "streams_1k": ("the same: 1,000 streams in turn", lambda *given: streams_in_turn(*given, 1000), "streams_1"),
}


class Trial:
    """One case on a pool of its own."""

    def __init__(self, cuda, pool, make, pairs):
        self.cuda, self.pool, self.pairs = cuda, pool, pairs
        cuda.set_allocator(pool.malloc)
        self.loop = make(cuda, pairs)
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


def measure(names, rounds, pairs):
    cuda = binding.module().cuda
    pools = {"cupool": cupool.MemoryPool, "CuPy": cuda.MemoryPool}
    trials = {(name, pool): Trial(cuda, pools[pool](), CASES[name][1], pairs) for name in names for pool in pools}
    gc.disable()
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
                "title": title,
                "route": binding.route(),
                "nanoseconds": times,
                "times_as_fast": times["CuPy"] / times["cupool"],
                "growth": smaller and {pool: times[pool] / trials[smaller, pool].nanoseconds for pool in pools},
                "driver_calls": {pool: trials[name, pool].driver_calls() for pool in pools},
            }
        )
    return rows


def in_child(*arguments, **variables):
    """This script's JSON from a new process: the route is chosen once, and earlier work would disturb the times."""
    command = [sys.executable, __file__, "--json", *arguments]
    return json.loads(subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, check=True).stdout)


def table(result):
    def calls(counts):
        return "-" if counts is None else f"{sum(counts.values()):.2f}"

    yield "| Case | cupool, ns | CuPy, ns | times as fast | cost ÷ row above (CuPy) | driver calls (CuPy) |"
    yield "|---|--:|--:|--:|--:|--:|"
    for row in result["cases"]:
        ours, theirs = row["nanoseconds"].values()
        title = row["title"] + (", public route" if row["route"] == "public" else "")
        growth = "{cupool:.2f} ({CuPy:.2f})".format(**row["growth"]) if row["growth"] else ""
        driver = "{} ({})".format(*map(calls, row["driver_calls"].values()))
        yield f"| {title} | {ours:,.0f} | {theirs:,.0f} | {row['times_as_fast']:.2f} | {growth} | {driver} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--pairs", type=int, default=50_000, help="allocations and frees in one round")
    parser.add_argument("--case", action="append", choices=CASES, help="only these, and only on the route in use")
    parser.add_argument("--simulate", action="store_true", help="use the simulator even if there is a GPU")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    if min(given.rounds, given.pairs) < 1:
        parser.error("--rounds and --pairs must be 1 or more")

    wanted = {*(given.case or CASES)}
    wanted |= {CASES[name][2] for name in wanted}
    machine = _machine.choose(given.simulate)
    rows = measure([name for name in CASES if name in wanted], given.rounds, given.pairs)
    if not given.case and binding.route() == "native":
        same = [f"--rounds={given.rounds}", f"--pairs={given.pairs}", *["--simulate"] * machine.simulated]
        rows += in_child(*same, "--case=one_size", CUPOOL_HOOK="public")["cases"]
    result = {"device": machine.name, "cupy": binding.module().__version__, "cases": rows}
    if given.json:
        print(json.dumps(result, indent=2))
    else:
        print(f"Device: {machine.name}. CuPy {result['cupy']}. Each figure is for one allocation and its free.\n")
        print("\n".join(table(result)))


if __name__ == "__main__":
    try:
        main()
    except cupool.CupoolError as error:
        sys.exit(f"Error: {error}")
