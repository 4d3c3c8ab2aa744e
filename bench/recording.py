"""What recording adds to each allocation and free, on the simulator, beside an empty CuPy memory hook.

python bench/recording.py [--events 2000000] [--repeats 5]
"""

import argparse
import contextlib
import tempfile
import time
from pathlib import Path

import cupool
import cupool.sim

SIZES = [512 * (1 + step * 7919 % 1000) for step in range(1000)]
LIBRARY = "def call(allocate, size, depth): return call(allocate, size, depth - 1) if depth else allocate(size)"


def loop(allocate, events):
    for _ in range(events // 2 // len(SIZES)):
        for size in SIZES:
            allocate(size)


def measure(context, allocate, events):
    """Nanoseconds an event: by the clock, of CPU in the job's thread, and of CPU in all threads. The close counts."""
    clocks = time.perf_counter, time.thread_time, time.process_time
    before = [clock() for clock in clocks]
    with context():
        loop(allocate, events)
    return [(clock() - start) / events * 1e9 for clock, start in zip(clocks, before, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--events", type=int, default=2_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    cupool.sim.enable(data=False, streams="eager")
    import cupy

    cupool.install()
    library = {}
    exec(compile(LIBRARY, "/site-packages/library.py", "exec"), library)
    direct = cupy.cuda.alloc

    def nested(size):
        return library["call"](direct, size, 9)

    with tempfile.TemporaryDirectory() as folder:

        def record(name, sites):
            return lambda: cupool.record(Path(folder, name), sites=sites)

        cases = {
            "off, after a recording": (contextlib.nullcontext, direct),
            "no sites, .csv": (record("a.csv", False), direct),
            "no sites, .csv.gz": (record("a.csv.gz", False), direct),
            "sites, .csv": (record("a.csv", True), direct),
            "sites, .csv.gz": (record("a.csv.gz", True), direct),
            "sites under 10 library frames, .csv.gz": (record("a.csv.gz", True), nested),
            "an empty cupy.cuda.MemoryHook": (cupy.cuda.MemoryHook, direct),
        }

        def best(context, allocate):
            runs = [measure(context, allocate, options.events) for _ in range(options.repeats)]
            return [min(column) for column in zip(*runs, strict=True)]

        plain = {allocate: best(contextlib.nullcontext, allocate) for allocate in (direct, nested)}
        print(f"Never recorded: {plain[direct][1]:.0f} ns an event. Added, in ns an event, the least of the repeats:")
        print(f"{'':40}{'clock':>8}{'job CPU':>9}{'all CPU':>9}")
        for name, (context, allocate) in cases.items():
            clock, job, total = (a - b for a, b in zip(best(context, allocate), plain[allocate], strict=True))
            print(f"{name:40}{clock:8.0f}{job:9.0f}{total:9.0f}", flush=True)


if __name__ == "__main__":
    main()
