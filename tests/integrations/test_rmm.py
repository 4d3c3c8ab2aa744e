"""The real rmm package. Its resources work on the simulator, but `DeviceBuffer` needs a GPU."""

import importlib.util
import textwrap

import pytest
from support import run_python

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("rmm"), reason="needs RMM: pip install rmm-cu13")

PRELUDE = """
import cupool, cupool.sim, pytest, warnings
cupool.sim.enable(devices=2, capacity="256MiB")
import cupy, rmm
from rmm.pylibrmm.stream import Stream
warnings.simplefilter("error", RuntimeWarning)
MIB = 2**20
"""


def run(code):
    result = run_python(f"{PRELUDE}{textwrap.dedent(code)}\nassert not (broken := cupool.sim.violations()), broken")
    assert result.stderr == ""


@pytest.mark.usefixtures("sim")
def test_rmm_and_cupy_share_the_pool():
    run("""
        from rmm.allocators.cupy import rmm_cupy_allocator
        cupy.cuda.set_allocator(rmm_cupy_allocator)  # as importing cuDF does
        pool = cupool.install(libraries=["cupy", "rmm"])
        resource, other = rmm.mr.get_per_device_resource(0), rmm.mr.get_per_device_resource(1)

        # Each library reuses what the other has freed.
        address = resource.allocate(64 * MIB)
        assert pool.used_bytes() == 64 * MIB
        resource.deallocate(address, 64 * MIB)
        assert cupy.empty(64 * MIB, "u1").data.ptr == address and cupool.sim.peak_bytes() == 64 * MIB
        address = other.allocate(100)
        assert (pool.used_bytes(), pool.device(1).used_bytes()) == (0, 512)
        other.deallocate(address, 100)

        # What a busy stream frees goes only to that stream.
        busy = cupy.cuda.Stream(non_blocking=True)
        address = resource.allocate(64 * MIB, Stream(busy))
        cupy.cuda.runtime.memsetAsync(address, 1, 64 * MIB, busy.ptr)
        resource.deallocate(address, 64 * MIB, Stream(busy))
        array = cupy.empty(64 * MIB, "u1")
        assert array.data.ptr != address == resource.allocate(64 * MIB, Stream(busy))
        resource.deallocate(address, 64 * MIB, Stream(busy))

        # A shortage passes through RMM's C++ as a MemoryError, once garbage has been collected.
        with pytest.raises(MemoryError, match="Tried to allocate 200.00 MiB"):
            resource.allocate(200 * MIB)
        cycle = [array]
        cycle.append(cycle)
        del array, cycle
        resource.deallocate(resource.allocate(200 * MIB), 200 * MIB)

        # RMM follows to a new pool. After uninstall it has its own resource again, and old blocks can be freed.
        old = resource.allocate(MIB)
        newer = cupool.install("malloc", limit="128MiB", libraries=[])
        new = resource.allocate(2 * MIB)
        assert (pool.used_bytes(), newer.used_bytes()) == (MIB, 2 * MIB)
        cupool.uninstall()
        assert type(rmm.mr.get_per_device_resource(0)) is rmm.mr.CudaMemoryResource
        late = resource.allocate(MIB)
        for address, size in ((old, MIB), (new, 2 * MIB), (late, MIB)):
            resource.deallocate(address, size)
        assert pool.used_bytes() == newer.used_bytes() == 0
    """)


@pytest.mark.usefixtures("sim")
def test_other_resources_are_respected_and_ctrl_c_arrives():
    run("""
        import sys
        chosen = rmm.mr.CallbackMemoryResource(print, print)
        rmm.mr.set_per_device_resource(0, chosen)
        with pytest.warns(RuntimeWarning, match="replaces .*CallbackMemoryResource.* allocator of rmm"):
            pool = cupool.install(libraries=["rmm"])
        resource = rmm.mr.get_per_device_resource(0)

        def interrupt_on_return(frame, event, _):
            if event == "return":
                raise KeyboardInterrupt

        addresses = []
        for step in (map(resource.allocate, [MIB]), map(resource.deallocate, addresses, [MIB])):
            before = pool.used_bytes()
            with pytest.raises(KeyboardInterrupt):
                sys.setprofile(interrupt_on_return)
                addresses += step
                for _ in range(100):
                    pass
            assert pool.used_bytes() == MIB - before

        later = rmm.mr.CallbackMemoryResource(print, print)
        rmm.mr.set_per_device_resource(1, later)
        cupool.uninstall()
        assert [rmm.mr.get_per_device_resource(device) for device in (0, 1)] == [chosen, later]
    """)


@pytest.mark.usefixtures("sim")
def test_a_release_before_25_12_is_refused_by_name_and_nothing_is_installed():
    run("""
        for rmm.__version__ in ("25.10.00", "25.8.0a31", "24.12.01"):
            with pytest.raises(cupool.CupoolError, match=f"RMM 25.12 or later.* is RMM {rmm.__version__},"):
                cupool.install(libraries=["cupy", "rmm"])
        assert type(rmm.mr.get_per_device_resource(0)) is rmm.mr.CudaMemoryResource
        assert type(cupy.get_default_memory_pool()) is cupy.cuda.MemoryPool
        for rmm.__version__ in ("25.12.00", "26.02.00"):
            cupool.install(libraries=["rmm"])
            assert type(rmm.mr.get_per_device_resource(0)) is rmm.mr.CallbackMemoryResource
            cupool.uninstall()
    """)


@pytest.mark.gpu
def test_a_device_buffer_lands_in_the_pool():
    run_python("""
        import cupool, rmm
        pool = cupool.install(libraries=["cupy", "rmm"])
        buffer = rmm.DeviceBuffer.to_device(b"cupool" * 1024)
        assert pool.used_bytes() == 6144 and buffer.tobytes() == b"cupool" * 1024
        del buffer
        assert pool.used_bytes() == 0
    """)
