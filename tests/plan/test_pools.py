"""Arenas, blob pools and sets of pools."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest

import cupool
from cupool.plan import (
    Arena,
    BadBufferError,
    BlobPool,
    OutgrownError,
    PoolSet,
    PoolTimeoutError,
    StateError,
    UnknownBufferError,
    plan_blobs,
    plan_offsets,
)

MiB = 2**20
ROWS = [("a", 0, 2, 4096), ("b", 1, 3, 1024), ("c", 2, 4, 2048)]
BLOBS, OFFSETS = plan_blobs(ROWS, alignment=512), plan_offsets(ROWS, alignment=512)


def together(*sizes):
    return plan_blobs((name, 0, 1, size) for name, size in enumerate(sizes))


def test_an_arena_is_one_allocation_made_on_first_use(pool, cupy):
    arena = Arena(OFFSETS)
    assert "a" in arena and list(arena) == ["a", "b", "c"]
    assert pool.used_bytes() == arena.total_bytes == 0
    a, b = arena.array("a", (32, 32), "f4"), arena["b"]
    assert isinstance(a, cupy.ndarray) and (a.shape, a.dtype, b.shape) == ((32, 32), "f4", (1024,))
    assert b.data.ptr - a.data.ptr == OFFSETS["b"].offset - OFFSETS["a"].offset
    assert pool.used_bytes() == arena.total_bytes == 5120


def test_an_array_cannot_outgrow_its_buffer_even_if_the_arena_has_room(pool):
    arena = Arena(OFFSETS)
    with pytest.raises(OutgrownError, match="needs 2,052 bytes, and buffer 'c' has 2,048"):
        arena.array("c", 513, "f4")
    with pytest.raises(UnknownBufferError):
        arena.array("added later")
    with pytest.raises(BadBufferError):
        arena.array("c", (-1, -1))
    with pytest.raises(BadBufferError):
        arena.array("c", 1, object)


def test_a_misaligned_array_is_refused_before_it_can_fault(pool):
    plan = plan_offsets([("a", 0, 1, 9), ("b", 0, 1, 9)])
    with pytest.raises(BadBufferError, match="not aligned for float64"):
        Arena(plan).array(max(plan, key=lambda name: plan[name].offset), 1, "f8")


@pytest.mark.parametrize("alignment", [48, 256, 8192])
def test_addresses_are_aligned(pool, alignment):
    plan = plan_offsets([*ROWS, ("empty", 0, 4, 0)], alignment=alignment)
    in_the_way = pool.malloc(512)
    device, host = Arena(plan), Arena(plan, source=cupool.host_pool())
    for name in "abc":
        assert device[name].data.ptr % alignment == host[name].ctypes.data % alignment == 0
    assert device["empty"].size == host["empty"].size == 0 and in_the_way


@pytest.mark.parametrize("give_back", ["clear", "drop", "delete"])
def test_an_array_outlives_the_memory_being_given_back(pool, fill, values, give_back):
    owner = Arena(OFFSETS) if give_back == "clear" else BlobPool(BLOBS)
    if give_back == "clear":
        array = fill(owner["a"], 7)
    else:
        with owner.acquire() as memory:
            array = fill(memory["a"], 7)
        del memory
    if give_back != "delete":
        getattr(owner, give_back)()
        assert owner.total_bytes == 0
    del owner
    gc.collect()
    pool.free_all_blocks()
    assert values(array) == {7}
    del array
    assert pool.used_bytes() == 0


def test_host_memory_gives_numpy_arrays(sim):
    host = cupool.host_pool()
    before = host.stats().live_bytes
    arena = Arena(OFFSETS, source=host)
    a = arena.array("a", dtype="f8")
    a[:] = 3
    arena.array("b", dtype="f8")[:] = 4
    arena.clear()
    assert isinstance(a, np.ndarray) and a.sum() == 3 * 512 and host.stats().live_bytes > before
    del a
    assert host.stats().live_bytes == before


def test_acquiring_binds_and_releasing_unbinds_without_touching_memory(pool, fill, values):
    blobs = BlobPool(BLOBS)
    assert pool.used_bytes() == blobs.total_bytes == 5120
    with blobs.acquire() as memory:
        assert memory["a"].data.ptr == memory["c"].data.ptr != memory["b"].data.ptr
        fill(memory["b"], 9)
    with pytest.raises(StateError):
        memory["b"]
    blobs.release()
    assert values(blobs.acquire()["b"]) == {9}
    memory.release()  # a stale binding must not release the new one
    with pytest.raises(StateError, match="acquired again"):
        blobs.acquire()
    assert pool.used_bytes() == 5120


def test_groups_share_a_pool_by_rank(pool):
    first, second = together(100, 10), together(60, 50, 5)
    blobs = BlobPool(first, second)
    assert [blob.size for blob in blobs.blobs] == [100, 50, 5]
    with blobs.acquire(first) as memory:
        address = memory[0].data.ptr
    with blobs.acquire(second) as memory:
        assert (memory[0].data.ptr, memory[0].size) == (address, 60)
    with pytest.raises(TypeError, match="say which"):
        blobs.acquire()


@pytest.mark.parametrize("make", [BlobPool, PoolSet])
def test_a_later_plan_may_fit_but_cannot_outgrow_the_pool(pool, make):
    blobs = make(together(100, 10))
    for plan in (together(101), together(100, 11), together(1, 1, 1), plan_blobs([("a", 0, 1, 1, 64)])):
        with pytest.raises(OutgrownError):
            blobs.acquire(plan)
    blobs.acquire(together(90, 10)).release()


def test_drop_and_restore_are_idempotent_and_a_duplicate_is_independent(pool):
    blobs = BlobPool(BLOBS)
    with blobs.acquire(), pytest.raises(StateError, match="dropped"):
        blobs.drop()
    blobs.drop(), blobs.drop()
    with pytest.raises(StateError, match="restore"):
        blobs.acquire()
    twin = blobs.duplicate()
    assert (blobs.total_bytes, twin.total_bytes, pool.used_bytes()) == (0, 5120, 5120)
    blobs.restore(), blobs.restore()
    assert pool.used_bytes() == 10240
    with blobs.acquire() as one, twin.acquire() as other:
        assert one["a"].data.ptr != other["a"].data.ptr


def test_a_failure_half_way_leaks_nothing_and_a_retry_is_right(pool):
    plan = together(32 * MiB, 16 * MiB, 8 * MiB)
    blobs = BlobPool(plan)
    blobs.drop()
    pool.free_all_blocks()
    pool.set_limit(size=50 * MiB)
    with pytest.raises(MemoryError) as failure:
        blobs.restore()
    assert pool.used_bytes() == blobs.total_bytes == 0 and failure
    pool.set_limit(size=100 * MiB)
    with pytest.raises(MemoryError) as failure:
        PoolSet(plan, count=2)
    assert pool.used_bytes() == 0 and failure
    blobs.restore()
    assert [array.size for array in blobs.acquire().values()] == [32 * MiB, 16 * MiB, 8 * MiB]


def test_a_pool_stays_on_its_device(pool, cupy):
    with cupy.cuda.Device(1):
        blobs = BlobPool(BLOBS, source=pool)
    blobs.drop()
    blobs.restore()
    with blobs.duplicate().acquire() as memory:
        assert memory["a"].device.id == 1
    assert pool.used_bytes() == 0


@pytest.mark.parametrize("kind", ["pool", "set", "pass", "bare arena"])
def test_handing_memory_to_another_stream_is_ordered(sim, pool, cupy, streams, fill, copied, values, kind):
    owner = {"pool": BlobPool, "set": PoolSet}.get(kind, Arena)(OFFSETS)
    outs = [cupy.empty(4096, "u1") for _ in streams]
    sim.reset()
    for value, (stream, out) in enumerate(zip(streams, outs, strict=True), 1):
        with stream:
            if kind == "bare arena":
                copied(fill(owner["a"], value), out)
                continue
            with owner if kind == "pass" else owner.acquire() as memory:
                last = fill(memory["a"], value)
                copied(last, out)
    assert sim.waits() == 0
    sim.drain(streams[1])
    last = owner["a"] if kind == "bare arena" else last
    assert [values(array) for array in (*outs, last)] == [{1}, {2}, {2}]


def test_a_stream_named_by_record_stream_or_current_at_release_is_waited_for(pool, cupy, streams, fill, values):
    blobs, third = BlobPool(BLOBS), cupy.cuda.Stream(non_blocking=True)
    memory = blobs.acquire()
    with streams[0]:
        pool.record_stream(fill(memory["a"], 1), streams[0])
    with streams[1]:
        fill(memory["b"], 1)
        memory.release()
    with third, blobs.acquire() as memory:
        a, b = fill(memory["a"], 2), fill(memory["b"], 2)
    assert values(a, third) == values(b) == {2}


def test_dropped_memory_is_not_reused_under_a_stream_the_allocator_never_saw(pool, cupy, streams, fill, values):
    blobs = BlobPool(together(4096))
    with streams[0], blobs.acquire() as memory:
        address = fill(memory[0], 1).data.ptr
    blobs.drop()
    successor = fill(cupy.empty(4096, "u1"), 2)
    assert successor.data.ptr == address
    assert values(successor, cupy.cuda.Stream.null) == {2}


def test_new_memory_waits_for_its_last_user_on_the_allocating_stream(pool, cupy, streams, fill, values):
    with streams[0]:
        address = fill(cupy.empty(4096, "u1"), 1).data.ptr
        blobs = BlobPool(together(4096))
    with streams[1], blobs.acquire() as memory:
        array = fill(memory[0], 2)
    assert array.data.ptr == address and values(array, streams[1]) == {2}


def test_pinned_memory_is_not_rebound_while_a_copy_reads_it(pool, cupy, streams, values):
    blobs, out = BlobPool(BLOBS, source=cupool.host_pool()), cupy.empty(4096, "u1")
    with streams[0], blobs.acquire() as memory:
        memory["a"][:] = 1
        out.data.copy_from_host_async(memory["a"].ctypes.data, 4096)
    with blobs.acquire() as memory:
        memory["a"][:] = 2
    assert values(out) == {1}


def test_a_pass_can_be_captured_and_launched(pool, cupy, streams, fill, copied, values):
    blobs, out = BlobPool(BLOBS), cupy.empty(4096, "u1")
    with streams[0], blobs.acquire() as memory:
        fill(memory["a"], 1)
    with streams[1]:
        streams[1].begin_capture()
        with blobs.acquire() as memory:
            copied(fill(memory["a"], 2), out)
        graph = streams[1].end_capture()
        with blobs.acquire():
            graph.launch()
    with streams[0], blobs.acquire() as memory:
        array = fill(memory["a"], 3)
    assert (values(out, streams[0]), values(array)) == ({2}, {3})


def test_n_pools_let_n_threads_run_at_once(pool):
    pools, all_inside = PoolSet(BLOBS, count=3), threading.Barrier(3)

    def work(_):
        with pools.acquire() as memory:
            all_inside.wait(60)
            return memory["a"].data.ptr

    with ThreadPoolExecutor(3) as threads:
        assert len(set(threads.map(work, range(6)))) == len(pools) == 3


def test_each_stream_keeps_to_its_own_pool(pool, streams):
    pools, addresses = PoolSet(BLOBS, count=2), []
    for stream in 2 * streams:
        with stream, pools.acquire() as memory:
            addresses.append(memory["a"].data.ptr)
    assert addresses[:2] == addresses[2:] and addresses[0] != addresses[1]


def test_a_wait_times_out_or_ends_with_a_release(pool):
    pools = PoolSet(BLOBS)
    with ThreadPoolExecutor(1) as thread:
        with pools.acquire():
            with pytest.raises(PoolTimeoutError, match="1 of 1 pools"):
                thread.submit(pools.acquire, timeout=0.01).result()
            waiting = thread.submit(pools.acquire, timeout=None)
        assert waiting.result()["a"].size == 4096


def test_acquiring_twice_raises_and_loses_no_pool(pool):
    pools = PoolSet(BLOBS)
    with pools.acquire() as memory:
        with pytest.raises(StateError, match="already acquired"):
            pools.acquire()
        assert memory["a"].size == 4096
    pools.acquire(timeout=0).release()


def test_a_lost_binding_gives_its_pool_back_when_its_last_array_goes(pool, streams):
    pools = PoolSet(BLOBS)
    array = pools.acquire().array("a", dtype="f4")[:5]
    with streams[0]:
        with pytest.raises(PoolTimeoutError):
            pools.acquire(timeout=0)
        del array
        pools.acquire(timeout=0).release()


@pytest.mark.parametrize("count", [0, -1, 1.5, True])
def test_a_set_needs_at_least_one_pool(pool, count):
    with pytest.raises(ValueError, match="count"):
        PoolSet(BLOBS, count=count)


def test_pools_join_and_leave_a_set_only_while_idle(pool):
    pools = PoolSet(BLOBS)
    with pools.acquire():
        for change in (pools.remove, pools.clear, pools.drop):
            with pytest.raises(StateError, match="acquired"):
                change()
    with pytest.raises(UnknownBufferError, match="does not match"):
        pools.add(BlobPool(OFFSETS))
    pools.add(extra := BlobPool(BLOBS))
    with pytest.raises(StateError, match="already in a set"):
        pools.add(extra)
    pools.drop()
    assert (len(pools), pools.total_bytes, pool.used_bytes()) == (2, 0, 0)
    with pytest.raises(StateError, match="restore"):
        pools.acquire()
    pools.restore()
    assert pools.remove().total_bytes == pools.total_bytes == 5120
    pools.clear()
    assert pools.remove() is None
    with pytest.raises(StateError, match="no pools"):
        pools.acquire()


@pytest.mark.parametrize("kind", ["pool", "set", "pass", "bare arena"])
def test_a_stream_named_between_two_uses_is_waited_for(pool, cupy, streams, fill, copied, values, kind):
    owner, out = {"pool": BlobPool, "set": PoolSet}.get(kind, Arena)(OFFSETS), cupy.empty(4096, "u1")
    use = {"pass": lambda: owner, "bare arena": lambda: nullcontext(owner)}.get(kind) or owner.acquire
    with streams[0], use() as memory:
        result = fill(memory["a"], 1)
    streams[1].wait_event(streams[0].record())
    with streams[1]:
        copied(result, out)
    pool.record_stream(result, streams[1])
    with streams[0], use() as memory:
        fill(memory["a"], 2)
    assert values(out, streams[0]) == {1}


@pytest.mark.filterwarnings("ignore:.*ExternalStream")
@pytest.mark.parametrize("then", [Arena.clear, lambda arena: arena["a"]])
def test_an_arena_may_outlive_the_raw_stream_that_used_it(pool, cupy, fill, values, then):
    arena, handle = Arena(OFFSETS), cupy.cuda.runtime.streamCreate()
    arena["a"]
    with cupy.cuda.ExternalStream(handle):
        fill(arena["a"], 1)
    cupy.cuda.runtime.streamDestroy(handle)
    then(arena)
    assert values(fill(arena["a"], 2)) == {2}
