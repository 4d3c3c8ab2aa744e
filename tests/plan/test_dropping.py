"""Planned memory may be dropped anywhere, and keeps no stream alive.

The `sim` fixture fails a test that calls CUDA in a host callback.
"""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import cupool
from cupool.plan import Arena, BlobPool, BufferPool, PoolSet, Slot, Workspace, _stream_arena, plan_offsets, planned

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")

SIZE = 4096
PLAN = plan_offsets([("a", 0, 1, SIZE)])
KINDS = ["arena", "pool", "set", "buffers", "workspace", "result", "temporary"]


class Operator:
    slots = (Slot("a", SIZE),)

    def run(self, scratch):
        return scratch["a"]


@pytest.fixture
def supplier(cupy):
    """Makes an owner of memory on the current stream. The function that it returns takes an array from that owner."""

    def supplier(kind):
        if kind == "arena":
            arena = Arena(PLAN)
            arena["a"]
            return lambda: arena["a"]
        if kind in ("pool", "set"):
            blobs = BlobPool(PLAN) if kind == "pool" else PoolSet(PLAN)
            return lambda: blobs.acquire()["a"]
        if kind == "buffers":
            buffers = BufferPool()
            buffers.recycle(buffers.allocate(SIZE))
            return lambda: buffers.allocate(SIZE).array()
        if kind == "workspace":
            workspace = Workspace(operator := Operator())
            return lambda: workspace.run(operator)
        function = planned(lambda keep: cupy.empty(SIZE, "u1") if keep else cupy.empty(SIZE, "u1").size)
        if kind == "temporary":
            function(False), function(False)
        return lambda: function(True)

    return supplier


@pytest.fixture
def in_callback(cupy):
    """Run a function in a host callback, on a stream that waits for no other."""
    stream = cupy.cuda.Stream(non_blocking=True)

    def in_callback(function):
        stream.launch_host_func(lambda _: function(), None)
        stream.synchronize()

    return in_callback


@pytest.mark.parametrize("in_cycle", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_memory_dropped_in_a_callback_is_reused_only_after_its_streams(
    sim, pool, cupy, streams, supplier, in_callback, fill, copied, values, kind, in_cycle
):
    out, held = cupy.empty(SIZE, "u1"), [supplier(kind)]
    with streams[0]:
        held.append(held[0]())
        pool.record_stream(held[1], streams[0])
        copied(fill(held[1], 1), out)
    if in_cycle:
        held.append(held)
        held = [held]
    in_callback(lambda: (held.clear(), gc.collect()))
    assert not sim.violations()
    successors = [fill(cupy.empty(SIZE, "u1"), 2)]
    gc.collect()
    successors.append(fill(cupy.empty(SIZE, "u1"), 2))
    assert values(out, cupy.cuda.Stream.null) == {1}
    assert pool.used_bytes() == 3 * SIZE


def test_memory_that_one_stream_used_goes_back_in_the_callback(pool, in_callback):
    held = [Arena(PLAN)]
    with held[0]:
        held.append(held[0]["a"])
    in_callback(held.clear)
    assert pool.used_bytes() == 0


def test_pinned_memory_dropped_in_a_callback_outlasts_the_copy_that_reads_it(pool, cupy, streams, in_callback, values):
    host, out = cupool.host_pool(), cupy.empty(SIZE, "u1")
    with streams[0]:
        held = [Arena(PLAN, source=host)["a"]]
        held[0][:] = 1
        out.data.copy_from_host_async(held[0].ctypes.data, SIZE)
    used = host.used_bytes()
    in_callback(held.clear)
    successor = Arena(PLAN, source=host)["a"]
    successor[:] = 2
    assert values(out) == {1} and host.used_bytes() == used


@pytest.mark.parametrize("allocator", ["cupool", "cupy"])
def test_memory_dropped_in_a_callback_is_there_when_the_gpu_is_full(sim, cupy, streams, in_callback, allocator):
    sim.configure(capacity="32MiB")
    source, size = cupool.MemoryPool() if allocator == "cupool" else cupy.get_default_memory_pool(), 24 * 2**20
    held = [BlobPool(plan_offsets([("a", 0, 1, size)]), source=source)]
    with streams[0]:
        held[0].acquire().release()
    in_callback(held.clear)
    assert source.malloc(size).mem.size == size


@pytest.mark.parametrize("kind", ["set", "temporary"])
def test_the_next_user_follows_an_array_that_a_callback_dropped(
    pool, cupy, streams, supplier, in_callback, fill, copied, values, kind
):
    take, out = supplier(kind), cupy.empty(SIZE, "u1")
    with streams[0]:
        held = [take()]
        address = held[0].data.ptr
        copied(fill(held[0], 1), out)
    in_callback(held.clear)
    with streams[1]:
        successor = fill(take(), 2)
    assert successor.data.ptr == address and values(out, streams[1]) == {1}


def test_a_callback_takes_no_lock_and_still_ends_a_wait_for_the_pool(pool, in_callback):
    pools, waiting = PoolSet(PLAN), threading.Event()
    held, wait = [pools.acquire()["a"]], pools._idle.wait
    pools._idle.wait = lambda seconds: (waiting.set(), wait(seconds))
    with ThreadPoolExecutor(1) as thread:
        acquired = thread.submit(lambda: pools.acquire().release())
        assert waiting.wait(60)
        with pools._idle:
            in_callback(held.clear)
        assert acquired.result() is None


def test_a_collection_in_a_callback_leaves_the_arenas_over_cupys_pool(sim, cupy, in_callback):
    function = planned(lambda: cupy.empty(SIZE, "u1").size)
    function(), function()
    in_callback(gc.collect)
    assert function.stats().arena_bytes == SIZE


def test_a_temporary_that_a_callback_drops_during_a_capture_stays_the_graphs(
    pool, cupy, streams, supplier, in_callback, fill, copied, values
):
    out = cupy.empty(SIZE, "u1")
    with streams[0]:
        take = supplier("temporary")
        held = [fill(take(), 1)]
        streams[0].begin_capture()
        copied(held[0], out)
        in_callback(held.clear)
        graph = streams[0].end_capture()
        fill(take(), 2)
        graph.launch()
    assert values(out) == {1}
    _stream_arena._in_graphs.clear()  # the arena is kept for good, which would shrink the device for later tests


@pytest.mark.parametrize("owner_lives", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_an_array_that_is_stored_on_its_stream_dies_with_it(pool, cupy, supplier, kind, owner_lives):
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        take = supplier(kind)
        stream.workspace = take()
    pool.record_stream(stream.workspace, stream)
    alive = weakref.ref(stream)
    if not owner_lives:
        del take
    del stream
    assert alive() is None
    take = None
    gc.collect()
    assert pool.used_bytes() == 0


@pytest.mark.parametrize("kind", ["arena", "set", "temporary"])
def test_the_work_of_a_destroyed_stream_is_waited_for_on_the_gpu(
    sim, pool, cupy, streams, supplier, fill, copied, values, kind
):
    take, out = supplier(kind), cupy.empty(SIZE, "u1")
    with cupy.cuda.Stream(non_blocking=True):
        array = fill(take(), 1)
        copied(array, out)
    address, waits = array.data.ptr, sim.waits()
    del array
    with cupy.cuda.Stream(non_blocking=True) as later:  # which may be given the same handle
        successor = fill(take(), 2)
    assert successor.data.ptr == address and sim.waits() == waits
    assert values(out, later) == {1}


def test_collecting_a_stream_with_its_arena_waits_for_no_other_stream(pool, cupy, streams, fill, copied, values):
    out, unrelated = cupy.empty(SIZE, "u1"), cupy.empty(SIZE, "u1")
    cycle = [Arena(PLAN)]
    cycle[0]["a"]
    cycle += [cupy.cuda.Stream(non_blocking=True), cycle]
    with cycle[1]:
        copied(fill(cycle[0]["a"], 1), out)
    with streams[0]:
        fill(unrelated, 3)
    del cycle
    gc.collect()
    assert pool.used_bytes() == 2 * SIZE and not streams[0].done
    fill(cupy.empty(SIZE, "u1"), 2)
    assert values(out, cupy.cuda.Stream.null) == {1}
