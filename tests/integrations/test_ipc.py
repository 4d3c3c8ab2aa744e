"""MPI, UCX and KvikIO, and arrays that are shared by legacy CUDA IPC."""

import gc
import importlib
import struct
import sys

import pytest
from blocks import K, M, cycle
from support import run_python

import cupool
from cupool._alloc import mpi


@pytest.fixture(autouse=True)
def _uninstall(sim):
    yield
    cupool.uninstall()


@pytest.mark.parametrize(
    ("variables", "backend"),
    [
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "malloc"),
        ({"PMI_SIZE": "16"}, "malloc"),
        ({"PMIX_RANK": "0", "SLURM_NTASKS": "4"}, "malloc"),
        ({"PMIX_RANK": "0"}, "malloc"),
        ({"PMIX_RANK": "0", "OMPI_COMM_WORLD_SIZE": "1"}, "vmm"),
        ({"PMI_SIZE": "1"}, "vmm"),
        ({"PMI_SIZE": "2", "CUPOOL_OVERFLOW": "1GiB"}, "vmm"),
        ({"SLURM_NTASKS": "4"}, "vmm"),
        ({"PMI_SIZE": "2", "CUPOOL_BACKEND": "vmm"}, "vmm"),
    ],
)
def test_under_mpi_auto_means_malloc(monkeypatch, variables, backend):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert cupool.install().backend == backend


@pytest.fixture(params=["mpi4py", "ucxx", "kvikio"])
def library(request, monkeypatch, tmp_path):
    """The name of an empty module that can be imported. cupool goes by the name alone."""
    (tmp_path / f"{request.param}.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(mpi, "_warned", False)
    gc.collect()
    yield request.param
    del sys.modules[request.param]


def test_once_it_is_loaded_auto_means_malloc_and_vmm_by_name_gives_no_warning(library, recwarn, monkeypatch):
    importlib.import_module(library)
    pools = [cupool.MemoryPool(), cupool.MemoryPool("vmm")]
    monkeypatch.setenv("CUPOOL_BACKEND", "vmm")
    pools.append(cupool.MemoryPool())
    for pool in pools:
        cycle(pool, K)
    assert [pool.backend for pool in pools] == ["malloc", "vmm", "vmm"] and not recwarn


def test_an_import_between_install_and_the_first_array_warns_once(library):
    finders, pools = list(sys.meta_path), [cupool.install(), cupool.MemoryPool()]
    importlib.import_module(library)
    with pytest.warns(RuntimeWarning, match="chose the vmm backend.*backend='malloc'.*ipc_memory") as caught:
        for pool in pools:
            pool.malloc(K)
    assert [warning.filename for warning in caught] == [__file__] and sys.meta_path == finders


def test_an_import_after_the_first_array_warns_as_the_program_ends(tmp_path):
    (tmp_path / "mpi4py.py").touch()
    code = "import cupool.sim; cupool.sim.enable(); cupool.install().malloc(8); import mpi4py"
    assert run_python(code, cwd=tmp_path).stderr.count("chose the vmm backend, and this process has loaded mpi4py") == 1


def opened_at(cupy, array):
    """Where a receiver of the handle would land: the simulator's handles hold the start of the allocation."""
    return struct.unpack_from("4Q", cupy.cuda.runtime.ipcGetMemHandle(array.data.ptr))[2]


@pytest.mark.parametrize("backend", ["vmm", "malloc"])
def test_a_receiver_finds_the_right_array(cupy, backend):
    pool = cupool.install(backend)
    with cupool.ipc_memory() as shared:
        cupy.empty(8 * M, "u1")
        arrays = [cupy.empty(size, "u1") for size in (40, 40, 3 * M, M, 40)]
    assert [opened_at(cupy, array) for array in arrays] == [array.data.ptr for array in arrays]
    assert pool.used_bytes() == 0 and shared.used_bytes() == 4 * M + 3 * 512
    pool.record_stream(arrays[0], cupy.cuda.Stream())


def test_also_when_a_capture_keeps_freed_memory_in_the_pool(cupy):
    stream = cupy.cuda.Stream(non_blocking=True)
    with cupool.ipc_memory() as shared:
        large = cupy.empty(8 * M, "u1")
        stream.begin_capture()
        del large
        stream.end_capture()
        arrays = [cupy.empty(2 * M, "u1") for _ in range(3)]
    assert [opened_at(cupy, array) for array in arrays] == [array.data.ptr for array in arrays]
    del arrays
    shared.free_all_blocks()


def test_a_refused_handle_names_the_remedy(cupy, sim):
    cupool.install()
    runtime, array = cupy.cuda.runtime, cupy.empty(M)
    with pytest.raises(runtime.CUDARuntimeError, match=r"vmm backend.*cupool.ipc_memory\(\)") as caught:
        runtime.ipcGetMemHandle(array[8:].data.ptr)
    assert caught.value.status == 1
    with pytest.raises(runtime.CUDARuntimeError) as caught:
        runtime.ipcGetMemHandle(512)
    assert "cupool" not in str(caught.value)
    sim.violations()
