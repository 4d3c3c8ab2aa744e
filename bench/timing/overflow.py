"""Data that is 1.2 and 2 times the device: cupool's `overflow` against managed memory, in the same run.

The device is made to look small, so that the run needs little time and host memory. By default cupool gets a limit,
and the excess of the managed memory is advised to stay on the host, so the real device never runs short.

With --oversubscribe, ballast fills the rest of the device, and the driver pages the managed memory by itself. That is
what a user would get, but it starves other programs, and on some virtual machines it can hang the GPU.

Two workloads add 1 to arrays in place: "sweep" to all of them in turn, and "latest" again and again to the last ones
allocated, half a device in all. Paging is at its worst in the first, and `overflow` in the second.
"""

import argparse
import contextlib
import gc
import json
import os
import sys
import time
import warnings

import numpy

import cupool
from bench.timing.device import PAGE, UnavailableError, ballast, free_bytes, start
from cupool._cupy import binding
from cupool._util.sizes import format_bytes, parse_bytes

RATIOS = (1.2, 2.0)
ARRAYS_PER_DEVICE = 20
SET_PREFERRED_LOCATION, SET_ACCESSED_BY = 3, 5
LOCATION_HOST = 2


class Overflow:
    name = "overflow"

    def __init__(self, device, total, oversubscribe):
        # The budget has some to spare, since the pool leaves the device a little room.
        self.pool = cupool.MemoryPool("vmm", limit=0 if oversubscribe else device, overflow=total)

    def malloc(self, size):
        return self.pool.malloc(size)

    def host_bytes(self):
        return self.pool.stats().host_bytes

    def close(self):
        self.pool.free_all_blocks()


class Managed:
    name = "managed"

    def __init__(self, device, total, oversubscribe):
        self.room = None if oversubscribe else device
        self.advised = 0

    def malloc(self, size):
        from cupool.cli._doctor.checks import driver

        block = binding.module().cuda.malloc_managed(size)
        if self.room is None:
            return block
        if self.room >= size:
            self.room -= size
            return block
        host, device = driver.Location(LOCATION_HOST, 0), driver.Location(driver.LOCATION_DEVICE, 0)
        driver.call("cuMemAdvise_v2", block.ptr, size, SET_PREFERRED_LOCATION, host)
        driver.call("cuMemAdvise_v2", block.ptr, size, SET_ACCESSED_BY, device)
        self.advised += size
        return block

    def host_bytes(self):
        return None if self.room is None else self.advised

    def close(self):
        pass


def timed(work):
    synchronize = binding.module().cuda.runtime.deviceSynchronize
    synchronize()
    began = time.perf_counter()
    result = work()
    synchronize()
    return time.perf_counter() - began, result


def trial(contender, count, size, passes, check):
    """The seconds to allocate and first write the arrays, and for one pass of each workload."""
    cupy = binding.module()
    additions = numpy.zeros(count, "u4")

    def add_to(indices):
        for index in indices:
            arrays[index] += 1
            additions[index] += 1

    def allocate():
        made = [cupy.ndarray(size // 4, "u4", contender.malloc(size)) for _ in range(count)]
        for array in made:
            array.fill(7)
        return made

    seconds = {}
    seconds["allocate"], arrays = timed(allocate)
    for name, indices in (("sweep", range(count)), ("latest", range(count - ARRAYS_PER_DEVICE // 2, count))):
        add_to(indices)  # the first pass only brings the memory into its steady state
        seconds[name] = min(timed(lambda indices=indices: add_to(indices))[0] for _ in range(passes))
    for array, added in zip(arrays, additions, strict=True):
        if check and ((array[:256].get() != 7 + added).any() or (array[-256:].get() != 7 + added).any()):
            sys.exit(f"Error: {contender.name} gave wrong results.")
    return {"seconds": seconds, "host_bytes": contender.host_bytes()}


def require_host_chunks():
    try:
        cupool.MemoryPool("vmm", limit=PAGE, overflow=2 * PAGE).malloc(2 * PAGE)
    except (cupool.CupoolError, MemoryError) as error:
        raise UnavailableError(str(error).partition("\n")[0]) from error


def measure(device, passes, oversubscribe, check):
    cupy = binding.module()
    warnings.filterwarnings("ignore", message=".*overflow")
    require_host_chunks()
    free = free_bytes()
    if max(RATIOS) * device > 0.9 * free:
        raise UnavailableError(f"the real device has {format_bytes(free)} free; choose a smaller --device")
    compiled = cupy.empty(8, "u4")
    compiled.fill(7)
    compiled += 1

    size, rows = device // ARRAYS_PER_DEVICE // 512 * 512, []
    with ballast(device) if oversubscribe else contextlib.nullcontext():
        for ratio in RATIOS:
            count, row = round(ratio * ARRAYS_PER_DEVICE), {"ratio": ratio}
            for kind in (Overflow, Managed):
                contender = kind(device, count * size, oversubscribe)
                row[kind.name] = trial(contender, count, size, passes, check)
                gc.collect()
                contender.close()
            ours, theirs = row["overflow"]["seconds"], row["managed"]["seconds"]
            rows.append(row | {"times_as_fast": {step: theirs[step] / ours[step] for step in ours}})
    return rows


def usual_device():
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(4 * 2**30, free_bytes() // 3, host // 8) // PAGE * PAGE


def table(rows):
    yield "| Data ÷ device | Step | overflow, ms | managed, ms | times as fast |"
    yield "|--:|---|--:|--:|--:|"
    for row in rows:
        for step, speed in row["times_as_fast"].items():
            ours, theirs = (1000 * row[name]["seconds"][step] for name in ("overflow", "managed"))
            yield f"| {row['ratio']} | {step} | {ours:,.1f} | {theirs:,.1f} | {speed:.2f} |"


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", metavar="SIZE", help="default: 4GiB, or less on a small machine")
    parser.add_argument("--passes", type=int, default=3, help="the best one counts")
    parser.add_argument("--oversubscribe", action="store_true", help="really run the device short; see above")
    parser.add_argument("--simulate", action="store_true", help="use the simulator, whose times mean nothing")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    try:
        device = given.device and parse_bytes(given.device, "--device")
    except ValueError as error:
        parser.error(str(error))
    if given.passes < 1 or (given.device and device < ARRAYS_PER_DEVICE * PAGE):
        parser.error("--passes must be 1 or more, and --device 40MiB or more")

    machine = start(given.simulate, kernels=True)
    device = device or (ARRAYS_PER_DEVICE * PAGE if machine.simulated and machine.computes else usual_device())
    managed = "paged by the driver" if given.oversubscribe else "advised to keep its excess on the host"
    result = {"simulated": machine.simulated, "device_bytes": device, "managed": managed}
    try:
        result["rows"] = measure(device, given.passes, given.oversubscribe, machine.computes)
    except UnavailableError as error:
        result["skipped"] = str(error)
    if given.json:
        print(json.dumps(result, indent=2))
    elif "skipped" in result:
        print(f"Skipped: {result['skipped']}")
    else:
        where = "The simulator, whose times mean nothing, as a device" if machine.simulated else "A device"
        print(f"{where} of {format_bytes(device)}. Managed memory is {managed}.\n")
        print("\n".join(table(result["rows"])))
