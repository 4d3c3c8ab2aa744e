"""Memory and streams come back, and a program leaves as much of the GPU to others as it does on CuPy's pool."""

import gc
import weakref
from itertools import product

import cupy
import pytest
from blocks import M, stream
from cupy.cuda import runtime
from safety.ordinary import ANNOUNCED_KINDS, empty, in_a_thread, pinned, temporary_stream

import cupool


@pytest.fixture(autouse=True)
def _without_data(sim):
    sim.configure(data=False)


def test_an_array_may_be_an_attribute_of_its_own_stream(sim, pool):
    sim.configure(capacity=sim.held_bytes() + 1024 * M)
    for _ in range(200):
        with stream() as worker:
            worker.workspace = empty(64 * M)
        worker.synchronize()
    del worker
    gc.collect()
    assert pool.used_bytes() == 0


def test_a_dropped_stream_is_destroyed_while_its_memory_lives(sim, pool):
    streams = sim.live_objects()["streams"]
    with stream() as worker:
        kept = empty(8 * M), pinned(M)
        empty(8 * M)
    if hasattr(pool, "record_stream"):
        pool.record_stream(kept[0], worker)
    dropped = weakref.ref(worker)
    del worker
    assert dropped() is None
    assert sim.live_objects()["streams"] == streams


def test_results_that_are_dropped_outside_their_stream_take_no_second_copy(sim, pool):
    sim.configure(capacity=sim.held_bytes() + 8192 * M)
    worker = stream()
    for _ in range(5):
        with worker:
            result = cupy.zeros(3000 * M, "uint8")
        del result
    worker.synchronize()
    assert pool.total_bytes() == 3000 * M
    runtime.free(runtime.malloc(3000 * M))


@pytest.mark.parametrize(("kind", "driver"), [*product(ANNOUNCED_KINDS, [12040, 13000]), ("library", 13000)])
def test_tasks_whose_results_outlive_their_streams_hold_little(sim, pool, kind, driver):
    sim.configure(driver_version=driver)
    held, before = sim.held_bytes(), sim.pinned_bytes()

    def task():
        with temporary_stream(kind) as worker:
            results = cupy.zeros(32 * M, "uint8"), pinned(32 * M)
            worker.synchronize()
            return results

    for _ in range(50):
        in_a_thread(task)
    assert sim.held_bytes() - held <= 512 * M
    assert sim.pinned_bytes() - before <= 512 * M


def test_short_lived_streams_leave_no_events_behind(sim, pool):
    def run_tasks():
        for _ in range(200):
            with stream() as worker:
                result = cupy.zeros(M, "uint8"), pinned(M)
            del result
            worker.synchronize()
        return sim.live_objects()["events"]

    assert run_tasks() + 20 > run_tasks()


def test_graphs_that_come_and_go_hold_little(sim, pool):
    held = sim.held_bytes()
    with stream() as worker:
        for _ in range(50):
            worker.begin_capture()
            cupy.zeros(64 * M, "uint8")
            worker.end_capture().launch()
            worker.synchronize()
    assert sim.held_bytes() - held <= 128 * M


def test_a_trim_releases_the_memory_of_a_graph_that_was_launched_and_dropped(sim, pool):
    held = sim.held_bytes()
    with stream() as worker:
        worker.begin_capture()
        cupy.zeros(64 * M, "uint8")
        worker.end_capture().launch()
    pool.free_all_blocks()
    assert sim.held_bytes() == held


def test_a_trim_in_another_thread_releases_the_pinned_memory_of_a_graph_that_was_launched_and_dropped(sim, pool):
    pinned_pool, before = cupy.get_default_pinned_memory_pool(), sim.pinned_bytes()
    with stream() as worker:
        empty(M)
        worker.begin_capture()
        pinned(8 * M)
        worker.end_capture().launch()
    in_a_thread(pinned_pool.free_all_blocks)
    assert sim.pinned_bytes() <= before


def test_a_pinned_shortage_in_another_thread_gets_the_memory_of_a_graph_that_was_launched_and_dropped(sim):
    pool, pinned_pool = cupool.MemoryPool(), cupool.PinnedMemoryPool(limit=8 * M)
    with stream() as worker:
        pool.malloc(M)
        worker.begin_capture()
        pinned_pool.malloc(8 * M)
        worker.end_capture().launch()
    got = []
    in_a_thread(lambda: got.append(pinned_pool.malloc(8 * M)))
    assert got and pinned_pool.total_bytes() == 8 * M


@pytest.mark.parametrize("size", [8, 200_000])
def test_small_results_of_streams_that_take_turns_on_a_full_gpu_share_their_pages(sim, pool, size):
    streams, results = [stream() for _ in range(3)], []
    sim.configure(capacity=sim.held_bytes() + 192 * M)
    for step in range(40):
        with streams[step % 3]:
            results.append(empty(size))
            empty(128 * M)
    assert empty(176 * M).size == 176 * M


@pytest.mark.parametrize("size", [1_100_288, 3 * M + 512, 70_144])
def test_as_many_tiles_fit_under_a_limit(pool, size):
    pool.set_limit(500 * size)
    tiles = []
    try:
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            while True:
                tiles.append(empty(size))
    finally:
        pool.set_limit(0)
    assert 495 <= len(tiles) <= 500


def test_a_small_array_does_not_pin_what_other_streams_have_freed(sim, pool):
    sim.configure(capacity=sim.held_bytes() + 1024 * M)
    first, second, third = stream(), stream(), stream()
    for worker, size in [(first, 600 * M), (second, 424 * M)]:
        with worker:
            empty(size)
    with third:
        arrays = empty(2 * M), empty(900 * M)
    assert pool.used_bytes() == sum(array.nbytes for array in arrays)


def test_streams_take_turns_with_nearly_all_of_the_gpu(sim, pool):
    sim.configure(capacity=sim.held_bytes() + 1024 * M)
    for worker in [stream() for _ in range(4)] * 2:
        with worker:
            assert cupy.zeros(1020 * M, "uint8").nbytes == pool.total_bytes()
