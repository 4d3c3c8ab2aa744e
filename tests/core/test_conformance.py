"""What every backend must do, by either route into CuPy. It runs on the simulator and on a GPU."""

import random
import threading

import numpy as np
import pytest
from blocks import K, M, OutOfMemoryError, Read, allocate, contents, cycle, disjoint, stream, write

import cupool

pytestmark = pytest.mark.sanitized


@pytest.fixture(params=["vmm", "malloc", "managed"])
def backend(request):
    return request.param


@pytest.fixture
def pool(backend):
    return cupool.MemoryPool(backend)


def test_a_new_pool_is_empty(pool, backend):
    assert (pool.used_bytes(), pool.free_bytes(), pool.total_bytes(), pool.n_free_blocks()) == (0, 0, 0, 0)
    assert (pool.get_limit(), pool.backend) == (0, backend)


@pytest.mark.parametrize("size", [1, 511, 512, 513, M, M + 1, 2 * M, 70 * M + 3])
def test_a_block_is_aligned_and_rounded(cupy, pool, size):
    before = pool.malloc(100)
    block = pool.malloc(size)
    assert isinstance(block, cupy.cuda.MemoryPointer) and isinstance(block.mem, cupy.cuda.BaseMemory)
    assert block.ptr % 512 == 0 and block.ptr == block.mem.ptr == int(block.mem)
    assert block.mem.size == -(-size // 512) * 512 == pool.used_bytes() - before.mem.size
    assert block.device_id == block.mem.device_id == 0
    assert pool.used_bytes() + pool.free_bytes() == pool.total_bytes()


@pytest.mark.parametrize("size", [4 * K, 3 * M])
def test_a_freed_block_is_reused(pool, size):
    address = cycle(pool, size)
    before = pool.stats()
    assert cycle(pool, size) == address
    after = pool.stats()
    assert (after.hits - before.hits, after.misses, after.mappings) == (1, before.misses, before.mappings)


@pytest.mark.parametrize("unit", [K, 2 * M])
def test_the_smallest_range_that_fits_is_taken(pool, unit):
    cycle(pool, 32 * unit)
    blocks = [pool.malloc(units * unit) for units in (6, 3, 3, 3, 4, 3)]
    six, _, three, _, four, _ = (block.ptr for block in blocks)
    del blocks[::2]
    taken = [pool.malloc(units * unit) for units in (4, 2, 5)]
    assert [block.ptr for block in taken] == [four, three, six]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (0, 2, 1)])
def test_ranges_split_and_merge(pool, order):
    address = cycle(pool, 30 * M)
    held = pool.total_bytes()
    parts = [pool.malloc(10 * M) for _ in order]
    assert [part.ptr - address for part in parts] == [0, 10 * M, 20 * M]
    for index in order:
        parts[index] = None
    assert pool.n_free_blocks() == 1
    assert (cycle(pool, 30 * M), pool.total_bytes()) == (address, held)


def test_live_blocks_keep_their_bytes_through_growth_and_trims(pool):
    draw, live = random.Random(7), {}
    for step in range(400):
        value = draw.randrange(1, 40)
        if value in live:
            assert contents(live.pop(value)) == {value}
        else:
            live[value] = allocate(pool, int(2 ** draw.uniform(9, 25)), value=value)
        if step % 97 == 96:
            pool.free_all_blocks()
        assert disjoint(live.values())
        assert pool.used_bytes() == sum(block.mem.size for block in live.values())
        pool._validate()
    assert all(contents(block) == {value} for value, block in live.items())


def test_a_trim_returns_everything_idle(pool):
    blocks = [allocate(pool, size) for size in (512, 3 * M, 100 * M)]
    blocks.clear()
    pool.free_all_blocks()
    assert (pool.total_bytes(), pool.n_free_blocks()) == (0, 0)


def test_the_limit_holds_and_the_pool_survives_it(pool):
    pool.set_limit(64 * M)
    kept = allocate(pool, 40 * M, value=9)
    with pytest.raises(OutOfMemoryError):
        pool.malloc(25 * M)
    other = allocate(pool, 24 * M)
    assert pool.stats().peak_held_bytes == 64 * M
    assert contents(kept) == {9} and contents(other) == {1}


def test_another_stream_never_gets_a_block_early(pool):
    first, second = stream(), stream()
    with first:
        block = allocate(pool, 4 * M, value=5)
        read = Read(block)
        del block
    other = allocate(pool, 4 * M, second, value=6)
    second.synchronize()
    first.synchronize()
    assert read.values() == {5} and contents(other) == {6}


def test_arrays_go_to_the_device_and_back(cupy, pool):
    data = np.random.default_rng(0).random((300, 1000))
    with cupy.cuda.using_allocator(pool.malloc):
        array = cupy.asarray(data)
    assert pool.used_bytes() >= data.nbytes
    np.testing.assert_array_equal(array.get(), data)


def test_a_block_can_be_freed_early_and_only_once(pool):
    block = pool.malloc(K)
    block.mem.free()
    block.mem.free()
    assert (block.mem.ptr, pool.used_bytes()) == (0, 0)
    other = write(pool.malloc(K), 3)
    del block
    assert pool.used_bytes() == K and contents(other) == {3}


def test_a_block_can_be_freed_by_another_thread(pool):
    blocks = [allocate(pool, M)]
    thread = threading.Thread(target=blocks.clear)
    thread.start()
    thread.join()
    assert pool.used_bytes() == 0


def test_the_peaks_can_be_reset(pool):
    cycle(pool, 32 * M)
    kept = pool.malloc(K)
    assert pool.stats().peak_live_bytes == 32 * M
    pool.free_all_blocks()
    pool.reset_peak()
    stats = pool.stats()
    assert (stats.peak_live_bytes, stats.peak_held_bytes) == (kept.mem.size, 2 * M)


def test_identity_names_the_kind_of_memory(cupy, pool, backend):
    memory = pool.malloc(K).mem
    assert memory.identity == ("ManagedMemory" if backend == "managed" else "Memory")
    assert hasattr(memory, "prefetch") == hasattr(memory, "advise") == (backend == "managed")
    assert memory.device == cupy.cuda.Device(0)
