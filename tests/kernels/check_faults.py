"""A kernel's misuse of memory shows, and the process lives on."""

import ctypes
import gc
import signal
import threading

import cupy
import numpy as np
import pytest
from blocks import M, stream

import cupool
from cupool.cli._doctor.checks import driver
from cupool.sim._kernels import _work

COUNT = M // 2  # of doubles
DEVICE = driver.Location(1, 0)
WORK = {"kernel": lambda x: cupy.add(x, x, out=x), "library": lambda x: x.sort()}


@pytest.fixture
def pool(sim):
    yield cupool.install("vmm")
    cupool.uninstall()


def ones():
    return cupy.asarray(np.ones(COUNT))


def unowned(address, device=0):
    memory = cupy.cuda.UnownedMemory(address, COUNT * 8, None, device)
    return cupy.ndarray(COUNT, "f8", cupy.cuda.MemoryPointer(memory, 0))


@pytest.mark.parametrize(("recorded", "expected"), [(False, 14), (True, 2)])
def test_a_block_reused_under_a_queued_kernel_gives_a_wrong_result(pool, recorded, expected):
    side, x, y = stream(), ones(), ones()
    cupy.cuda.Device().synchronize()
    with side:
        cupy.add(x, x, out=y)
    if recorded:
        pool.record_stream(x, side)
    del x
    assert (cupy.full(COUNT, 7.0).get() == 7).all()
    assert (y.get(side) == expected).all()


@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("backend", ["vmm", "malloc"])
def test_released_memory_faults_and_no_result_is_given_until_that_is_seen(sim, backend, work):
    pool, bystander = cupool.MemoryPool(backend), ones()
    block = pool.malloc(COUNT * 8)
    stale = unowned(block.ptr)
    WORK[work](stale)
    del block
    pool.free_all_blocks()
    assert sim.violations() == []
    WORK[work](stale)
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="cudaErrorIllegalAddress"):
        bystander.get()
    first = sim.violations()[0]
    assert f"{stale.data.ptr:#x}" in first and "is not mapped" in first
    assert bystander.sum().item() == COUNT


@pytest.mark.parametrize("work", WORK)
def test_a_graph_cannot_reach_the_memory_that_took_an_address(sim, work):
    with stream() as own:
        WORK[work](ones())  # leaves its scratch in CuPy's pool
        memory = cupy.cuda.Memory(COUNT * 8)
        stale = unowned(memory.ptr)
        own.begin_capture()
        WORK[work](stale)
        graph = own.end_capture()
        del memory
        successor = cupy.cuda.Memory(COUNT * 8)
        assert successor.ptr == stale.data.ptr
        WORK["kernel"](unowned(successor.ptr))
        graph.launch()
    sim.drain()
    assert "now holds other memory" in sim.violations()[0]


def test_a_kernel_cannot_outlive_its_mapping(sim):
    address = driver.ask("cuMemAddressReserve", COUNT * 8, 0, 0, 0)
    for remapped in (False, True):
        handle = driver.ask("cuMemCreate", COUNT * 8, ctypes.byref(driver.Properties(type=1, location=DEVICE)), 0)
        driver.call("cuMemMap", address, COUNT * 8, 0, handle, 0)
        driver.call("cuMemSetAccess", address, COUNT * 8, driver.read_write(DEVICE), 1)
        driver.call("cuMemRelease", handle)
        if remapped:
            sim.drain()
        else:
            WORK["kernel"](unowned(address))
        driver.call("cuMemUnmap", address, COUNT * 8)
    driver.call("cuMemAddressFree", address, COUNT * 8)
    assert "now holds other memory" in sim.violations()[0]


def test_a_graph_follows_its_memory_to_the_host_and_back(pool):
    with stream() as own:
        x = ones()
        own.begin_capture()
        for work in WORK.values():
            work(x)
        graph = own.end_capture()
        for move in (pool.offload, pool.restore, pool.offload):
            graph.launch()
            move(x)
        graph.launch()
        assert pool.stats().host_bytes >= x.nbytes and (x.get() == 16).all()


def test_a_kernel_needs_the_right_to_another_devices_memory(sim):
    sim.configure(peers=False)
    x = ones()
    WORK["kernel"](x)
    sim.drain()
    with cupy.cuda.Device(1):
        WORK["kernel"](unowned(x.data.ptr, device=1))
    sim.drain()
    assert "peer access is not enabled" in sim.violations()[0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("*(volatile int *)8 = 1;", "touched 0x8"),
        ("assert(threadIdx.x < 5);", "assertion"),
        ("*out = deep(*out);", "not mapped"),
    ],
)
def test_a_crash_amid_waiting_threads_is_a_violation(sim, body, message):
    source = f"""
        __device__ int deep(int n) {{ volatile int room[99] = {{n}}; return deep(room[0] + 1) + room[1]; }}
        extern "C" __global__ void crash(int *out) {{ __syncthreads(); {body} }}
    """
    cupy.RawKernel(source, "crash")((2,), (64,), (ones(),))
    sim.drain()
    [violation] = sim.violations()
    assert "kernel crash" in violation and message in violation
    assert ones().sum().item() == COUNT


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_in_a_librarys_work_reaches_the_program(sim):
    _work.queue(lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        cupy.cuda.Device().synchronize()
        threading.Event().wait(0.01)
    assert "interrupted" in sim.violations()[0]


def test_garbage_is_not_collected_inside_the_driver(sim):
    cycle = [stream()]
    cycle.append(cycle)
    del cycle
    _work.queue(lambda: [[] for _ in range(10**6)])
    sim.drain()
    assert gc.isenabled() and sim.violations() == []


def test_kernels_stay_on_and_need_the_data(sim):
    with pytest.raises(ValueError, match="data=True"):
        sim.configure(data=False)
    assert ones().sum().item() == COUNT
