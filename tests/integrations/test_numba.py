"""The real numba-cuda on the simulator. Its memory manager is chosen once, so each test has a process of its own."""

import subprocess
import sys
import textwrap

import pytest
from support import run_python

pytestmark = pytest.mark.usefixtures("sim")

PRELUDE = """
import numpy as np, pytest
import cupool
from cupool import sim
sim.enable(devices=2, capacity="256MiB")
from numba import cuda
MIB = 2**20
host = np.arange(MIB, dtype="f8")
"""


def run(code, env=None, first="", **options):
    result = run_python(
        f"{first}{PRELUDE}{textwrap.dedent(code)}\nassert not (broken := sim.violations()), broken", env, **options
    )
    assert result.stderr == ""


def test_numba_and_cupy_share_the_pool(tmp_path):
    run(
        """
        import cupy
        cupool.install(libraries=["cupy", "numba"])
        cuda.set_memory_manager(cuda.cudadrv.driver.NumbaCUDAMemoryManager)  # importing cuDF replaces it like this
        pool = cupool.install(libraries=["cupy", "numba"])

        # Arrays go there and back, and each library reuses what the other has freed.
        array = cuda.to_device(host)
        address = array.__cuda_array_interface__["data"][0]
        assert pool.used_bytes() == sim.held_bytes() == 8 * MIB
        assert np.array_equal(array.copy_to_host(), host) and np.array_equal(cupy.asarray(array).get(), host)
        view = array[100:]
        del array
        assert pool.used_bytes() == 8 * MIB and np.array_equal(view.copy_to_host(), host[100:])
        del view
        array = cupy.zeros(MIB)
        assert array.data.ptr == address
        del array  # with its memset still queued
        array = cuda.to_device(host)
        assert array.__cuda_array_interface__["data"][0] == address and sim.peak_bytes() == 8 * MIB
        assert np.array_equal(array.copy_to_host(), host)

        # A block is freed under a stream that the pool has never heard of.
        other = cupy.cuda.Stream(non_blocking=True)
        stream, copy = cuda.external_stream(other.ptr), cuda.device_array_like(array)
        copy.copy_to_device(array, stream)
        del array
        successor = cupy.zeros(MIB)
        cupy.cuda.Stream.null.synchronize()
        stream.synchronize()
        assert successor.data.ptr == address and np.array_equal(copy.copy_to_host(), host)

        # A block is taken for such a stream, while CuPy's last write to it is still queued.
        successor.data.memset(0, successor.nbytes)
        del successor
        array = cuda.device_array_like(copy, stream)
        array.copy_to_device(copy, stream)
        stream.synchronize()
        assert np.array_equal(array.copy_to_host(), host)

        with cuda.defer_cleanup():
            del array, copy
            assert pool.used_bytes() == 16 * MIB
        assert pool.used_bytes() == 0
        assert cuda.current_context().get_memory_info() == (256 * MIB, 256 * MIB)
        assert cuda.device_array(0).copy_to_host().size == 0
        cuda.managed_array(8)[:] = cuda.pinned_array(8)[:] = 1

        with cuda.gpus[1], cupool.record("numba.csv"):
            array = cuda.to_device(host)
            (block,) = pool.device(1).snapshot().blocks
        assert block.bytes == 8 * MIB and block.site.startswith("<string>:")

        with pytest.raises(cupool.CupoolError, match='legacy CUDA IPC.*backend="malloc"'):
            cuda.to_device(host).get_ipc_handle()

        # Numba follows to a new pool, and stays with it.
        newer = cupool.install("malloc", limit="64MiB", libraries=[])
        first, second = cuda.device_array(512, "u1"), cuda.device_array(512, "u1")
        offsets = [each.get_ipc_handle()._ipc_handle.offset for each in (first, second, second[8:])]
        assert offsets == [0, 512, 520]
        cupool.uninstall()
        kept = cuda.to_device(host)
        assert newer.used_bytes() == 8 * MIB + 1024
        assert cuda.current_context().get_memory_info() == (56 * MIB - 1024, 64 * MIB)
        """,
        cwd=tmp_path,
    )


def test_the_environment_chooses_it_and_cupy_is_not_needed():
    run(
        """
        import pickle
        array = cuda.to_device(host)
        assert np.array_equal(array.copy_to_host(), host)
        pool = cupool.install(libraries=["numba"]).device(0)
        assert pool.used_bytes() == 8 * MIB

        cycle = [cuda.device_array(200 * MIB, "u1")]
        cycle.append(cycle)
        with pytest.raises(MemoryError, match="out of memory. Tried to allocate 100.00 MiB") as caught:
            cuda.device_array(100 * MIB, "u1")
        assert isinstance(caught.value, cuda.cudadrv.driver.CudaAPIError) and caught.value.code == 2
        assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
        del cycle
        assert cuda.device_array(100 * MIB, "u1").nbytes == 100 * MIB
        """,
        {"NUMBA_CUDA_MEMORY_MANAGER": "cupool.integrations.numba"},
        first="import sys; sys.modules['cupy'] = None",
    )


def test_close_gives_an_error_and_not_dead_pointers():
    run("""
        import cupy, gc
        pool = cupool.install(libraries=["cupy", "numba"])
        survivor = cupy.empty(8)  # so the pool keeps a chunk, and the next request would be a hit
        pinned = cupy.cuda.alloc_pinned_memory(8)
        cuda.close()  # before Numba has a context
        for allocate in (cupy.empty, cuda.device_array, cupy.cuda.alloc_pinned_memory):
            with pytest.raises(cupool.DriverError, match="was reset"):
                allocate(8)
        del survivor, pinned

        assert cupool.install() is not pool
        array, held = cuda.to_device(host), sim.held_bytes()
        assert np.array_equal(cupy.asarray(array).get(), host) and cupy.cuda.alloc_pinned_memory(8).ptr
        cuda.close()
        assert sim.held_bytes() <= held - 8 * MIB
        with pytest.raises(cupool.DriverError, match="was reset"):
            cuda.to_device(host)
        del array

        del pool
        cupool.install()
        gc.collect()
        assert sim.held_bytes() == sim.reserved_address_bytes() == 0
        assert np.array_equal(cuda.to_device(host).copy_to_host(), cupy.asarray(host).get())
    """)


def test_numba_starts_again_after_each_close():
    run("""
        for _ in range(3):
            cupool.install(libraries=["numba"])
            assert np.array_equal(cuda.to_device(host).copy_to_host(), host)
            cuda.close()
            assert sim.active_contexts() == set()
    """)


def test_cupool_run_serves_both(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(
        "import cupy\nfrom numba import cuda\n"
        "array = cuda.device_array(2**23, 'u1')\nprint(cupy.get_default_memory_pool().used_bytes())"
    )
    command = [sys.executable, "-m", "cupool", "run", "--simulate", "1GiB", "--libraries", "cupy,numba", program]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.startswith(f"{2**23}\n") and "program.py:3" in result.stdout + result.stderr


def test_installing_too_late_says_so():
    run("""
        import cupy
        array = cuda.to_device(host)
        with pytest.raises(cupool.CupoolError, match="too late for cupool to serve Numba"):
            cupool.install(libraries=["cupy", "numba"])
        assert type(cupy.get_default_memory_pool()) is cupy.cuda.MemoryPool
        assert np.array_equal(array.copy_to_host(), host)
    """)


def test_numba_takes_over_from_a_busy_cupy_before_it_has_freed_anything():
    run(
        """
        import cupy
        cupool.install(libraries=["cupy", "numba"])
        cupy.zeros(64 * MIB, "u1")
        array = cuda.device_array(64 * MIB, "u1")
        assert sim.peak_bytes() == 64 * MIB
        """
    )


def test_an_arrays_memory_size_is_its_own():
    run("""
        import cupy
        from numba.cuda.cudadrv import driver
        cupool.install(libraries=["cupy", "numba"])
        arrays = [cuda.to_device(np.ones(10, "f4")) for _ in range(3)]
        assert driver.device_memory_size(arrays[1]) == 40 == driver.device_memory_size(cuda.as_cuda_array(cupy.ones(5)))
        driver.device_memset(arrays[1], 0, driver.device_memory_size(arrays[1]))
        assert [array.copy_to_host().sum() for array in arrays] == [10, 0, 10]
        start, end = driver.device_extents(cuda.managed_array(100, "u1"))  # not the pool's, so the driver answers
        assert end - start >= 100
    """)


def test_replacing_a_chosen_manager_warns():
    run("""
        class Chosen(cuda.cudadrv.driver.NumbaCUDAMemoryManager):
            pass

        cuda.set_memory_manager(Chosen)
        with pytest.warns(RuntimeWarning, match="replaces .*Chosen.* the allocator of numba"):
            cupool.install(libraries=["numba"])
        cupool.install(libraries=["numba"])
    """)


def test_the_pool_reports_without_cupy():
    run(
        """
        pool = cupool.install(libraries=["numba"])
        cuda.select_device(1)
        array = cuda.to_device(host)
        assert pool.stats().live_bytes == pool.snapshot().live_bytes == pool.device(1).used_bytes() == 8 * MIB
        """,
        first="import sys; sys.modules['cupy'] = None",
    )
