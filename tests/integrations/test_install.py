"""install(libraries=...), apart from what each library does with the pool."""

import pytest
from support import run_python

import cupool


@pytest.mark.parametrize("libraries", [["jax"], "cupy,jax", [None], None, 3])
def test_an_unknown_library_is_named(libraries):
    with pytest.raises(ValueError, match="libraries must list some of 'cupy', 'torch', 'numba', not"):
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
        sys.modules.update(torch=None, numba=None, distributed=None)  # which makes importing them fail
        import cupool, cupool.sim
        cupool.sim.enable()
        import cupy

        for name in ("torch", "numba"):
            with pytest.raises(ImportError, match=rf"{name} cannot be imported.*install 'cupool.{name}.'") as caught:
                cupool.install(libraries=["cupy", name])
            assert isinstance(caught.value, cupool.CupoolError)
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
