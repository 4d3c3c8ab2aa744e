"""install(), the two routes into CuPy, and the rest of CuPy's contract."""

import ctypes.util
import io
import sys
from pathlib import Path

import numpy as np
import pytest
from blocks import G, K, M, OutOfMemoryError, calls, cycle
from support import run_python

import cupool
from cupool._alloc import mpi
from cupool._cupy import binding


def test_it_has_every_method_of_cupys_pools(cupy):
    pool = cupool.MemoryPool()
    for theirs, ours in (
        (cupy.cuda.MemoryPool, pool),
        (cupy.cuda.MemoryPool, pool.device(0)),
        (cupy.cuda.PinnedMemoryPool, cupool.PinnedMemoryPool()),
    ):
        assert {name for name in dir(theirs) if not name.startswith("_")} - {"free"} <= set(dir(ours))
    with pytest.warns(DeprecationWarning, match="free_all_blocks"):
        pool.free_all_free()


def test_cupy_1063_the_default_pool_is_the_installed_one(cupy, sim):
    pool = cupool.install()
    assert cupy.get_default_memory_pool() is pool is cupy.cuda.get_allocator().__self__
    assert isinstance(cupy.get_default_pinned_memory_pool(), cupool.PinnedMemoryPool)
    cupy.empty(G, "uint8")
    assert sim.held_bytes() == G
    cupy.get_default_memory_pool().free_all_blocks()
    assert sim.held_bytes() == 0


def test_install_and_uninstall_leave_arrays_valid_and_trim_the_old_pool(cupy, sim):
    original, pinned = cupy.get_default_memory_pool(), cupy.get_default_pinned_memory_pool()
    before = cupy.asarray([1, 2])
    cupy.empty(64 * M, "uint8")
    pool = cupool.install()
    assert original.free_bytes() < M
    during = cupy.asarray([3, 4])
    assert cupool.install() is pool and cupool.install(limit=G) is not pool
    cupool.uninstall()
    cupool.uninstall()
    assert cupy.get_default_memory_pool() is original and cupy.get_default_pinned_memory_pool() is pinned
    assert isinstance(cupy.empty(1).data.mem, cupy.cuda.memory.PooledMemory)
    assert (before.get().tolist(), during.get().tolist(), pool.used_bytes()) == ([1, 2], [3, 4], 512)


def test_install_inside_using_allocator_changes_nothing(cupy, sim):
    original = cupy.get_default_memory_pool()
    with cupy.cuda.using_allocator(original.malloc), pytest.raises(ValueError, match="using_allocator"):
        cupool.install()
    assert cupy.get_default_memory_pool() is original


def test_importing_loads_nothing_heavy():
    result = run_python(
        """
        import sys, cupool
        cupool.MemoryPool(), cupool.PinnedMemoryPool()
        print({"cupy", "numpy", "click", "rich"} & set(sys.modules), "libcuda" in open("/proc/self/maps").read())
        """
    )
    assert result.stdout.strip() == "set() False"


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="this machine has a CUDA driver")
def test_with_no_driver_the_error_points_to_the_simulator():
    result = run_python(
        """
        import cupool
        pool = cupool.MemoryPool()
        for call in (cupool.install, lambda: pool.malloc(8), pool.stats, lambda: pool.device(0)):
            try:
                call()
            except cupool.DriverError as error:
                print("no CUDA driver" in str(error) and "simulator" in str(error))
        cupool.sim.enable()
        print(pool.malloc(8).ptr > 0)
        """
    )
    assert result.stdout.split() == ["True"] * 5


def test_the_native_route_is_in_use(cupy):
    assert (binding.route(), binding.fallback_reason) == ("native", "")
    assert type(cupool.MemoryPool().malloc(8).mem).__module__ == "cupool"


@pytest.mark.parametrize(
    "change",
    [
        "del cupy.cuda.stream.__pyx_capi__['get_current_stream']",
        "table = cupy.cuda.stream.__pyx_capi__; table['get_current_stream'] = table['get_current_stream_ptr']",
        "cupy.cuda.BaseMemory = type('Wider', (cupy.cuda.BaseMemory,), {})",
    ],
)
def test_the_self_check_falls_back_when_cupy_differs(change):
    result = run_python(
        f"""
        import cupool, cupool.sim, cupy
        cupool.sim.enable()
        {change}
        pool = cupool.install()
        print(cupy.asarray([1, 2]).get(), cupool._cupy.binding.route(), pool.used_bytes(), pool.total_bytes() > 0)
        """
    )
    assert result.stdout.strip() == "[1 2] public 0 True"


def test_the_public_route_passes_the_same_tests():
    files = [str(Path(__file__).with_name(f"test_{name}.py")) for name in ("conformance", "streams", "graphs", "host")]
    chosen = [*files, __file__, "-k", "not route and not malloc and not self_check and not driver and not heavy"]
    code = f"import pytest; raise SystemExit(pytest.main({['-q', '-x', '-p', 'no:cacheprovider', *chosen]!r}))"
    assert " passed" in run_python(code, {"CUPOOL_HOOK": "public"}, timeout=400).stdout


def test_the_per_thread_default_stream_variable_is_honoured():
    result = run_python(
        """
        import threading, cupool, cupool.sim, cupy
        cupool.sim.enable()
        from blocks import M, cycle
        pool, addresses = cupool.install(), set()
        for _ in range(2):
            thread = threading.Thread(target=lambda: addresses.add(cycle(pool, 8 * M)))
            thread.start()
            thread.join()
        print(len(addresses))
        """,
        {"CUPY_CUDA_PER_THREAD_DEFAULT_STREAM": "1"},
    )
    assert result.stdout.strip() == "2"


def hook_calls(cupy, pool):
    seen, names = [], {}

    def note(method):
        def call(self, **details):
            for key in ("mem_ptr", "pmem_id"):
                if details.get(key):
                    details[key] = names.setdefault(key, details[key]) and key
            seen.append((method, details))

        return call

    methods = [name for name in dir(cupy.cuda.MemoryHook) if name.endswith("process")]
    with type("Hook", (cupy.cuda.MemoryHook,), {name: note(name) for name in methods})():
        pool.malloc(1000)
        pool.malloc(1000)
        pool.malloc(0)
        pool.set_limit(4 * M)
        with pytest.raises(OutOfMemoryError):
            pool.malloc(8 * M)
    pool.malloc(1000)
    pool.free_all_blocks()
    return seen


def test_hooks_are_called_as_by_cupys_pool(cupy, sim):
    def comparable(seen):
        # CuPy checks its limit before it calls the alloc hooks.
        return [call for call in seen if not (call[0].startswith("alloc") and call[1]["mem_size"] == 8 * M)]

    ours = comparable(hook_calls(cupy, cupool.MemoryPool()))
    assert ours == comparable(hook_calls(cupy, cupy.cuda.MemoryPool())) and len(ours) == 14


def test_cupys_own_hooks_work(cupy, sim):
    from cupy.cuda.memory_hooks import DebugPrintHook, LineProfileHook

    cupool.install()
    printed, report, profile = io.StringIO(), io.StringIO(), LineProfileHook()
    with DebugPrintHook(printed), profile:
        cupy.empty(K, "uint8")
        cupy.empty(K, "uint8")
    profile.print_report(file=report)
    assert [line.split('"')[3] for line in printed.getvalue().splitlines()] == ["alloc", *["malloc", "free"] * 2]
    assert report.getvalue().startswith("_root (2.00KB, 1.00KB)")


def test_other_libraries_keep_a_block_alive(cupy, sim):
    pool = cupool.install()

    class Exported:
        def __init__(self, array):
            self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__

    for share in (cupy.from_dlpack, lambda array: cupy.asarray(Exported(array))):
        array = cupy.asarray(np.arange(100))
        address, shared = array.data.ptr, share(array)
        del array
        assert (shared.data.ptr, pool.used_bytes(), shared.get().sum()) == (address, K, 4950)
        del shared
        assert pool.used_bytes() == 0


def test_a_managed_array_can_be_read_by_the_host(cupy, sim):
    cupool.install("managed")
    array = cupy.asarray(np.arange(4))
    assert array.data.mem.identity == "ManagedMemory" and array.get().tolist() == [0, 1, 2, 3]


def test_legacy_ipc_works_within_its_scope(cupy, sim):
    pool = cupool.install()
    with cupool.ipc_memory():
        shared = cupy.empty(M)
    assert cupy.cuda.runtime.ipcGetMemHandle(shared.data.ptr) and pool.used_bytes() == 0
    private = cupy.empty(M)
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError):
        cupy.cuda.runtime.ipcGetMemHandle(private.data.ptr)
    sim.violations()
    pool.record_stream(shared, cupy.cuda.Stream())


@pytest.mark.parametrize("module", ["mpi4py", "ucxx"])
def test_vmm_beside_mpi_warns_once(sim, monkeypatch, recwarn, module):
    monkeypatch.setitem(sys.modules, module, sys)
    monkeypatch.setattr(mpi, "_warned", False)
    cycle(cupool.MemoryPool("malloc"), K)
    assert not recwarn
    cycle(cupool.MemoryPool(), K)
    cycle(cupool.MemoryPool(), K)
    assert len(recwarn) == 1 and "backend='malloc'" in str(recwarn[0].message) and calls("cuMemCreate") == 2


@pytest.mark.parametrize("reason", ["short", "trim"])
def test_arrays_older_than_the_install_do_not_stay_cached_in_cupys_pool(cupy, sim, reason):
    sim.configure(capacity="1GiB")
    theirs, old = cupy.get_default_memory_pool(), cupy.empty(700 * M, "u1")
    cupool.install()
    pool = cupool.install(limit="900MiB")
    del old
    if reason == "short":
        cupy.empty(700 * M, "u1")
    else:
        pool.free_all_blocks()
    assert theirs.free_bytes() == 0


def test_install_leaves_a_capture_valid(cupy, sim):
    cupy.empty(M)
    with cupy.cuda.Stream(non_blocking=True) as capturing:
        capturing.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        pool = cupool.install()
        cycle(pool, M)
        pool.free_all_blocks()
        capturing.end_capture().launch()
