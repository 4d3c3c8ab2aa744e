"""What recording adds to each allocation and free, on the simulator, beside an empty CuPy memory hook.

python bench/recording.py [--events 200000] [--repeats 15] [--against FOLDER]

FOLDER holds another built copy of cupool, such as an older release. They take turns, and the last column is the ratio.
"""

import argparse
import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIZES = [512 * (1 + step * 7919 % 1000) for step in range(1000)]
CALLS = """
def call(depth, function, *arguments):
    return call(depth - 1, function, *arguments) if depth > 1 else function(*arguments)

def loop(allocate, sizes, rounds):
    for _ in range(rounds):
        for size in sizes:
            allocate(size)

def through_a_function(allocate):
    return lambda size: allocate(size)
"""
# What records, and what the stack is like.
CASES = {
    "no stacks, .csv": ("plain.csv", "loop"),
    "no stacks, .csv.gz": ("plain.csv.gz", "loop"),
    "stacks, .csv": ("stacks.csv", "loop"),
    "stacks, .csv.gz": ("stacks.csv.gz", "loop"),
    "stacks, .csv.gz, in a function 30 calls deep": ("stacks.csv.gz", "deep"),
    "stacks, .csv.gz, in a function 100 calls deep": ("stacks.csv.gz", "deeper"),
    "stacks, .csv.gz, under 10 library frames": ("stacks.csv.gz", "library"),
    "an empty cupy.cuda.MemoryHook": ("hook", "loop"),
}


def serve(events):
    """Measures each case that comes on stdin: nanoseconds an event of CPU in the job's thread, and in all threads."""
    import cupool
    import cupool.sim

    cupool.sim.enable(data=False, streams="eager")
    import cupy

    cupool.install()
    user, library = {}, {}
    exec(compile(CALLS, "/home/user/project/job.py", "exec"), user)
    exec(compile(CALLS, "/site-packages/library.py", "exec"), library)
    in_function = user["through_a_function"](cupy.cuda.alloc)
    stacks = {
        "loop": (1, cupy.cuda.alloc),
        "deep": (30, in_function),
        "deeper": (100, in_function),
        "library": (1, functools.partial(library["call"], 10, cupy.cuda.alloc)),
    }
    with tempfile.TemporaryDirectory() as folder:
        for request in sys.stdin:
            recorder, stack = request.split()
            if recorder == "off":
                context = contextlib.nullcontext()
            elif recorder == "hook":
                context = cupy.cuda.MemoryHook()
            else:
                context = cupool.record(Path(folder, recorder), sites=recorder.startswith("stacks"))
            depth, allocate = stacks[stack]
            before = time.thread_time(), time.process_time()
            with context:
                user["call"](depth, user["loop"], allocate, SIZES, events // 2 // len(SIZES))
            after = time.thread_time(), time.process_time()
            print(
                json.dumps([(end - start) / events * 1e9 for start, end in zip(before, after, strict=True)]), flush=True
            )
            Path(folder, recorder).unlink(missing_ok=True)


def measure(worker, recorder, stack):
    print(recorder, stack, file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def added(workers, recorder, stack, repeats):
    """For each worker, the least time with the recorder less the least time without."""
    runs = [[(measure(each, recorder, stack), measure(each, "off", stack)) for each in workers] for _ in range(repeats)]
    return [
        [min(on[clock] for on, _ in pairs) - min(off[clock] for _, off in pairs) for clock in (0, 1)]
        for pairs in zip(*runs, strict=True)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--events", type=int, default=200_000)
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--against", metavar="FOLDER")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options.events)
        return
    command = [sys.executable, __file__, "--serve", "--events", str(options.events)]
    environments = [os.environ, *([os.environ | {"PYTHONPATH": options.against}] if options.against else [])]
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=each)
            )
            for each in environments
        ]
        print("Nanoseconds of CPU added to each event, the least of the repeats:")
        print(f"{'':48}" + f"{'job':>7}{'all':>7}" * len(workers))
        for name, case in CASES.items():
            results = added(workers, *case, options.repeats)
            ratio = f"{results[0][1] / results[1][1]:7.2f}" if options.against else ""
            print(f"{name:48}" + "".join(f"{job:7.0f}{total:7.0f}" for job, total in results) + ratio, flush=True)


if __name__ == "__main__":
    main()
