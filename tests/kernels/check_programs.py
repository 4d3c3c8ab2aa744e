"""Whole programs give NumPy's results on a nearly full device, in lanes, and while their memory is moved."""

import functools
import gc
import itertools

import cupy
import numpy as np
import pytest
from blocks import M
from kernels.programs import PROGRAMS

import cupool
from cupool.sim._control import _stats

pytestmark = pytest.mark.parametrize("name", PROGRAMS)
DIRT = 0xFF  # as a double, NaN


@pytest.fixture(autouse=True)
def uninstalled(sim):
    yield
    uninstall()


def uninstall():
    cupy.fft.config.get_plan_cache().clear()
    cupool.uninstall()
    gc.collect()


def finish(stages, between=lambda: None):
    while True:
        try:
            next(stages)
        except StopIteration as end:
            return end.value
        between()


@functools.cache
def expected(name):
    return finish(PROGRAMS[name](np))


def run_and_check(name, between=lambda: None):
    for ours, numpys in zip(finish(PROGRAMS[name](cupy), between), expected(name), strict=True):
        np.testing.assert_allclose(ours, numpys, rtol=1e-9, atol=1e-12)


@functools.cache
def live_peak(name):
    pool = cupool.install("vmm")
    run_and_check(name)
    peak = pool.stats().peak_live_bytes
    uninstall()
    pool.free_all_blocks()
    return peak


def dirty(pool, size):
    block = pool.malloc(size)
    block.memset(DIRT, size)
    return block


def assert_untouched(blocks):
    for block in blocks:
        assert (cupy.ndarray(block.mem.size, "u1", block).get() == DIRT).all()


def test_in_lanes(sim, name):
    """All idle memory lies in holes too small for the program's arrays, and the device has no room for new chunks."""
    holes = live_peak(name) * 5 // 4 // (4 * M) + 1
    sim.configure(capacity=(holes + 1) * 8 * M)
    pool = cupool.install("vmm")
    survivors = [dirty(pool, 4 * M) for _ in range(2 * holes)][::2]
    sim.reset()
    run_and_check(name)
    assert _stats().moved >= live_peak(name) / 4  # the bytes that were mapped at a second address
    assert pool._counters().copied_bytes == 0
    assert_untouched(survivors)
    pool._validate()


def test_while_memory_is_compacted(sim, name):
    """Survivors occupy half of every chunk, so the program fits only once they give up the rest."""
    count = live_peak(name) * 5 // 4 // (2 * M) + 1
    pool = cupool.install("vmm", compact="always")
    pool.malloc(count * 4 * M)  # leaves large chunks
    survivors = [dirty(pool, 2 * M) for _ in range(2 * count)][::2]
    _the_rest = cupy.cuda.Memory(cupy.cuda.Device().mem_info[0] - 8 * M)
    run_and_check(name)
    assert pool._counters().copied_bytes > live_peak(name) / 4 and pool.stats().host_bytes == 0
    assert_untouched(survivors)
    pool._validate()


@pytest.mark.filterwarnings("ignore:.*overflow")
def test_while_memory_overflows_to_the_host(sim, name):
    peak = live_peak(name)
    sim.configure(capacity=peak // 2)
    pool = cupool.install("vmm", overflow=2 * peak)
    run_and_check(name)
    assert sim.peak_bytes() > peak / 4 and _stats().host_peak > peak / 3
    pool._validate()


def test_while_its_arrays_are_moved_under_queued_work(sim, name):
    pool = cupool.install("vmm")
    moves = itertools.cycle([pool.offload, pool.restore, pool.compact])
    run_and_check(name, between=lambda: next(moves)())
    assert pool._counters().copied_bytes > live_peak(name) / 4
    pool._validate()
