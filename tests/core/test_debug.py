"""CUPOOL_DEBUG=1."""

import inspect
import warnings

import numpy as np
import pytest
from blocks import K, M, Read, allocate, contents, stream

import cupool

pytestmark = pytest.mark.sanitized


@pytest.fixture
def pool(make_pool, monkeypatch):
    monkeypatch.setenv("CUPOOL_DEBUG", "1")
    return make_pool()


def test_new_and_freed_blocks_read_as_nan(cupy, pool):
    with cupy.cuda.using_allocator(pool.malloc):
        array = cupy.empty(1000, "float32")
    assert np.isnan(array.get()).all()
    array.set(np.ones(1000, "float32"))
    dangling = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(array.data.ptr, 4000, None, 0), 0)
    del array
    assert np.isnan(cupy.ndarray(1000, "float32", dangling).get()).all()


@pytest.mark.parametrize("size", [1000, K, 2 * M])
@pytest.mark.parametrize("excess", [1, 512])
def test_an_overrun_is_reported_with_the_allocating_line(cupy, pool, size, excess):
    with cupy.cuda.using_allocator(pool.malloc):
        array, line = cupy.empty(size, "uint8"), inspect.currentframe().f_lineno
    array.data.memset_async(0, size + excess, stream())
    with pytest.warns(RuntimeWarning, match=rf"test_debug.py:{line} was written up to {excess} bytes past"):
        del array
    assert pool.used_bytes() == 0


def test_a_block_used_to_its_last_byte_is_not_reported(pool):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        pool.malloc(1000).memset(0, 1000)
    assert not seen


def test_the_fill_does_not_overtake_a_reader(pool):
    other, block = stream(), allocate(pool, M, value=5)
    assert contents(block) == {5}
    read = Read(block, other)
    pool.record_stream(block, other)
    del block
    other.synchronize()
    assert read.values() == {5}


def test_a_graph_is_not_disturbed(pool):
    with stream() as capturing:
        source = allocate(pool, M, value=5)
        capturing.begin_capture()
        reads = [Read(source), Read(allocate(pool, M, value=6))]
        del source
        capturing.end_capture().launch()
        capturing.synchronize()
    assert [read.values() for read in reads] == [{5}, {6}]


def test_it_is_off_by_default(sim):
    pool = cupool.MemoryPool()
    assert pool.malloc(K).mem.size == pool.stats().peak_live_bytes == K


def test_the_current_device_is_left_as_it_was(cupy, pool):
    block = pool.device(1).malloc(K)
    assert cupy.cuda.runtime.getDevice() == 0
    del block
    assert (cupy.cuda.runtime.getDevice(), pool.device(1).used_bytes()) == (0, 0)
