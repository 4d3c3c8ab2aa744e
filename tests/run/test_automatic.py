"""CUPOOL_INSTALL=1, and programs that choose an allocator of their own."""

import pkgutil
import site
import sys
import warnings
from pathlib import Path

import pytest
from run.command import README_JOB
from support import run_python

import cupool

SIMULATOR = "import cupool.sim\ncupool.sim.enable(capacity='8GiB', data=False)\n"
OWN_POOL = "import cupy\npool = cupy.cuda.MemoryPool()\ncupy.cuda.set_allocator(pool.malloc)"
STARTUP_FILES = [path for folder in site.getsitepackages() for path in Path(folder).glob("cupool.[ps]t*")]
needs_installation = pytest.mark.skipif(
    not (Path(sys.executable).parent / "cupool").exists(), reason="cupool is on the import path, but not installed"
)


@pytest.fixture
def python(run):
    def python(code, value):
        result = run(code, "job.py", command=[sys.executable], env={"CUPOOL_INSTALL": value})
        assert result.returncode == 0, result.stderr
        return result

    return python


@needs_installation
def test_both_startup_files_are_installed_and_name_the_same_function():
    files = {path.suffix: path.read_text() for path in STARTUP_FILES}
    start = pkgutil.resolve_name(files[".start"].strip())
    assert f'__import__("{start.__module__}").{start.__name__}()' in files[".pth"]


@needs_installation
@pytest.mark.parametrize(("value", "loaded"), [("", []), ("0", ["cupool_startup"]), ("1", ["cupool_startup"])])
def test_the_variable_loads_nothing_until_cupy_is_imported(python, value, loaded):
    code = "import sys\nprint([name for name in sys.modules if name.startswith(('cupool', 'cupy', '_cffi'))])"
    assert python(code, value).stdout == f"{loaded}\n"


@needs_installation
@pytest.mark.parametrize(("value", "module"), [("1", "cupool"), ("off", "cupy")])
def test_the_variable_turns_cupool_on_for_a_program_that_never_names_it(python, value, module):
    code = """
        import ctypes, importlib.util
        folder = importlib.util.find_spec("cupool").submodule_search_locations[0]
        ctypes.CDLL(f"{folder}/sim/_libcuda.abi3.so")  # a driver, for a machine that has none
        from cupyx.scipy import ndimage
        import cupy
        print(type(cupy.get_default_memory_pool()).__module__.partition(".")[0])
    """
    assert python(code, value).stdout == f"{module}\n"


@needs_installation
def test_with_the_variable_a_pool_of_the_programs_own_is_cupools(python):
    checks = """
class Subclass(cupy.cuda.MemoryPool): pass
managed = cupy.cuda.MemoryPool(allocator=cupy.cuda.malloc_managed)
pools = pool, cupy.cuda.memory.MemoryPool(None), managed, Subclass()
assert [type(each) is cupool.MemoryPool for each in pools] == [True, True, False, False]
assert all(isinstance(each, cupy.cuda.MemoryPool) for each in pools) and not isinstance(managed, Subclass)
assert (pool.used_bytes(), pools[1].used_bytes()) == (15 << 29, 0)
cupool.install(limit="1GiB", libraries=["cupy"])
assert cupy.cuda.MemoryPool().get_limit() == 1 << 30
cupool.uninstall()
assert type(cupy.cuda.MemoryPool()) is cupy.cuda.MemoryPool is type(managed)
"""
    assert "no longer come from cupool" not in python(SIMULATOR + OWN_POOL + README_JOB + checks, "1").stderr


def test_cupys_compiled_modules_still_load_after_its_pool_class_is_replaced():
    """Some load only with their CUDA library, so here the class is replaced before those that always load."""
    run_python("""
        import sys
        from cupool._alloc import own_pools
        from cupool._util.imports import when_imported

        def replace():
            memory = sys.modules["cupy.cuda.memory"]
            memory.MemoryPool = own_pools._stand_in_for(memory.MemoryPool)

        when_imported("cupy.cuda.memory", replace)
        import cupy
        assert type(cupy.cuda.MemoryPool) is not type
    """)


def test_under_cupool_run_a_pool_of_the_programs_own_is_cupools(run):
    summary = run(OWN_POOL + README_JOB, "--simulate", "8GiB", "--slack", "0.02", "job.py").stderr
    assert summary.startswith("cupool: estimated peak live 7.50 GiB")
    assert "verdict: fits" in summary and "allocator" not in summary


def test_after_a_plain_install_an_allocator_that_displaces_cupool_gets_one_warning(sim, cupy):
    pool = cupool.install()
    try:
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            cupy.cuda.set_allocator(pool.malloc)
            cupy.cuda.set_allocator(cupool.MemoryPool().malloc)
            with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
                cupy.empty(8)
            assert said == []
            for _ in range(2):
                cupy.cuda.set_allocator(cupy.cuda.MemoryPool().malloc)
            cupy.cuda.set_allocator(pool.malloc)
    finally:
        cupool.uninstall()
    (warning,) = said
    assert "no longer come from cupool" in str(warning.message)
    assert (warning.category, warning.filename) == (RuntimeWarning, __file__)
