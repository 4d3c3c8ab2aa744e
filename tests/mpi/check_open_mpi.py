"""Two ranks of a real Open MPI exchange CuPy arrays on the simulator. `make test-mpi` installs it, and runs this."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

RANK = Path(__file__).with_name("rank.py")
EXCHANGES = 45
# Open MPI's own transport through shared memory, which passes large device arrays by CUDA IPC.
SETTINGS = {"OMPI_MCA_opal_cuda_support": "true", "OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,smcuda"}


@pytest.fixture
def ranks(tmp_path):
    def run(*flags, **options):
        """What each rank saw, once all its data has proved right, and what the two wrote to stderr."""
        launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--timeout", "120", "-n", "2"]
        command = [*launcher, sys.executable, RANK, tmp_path, json.dumps(options), *flags]
        result = subprocess.run(command, env=os.environ | SETTINGS, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        seen = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
        assert [each["right"] for each in seen] == [[True] * EXCHANGES] * 2
        return seen, result.stderr

    return run


def test_by_default_the_backend_is_malloc_and_large_arrays_go_by_ipc(ranks):
    seen, errors = ranks()
    assert errors == ""
    for each in seen:
        assert (each["backend"], each["violations"]) == ("malloc", [])
        assert each["calls"]["cuIpcOpenMemHandle"]


def test_with_vmm_open_mpi_is_refused_ipc_and_copies_through_the_host(ranks):
    seen, errors = ranks(backend="vmm")
    assert errors == ""
    for each in seen:
        assert each["backend"] == "vmm" and "cuIpcOpenMemHandle" not in each["calls"]
        assert {violation.partition(":")[0] for violation in each["violations"]} == {"cuIpcGetMemHandle"}


def test_with_vmm_arrays_made_in_ipc_memory_go_by_ipc(ranks):
    seen, errors = ranks("ipc_memory", backend="vmm")
    assert errors == ""
    for each in seen:
        assert (each["backend"], each["violations"]) == ("vmm", [])
        assert each["calls"]["cuIpcOpenMemHandle"]


def test_arrays_that_overflowed_to_the_host_are_taken_for_device_memory(ranks):
    seen, errors = ranks(backend="vmm", limit="16MiB", overflow="256MiB")
    assert "overflow" in errors and "mpi4py" not in errors
    assert all(each["calls"]["cuMemGetAccess"] for each in seen)
