"""An array is dropped while another stream or GPU still has to read it, and the pool is not told."""

from concurrent.futures import ThreadPoolExecutor

import cupy
import pytest
from blocks import M, stream
from cupy.cuda import runtime
from proof.program import set_peer_access
from safety.ordinary import STREAM_KINDS, copy, empty, filled, in_a_thread, temporary_stream, values
from support import run_python

THEN = ["another stream allocates", "much is idle", "a trim", "a shortage"]


def disturb(sim, pool, then):
    """Does what could give the array's memory away, and runs only the work that this queues."""
    if then == "a trim":
        pool.free_all_blocks()
    if then == "a shortage":
        sim.configure(capacity=sim.held_bytes() + 2 * M)
    if then == "much is idle":
        for side in [stream(), stream()]:
            with side:
                empty(300 * M)
    with stream() as other:
        overwritten = [filled(8 * M, 9) for _ in range(1 if then == "a shortage" else 3)]
        other.synchronize()
    return overwritten


@pytest.mark.parametrize("then", THEN)
@pytest.mark.parametrize("driven_by", ["this thread", "another thread"])
def test_a_peer_still_reads(sim, pool, driven_by, then):
    set_peer_access(then in ("a trim", "a shortage"))  # cudaFree waits only for the peers that have it
    with stream() as loader:
        box = [filled(8 * M, 5)]
        loader.synchronize()

    def queue_the_copy():
        with cupy.cuda.Device(1), stream() as reader:
            result = empty(8 * M)
            copy(result, box[0], reader)
            return reader, result

    with ThreadPoolExecutor(1) as thread:
        reader, result = queue_the_copy() if driven_by == "this thread" else thread.submit(queue_the_copy).result()
        with loader:
            box.clear()
        disturb(sim, pool, then)
    with cupy.cuda.Device(1), reader:
        assert values(result) == {5}


@pytest.mark.parametrize("then", THEN)
@pytest.mark.parametrize("kind", STREAM_KINDS)
def test_a_stream_that_has_gone_still_reads(sim, pool, kind, then):
    result = empty(8 * M)
    with stream() as loader:
        box = [filled(8 * M, 5)]
        loader.synchronize()

    def queue_the_copy():
        with temporary_stream(kind) as reader:
            copy(result, box[0], reader)

    in_a_thread(queue_the_copy)
    with loader:
        box.clear()
    disturb(sim, pool, then)
    runtime.deviceSynchronize()
    assert values(result) == {5}


def test_each_threads_default_stream_keeps_its_own_memory(pool):
    result = empty(8 * M)

    def produce():
        with cupy.cuda.Stream.ptds:
            array = filled(8 * M, 5)
            copy(result, array)
            return [array]

    with ThreadPoolExecutor(1) as thread:
        box = thread.submit(produce).result()
        with cupy.cuda.Stream.ptds as mine:
            box.clear()
            other = filled(8 * M, 9)
            mine.synchronize()
    runtime.deviceSynchronize()
    assert (values(result), values(other)) == ({5}, {9})


@pytest.mark.parametrize("kind", ["non_blocking", "external", "library"])
def test_a_handle_that_is_reused_on_another_gpu_names_another_stream(pool, kind):
    with temporary_stream(kind) as first:
        handle, box = first.ptr, [filled(8 * M, 5)]
        first.synchronize()
    del first
    with cupy.cuda.Device(1), temporary_stream(kind) as second:
        assert second.ptr == handle
        box.clear()
        array = filled(8 * M, 9)
        assert (array.device.id, values(array)) == (1, {9})
    assert values(filled(8 * M, 7)) == {7}


def test_uploads_from_a_buffer_that_is_refilled_keep_their_values(pool):
    host, workers, arrays = cupy.asnumpy(empty(3 * M)), [stream(), stream()], []
    for step in range(8):
        host[:] = step
        with workers[step % 2]:
            arrays.append(cupy.asarray(host[: (step % 3 + 1) * M]))
    runtime.deviceSynchronize()
    assert [values(array) for array in arrays] == [{step} for step in range(8)]


@pytest.mark.own_interpreter
def test_an_array_reaches_every_one_of_many_gpus():
    """CuPy counts the GPUs once. Each can have only eight peers."""
    code = """
        import cupool.sim
        cupool.sim.enable(devices=10)
        import cupy, numpy

        def spread(source, targets):
            with cupy.cuda.Device(source):
                array = cupy.asarray(numpy.full(2**20, 3, "uint8"))
                cupy.cuda.Device().synchronize()
            for target in targets:
                with cupy.cuda.Device(target):
                    print(cupy.asarray(array).get()[-1], end="")
            print("", cupool.sim.violations())

        spread(0, [9, 1])
        cupool.install()
        spread(0, [9, 1])
        spread(9, [0, 8])
    """
    assert run_python(code).stdout == "33 []\n" * 3


def test_an_array_reaches_a_gpu_that_cannot_be_a_peer(sim, pool):
    sim.configure(not_peers=[(0, 1)])
    if hasattr(pool, "backend"):
        pool = type(pool)()  # which is to choose its own backend
    with cupy.cuda.using_allocator(pool.malloc):
        array = filled(M, 3)
        runtime.deviceSynchronize()
        with cupy.cuda.Device(1):
            assert values(cupy.asarray(array)) == {3}
