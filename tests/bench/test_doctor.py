"""`cupool doctor`. The simulator stands in for each kind of machine."""

import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import run_python

import cupool
from cupool.cli import main
from cupool.cli._doctor import examine

COMMAND = "from cupool.cli import main; main()"
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "CUPOOL_HOOK": None, "CUPOOL_BACKEND": None}
pytestmark = pytest.mark.usefixtures("sim")


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    monkeypatch.delenv("CUPOOL_BACKEND", raising=False)


def doctor():
    """The report, after checking the exit status, and that the text form has all of its advice."""
    as_json, text = (CliRunner().invoke(main, ["doctor", *more], catch_exceptions=False) for more in (["--json"], []))
    report = json.loads(as_json.stdout)
    assert as_json.exit_code == text.exit_code == (1 if report["problems"] else 0)
    assert all(advice["remedy"] in text.stdout for advice in report["problems"] + report["notes"])
    return report


def in_child(before="", environment=NO_GPU):
    child = run_python(f"{before}\n{COMMAND}", environment, args=["doctor", "--json"], check=False)
    report = json.loads(child.stdout)
    assert child.returncode == (1 if report["problems"] else 0), child.stderr
    return report


def said(advices):
    return " ".join(f"{advice['finding']} {advice['remedy']}" for advice in advices)


def test_a_healthy_machine_gets_one_context(cupy):
    report = in_child("""
import atexit, os, cupool.sim as sim
sim.enable(devices=3, capacity="16GiB")
atexit.register(lambda: sim.active_contexts() <= {0} and not sim.violations() or os._exit(1))""")
    assert (report["backend"], report["hook_route"], report["problems"]) == ("vmm", "native", [])
    assert report["cupy"] == cupy.__version__ and report["simulated"]
    assert [device["peers"] for device in report["devices"]] == [[1, 2], [0, 2], [0, 1]]
    assert report["devices"][2]["total_bytes"] == 16 * 2**30


@pytest.mark.parametrize(
    ("machine", "reason"), [({"peers": False}, "cannot reach each other"), ({"vmm": False}, "no virtual memory")]
)
def test_it_says_why_the_backend_is_malloc(sim, machine, reason):
    sim.configure(**machine)
    report = doctor()
    assert report["backend"] == "malloc" and reason in report["backend_reason"]
    assert "malloc backend" in said(report["notes"]) and not report["problems"]


def test_the_backend_is_the_one_that_an_allocation_settles_on(sim):
    sim.fail("cuMemSetAccess", forever=True)
    report = doctor()
    assert report["backend"] == "malloc" and "refused" in report["backend_reason"]


def test_under_mpi_the_backend_is_malloc(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    report = doctor()
    assert report["backend"] == "malloc" and "under MPI" in report["backend_reason"]


def test_a_backend_named_in_the_environment(monkeypatch):
    monkeypatch.setenv("CUPOOL_BACKEND", "managed")
    report = doctor()
    assert (report["backend"], report["environment"]["CUPOOL_BACKEND"]) == ("managed", "managed")


@pytest.mark.parametrize("variable", ["CUPOOL_BACKEND", "CUPY_GPU_MEMORY_LIMIT"])
def test_a_bad_variable(monkeypatch, variable):
    monkeypatch.setenv(variable, "nonsense")
    report = doctor()
    assert f"{variable} must be" in said(report["problems"]) and report["backend"] is None


def test_a_full_device(sim):
    sim.configure(capacity=0)
    assert "The first allocation on device 0 failed" in said(doctor()["problems"])


def test_conflicting_wheels(tmp_path, monkeypatch):
    (tmp_path / "cupy_cuda11x-13.0.0.dist-info").mkdir()
    (tmp_path / "cupy_cuda11x-13.0.0.dist-info" / "METADATA").write_text("Name: cupy_cuda11x\nVersion: 13.0.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "pip uninstall cupy-cuda11x cupy-cuda1" in said(doctor()["problems"])


@pytest.mark.parametrize(("driver_is_newer_by", "kind"), [(-1, "problems"), (1, "notes")])
def test_cupy_built_for_another_cuda(cupy, driver_is_newer_by, kind):
    major = cupy.cuda.driver.get_build_version() // 1000 + driver_is_newer_by
    report = examine.Report("", "", "", driver_cuda=f"{major}.4")
    examine._check_cupy(report, has_driver=True)
    (advice,) = report.problems + report.notes
    assert getattr(report, kind) and f"the driver supports CUDA {major}.4" in advice.finding


def test_with_no_gpu_it_points_to_the_simulator_and_checks_the_hook_there():
    child = run_python(COMMAND, NO_GPU | {"CUPOOL_HOOK": "public"}, args=["doctor"], check=False)
    text = child.stdout
    assert child.returncode == 1
    assert "There is no GPU to use" in text and "cupool.sim.enable()" in text
    assert "public: CUPOOL_HOOK=public is set (checked on the simulator)" in text and "Unset CUPOOL_HOOK" in text


def test_with_nothing_installed():
    report = in_child("import sys; sys.modules['cupy'] = None")
    assert (report["driver_cuda"], report["cupy"], report["hook_route"], report["backend"]) == (None,) * 4
    assert "CuPy is not installed. pip install cupy-cuda12x" in said(report["problems"])


def test_a_cupy_that_fails_to_import():
    report = in_child("import sys; sys.modules['cupy._core'] = None")
    assert "CuPy cannot be imported" in said(report["problems"]) and report["cupy"] is None


def test_a_driver_on_the_library_path_is_found_and_needs_no_cupy(tmp_path):
    (tmp_path / "libcuda.so.1").symlink_to(Path(cupool.sim.__file__).with_name("_libcuda.abi3.so"))
    report = in_child("import sys; sys.modules['cupy'] = None", {"LD_LIBRARY_PATH": tmp_path})
    assert (len(report["devices"]), report["backend"]) == (1, "vmm")
    assert said(report["problems"]) == f"CuPy is not installed. pip install cupy-cuda{report['driver_cuda'][:2]}x"


def test_a_broken_driver_is_named_and_does_not_keep_the_simulator_out(tmp_path):
    shutil.copy(cupool._native.core.__file__, tmp_path / "libcuda.so.1")  # a library, but with no CUDA in it
    report = in_child(environment=NO_GPU | {"LD_LIBRARY_PATH": tmp_path})
    assert "older than CUDA 12" in said(report["problems"])
    assert report["simulated"] and report["hook_route"] == "native"
