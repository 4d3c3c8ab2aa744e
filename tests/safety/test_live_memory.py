"""An allocation that fails harms no live array."""

import contextlib
import ctypes
import subprocess

import cupy
import numpy
import pytest
from blocks import M, OutOfMemoryError
from cupy.cuda import runtime
from proof.program import DRIVER, clear_the_stage
from safety.ordinary import empty, filled, may_deadlock, values

import cupool

COUNTERS = 40
COUNTING = b"""
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
int (*read_device)(void *, long, long), (*write_device)(long, void *, long), (*enter)(void *);
void *context;
long addresses[40];
atomic_long stop, rounds, errors;
static pthread_t thread;

static void *count(void *unused) {
    for (enter(context); !stop; rounds++)
        for (int i = 0; i < 40; i++) {
            long value = 0;
            errors += read_device(&value, addresses[i], 8) || (value++, write_device(addresses[i], &value, 8));
        }
    return unused;
}
void start(void) {
    stop = rounds = errors = 0;
    pthread_create(&thread, 0, count, 0);
    while (!rounds) sched_yield();
}
void finish(void) {
    stop = 1;
    pthread_join(thread, 0);
}
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """A C library with a thread of its own, which adds one to each of some counters, round after round."""
    path = tmp_path_factory.mktemp("counting") / "counting.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-pthread", "-xc", "-", "-o", path], input=COUNTING, check=True)
    library = ctypes.CDLL(str(path))
    calls = {"read_device": "cuMemcpyDtoH_v2", "write_device": "cuMemcpyHtoD_v2", "enter": "cuCtxSetCurrent"}
    for name, call in calls.items():
        ctypes.c_void_p.in_dll(library, name).value = ctypes.cast(DRIVER[call], ctypes.c_void_p).value
    return library


@contextlib.contextmanager
def scattered(pool, count):
    """Gives arrays that each keep a quarter of an 8 MiB chunk, under a limit that the chunks fill."""
    [empty(8 * M) for _ in range(count)]
    kept = sorted((empty(2 * M) for _ in range(4 * count)), key=lambda array: array.data.ptr)[::4]
    for index, array in enumerate(kept):
        array.data.memset_async(index, array.nbytes)
    del array
    runtime.deviceSynchronize()
    pool.set_limit(count * 8 * M)
    try:
        yield kept
    finally:
        pool.set_limit(0)


@may_deadlock
def test_a_native_thread_may_write_while_a_batch_is_too_large(pool, library):
    with scattered(pool, COUNTERS) as counters:
        for counter in counters:
            counter.data.memset(0, 8)
        runtime.deviceSynchronize()
        (ctypes.c_long * COUNTERS).in_dll(library, "addresses")[:] = [counter.data.ptr for counter in counters]
        DRIVER.cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p.in_dll(library, "context")))
        library.start()
        try:
            with pytest.raises(OutOfMemoryError):  # it would fit only if the counters moved
                empty(230 * M)
            empty(4 * M)
        finally:
            library.finish()
    rounds, errors = (ctypes.c_long.in_dll(library, name).value for name in ("rounds", "errors"))
    assert errors == 0
    assert [int(counter[:8].get().view("int64")[0]) for counter in counters] == [rounds] * COUNTERS


@pytest.mark.parametrize("call", ["cuMemSetAccess", "cuMemMap", "cuMemCreate", "cuMemAddressReserve"])
def test_a_driver_that_runs_out_of_mappings_loses_no_array(sim, pool, call):
    for nth in range(1, 5):
        with scattered(pool, 4) as kept:
            sim.fail(call, nth, forever=True, error=2)
            with contextlib.suppress(OutOfMemoryError):
                empty(20 * M)
            assert sim.violations() == []
            sim.reset()  # the driver is well again
            assert [values(array) for array in kept] == [{0}, {1}, {2}, {3}]
        del kept
        pool.free_all_blocks()
        assert values(filled(6 * M, 7)) == {7}


@pytest.mark.filterwarnings("ignore:.*overflow to host memory")
def test_an_overflow_on_a_driver_that_miscopies_across_seams_harms_no_array(sim):
    clear_the_stage()
    sim.configure(capacity=sim.held_bytes() + 32 * M, host_chunks="bad_seams")
    pool, pairs = cupool.MemoryPool(overflow="64MiB", compact="always"), []
    with cupy.cuda.using_allocator(pool.malloc), contextlib.suppress(MemoryError):
        for seed in range(9):
            host = numpy.random.default_rng(seed).integers(0, 200, 4 * M, dtype="uint8")
            array = empty(4 * M)
            array.set(host)
            pairs.append((array, host))
    assert len(pairs) >= 7
    assert all((array.get() == host).all() for array, host in pairs)
