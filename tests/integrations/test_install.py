"""install(libraries=...), apart from what each library does with the pool."""

import contextlib
import warnings

import pytest
from blocks import G, M, OutOfMemoryError
from support import run_python

import cupool


@pytest.mark.parametrize("libraries", [["jax"], "cupy,jax", [None], None, 3])
def test_an_unknown_library_is_named(libraries):
    with pytest.raises(ValueError, match="libraries must list some of 'cupy', 'torch', 'numba', 'rmm', not"):
        cupool.install(libraries=libraries)


def test_cupy_is_left_alone_unless_named_and_then_follows(sim, cupy):
    before = cupy.get_default_memory_pool()
    try:
        pool = cupool.install(libraries=[])
        assert cupy.get_default_memory_pool() is before
        assert cupool.install(libraries="cupy") is pool is cupy.get_default_memory_pool()
        assert cupool.install(limit="1GiB", libraries=[]) is cupy.get_default_memory_pool() is pool
    finally:
        cupool.uninstall()
    assert cupy.get_default_memory_pool() is before


def test_a_missing_library_is_named_and_nothing_is_installed(sim):
    run_python("""
        import sys, pytest
        sys.modules.update(torch=None, numba=None, rmm=None, distributed=None)  # which makes importing them fail
        import cupool, cupool.sim
        cupool.sim.enable()
        import cupy

        for name in ("torch", "numba"):
            with pytest.raises(ImportError, match=rf"{name} cannot be imported.*install 'cupool.{name}.'") as caught:
                cupool.install(libraries=["cupy", name])
            assert isinstance(caught.value, cupool.CupoolError)
        with pytest.raises(ImportError, match="pip install rmm-cu12"):
            cupool.install(libraries=["cupy", "rmm"])
        assert type(cupy.get_default_memory_pool()) is cupy.cuda.MemoryPool
        with pytest.raises(ImportError, match="pip install 'cupool.dask.'"):
            import cupool.integrations.dask
    """)


def test_the_paths_load_no_library():
    run_python("""
        import os, sys, cupool, cupool.integrations
        assert os.path.isfile(cupool.library_path()) and os.path.isfile(f"{cupool.include_path()}/cupool.h")
        assert not {"cupy", "numpy", "torch", "numba", "distributed"} & set(sys.modules)
    """)


@pytest.fixture
def restored(sim, cupy):
    """Puts CuPy's settings back, whatever the test has left."""
    yield
    cupool.uninstall()
    cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)
    cupy.cuda.set_pinned_memory_allocator(cupy.get_default_pinned_memory_pool().malloc)
    for device in sim.active_contexts():
        with cupy.cuda.Device(device):
            cupy.get_default_memory_pool().set_limit(0)


@contextlib.contextmanager
def no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


def test_the_limits_of_cupys_pool_carry_over(restored, cupy):
    theirs = cupy.get_default_memory_pool()
    theirs.set_limit(2 * G)
    with cupy.cuda.Device(2):
        theirs.set_limit(G)
    older = cupy.empty(G, "u1")
    with no_warning():
        pool = cupool.install()
        assert cupool.install() is pool
    assert [pool.device(device).get_limit() for device in range(3)] == [2 * G, 0, G]
    with pytest.raises(OutOfMemoryError):
        cupy.empty(G + M, "u1")
    del older
    cupy.empty(G + M, "u1")
    cupool.uninstall()
    assert cupool.install(limit=0).get_limit() == 0
    cupool.uninstall()
    assert cupool.install(limit=3 * G).get_limit() == 3 * G


def test_a_limit_carries_over_from_before_there_was_a_context_and_asking_starts_nothing():
    run_python("""
        import cupool, cupool.sim, cupy, os
        cupool.sim.enable()
        cupool.install()
        if not os.fork():
            os._exit(cupy.empty(8).size - 8)
        assert os.wait()[1] == 0
        cupool.uninstall()
        cupy.get_default_memory_pool().set_limit(2**31)
        assert not cupool.sim.active_contexts() and cupool.install().get_limit() == 2**31
    """)


def test_replacing_a_chosen_allocator_warns_and_keeps_its_limit(restored, cupy):
    chosen = cupy.cuda.MemoryPool(cupy.cuda.malloc_managed)
    chosen.set_limit(G)
    cupy.cuda.set_allocator(chosen.malloc)
    with no_warning(), pytest.raises(RuntimeWarning):
        cupool.install()
    assert cupy.cuda.get_allocator() == chosen.malloc
    with pytest.warns(RuntimeWarning, match="replaces .*malloc.* CuPy's allocator") as caught:
        assert cupool.install().get_limit() == G
    assert [warning.filename for warning in caught] == [__file__]
    cupool.uninstall()
    assert cupy.cuda.get_allocator() == chosen.malloc


def test_replacing_a_chosen_pinned_allocator_warns():
    run_python("""
        import cupool, cupool.sim, cupy, pytest
        cupool.sim.enable()
        for _ in range(2):
            cupy.cuda.set_pinned_memory_allocator(None)
            with pytest.warns(RuntimeWarning, match="allocator of pinned memory"):
                cupool.install()
    """)


def test_a_second_call_changes_the_options_of_the_one_pool(restored, cupy):
    pool = cupool.install(limit=G)
    kept = cupy.empty(900 * M, "u1")
    with pytest.raises(OutOfMemoryError):
        cupy.empty(200 * M, "u1")
    with no_warning():
        assert cupool.install(overflow="3GiB") is pool is cupool.install("vmm")
    with pytest.warns(RuntimeWarning, match="overflow to host memory"):
        more = cupy.empty(200 * M, "u1")
    assert (pool.get_limit(), pool.used_bytes()) == (G, kept.nbytes + more.nbytes) and pool.stats().host_bytes
    del kept, more
    assert cupool.install(limit=0, cache_limit=0) is pool and pool.get_limit() == 0
    cupy.empty(2 * G, "u1")
    assert pool.total_bytes() == 0
    cupool.install(cache_limit=None)
    cupy.empty(2 * G, "u1")
    assert pool.total_bytes() == 2 * G
    assert cupool.install(limit=G).total_bytes() == 0


@pytest.mark.parametrize("second", [{"slack": 0.5}, {"backend": "malloc"}])
def test_a_second_call_keeps_the_limits_that_it_does_not_mention(restored, cupy, second):
    first = cupool.install(limit=2 * G, overflow=G)
    first.device(1).set_limit(G)
    cupy.empty(M)
    pool = cupool.install(**second)
    assert (pool is first) == ("backend" not in second)
    assert [pool.device(device).get_limit() for device in range(3)] == [2 * G, G, 2 * G]
    assert [cupool.install(limit=3 * G).device(device).get_limit() for device in range(3)] == [3 * G] * 3


def test_a_second_call_keeps_the_backend(restored, cupy):
    pool = cupool.install("managed")
    assert cupy.empty(8).data.mem.identity == "ManagedMemory" and cupool.install(limit=G) is pool


def test_uninstall_undoes_every_patch_once_no_pool_is_left():
    run_python("""
        import cupool, cupool.sim, cupy, cupyx.scipy.fftpack, sys
        cupool.sim.enable()
        owners = [cupy.cuda.Stream, cupy.cuda.Stream.__base__, cupy.cuda.MemoryHook, cupy.cuda.runtime, cupy.cuda]
        owners += [sys.modules[name] for name in ("cupy.fft._fft", "cupy_backends.cuda.api.runtime")]
        def state():
            return [dict(vars(owner)) for owner in owners]

        before = state()
        for _ in range(2):
            cupool.install()
            with cupy.cuda.Stream():
                array = cupy.empty(100)
            cupool.uninstall()
            assert cupy.cuda.Stream.begin_capture is not before[1]["begin_capture"]  # the array's pool needs it
            del array
            cupool.uninstall()
            assert state() == before
    """)


def test_uninstall_leaves_what_others_have_set_since(restored, cupy):
    original, sizes = cupy.get_default_memory_pool(), []
    cupool.install()
    with pytest.warns(RuntimeWarning, match="no longer come from cupool"):
        cupy.cuda.set_allocator(cupy.cuda.malloc_managed)
    cupy.cuda.set_pinned_memory_allocator(lambda size: sizes.append(size) or cupy.cuda.pinned_memory._malloc(size))
    cupool.uninstall()
    cupy.cuda.alloc_pinned_memory(8)
    assert cupy.cuda.get_allocator() is cupy.cuda.malloc_managed and sizes == [8]
    assert cupy.get_default_memory_pool() is original
