"""install(), the two routes into CuPy, and the rest of CuPy's contract."""

import ctypes.util
import inspect
import io
import re
from pathlib import Path

import numpy as np
import pytest
from blocks import G, K, M, OutOfMemoryError, cycle
from support import run_python

import cupool
from cupool._alloc.callbacks import Callbacks
from cupool._cupy import binding

pytestmark = pytest.mark.sanitized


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
    assert cupool.install() is pool and cupool.install(limit=G) is pool and cupool.install("malloc") is not pool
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


@pytest.mark.own_interpreter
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
@pytest.mark.own_interpreter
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
@pytest.mark.own_interpreter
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


@pytest.mark.own_interpreter
def test_the_public_route_passes_the_same_tests():
    files = [str(Path(__file__).with_name(f"test_{name}.py")) for name in ("conformance", "streams", "graphs", "host")]
    chosen = [*files, __file__, "-k", "not route and not malloc and not self_check and not driver and not heavy"]
    code = f"import pytest; raise SystemExit(pytest.main({['-q', '-x', '-p', 'no:cacheprovider', *chosen]!r}))"
    assert " passed" in run_python(code, {"CUPOOL_HOOK": "public"}, timeout=400).stdout


@pytest.mark.own_interpreter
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


def test_the_pools_pass_for_cupys(cupy, sim):
    pool = cupool.install()
    pinned = cupy.get_default_pinned_memory_pool()
    assert isinstance(pool, cupy.cuda.MemoryPool) and not isinstance(pool, cupy.cuda.PinnedMemoryPool)
    assert isinstance(pinned, cupy.cuda.PinnedMemoryPool) and not isinstance(pinned, cupy.cuda.MemoryPool)
    assert type(pool.__class__(limit=G)) is cupool.MemoryPool and pool.__class__.__name__ == "MemoryPool"
    assert not isinstance(pool.malloc(K).mem, cupy.cuda.ManagedMemory)
    managed = cupool.MemoryPool("managed").malloc(K).mem
    assert isinstance(managed, cupy.cuda.ManagedMemory) and isinstance(managed, cupy.cuda.BaseMemory)


@pytest.mark.parametrize("kind", ["MemoryPool", "PinnedMemoryPool"])
@pytest.mark.parametrize("size", [2.0**20, 1.5, -0.5, -1.0, np.float32(3), np.array(5.0), True, "5", None, np.nan, 1j])
def test_sizes_are_taken_as_cupy_takes_them(cupy, sim, kind, size):
    def outcome(pool):
        try:
            return pool.malloc(size).mem.size
        except (TypeError, ValueError, OverflowError) as error:
            return type(error)
        finally:
            pool.free_all_blocks()

    assert outcome(getattr(cupool, kind)()) == outcome(getattr(cupy.cuda, kind)())


@pytest.mark.parametrize(("kind", "module"), [("MemoryPool", "memory"), ("PinnedMemoryPool", "pinned_memory")])
def test_the_pools_take_an_allocator(cupy, sim, kind, module):
    make, raw, sizes = getattr(cupool, kind), getattr(cupy.cuda, module)._malloc, []
    assert type(make(raw)) is type(make(allocator=raw)) is type(make(None)) is make

    def custom(size):
        sizes.append(size)
        return raw(size)

    with pytest.warns(RuntimeWarning, match=f"this pool is a cupy.cuda.{kind}"):
        pool = make(custom)
    pool.malloc(K)
    pool.malloc(K)
    pool.free_all_blocks()
    assert sizes == [K]
    with pytest.raises(ValueError, match="takes no other option"):
        make(custom, limit=G)


@pytest.mark.parametrize("earlier", ["cupool", "uninstalled", "cupy"])
def test_a_limit_counts_the_arrays_of_earlier_pools(cupy, sim, earlier):
    if earlier != "cupy":
        cupool.install(limit="8GiB")
    old = cupy.empty(7 * G, "u1")
    if earlier == "uninstalled":
        cupool.uninstall()
    pool = cupool.install(limit="9GiB")
    with pytest.raises(OutOfMemoryError):
        cupy.empty(8 * G, "u1")
    cupy.empty(G, "u1")
    del old
    cupy.empty(8 * G, "u1")
    assert sim.held_bytes() <= pool.get_limit() == 9 * G


def test_a_limit_that_is_set_later_counts_them_too(cupy, sim):
    cupool.install("malloc")
    old = cupy.empty(7 * G, "u1")
    pool = cupool.install("vmm")
    pool.set_limit(9 * G)
    with pytest.raises(OutOfMemoryError):
        cupy.empty(8 * G, "u1")
    pool.set_limit(0)
    assert cupy.empty(8 * G, "u1").size > old.size


def test_c_and_python_agree_on_the_callbacks():
    header = Path(__file__).parents[2] / "csrc/hook/hook.h"
    in_c = set(re.findall(r'#define CP_PY_\w+ "(\w+)"', header.read_text()))
    declared = {name for name, value in vars(Callbacks).items() if inspect.isfunction(value) and name != "__init__"}
    assert in_c == declared - {"__subclasshook__"}
    for pool in (cupool.MemoryPool, cupool.PinnedMemoryPool, cupool.HostPool):
        assert in_c <= set(dir(pool))
