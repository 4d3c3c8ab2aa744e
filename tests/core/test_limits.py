"""Limits, sizes and options."""

import math
import pickle

import numpy as np
import pytest
from blocks import MEMORY_CALLS, G, K, M, OutOfMemoryError, allocate, calls, contents, cycle

import cupool


def test_cupy_7678_cached_memory_does_not_count_against_the_limit(sim, make_pool):
    pool = make_pool(limit="1GiB")
    for size in (512 * M, 768 * M, 256, G):
        assert pool.malloc(size).ptr
    with pytest.raises(OutOfMemoryError):
        pool.malloc(G + 1)
    assert sim.peak_bytes() == G


@pytest.mark.parametrize(
    ("size", "error"),
    [
        (-1, OverflowError),
        (2**63, OutOfMemoryError),
        (2**64 - 511, OutOfMemoryError),
        (2**64 - 1, OutOfMemoryError),
        (2**64, OverflowError),
        (G + 1, OutOfMemoryError),
        (2**55 - 1, OutOfMemoryError),
        ("1", TypeError),
        (None, TypeError),
    ],
)
def test_cupy_5737_an_impossible_size_fails_at_once(sim, make_pool, size, error):
    pool = make_pool(G)
    cycle(pool, 8 * M)
    sim.reset()
    with pytest.raises(error):
        pool.malloc(size)
    assert (calls(*MEMORY_CALLS), sim.waits(), pool.used_bytes()) == (0, 0, 0)
    assert contents(allocate(pool, 8 * M, value=4)) == {4}


def test_cupy_5737_size_zero_is_a_null_pointer(make_pool):
    pool = make_pool()
    assert (pool.malloc(0).ptr, pool.malloc(0).mem.size, pool.total_bytes()) == (0, 0, 0)


def test_sizes_may_be_named_or_come_from_numpy(make_pool):
    pool = make_pool()
    assert pool.malloc(size=600).mem.size == pool.malloc(np.int32(600)).mem.size == K
    with pytest.raises(TypeError):
        pool.malloc(bytes=600)


def test_the_error_pickles(make_pool):
    with pytest.raises(OutOfMemoryError) as caught:
        make_pool(limit=8 * M).malloc(9 * M)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, OutOfMemoryError) and str(copy) == str(caught.value) and "9,437,184" in str(copy)


@pytest.mark.parametrize("limit", [K, M, 3 * M + 512])
def test_a_limit_that_is_no_whole_page_can_be_used_in_full(make_pool, limit):
    pool = make_pool(limit=limit)
    block = allocate(pool, limit, value=3)
    with pytest.raises(OutOfMemoryError):
        pool.malloc(1)
    assert pool.total_bytes() == limit and contents(block) == {3}
    del block
    pool.free_all_blocks()
    assert pool.total_bytes() == 0


@pytest.mark.parametrize(("given", "limit"), [(G, G), ("8GiB", 8 * G), ("1.5 GB", 1_500_000_000), ("25%", 4 * G)])
def test_a_limit_can_be_given_in_any_form(make_pool, monkeypatch, given, limit):
    assert make_pool(16 * G, limit=given).get_limit() == limit
    monkeypatch.setenv("CUPY_GPU_MEMORY_LIMIT", str(given))
    assert make_pool(16 * G).get_limit() == limit
    assert make_pool(16 * G, limit=M).get_limit() == M


def test_set_limit_is_as_cupys(cupy, make_pool):
    for pool in (cupy.cuda.MemoryPool(), make_pool(16 * G)):
        for arguments, limit in (({"size": 2**33}, 2**33), ({"fraction": 0.5}, 8 * G), ({"size": 0}, 0), ({}, 0)):
            pool.set_limit(**arguments)
            assert pool.get_limit() == limit
        for arguments in ({"size": -1}, {"fraction": 1.1}, {"fraction": -0.1}, {"size": 1, "fraction": 0.5}):
            with pytest.raises(ValueError, match=r"limit|fraction"):
                pool.set_limit(**arguments)


def test_a_limit_is_per_device_and_lowering_it_trims(make_pool):
    pool = make_pool()
    cycle(pool, 100 * M)
    pool.set_limit(10 * M)
    assert (pool.total_bytes(), pool.device(1).get_limit()) == (0, 0)


def test_cache_limit_zero_turns_caching_off(sim, make_pool):
    pool = make_pool(cache_limit=0)
    for size in (512, 3 * M, 100 * M):
        cycle(pool, size)
        assert pool.total_bytes() == sim.held_bytes() == 0


def test_only_a_free_that_passes_the_cache_limit_trims(sim, make_pool):
    pool = make_pool(cache_limit="100MiB")
    blocks = [allocate(pool, 40 * M) for _ in range(3)]
    del blocks[1:]
    assert (sim.waits(), pool.free_bytes()) == (0, 80 * M)
    blocks.clear()
    assert pool.stats().waits == 1 and 0 < pool.free_bytes() <= 100 * M


def test_a_free_that_could_release_nothing_does_not_wait(sim):
    pool = cupool.MemoryPool("vmm", cache_limit=K)
    blocks = [allocate(pool, 4 * K) for _ in range(20)]
    sim.reset()
    del blocks[1:]
    assert sim.waits() == 0 and pool.free_bytes() > K


@pytest.mark.parametrize(
    ("options", "accepted"),
    [
        ({"backend": "fast"}, "'auto', 'vmm', 'malloc', 'managed'"),
        ({"backend": 3}, "'auto', 'vmm', 'malloc', 'managed'"),
        ({"limit": "lots"}, "GiB.*percentage"),
        ({"limit": "150%"}, "percentage"),
        ({"limit": -1}, "number of bytes"),
        ({"limit": 0.5}, "percentage"),
        ({"limit": True}, "number of bytes"),
        ({"cache_limit": -5}, "cache_limit.*None"),
        ({"slack": -0.1}, "0 or more"),
        ({"slack": math.nan}, "math.inf"),
        ({"slack": "1%"}, "fraction"),
    ],
)
def test_a_bad_option_names_the_accepted_values(options, accepted):
    for make in (cupool.MemoryPool, cupool.install):
        with pytest.raises(ValueError, match=accepted):
            make(**options)


@pytest.mark.parametrize("variable", ["CUPOOL_BACKEND", "CUPY_GPU_MEMORY_LIMIT"])
def test_a_bad_variable_is_named(monkeypatch, variable):
    monkeypatch.setenv(variable, "nonsense")
    with pytest.raises(ValueError, match=variable):
        cupool.MemoryPool()
