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
        assert cupool.install(limit="1GiB", libraries=[]) is cupy.get_default_memory_pool() is not pool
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


@pytest.mark.parametrize(
    ("first", "second", "dropped"),
    [
        ({"limit": "2GiB"}, {}, "limit of 2.00 GiB"),
        ({"limit": "50%"}, {"slack": 0.5}, "limit of 50%"),
        ({"backend": "managed"}, {"limit": G}, "backend='managed'"),
        ({"limit": G}, {"limit": 2 * G}, None),
        ({"limit": G}, {"limit": 0}, None),
        ({"backend": "malloc"}, {"backend": "vmm"}, None),
        ({}, {"limit": G, "backend": "malloc"}, None),
    ],
)
def test_dropping_an_earlier_option_warns(restored, first, second, dropped):
    cupool.install(**first)
    with pytest.warns(RuntimeWarning, match=f"drops the earlier {dropped}") if dropped else no_warning():
        cupool.install(**second)


def test_dropping_a_limit_that_was_set_later_warns(restored):
    cupool.install().set_limit(G)
    with pytest.warns(RuntimeWarning, match="drops the earlier limit of 1.00 GiB"):
        cupool.install("malloc")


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
