"""Nothing comes to wait for a stream that CuPy's pool would not wait for. Its work may be an unmatched receive."""

from concurrent.futures import ThreadPoolExecutor

import cupy
import pytest
from blocks import M, stream
from safety.ordinary import ANNOUNCED_KINDS, Receive, empty, in_a_thread, pinned, temporary_stream


@pytest.fixture(autouse=True)
def _without_data(sim):
    sim.configure(data=False)


def use(array, on=None):
    array.data.memset_async(0, 256, on)
    return array


def test_a_stream_that_sends_does_not_wait_for_one_that_receives(sim, pool):
    compute, send, receive, held = stream(), stream(), Receive(), sim.held_bytes()
    with compute:
        for _ in range(100):
            array = use(empty(16 * M))
            send.wait_event(compute.record())
            use(array, send)
            if hasattr(pool, "record_stream"):
                pool.record_stream(array, send)
            del array
            send.synchronize()
            compute.synchronize()
    assert not receive.was_awaited
    assert sim.held_bytes() - held <= 64 * M


def test_streams_that_take_turns_with_much_memory_do_not_wait(pool):
    receive = Receive()
    for worker in [stream() for _ in range(8)] * 2:
        with worker:
            use(empty(256 * M))
        worker.synchronize()
    assert not receive.was_awaited


@pytest.mark.parametrize("kind", ANNOUNCED_KINDS)
def test_a_stream_for_each_task_neither_fills_the_gpu_nor_waits(sim, pool, kind):
    sim.configure(capacity=sim.held_bytes() + 2048 * M)
    receive, held = Receive(), sim.held_bytes()

    def task():
        with temporary_stream(kind) as worker:
            use(empty(64 * M))
            worker.synchronize()

    for _ in range(50):
        in_a_thread(task)
    assert not receive.was_awaited
    assert sim.held_bytes() - held <= 512 * M


@pytest.mark.parametrize("kind", ANNOUNCED_KINDS)
def test_a_task_that_needs_the_memory_of_an_unfinished_one_waits_for_that_alone(sim, pool, kind):
    sim.configure(capacity=sim.held_bytes() + 1024 * M)
    receive = Receive()

    def task():
        with temporary_stream(kind):
            use(empty(600 * M))

    with ThreadPoolExecutor(1) as thread:
        for _ in range(3):
            thread.submit(task).result()
    assert not receive.was_awaited


def test_pinned_buffers_that_grow_do_not_hold_up_the_host(pool):
    receive = Receive()
    for size in range(100, 800, 100):
        pinned(size * M)
    assert not receive.was_awaited


@pytest.mark.parametrize("cause", ["a trim", "a shortage"])
def test_releasing_memory_does_not_wait_for_another_threads_gpu(sim, pool, cause):
    def post():
        with cupy.cuda.Device(1):
            return empty(M), Receive()

    sim.configure(capacity=sim.held_bytes() + 100 * M)
    with ThreadPoolExecutor(1) as thread:
        _inbox, receive = thread.submit(post).result()
        with stream():
            use(empty(64 * M))
        pool.free_all_blocks() if cause == "a trim" else empty(80 * M)
    assert pool.total_bytes() == (0 if cause == "a trim" else 80 * M)
    assert not receive.was_awaited


def test_a_trim_with_nothing_to_release_does_not_wait(pool):
    _kept, receive = empty(8 * M), Receive()
    pool.free_all_blocks()
    empty(64 * M)
    pool.free_all_blocks(stream=receive.stream)
    assert not receive.was_awaited


def test_a_capture_and_its_launch_do_not_wait(pool):
    receive = Receive()
    use(empty(64 * M))
    with stream() as worker:
        worker.begin_capture()
        use(empty(64 * M))
        worker.end_capture().launch()
        worker.synchronize()
    assert not receive.was_awaited
