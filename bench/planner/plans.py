"""Compare cupool's static planner with OmniMalloc, on one core each.

    python -m bench plans                  # seeded inputs of four families
    python -m bench plans FILE_OR_FOLDER   # lifetime files or traces

OmniMalloc is used if it is installed. Each run has a process of its own, and every plan is checked.
"""

import argparse
import importlib.util
import multiprocessing
import os
import resource
import time
from pathlib import Path

import numpy as np

from bench.planner.inputs import Rows, generate
from cupool.plan import Plan, plan_blobs, plan_offsets
from cupool.trace import Trace, read

MEMORY_LIMIT = 4 * 2**30
# Given more threads, even on one core, supermalloc also aims straight at the bound.
PEERS = {"omni": 1, "supermalloc": 1, "supermalloc, 12 threads": 12}


def numbered(rows: Rows) -> list[tuple[int, ...]]:
    return [(name, *row) for name, row in enumerate(rows)]


def greedy_blobs(rows: Rows) -> int:
    """Greedy by size: from the largest down, each buffer takes the smallest blob that is idle all its life."""
    lower, upper, size = np.array(sorted(rows, key=lambda row: -row[2])).T.copy()
    blobs, sizes, count = np.zeros(len(rows), np.intp), np.zeros(len(rows), np.int64), 0
    for at in range(len(rows)):
        idle = np.ones(count, bool)
        idle[blobs[:at][(lower[:at] < upper[at]) & (upper[:at] > lower[at])]] = False
        if len(idle := np.flatnonzero(idle)):
            blobs[at] = idle[sizes[idle].argmin()]
        else:
            blobs[at], sizes[count] = count, size[at]
            count += 1
    return int(sizes.sum())


def solve(planner: str, rows: Rows, seconds: float) -> tuple[int, float]:
    """The size of the plan, and the CPU time that it took."""
    if planner in PEERS:
        import omnimalloc
        from omnimalloc.allocators import SupermallocAllocator

        omnimalloc.set_max_threads(PEERS[planner])
        request = [omnimalloc.Allocation(id=name, size=size, start=a, end=b) for name, a, b, size in numbered(rows)]
        allocator = planner if planner == "omni" else SupermallocAllocator(seconds, num_threads=PEERS[planner])
        start = time.process_time()
        placed = omnimalloc.allocate(request, allocator)
        spent = time.process_time() - start
        offsets = np.array([block.offset for block in sorted(placed, key=lambda block: block.id)])
        plan = Plan(plan_offsets(numbered(rows), time_limit=0)._table, "offsets", offsets)
    else:
        buffers, start = numbered(rows), time.process_time()
        if planner == "greedy":
            return greedy_blobs(rows), time.process_time() - start
        plan = (plan_blobs if planner == "blobs" else plan_offsets)(buffers, time_limit=seconds)
        spent = time.process_time() - start
    plan.check()
    return plan.size, spent


def child(planner: str, rows: Rows, seconds: float, pipe) -> None:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
    try:
        pipe.send(solve(planner, rows, seconds))
    except MemoryError:
        pipe.send("out of memory")


def measure(planner: str, rows: Rows, seconds: float, bound: int) -> str:
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("spawn").Process(target=child, args=(planner, rows, seconds, sender))
    process.start()
    sender.close()
    try:
        result = receiver.recv() if receiver.poll(2 * seconds + 10) else "out of time"
    except EOFError:
        result = "failed"
    process.kill()
    process.join()
    if isinstance(result, str):
        return result
    size, spent = result
    return f"{'1' if size == bound else f'{size / bound:.4f}'} ({spent:.2f})"


def load(paths: list[Path]) -> dict[str, Rows]:
    inputs = {}
    for file in (file for path in paths for file in (sorted(path.glob("*.csv*")) if path.is_dir() else [path])):
        table = table.lifetimes() if isinstance(table := read(file), Trace) else table
        rows = zip(table.lower.tolist(), table.upper.tolist(), table.size.tolist(), strict=True)
        inputs[file.name.split(".csv")[0]] = [row for row in rows if row[0] < row[1] and row[2]]
    return inputs


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="*", type=Path)
    parser.add_argument("--time-limit", type=float, default=10, metavar="SECONDS")
    parser.add_argument("--seed", type=int, default=0, help="of the generated inputs")
    parser.add_argument("--mirror", action="store_true", help="reverse time and the order of the rows")
    parser.add_argument("--blobs", action="store_true", help="compare blob plans with greedy by size instead")
    parser.add_argument("--alone", action="store_true", help="leave OmniMalloc out")
    options = parser.parse_args()

    planners = ["blobs", "greedy"] if options.blobs else ["cupool"]
    compare = not (options.blobs or options.alone)
    if compare and importlib.util.find_spec("omnimalloc"):
        planners += PEERS
    elif compare:
        print("OmniMalloc is not installed, so cupool runs alone: pip install omnimalloc\n")
    print("Size ÷ lower bound (CPU seconds)\n")
    print(f"| Input | Buffers | {' | '.join(planners)} |\n|{'---|' * (2 + len(planners))}")
    for name, rows in (load(options.inputs) if options.inputs else generate(options.seed)).items():
        if options.mirror:
            end = max(upper for _, upper, _ in rows)
            rows = [(end - upper, end - lower, size) for lower, upper, size in reversed(rows)]
        bound = (plan_blobs if options.blobs else plan_offsets)(numbered(rows), time_limit=0).lower_bound
        cells = [measure(planner, rows, options.time_limit, bound) for planner in planners]
        print(f"| {name} | {len(rows):,} | {' | '.join(cells)} |", flush=True)
