"""Pinned and pageable memory."""

import ctypes
import pickle

import numpy as np
import pytest
from blocks import G, K, M, OutOfMemoryError, calls, settle, stream
from support import run_python

import cupool
from cupool._alloc.host import HostPool

pytestmark = pytest.mark.sanitized


@pytest.fixture
def pinned(sim):
    return cupool.PinnedMemoryPool()


def test_cupy_7742_little_more_is_pinned_than_was_asked(sim, pinned):
    before = sim.pinned_bytes()
    pinned.malloc(G + 1)
    assert G < sim.pinned_bytes() - before <= G + 4 * M
    for index in range(100):
        sim.drain()
        pinned.malloc(100 * M + index * M)
    assert calls("cuMemHostAlloc") == 1


def test_counters_limit_and_trim(cupy, sim):
    pool = cupool.PinnedMemoryPool(limit="8MiB")
    block = pool.malloc(3 * M)
    assert isinstance(block, cupy.cuda.PinnedMemoryPointer) and block.size() == len(memoryview(block)) == 3 * M
    assert (pool.used_bytes(), pool.free_bytes(), pool.total_bytes(), pool.get_limit()) == (3 * M, 0, 3 * M, 8 * M)
    with pytest.raises(OutOfMemoryError):
        pool.malloc(6 * M)
    del block
    assert pool.malloc(8 * M).ptr and pool.malloc(0).ptr == 0
    pool.free_all_blocks()
    assert (pool.total_bytes(), pool.n_free_blocks()) == (0, 0)


@pytest.mark.parametrize("route", ["default stream", "own stream", "allocating stream", "record_stream"])
@pytest.mark.parametrize("limit", [None, 2 * M])
def test_a_block_is_not_reused_under_a_copy(cupy, sim, route, limit):
    pool, target = cupool.PinnedMemoryPool(limit=limit), cupy.empty(M, "uint8")
    copying = cupy.cuda.Stream.null if route == "default stream" else stream()
    with copying if route == "allocating stream" else cupy.cuda.Stream.null:
        source = np.frombuffer(pool.malloc(M), "uint8")
    source[:] = 5
    target.set(source, copying)
    if route == "record_stream":
        pool.record_stream(source[10:], copying)
    with copying if route.endswith(("default stream", "own stream")) else cupy.cuda.Stream.null:
        del source
        others = [np.frombuffer(pool.malloc(M), "uint8") for _ in range(2)]
    for other in others:
        other[:] = 6
    sim.drain()
    assert set(target.get()) == {5}


def test_a_stream_that_is_never_idle_does_not_pin_more_and_more(cupy, sim, pinned):
    target = cupy.empty(K, "uint8")
    for _ in range(20):
        pinned.malloc(8 * M)
        sim.drain()
        target.data.memset_async(0, K)
    assert pinned.total_bytes() == 8 * M


def test_a_graph_keeps_the_pinned_memory_that_it_copies(cupy, sim, pinned):
    target = cupy.empty(M, "uint8")
    source = np.frombuffer(pinned.malloc(M), "uint8")
    source[:] = 5
    with stream() as capturing:
        capturing.begin_capture()
        cupy.cuda.runtime.memcpyAsync(target.data.ptr, source.ctypes.data, M, 1, capturing.ptr)
        del source
        graph = capturing.end_capture()
        settle()
        np.frombuffer(pinned.malloc(M), "uint8")[:] = 6
        graph.launch()
        assert set(target.get()) == {5}


@pytest.mark.parametrize("is_pinned", [False, True])
def test_at_most_512_mib_stays_idle_after_a_miss(sim, is_pinned):
    pool = HostPool(is_pinned)
    blocks = [pool.empty(200 * M, "uint8") for _ in range(4)]
    blocks.clear()
    assert pool.free_bytes() == 800 * M
    kept = pool.empty(300 * M, "uint8")
    assert pool.free_bytes() == 400 * M and pool.used_bytes() == kept.nbytes


@pytest.mark.parametrize("is_pinned", [False, True])
def test_an_array_holds_its_block_until_its_last_view_dies(cupy, sim, is_pinned):
    pool = HostPool(is_pinned)
    array = pool.zeros((30, 40), "float32", order="F")
    assert array.shape == (30, 40) and array.flags.f_contiguous and array.flags.writeable and not array.any()
    assert cupy.cuda.pinned_memory.is_memory_pinned(array.ctypes.data) == is_pinned
    view = array[3:]
    del array
    assert pool.used_bytes() == 5120
    del view
    assert pool.used_bytes() == 0 and pool.empty((0, 3)).shape == (0, 3) and pool.zeros(()).item() == 0


def test_bad_shapes_and_types_are_refused():
    pool = HostPool(pinned=False)
    for arguments, error in (
        ((-1,), ValueError),
        ((2.5,), TypeError),
        ((3, object), TypeError),
        ((2**60,), MemoryError),
    ):
        with pytest.raises(error):
            pool.empty(*arguments)
    assert pool.empty(3).size == 3


def test_the_process_has_one_host_pool_which_is_pinned_with_a_gpu():
    assert cupool.host_pool() is cupool.host_pool() and cupool.host_pool().pinned


@pytest.mark.own_interpreter
def test_without_a_driver_the_host_pool_is_pageable_and_needs_no_cupy():
    result = run_python(
        """
        import sys, cupool
        pool = cupool.host_pool()
        address = pool.empty(1000).ctypes.data
        print(pool.pinned, pool.empty(1000).ctypes.data == address, "cupy" in sys.modules)
        pool.free_all_blocks()
        print(pool.total_bytes())
        """,
        {"CUDA_VISIBLE_DEVICES": ""},
    )
    assert result.stdout.split() == ["False", "True", "False", "0"]


def test_an_upload_that_cannot_be_staged_still_arrives(cupy, sim):
    cupool.install()
    cupy.get_default_pinned_memory_pool().set_limit(M)
    with pytest.warns(RuntimeWarning, match="synchronous transfer.*limit: 1,048,576"):
        array = cupy.asarray(np.arange(M))
    assert array.get()[-1] == M - 1


def test_running_out_of_pinned_memory_pickles(sim):
    with pytest.raises(OutOfMemoryError, match="pinned host memory") as caught:
        cupool.PinnedMemoryPool(limit=M).malloc(2 * M)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (caught.type, str(caught.value))


def test_an_array_of_dates_can_be_recorded(sim):
    pool = HostPool(pinned=True)
    dates = pool.empty(10, "datetime64[s]")
    pool.record_stream(dates, stream())
    with pytest.raises(TypeError, match="expected a CuPy array"):
        cupool.MemoryPool().record_stream(dates, stream())


def test_large_uploads_with_work_queued_pin_once_and_never_wait(cupy, sim):
    sim.configure(data=False)
    cupool.install()
    source, busy = np.broadcast_to(np.uint8(1), 600 * M), cupy.empty(K, "uint8")
    sim.reset()
    for _ in range(5):
        cupy.asarray(source)
        sim.drain()
        busy.data.memset_async(0, K)
    assert (calls("cuMemHostAlloc"), calls("cuMemFreeHost"), sim.waits()) == (1, 0, 0)
    sim.drain()
    cupy.get_default_pinned_memory_pool().free_all_blocks()
    assert cupy.get_default_pinned_memory_pool().total_bytes() == 0


def test_a_staging_buffer_is_not_reused_before_its_copy_has_run(cupy, sim):
    cupool.install()
    arrays = [cupy.asarray(np.full(M, value, "uint8")) for value in range(5)]
    assert [set(array.get()) for array in arrays] == [{value} for value in range(5)]


def test_pinned_memory_that_waits_for_a_stream_is_bounded_without_a_wait_for_the_device(cupy, sim, pinned):
    target = cupy.empty(K, "uint8")
    for _ in range(10):
        target.data.memset_async(0, K)
        pinned.malloc(600 * M)
    assert (calls("cuMemHostAlloc"), calls("cuMemFreeHost", "cuCtxSynchronize")) == (2, 0)


def test_pinned_memory_comes_and_goes_beside_a_capture_that_nobody_announced(cupy, sim, pinned):
    runtime = cupy.cuda.runtime
    handle = runtime.streamCreateWithFlags(1)
    assert (
        ctypes.CDLL("libcuda.so.1").cuStreamBeginCapture_v2(ctypes.c_void_p(handle), runtime.streamCaptureModeGlobal)
        == 0
    )
    for size in (600, 600, 550):
        pinned.malloc(size * M)
    runtime.graphDestroy(runtime.streamEndCapture(handle))
    runtime.streamDestroy(handle)
    assert pinned.total_bytes() == 600 * M


def test_idle_pinned_memory_is_not_released_while_that_would_wait(cupy, sim, pinned):
    target = cupy.empty(K, "uint8")
    for size in (600, 610, 620):
        target.data.memset_async(0, K)
        pinned.malloc(size * M)
        sim.drain()
    assert sim.waits() == 0
    pinned.malloc(1000 * M)
    assert pinned.total_bytes() == 1000 * M
