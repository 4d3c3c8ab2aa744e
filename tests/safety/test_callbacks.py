"""A free is safe anywhere. The `sim` fixture fails a test in which a callback has called CUDA."""

import threading

import cupy
import pytest
from blocks import M, stream
from proof.comparison import drop_in_a_collection
from safety.ordinary import (
    STREAM_KINDS,
    copy,
    empty,
    filled,
    in_a_thread,
    may_deadlock,
    pinned,
    temporary_stream,
    thread_blocked_in,
    values,
)

import cupool

pytestmark = may_deadlock


def log_and_drop(box):
    """`logging` asks for the current thread, which makes the driver's thread known to Python."""
    threading.current_thread()
    box.clear()


KEEPERS = {
    "launch_host_func": lambda on, array: on.launch_host_func(lambda _: None, array),
    "add_callback": lambda on, array: on.add_callback(lambda *_: None, array),
    "a collection": lambda on, array: on.launch_host_func(drop_in_a_collection, [array]),
    "a callback that logs": lambda on, array: on.launch_host_func(log_and_drop, [array]),
}


@pytest.mark.parametrize("keeper", KEEPERS)
def test_a_callback_may_hold_the_last_reference(sim, pool, keeper):
    worker, held = stream(), sim.held_bytes()
    for step in range(10):
        with worker:
            KEEPERS[keeper](worker, filled(8 * M, step))
        worker.synchronize()
    assert (pool.used_bytes(), pool.total_bytes()) == (0, 8 * M)
    pool.free_all_blocks()
    assert sim.held_bytes() == held


@pytest.mark.parametrize("keeper", KEEPERS)
def test_a_callback_may_hold_the_last_reference_to_pinned_memory(sim, pool, keeper):
    worker, targets, before = stream(), [empty(M) for _ in range(10)], sim.pinned_bytes()
    for step, target in enumerate(targets):
        staged = pinned(M)
        staged[:] = step
        target.data.copy_from_host_async(staged.ctypes.data, M, worker)
        KEEPERS[keeper](worker, staged)
        del staged
        if step % 2:
            worker.synchronize()
    assert [values(target) for target in targets] == [{step} for step in range(10)]
    assert sim.pinned_bytes() - before <= 4 * M


@pytest.mark.parametrize("kind", STREAM_KINDS)
def test_a_callback_on_another_stream_may_free_after_the_arrays_stream_has_gone(sim, pool, kind):
    reader, result, held = stream(), empty(8 * M), sim.held_bytes()

    def produce():
        with temporary_stream(kind) as producer:
            array = filled(8 * M, 5)
            reader.wait_event(producer.record())
            copy(result, array, reader)
            reader.launch_host_func(list.clear, [array])

    in_a_thread(produce)
    reader.synchronize()
    assert values(result) == {5}
    pool.free_all_blocks()
    assert sim.held_bytes() == held


def test_a_callback_may_free_pinned_memory_while_the_program_asks_for_more(sim, pool):
    worker, staging, before = stream(), pinned(M), sim.pinned_bytes()
    pinned(600 * M)
    worker.launch_host_func(lambda _: None, staging)
    del staging
    larger = pinned(700 * M)
    worker.synchronize()
    assert sim.pinned_bytes() - before >= larger.nbytes


@pytest.mark.parametrize("pool", ["vmm", "malloc"], indirect=True)  # CuPy's pool would call cudaFree there
def test_a_callback_may_drop_the_last_array_of_a_pool_that_was_dropped(sim, pool):
    own, worker, held = cupool.MemoryPool(pool.backend), stream(), sim.held_bytes()
    with worker:
        worker.launch_host_func(list.clear, [own.malloc(8 * M)])
    del own
    worker.synchronize()
    pool.free_all_blocks()
    assert sim.held_bytes() == held


def test_pinned_memory_may_be_freed_while_another_thread_is_blocked_in_a_trim(pool):
    empty(64 * M)
    buffers = [pinned(M)]
    address = buffers[0].ctypes.data
    with thread_blocked_in(pool.free_all_blocks):
        buffers.clear()
        assert pinned(M).ctypes.data == address


def test_another_gpu_goes_on_while_a_thread_is_blocked_in_a_trim(pool):
    empty(64 * M)
    with thread_blocked_in(pool.free_all_blocks), cupy.cuda.Device(1), stream() as sender:
        message = filled(8 * M, 1)
        sender.begin_capture()
        message.data.memset_async(2, message.nbytes)
        sender.end_capture().launch()
        assert values(message) == {2}


def test_threads_allocate_and_free_while_another_is_blocked_in_a_sync(pool):
    arrays = [empty(8 * M) for _ in range(4)]
    with thread_blocked_in(cupy.cuda.runtime.deviceSynchronize), stream():
        arrays.clear()
        for step in range(4):
            assert values(filled((step + 1) * 3 * M, step)) == {step}
