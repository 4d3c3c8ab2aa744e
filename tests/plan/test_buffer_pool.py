import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import cupool
from cupool.plan import BadBufferError, BufferPool, OutgrownError, StateError, UnknownBufferError

MiB = 2**20


def address(buffer):
    return buffer.array().data.ptr


def recycled(buffers, *sizes):
    held = [buffers.allocate(size) for size in sizes]
    addresses = [address(buffer) for buffer in held]
    for buffer in held:
        buffers.recycle(buffer)
    return addresses


def test_the_smallest_free_buffer_that_fits_is_taken_whole_and_the_oldest_among_equals(pool):
    buffers = BufferPool()
    addresses = recycled(buffers, 100, 30, 30, 10)
    buffer = buffers.allocate(20)
    assert (address(buffer), buffer.size, buffers.total_bytes) == (addresses[1], 30, 170)
    with pytest.raises(OutgrownError):
        buffer.array(8, "f4")


def test_separate_skips_the_free_list_for_one_call(pool):
    buffers = BufferPool()
    [first] = recycled(buffers, 20)
    with buffers.allocate(10, separate=True) as buffer:
        assert (second := address(buffer)) != first
    assert address(buffers.allocate(10)) == second


def test_a_tiny_request_does_not_pin_a_huge_buffer(pool):
    buffers = BufferPool()
    recycled(buffers, 16 * MiB)
    assert buffers.allocate(1).size == 1


def test_sizes_pass_32_bits(sim, pool):
    sim.configure(data=False)
    buffers = BufferPool()
    assert buffers.allocate(2**32 + 5).array().size == buffers.total_bytes == 2**32 + 5


def test_the_total_follows_every_release_and_failure(pool):
    buffers = BufferPool()
    kept, released = buffers.allocate(512), buffers.allocate(1024)
    recycled(buffers, 2048)
    buffers.recycle(released, release=True)
    assert (buffers.used_bytes, buffers.free_bytes, pool.used_bytes()) == (512, 2048, 2560)
    buffers.release_free_list()
    with pytest.raises(MemoryError):
        buffers.allocate(2**50)
    assert buffers.total_bytes == pool.used_bytes() == kept.size == 512


def test_the_free_list_gives_way_when_memory_runs_out(pool):
    pool.set_limit(size=64 * MiB)
    buffers = BufferPool()
    recycled(buffers, 40 * MiB)
    assert buffers.allocate(48 * MiB).size == buffers.total_bytes


def test_misuse_raises_and_changes_nothing(pool):
    buffers = BufferPool()
    stale = buffers.allocate(10)
    buffers.recycle(stale)
    for release in (False, True):
        with pytest.raises(StateError, match="already recycled"):
            buffers.recycle(stale, release=release)
    first, second = buffers.allocate(10), buffers.allocate(10)
    for misuse in (lambda: buffers.recycle(stale), lambda: buffers.grow(stale, 99), stale.array):
        with pytest.raises(StateError):
            misuse()
    for foreign in (BufferPool().allocate(10), first.array(), None):
        with pytest.raises(UnknownBufferError):
            buffers.recycle(foreign)
    with pytest.raises(BadBufferError):
        buffers.allocate(-1)
    assert address(first) != address(second) and (buffers.used_bytes, buffers.free_bytes) == (20, 0)


def test_clear_leaves_no_array_dangling(pool, fill, values):
    buffers = BufferPool()
    buffer = buffers.allocate(4096)
    array = fill(buffer.array(), 5)
    recycled(buffers, 8192)
    buffers.clear()
    pool.free_all_blocks()
    assert (buffers.total_bytes, pool.used_bytes(), values(array)) == (0, 4096, {5})
    with pytest.raises(StateError):
        buffer.array()


@pytest.mark.parametrize(("regrow", "total"), [(False, 40), (True, 30)])
def test_regrowing_keeps_one_buffer_which_earlier_holders_see(pool, regrow, total):
    buffers = BufferPool(regrow=regrow)
    with buffers.allocate(10) as earlier:
        pass
    later = buffers.allocate(30)
    assert buffers.total_bytes == total
    assert not regrow or (address(earlier), earlier.size) == (address(later), 30)


@pytest.mark.parametrize("regrow", [False, True])
def test_growing_drops_the_old_memory_first_and_survives_a_failure(pool, regrow):
    buffers = BufferPool(regrow=regrow)
    buffer = buffers.allocate(8 * MiB)

    def grow(size):
        return buffers.allocate(size) if regrow else buffers.grow(buffer, size)

    if regrow:
        buffers.recycle(buffer)
    with pytest.raises(MemoryError):
        grow(2**50)
    assert buffer.array().size == buffers.total_bytes == pool.used_bytes() == 8 * MiB
    grow(16 * MiB)
    assert buffer.array().size == buffers.total_bytes == pool.stats().peak_live_bytes == 16 * MiB


def test_growing_can_keep_the_contents(pool, streams, fill, values):
    buffers = BufferPool(stream=streams[0])
    buffer = buffers.allocate(1000)
    with streams[1]:
        buffers.recycle(buffer)
        buffer = buffers.allocate(1000)
        fill(buffer.array(), 6)
        buffers.grow(buffer, 5000, keep=True)
    assert (buffer.size, values(buffer.array(1000), streams[0])) == (5000, {6})

    on_host = BufferPool(source=cupool.host_pool())
    buffer = on_host.allocate(80)
    buffer.array(dtype="f8")[:] = np.arange(10)
    on_host.grow(buffer, 800, keep=True)
    assert list(buffer.array(10, "f8")) == list(range(10))


@pytest.mark.parametrize("tied", [False, True])
def test_reuse_on_another_stream_is_ordered(pool, streams, fill, values, tied):
    buffers = BufferPool(stream=streams[0] if tied else None)
    if tied:  # the pool's stream counts although it is not current
        with buffers.allocate(4096) as buffer, streams[0]:
            first = fill(buffer.array(), 1)
    else:
        with streams[0], buffers.allocate(4096) as buffer:
            first = fill(buffer.array(), 1)
    with streams[1]:
        second = fill(buffers.allocate(4096).array(), 2)
    assert first.data.ptr == second.data.ptr and values(second, streams[1]) == {2}


def test_a_buffer_that_a_graph_captured_is_not_handed_out_again(pool, streams, fill):
    buffers = BufferPool()
    with streams[0]:
        [idle] = recycled(buffers, 4096)
        streams[0].begin_capture()
        buffer = buffers.allocate(4096)
        captured = fill(buffer.array(), 1).data.ptr
        graph = streams[0].end_capture()
        buffers.recycle(buffer)
        assert captured not in (idle, *recycled(buffers, 4096, 4096)) and graph


@settings(max_examples=40, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.booleans(), st.lists(st.tuples(st.integers(0, 5), st.integers(0, 8)), max_size=30))
def test_the_total_is_always_what_the_allocator_has_lent(pool, regrow, steps):
    buffers, held = BufferPool(regrow=regrow), []
    for action, number in steps:
        if action < 2 or not held:
            held.append(buffers.allocate(512 * number, separate=action == 1))
        elif action < 4:
            buffers.recycle(held.pop(number % len(held)), release=action == 3)
        elif action == 4:
            buffers.grow(held[-1], 1024 * number)
        else:
            buffers.release_free_list()
        assert buffers.total_bytes == pool.used_bytes()
        assert len({address(buffer) for buffer in held if buffer.size}) == sum(buffer.size > 0 for buffer in held)
    buffers.clear()


@pytest.mark.parametrize("keep", [False, True])
def test_a_buffer_that_grew_during_a_capture_is_not_handed_out_again(pool, streams, fill, keep):
    buffers = BufferPool()
    with streams[0]:
        buffer = buffers.allocate(0 if keep else 512)
        streams[0].begin_capture()
        buffers.grow(buffer, 4096, keep=keep)
        captured = fill(buffer.array(), 1).data.ptr
        graph = streams[0].end_capture()
        buffers.recycle(buffer)
        assert captured not in recycled(buffers, 4096, 4096) and graph
