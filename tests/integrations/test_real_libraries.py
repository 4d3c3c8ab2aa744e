"""Numba and the C interface on a GPU. test_numba.py and test_c.py go further, with what only the simulator can show."""

import ctypes
import gc
import importlib.util
import textwrap

import numpy as np
import pytest
from gpu.rig import stall
from support import run_python

import cupool
from cupool.cli._doctor.checks import kernels
from cupool.cli._doctor.checks.rig import eventually

pytestmark = pytest.mark.gpu
needs_numba = pytest.mark.skipif(not importlib.util.find_spec("numba_cuda"), reason="needs numba-cuda")
MIB = 2**20


@pytest.fixture
def pool(cupy):
    kernels.warm_up()
    yield cupool.install()
    cupy.cuda.runtime.deviceSynchronize()
    cupool.uninstall()
    gc.collect()


def malloc(c, size, stream=None):
    pointer = ctypes.c_void_p()
    assert c.cupool_malloc(ctypes.byref(pointer), size, 0, stream) == 0, c.cupool_last_error()
    return pointer.value


def test_c_and_cupy_reuse_each_others_memory(pool, c, cupy):
    pointer = malloc(c, 64 * MIB)
    cupy.cuda.runtime.memsetAsync(pointer, 1, 64 * MIB, 0)
    assert c.cupool_free(pointer, 0, None) == 0
    array = cupy.asarray(np.full(64 * MIB, 2, "u1"))
    assert array.data.ptr == pointer and (array.get() == 2).all()


def test_a_block_from_c_waits_for_the_stream_that_reads_it(pool, c, cupy):
    runtime, size, reader = cupy.cuda.runtime, 8 * MIB, cupy.cuda.Stream(non_blocking=True)
    copy, pointer = cupy.empty(size, "u1"), malloc(c, size)
    runtime.memset(pointer, 1, size)
    runtime.deviceSynchronize()
    stall(reader)
    runtime.memcpyAsync(copy.data.ptr, pointer, size, runtime.memcpyDeviceToDevice, reader.ptr)
    assert c.cupool_record_stream(pointer, 0, reader.ptr) == c.cupool_free(pointer, 0, None) == 0
    cupy.empty(size, "u1").data.memset(2, size)
    runtime.streamSynchronize(0)
    reader.synchronize()
    assert (copy.get() == 1).all()


def test_a_graph_captured_in_c_keeps_its_block_and_then_returns_it(pool, c, cupy):
    runtime, stream = cupy.cuda.runtime, cupy.cuda.Stream(non_blocking=True)
    assert c.cupool_begin_capture(0, stream.ptr) == 0
    runtime.streamBeginCapture(stream.ptr, runtime.streamCaptureModeGlobal)
    pointer = malloc(c, 8 * MIB, stream.ptr)
    runtime.memsetAsync(pointer, 1, 8 * MIB, stream.ptr)
    assert c.cupool_free(pointer, 0, stream.ptr) == c.cupool_trim(0) == 0
    graph = runtime.streamEndCapture(stream.ptr)
    c.cupool_end_capture(stream.ptr)
    pool.free_all_blocks()
    assert pool.total_bytes() >= 8 * MIB
    runtime.graphDestroy(graph)
    assert eventually(lambda: pool.free_all_blocks() or pool.total_bytes() == 0)


@pytest.mark.parametrize("source", ["caller.c", "torch_caller.cpp"])
def test_native_threads_keep_their_data(pool, build, source):
    assert ctypes.CDLL(build(source)).churn_in_threads(200) == 0
    assert pool.used_bytes() == 0


def run_with_numba(code):
    prelude = """
        import cupool, cupy, numpy as np, pytest
        from numba import cuda
        pool = cupool.install(libraries=["cupy", "numba"])
        host = np.arange(2**20, dtype="f8")
    """
    return run_python(textwrap.dedent(prelude) + textwrap.dedent(code)).stdout


@needs_numba
def test_numba_and_cupy_share_the_pool():
    run_with_numba("""
        array = cuda.to_device(host)
        address = array.__cuda_array_interface__["data"][0]
        assert pool.used_bytes() == host.nbytes and np.array_equal(cupy.asarray(array).get(), host)
        del array
        array = cupy.zeros(host.size)
        assert array.data.ptr == address
        del array
        assert np.array_equal(cuda.to_device(host).copy_to_host(), host) and pool.total_bytes() == host.nbytes
        assert cuda.cudadrv.driver.device_memory_size(cuda.device_array(10, "f4")) == 40
        with pytest.raises(MemoryError):
            cuda.device_array(2**42, "u1")
    """)


@needs_numba
def test_a_numba_kernel_computes_on_reused_memory():
    if cupool.sim.enabled():
        pytest.skip("the simulator cannot run Numba's kernels")
    printed = run_with_numba("""
        if not cuda.is_available():
            raise SystemExit(print("no compiler"))

        @cuda.jit
        def double(values):
            values[cuda.grid(1)] *= 2

        for _ in range(3):
            cupy.zeros(host.size)
            stream = cuda.stream()
            array = cuda.to_device(host, stream)
            double[host.size // 256, 256, stream](array)
            stream.synchronize()
            assert np.array_equal(array.copy_to_host(), 2 * host)
    """)
    if "no compiler" in printed:
        pytest.skip("Numba's kernels need NVVM: pip install 'numba-cuda[cu13]'")
