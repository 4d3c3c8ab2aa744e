"""Captures survive, and graphs keep the memory that CuPy's pool leaves them."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import cupy
import pytest
from blocks import M, stream
from cupy.cuda import runtime
from proof.program import RuntimeGraph
from safety.ordinary import copy, empty, filled, in_a_thread, pinned, temporary_stream, values


@contextlib.contextmanager
def capturing(worker, how="method"):
    """Gives a list, which has a function that launches the graph once the block is over."""
    launchers = []
    if how == "runtime":
        runtime.streamBeginCapture(worker.ptr, runtime.streamCaptureModeRelaxed)
    else:
        in_a_thread(worker.begin_capture) if how == "thread" else worker.begin_capture()
    try:
        yield launchers
    finally:
        if how == "runtime":
            launchers.append(RuntimeGraph(runtime.streamEndCapture(worker.ptr)).launch)
        else:
            launchers.append(worker.end_capture().launch)


def graph_with_a_workspace(worker, source, result, how="method", size=4 * M):
    """The workspace is made before the capture, and goes out of scope after it."""
    with worker:
        workspace = empty(size)[-source.nbytes :]
        with capturing(worker, how) as launchers:
            copy(workspace, source)
            copy(result, workspace)
    return launchers[0]


@pytest.mark.parametrize("how", ["method", "runtime"])
@pytest.mark.parametrize("size", [4 * M, 400 * M], ids=["little is idle", "much is idle"])
def test_a_graphs_workspace_goes_to_no_other_stream(pool, how, size):
    worker, source, result = stream(), filled(4 * M, 5), empty(4 * M)
    with stream():
        empty(2 * size)
    launch = graph_with_a_workspace(worker, source, result, how, size)
    runtime.deviceSynchronize()
    others = [empty(size)[-4 * M :] for _ in range(3)]
    for other in others:
        other.data.memset_async(9, 4 * M)
    runtime.deviceSynchronize()
    launch(worker)
    worker.synchronize()
    assert [values(array) for array in [result, *others]] == [{5}, {9}, {9}, {9}]


def test_a_graph_runs_after_another_streams_trim(pool):
    worker, source, result = stream(), filled(4 * M, 5), empty(4 * M)
    launch = graph_with_a_workspace(worker, source, result)
    empty(16 * M)
    pool.free_all_blocks(stream=cupy.cuda.Stream.null)
    runtime.deviceSynchronize()
    launch(worker)
    worker.synchronize()
    assert values(result) == {5}


@pytest.mark.parametrize("how", ["method", "runtime"])
@pytest.mark.parametrize("kind", ["non_blocking", "external", "library"])
def test_a_graphs_temporaries_outlive_its_stream(pool, how, kind):
    source, result, launcher = filled(4 * M, 5), empty(4 * M), stream()
    with temporary_stream(kind) as worker, capturing(worker, how) as launchers:
        temporary = empty(4 * M)
        copy(temporary, source)
        copy(result, temporary)
        del temporary
    del worker
    other = filled(4 * M, 9)
    runtime.deviceSynchronize()
    launchers[0](launcher)
    launcher.synchronize()
    assert (values(result), values(other)) == ({5}, {9})


@pytest.mark.parametrize("how", ["method", "thread", "runtime"])
@pytest.mark.parametrize("idle", [4 * M, 600 * M], ids=["little is idle", "much is idle"])
def test_misses_elsewhere_do_not_spoil_a_capture(pool, how, idle):
    array, worker = empty(M), stream()
    for side in [stream(), stream()]:
        with side:
            empty(idle)
    pinned(idle)
    with capturing(worker, how) as launchers:
        runtime.memsetAsync(array.data.ptr, 7, M, worker.ptr)
        empty(64 * M)
        pinned(idle + 600 * M)
        with stream():
            empty(64 * M)
    launchers[0](worker)
    worker.synchronize()
    assert values(array) == {7}


def test_a_trim_during_another_threads_capture_is_not_lost(sim, pool):
    sim.configure(capacity=sim.held_bytes() + 1024 * M)
    array, worker = empty(M), stream()
    empty(800 * M)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(worker.begin_capture).result()
        thread.submit(array.data.memset_async, 7, M, worker).result()
        pool.free_all_blocks()
        graph = thread.submit(worker.end_capture).result()
    runtime.free(runtime.malloc(800 * M))
    graph.launch(worker)
    worker.synchronize()
    assert values(array) == {7}


def test_a_trim_that_a_capture_put_off_spares_what_was_freed_after_it(pool):
    """CuPy's pool trims at once, while the graph's workspace is still live."""
    worker, box = stream(), [in_a_thread(empty, 8 * M)]
    empty(64 * M)
    with capturing(worker) as launchers:
        box[0].data.memset_async(5, 8 * M, worker)
        pool.free_all_blocks()
        in_a_thread(box.clear)
    launchers[0](worker)
    worker.synchronize()
    assert pool.total_bytes() == 8 * M


def test_another_threads_capture_does_not_stop_a_stream_from_reusing_its_memory(pool):
    worker = stream()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(worker.begin_capture).result()
        for _ in range(20):
            empty(16 * M)
        thread.submit(worker.end_capture).result()
    assert pool.total_bytes() == 16 * M


@pytest.mark.parametrize("driver", [12040, 13000])
@pytest.mark.parametrize("room", [600 * M, 1024 * M], ids=["to the last byte", "too full for two"])
def test_a_capture_can_have_the_memory_of_its_warm_up_on_a_full_gpu(sim, pool, driver, room):
    sim.configure(capacity=sim.held_bytes() + room, driver_version=driver)
    empty(600 * M)
    with stream() as worker, capturing(worker):
        empty(600 * M)
    assert pool.total_bytes() == 600 * M


@pytest.mark.parametrize("driver", [12040, 13000])
def test_a_capture_can_have_memory_that_was_dropped_under_another_stream(sim, pool, driver):
    sim.configure(capacity=sim.held_bytes() + 1024 * M, driver_version=driver)
    box = [empty(600 * M)]
    with stream():
        box.pop().data.memset_async(0, 256)
    with stream() as worker, capturing(worker):
        empty(600 * M)
    assert pool.total_bytes() == 600 * M


@pytest.mark.parametrize("pool", ["vmm", "malloc"], indirect=True)  # CuPy's has no record_stream
def test_a_shortage_during_a_capture_waits_for_a_recorded_reader_on_another_gpu(sim, pool):
    sim.configure(capacity=max(sim.held_bytes(0), sim.held_bytes(1)) + 32 * M)
    with cupy.cuda.Device(1):
        result = empty(M)
    capturer, own = stream(), stream()

    def read():
        with cupy.cuda.Device(1), cupy.cuda.Stream.ptds as reader:
            copy(result, box[0][:M])
            pool.record_stream(box[0], reader)

    with own, ThreadPoolExecutor(1) as thread, ThreadPoolExecutor(1) as capturing_thread:
        box = [filled(20 * M, 5)]
        own.synchronize()
        thread.submit(read).result()
        capturing_thread.submit(capturer.begin_capture).result()
        try:
            box.clear()
            filled(20 * M, 9)
            own.synchronize()
        finally:
            capturer.end_capture()
    with cupy.cuda.Device(1):
        runtime.deviceSynchronize()
        assert values(result) == {5}


def test_a_capture_that_failed_does_not_stop_trims(sim, pool):
    held, worker = sim.held_bytes(), stream()
    with worker, pytest.raises(runtime.CUDARuntimeError), capturing(worker):
        empty(8 * M)
        worker.synchronize()
    assert sim.violations() == ["cuStreamSynchronize: the stream is capturing"]
    pool.free_all_blocks()
    assert sim.held_bytes() == held


def test_a_capture_that_was_abandoned_with_its_stream_does_not_stop_trims(sim, pool):
    held = sim.held_bytes()
    with stream() as worker:
        worker.begin_capture()
        empty(8 * M)
    del worker
    pool.free_all_blocks()
    assert sim.held_bytes() == held
