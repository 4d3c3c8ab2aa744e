"""A whole job, timed from its first array to its last result on CuPy's pool, MemoryAsyncPool and cupool.

The job removes the noise from volumes of several sizes by Chambolle's total variation method, and keeps a projection of
each. It is plain CuPy, with the temporaries that plain CuPy makes. Each run gets a new pool with its default options.
The pools take turns in every round, the best round counts, and all runs must give the same result.

It runs on the device as it is, and then with ballast that leaves 1.1 times the job's peak of live bytes. A limit would
not do, since MemoryAsyncPool may pass its own.
"""

import argparse
import contextlib
import gc
import json
import sys
import time

import numpy

import cupool
from bench.timing import device
from cupool import sim
from cupool._cupy import binding
from cupool._util.sizes import format_bytes, parse_bytes

MOST_LIVE, LEAST_LIVE = 4 * 2**30, 2**20
SIMULATED_LIVE = 2 * 2**20  # the simulator computes on one CPU core
ROOMY, NEARLY_FULL = 4, 1.1  # free memory ÷ live bytes
LEAST_SPARE = 8 * device.PAGE  # memory comes in whole pages, which matters to a tiny job
CUDA_OUT_OF_MEMORY = 2
VOLUMES_LIVE = 13  # at the job's peak, in units of its largest volume
SHARES = (0.45, 0.8, 0.3, 1.0, 0.6, 0.9)  # the size of each volume ÷ the largest
ITERATIONS, WEIGHT, STEP = 8, 0.2, 1 / 6
RIVALS = ("CuPy", "MemoryAsyncPool")


def noisy_ball(xp, side):
    line = xp.linspace(-1, 1, side, dtype="f4")
    z, y, x = line[:, None, None], line[:, None], line
    return (x * x + y * y + z * z < 0.5) + 0.3 * xp.sin(700 * x * y + 900 * z)


def divergence(xp, field):
    return sum(part - xp.roll(part, 1, axis) for axis, part in enumerate(field))


def denoise(xp, noisy):
    field = [xp.zeros_like(noisy) for _ in range(3)]
    for _ in range(ITERATIONS):
        residual = divergence(xp, field) - noisy / WEIGHT
        gradient = [xp.roll(residual, -1, axis) - residual for axis in range(3)]
        scale = 1 + STEP * xp.sqrt(sum(part * part for part in gradient))
        field = [(old + STEP * part) / scale for old, part in zip(field, gradient, strict=True)]
        del residual, gradient, scale
    return noisy - WEIGHT * divergence(xp, field)


def job(xp, live):
    """The mean of each projection. `xp` is CuPy or NumPy, and `live` roughly the peak of live bytes."""
    sides = [int((share * live / VOLUMES_LIVE / 4) ** (1 / 3)) for share in SHARES]
    projections = [denoise(xp, noisy_ball(xp, side)).max(axis=0) for side in sides]
    return [float(projection.mean()) for projection in projections]


def async_pool():
    cuda = binding.module().cuda
    if not cuda.Device().attributes["MemoryPoolsSupported"]:
        raise device.UnavailableError("the device does not support it")
    return cuda.MemoryAsyncPool()


POOLS = {"CuPy": lambda: binding.module().cuda.MemoryPool(), "MemoryAsyncPool": async_pool, "cupool": cupool.MemoryPool}


def run(pool, live):
    """The seconds that the job takes on this pool, and its result."""
    cupy = binding.module()
    before = cupy.cuda.get_allocator()
    cupy.cuda.set_allocator(pool.malloc)
    try:
        start = time.perf_counter()
        result = job(cupy, live)  # reading the result waits for the GPU
        return time.perf_counter() - start, result
    finally:
        cupy.cuda.set_allocator(before)


def empty(pool):
    gc.collect()
    binding.module().cuda.runtime.deviceSynchronize()
    pool.free_all_blocks()


def trial(name, live, expected):
    """The job's seconds on a new pool, or the reason why there are none."""
    cuda, pool = binding.module().cuda, None
    try:
        pool = POOLS[name]()
        seconds, result = run(pool, live)
        outcome = seconds if numpy.allclose(result, expected, rtol=1e-5) else "wrong results"
    except sim.NotSimulatedError:
        return "not simulated"
    except device.UnavailableError as error:
        return str(error)
    except MemoryError:
        outcome = "out of memory"
    except (cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError) as error:
        if error.status != CUDA_OUT_OF_MEMORY:
            raise
        outcome = "out of memory"  # a launch needs memory too
    if pool is not None:
        empty(pool)  # only now has the error let go of the job's arrays
    return outcome


def compare(live, expected, rounds):
    outcomes = {name: [] for name in POOLS}
    free = device.free_bytes()
    for _ in range(rounds):
        for name, found in outcomes.items():
            found.append(trial(name, live, expected))
    failures = {name: each for name, found in outcomes.items() for each in found if isinstance(each, str)}
    seconds = {name: min(found) for name, found in outcomes.items() if name not in failures}
    rivals = [name for name in RIVALS if name in seconds and "cupool" in seconds]
    ratios = {name: seconds[name] / seconds["cupool"] for name in rivals}
    return {"free_bytes": free, "seconds": seconds, "failures": failures, "times_as_fast": ratios}


def measure(live, rounds):
    # The first run loads the kernels, and gives the peak and the right result.
    pool = cupool.MemoryPool()
    _, expected = run(pool, live)
    peak = pool.stats().peak_live_bytes
    empty(pool)
    rows = [{"device": "roomy", **compare(live, expected, rounds)}]
    room = max(int(NEARLY_FULL * peak), peak + LEAST_SPARE)
    with contextlib.ExitStack() as full:
        try:
            full.enter_context(device.ballast(room))
        except device.UnavailableError as error:
            rows.append({"device": "nearly full", "skipped": str(error)})
        else:
            rows.append({"device": "nearly full", **compare(live, expected, rounds)})
    return {"peak_live_bytes": peak, "result": expected, "rows": rows}


def table(rows):
    def cell(row, name):
        return row["failures"].get(name) or f"{row['seconds'][name]:.2f} s"

    yield f"| Device | Free memory | {' | '.join(POOLS)} |"
    yield "|---|--:|--:|--:|--:|"
    for row in rows:
        if "skipped" in row:
            yield f"| {row['device']} | skipped: {row['skipped']} | | | |"
        else:
            cells = [row["device"], format_bytes(row["free_bytes"]), *(cell(row, name) for name in POOLS)]
            yield f"| {' | '.join(cells)} |"


def problem(rows):
    """A rival may fail, but cupool must not."""
    failed = [row for row in rows if "cupool" in row.get("failures", ())]
    return "; ".join(f"cupool on the {row['device']} device: {row['failures']['cupool']}" for row in failed)


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--live", metavar="SIZE", help="the job's size; default: 4GiB, or a quarter of the free memory")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--simulate", action="store_true", help="use the simulator, whose times mean nothing")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    try:
        live = given.live and parse_bytes(given.live, "--live")
    except ValueError as error:
        parser.error(str(error))
    if given.rounds < 1 or (given.live and live < LEAST_LIVE):
        parser.error("--rounds must be 1 or more, and --live 1MiB or more")

    machine = device.start(given.simulate, kernels=True)
    most = SIMULATED_LIVE if machine.simulated and machine.computes else MOST_LIVE
    result = {"simulated": machine.simulated, "device": machine.name, "results_checked": machine.computes}
    result |= measure(live or min(most, device.free_bytes() // ROOMY), given.rounds)
    result["table"] = list(table(result["rows"]))
    if given.json:
        print(json.dumps(result, indent=2))
    else:
        where = "The simulator, whose times mean nothing" if machine.simulated else machine.name
        print(f"{where}. The job's peak of live arrays is {format_bytes(result['peak_live_bytes'])}.\n")
        print("\n".join(result["table"]))
    if failure := problem(result["rows"]):
        sys.exit(f"Error: {failure}")
