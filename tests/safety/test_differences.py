"""The known programs that do better on CuPy's pool. Each test shows what both pools do."""

import cupy
import pytest
from blocks import M, stream
from cupy.cuda import runtime
from safety.ordinary import Receive, copy, empty, filled, pinned, temporary_stream, values

import cupool


@pytest.fixture
def on_cupool(pool):
    return type(pool) is cupool.MemoryPool


# Waits, which hang if the stream is blocked until this thread goes on


def test_a_stream_follows_the_one_under_which_its_arrays_are_dropped(on_cupool):
    """That stream counts as one of their users."""
    compute, receive = stream(), Receive()
    for _ in range(4):
        with compute:
            array = filled(M, 1)
        compute.synchronize()
        with receive.stream:
            del array
    assert receive.was_awaited == on_cupool


def test_the_host_follows_the_stream_under_which_it_drops_much_pinned_memory(on_cupool):
    receive = Receive()
    with receive.stream:
        for _ in range(20):
            pinned(16 * M)
    assert receive.was_awaited == on_cupool


def test_a_trim_waits_for_the_other_gpus_that_this_thread_drives(pool, on_cupool):
    """They may be reading, with or without peer access."""
    with cupy.cuda.Device(1):
        _inbox, receive = empty(M), Receive()
    empty(64 * M)
    pool.free_all_blocks()
    assert receive.was_awaited == on_cupool


def test_a_limit_below_what_is_held_trims_at_once(pool, on_cupool):
    empty(64 * M)
    receive = Receive()
    pool.set_limit(32 * M)
    pool.set_limit(0)
    assert receive.was_awaited == on_cupool


@pytest.mark.parametrize("pool", ["cupy", "vmm"], indirect=True)
def test_a_trim_waits_to_release_the_rest_of_a_segment_that_a_small_array_keeps(pool, on_cupool):
    empty(64 * M)
    _small, receive = empty(2 * M), Receive()
    pool.free_all_blocks()
    assert receive.was_awaited == on_cupool


def test_the_memory_of_a_stream_that_a_library_destroys_unseen_needs_a_wait_for_the_gpu(sim, on_cupool):
    """Or a fence, which never completes here. Nothing else can show that the stream's work has finished."""
    sim.configure(capacity=sim.held_bytes() + 100 * M)
    receive = Receive()
    for _ in range(2):
        with temporary_stream("library"):
            empty(64 * M)
    assert receive.was_awaited == on_cupool


@pytest.mark.parametrize("pool", ["cupy", "malloc"], indirect=True)
def test_a_second_generation_of_plain_chunks_must_be_released_on_a_full_gpu(sim, on_cupool):
    sim.configure(capacity=sim.held_bytes() + 50 * M, data=False)
    receive, reader = Receive(), stream()
    for _ in range(2):
        box = [empty(16 * M)]
        with reader:
            box.pop().data.memset_async(0, 256)
    empty(32 * M)
    assert receive.was_awaited == on_cupool


# Fit


@pytest.mark.parametrize("pool", ["cupy", "malloc"], indirect=True)
def test_a_tiny_array_takes_a_page_of_its_own_beside_a_plain_chunk_with_room(pool, on_cupool):
    empty(10 * M)
    _arrays = empty(8 * M), empty(1)
    assert pool.total_bytes() == (12 if on_cupool else 10) * M


# Programs that use an array after its free, and are saved by where CuPy's pool happens to put things


@pytest.mark.parametrize("pool", ["cupy", "vmm"], indirect=True)
def test_a_trim_releases_a_graphs_dropped_workspace_although_its_neighbour_lives(sim, pool, on_cupool):
    with stream() as worker:
        empty(64 * M)
        _neighbour, workspace = empty(4 * M), empty(32 * M)
        worker.begin_capture()
        workspace.data.memset_async(1, workspace.nbytes)
        graph = worker.end_capture()
        del workspace
    pool.free_all_blocks()
    graph.launch(worker)
    worker.synchronize()
    assert any("is not mapped" in violation for violation in sim.violations()) == on_cupool


@pytest.mark.parametrize("pool", ["cupy", "vmm"], indirect=True)
def test_a_larger_array_on_the_same_stream_may_overwrite_one_that_is_still_being_read(on_cupool):
    """One of the same size does so on both pools. The cure is `record_stream`."""
    reader, result, array = stream(), empty(8 * M), filled(8 * M, 5)
    runtime.deviceSynchronize()
    copy(result, array, reader)
    del array
    filled(16 * M, 9)
    cupy.cuda.Stream.null.synchronize()
    reader.synchronize()
    assert values(result) == ({9} if on_cupool else {5})


def test_a_smaller_pinned_buffer_may_overwrite_one_that_is_still_being_read(on_cupool):
    """One of the same power of two does so on both pools."""
    reader, result, staged = stream(), empty(8 * M), pinned(8 * M)
    staged[:] = 5
    result.data.copy_from_host_async(staged.ctypes.data, 8 * M, reader)
    del staged
    pinned(4 * M)[:] = 9
    reader.synchronize()
    assert values(result) == ({5, 9} if on_cupool else {5})
