"""One of two ranks that exchange CuPy arrays on the simulator: rank.py FOLDER OPTIONS [ipc_memory]

OPTIONS are those of `cupool.install`, as JSON. The rank writes what it saw to FOLDER/RANK.json.
"""

import contextlib
import json
import sys
from pathlib import Path

import cupy
import numpy

import cupool
from cupool import sim

# From a message that Open MPI sends at once to one of many chunks. The smaller ones share their pages.
LENGTHS = (3, 1000, 40_000, 2**19, 5 * 2**20)


def values(rank, step, length):
    return numpy.random.default_rng([rank, step, length]).integers(0, 2**30, length, "i4")


def exchange(world, step, making):
    """For each way to pass each array, whether the right numbers came."""
    rank, other = world.rank, 1 - world.rank
    with making():
        sent = [cupy.asarray(values(rank, step, length)) for length in LENGTHS]
        received = [cupy.empty(length, "i4") for length in LENGTHS]
    cupy.cuda.Device().synchronize()  # MPI knows nothing of streams
    for length, ours, theirs in zip(LENGTHS, sent, received, strict=True):
        expected = values(other, step, length)
        world.Sendrecv(ours, other, recvbuf=theirs, source=other)
        yield numpy.array_equal(theirs.get(), expected)

        requests = world.Irecv(theirs[:-1], other), world.Isend(ours[1:], other)
        for request in requests:
            request.Wait()
        yield numpy.array_equal(theirs[:-1].get(), expected[1:])

        world.Allreduce(ours, theirs)
        yield numpy.array_equal(theirs.get(), expected + values(rank, step, length))


def main(folder, options, *flags):
    sim.enable(streams="eager")  # Open MPI polls its events
    pool = cupool.install(**json.loads(options))
    cupy.cuda.Device(0).use()  # Open MPI uses CUDA IPC only if there is a context when it starts
    from mpi4py import MPI

    world, right = MPI.COMM_WORLD, []
    for step in range(3):
        right += exchange(world, step, cupool.ipc_memory if "ipc_memory" in flags else contextlib.nullcontext)
        world.Barrier()
        if step == 1:
            pool.free_all_blocks()  # so the last step's arrays are new memory, perhaps at the same addresses
    seen = {"right": right, "backend": pool.backend, "calls": sim.calls(), "violations": sim.violations()}
    Path(folder, f"{world.rank}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
