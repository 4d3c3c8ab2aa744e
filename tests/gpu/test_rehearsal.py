"""What can be checked of `make gpu-check` with no GPU. `make test-bundle` rehearses the whole of it."""

import importlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy
import pytest

import cupool

BENCH = Path(__file__).parents[2] / "bench"
BROKEN_DRIVER = "int cuDriverGetVersion(int *v) { *v = 13000; return 0; } int cuInit(int flags) { return 803; }"
TESTS = {
    "passes": "def test(): pass",
    "skips": "def test(): pytest.skip('no such thing here')",
    "lacks_a_package": "raise ModuleNotFoundError(\"No module named 'numba'\")",
    "lacks_a_compiler": "def test(): import subprocess; subprocess.run(['c++'], env={'PATH': ''})",
    "lacks_its_own_module": "import no_such_helper",
    "is_interrupted": "def test(): pass\ndef test_more(): raise KeyboardInterrupt",
}
# Sleeping in C with the GIL held is a hang that neither a thread nor a signal handler of Python's can end.
HANGS_AND_CRASHES = """
import ctypes, os, pytest
from pytest import mark
pytestmark = mark.gpu
def wait_for_the_driver(): ctypes.PyDLL(None).sleep(600)
def test_before(record_property): record_property("figure", 7)
def test_fails(): assert 1 + 1 == 3
def test_hangs(): wait_for_the_driver()
def test_between(): pass
def test_crashes(): os.abort()
def test_after(): pass
"""


def gpu_check(report, *options):
    """The exit status and the report."""
    command = [sys.executable, BENCH, "gpu-check", "--here", "--report", report, *options]
    status = subprocess.run(command, capture_output=True).returncode
    return status, report.read_text(encoding="utf-8")


@pytest.fixture
def driver_is_present(tmp_path, monkeypatch):
    (tmp_path / "libcuda.so.1").symlink_to(Path(cupool.sim.__file__).with_name("_libcuda.abi3.so"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))


def test_a_file_has_passed_only_if_a_test_in_it_has(tmp_path, driver_is_present):
    options = []
    for name, code in TESTS.items():
        path = tmp_path / f"test_{name}.py"
        path.write_text(f"import os, pytest\nfrom pytest import mark\npytestmark = mark.gpu\n{code}\n")
        options += ["--only", path]
    status, report = gpu_check(tmp_path / "report.md", *options)
    results = [line.split(" | ")[1] for line in report.splitlines() if line.startswith(f"| {tmp_path}")]
    assert results == ["passed", "skipped", "skipped", "skipped", "FAILED", "FAILED"], report
    assert status == 1 and report.startswith("# cupool GPU check: FAILED")
    assert "(no such thing here)" in report and "(needs numba)" in report


def test_a_test_that_hangs_or_crashes_is_named_with_its_stack_and_costs_no_other_result(tmp_path, driver_is_present):
    path = tmp_path / "test_it.py"
    path.write_text(HANGS_AND_CRASHES)
    status, report = gpu_check(tmp_path / "report.md", "--only", path, "--test-timeout", "2")
    assert status == 1 and "| 3 passed, 3 FAILED, `test_hangs` hung, `test_crashes` ended with" in report, report
    results = dict(re.findall(r"^- \w+: `(\w+)`(.*?)(?=^- |\Z)", report, re.MULTILINE | re.DOTALL))
    assert "figure: 7" in results["test_before"] and "assert (1 + 1) == 3" in results["test_fails"]
    assert re.findall(r"line \d+ in (\w+)", results["test_hangs"]) == ["wait_for_the_driver", "test_hangs"]
    assert "line 10 in test_crashes" in results["test_crashes"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--capacity", "8GiB"], "needs --rehearse"),
        (["--rehearse", "--capacity", "lots"], "such as 24GiB"),
        (["--test-timeout", "0"], "more than 0"),
    ],
)
def test_bad_options_are_refused(options, words):
    result = subprocess.run([sys.executable, BENCH, "gpu-check", *options], capture_output=True, text=True)
    assert result.returncode == 2 and words in result.stderr


@pytest.mark.parametrize(
    ("driver", "reason"),
    [("refusing", "did not start (error 803)"), ("foreign", "is no CUDA driver"), ("damaged", "does not load")],
)
def test_a_driver_that_is_present_and_does_not_start_fails_the_check(tmp_path, monkeypatch, driver, reason):
    library = tmp_path / "libcuda.so.1"
    if driver == "refusing":
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=BROKEN_DRIVER.encode(), check=True)
    elif driver == "foreign":
        shutil.copy(cupool.library_path(), library)
    else:
        library.write_text("cut short")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    status, report = gpu_check(tmp_path / "new" / "report.md")
    assert status == 1 and report.startswith("# cupool GPU check: FAILED") and reason in report


def test_with_no_driver_the_report_says_that_nothing_was_checked(tmp_path):
    if not subprocess.run([sys.executable, "-c", "import ctypes; ctypes.CDLL('libcuda.so.1')"]).returncode:
        pytest.skip("this machine has a driver")
    status, report = gpu_check(tmp_path / "report.md")
    assert status == 0 and report.startswith("# cupool GPU check: nothing was checked")


def test_a_bundle_never_replaces_another_folder(tmp_path):
    (tmp_path / "thesis.tex").write_text("years of work")
    result = subprocess.run([sys.executable, BENCH, "gpu-bundle", tmp_path], capture_output=True, text=True)
    assert result.returncode == 2 and "other than a bundle" in result.stderr and (tmp_path / "thesis.tex").exists()


@pytest.mark.usefixtures("sim")
@pytest.mark.parametrize("options", [[], ["--oversubscribe"]])
def test_the_overflow_benchmark_puts_the_excess_on_the_host(options):
    command = [sys.executable, BENCH, "overflow", "--simulate", "--json", "--passes", "1", *options]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert result["simulated"] and [row["ratio"] for row in result["rows"]] == [1.2, 2.0]
    for row in result["rows"]:
        excess = round((row["ratio"] - 1) * result["device_bytes"])
        assert excess <= row["overflow"]["host_bytes"] <= row["ratio"] * result["device_bytes"]
        if not options:
            assert row["overflow"]["host_bytes"] <= excess + 2**22 and row["managed"]["host_bytes"] == excess


@pytest.fixture
def job(sim, monkeypatch):
    monkeypatch.syspath_prepend(BENCH.parent)
    return importlib.import_module("bench.timing.job")


def test_the_timed_job_gives_numpys_result_on_a_roomy_and_a_nearly_full_device(job):
    command = [sys.executable, BENCH, "job", "--simulate", "--json", "--rounds", "1", "--live", "1MiB"]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert result["simulated"] and result["results_checked"]
    numpy.testing.assert_allclose(result["result"], job.job(numpy, 2**20), rtol=1e-3)
    roomy, full = result["rows"]
    assert full["free_bytes"] < 2**25 and roomy["free_bytes"] > 2**36
    for row in (roomy, full):
        assert row["failures"] == {"MemoryAsyncPool": "not simulated"}
        assert row["times_as_fast"] == {"CuPy": row["seconds"]["CuPy"] / row["seconds"]["cupool"]}


def test_the_timed_job_reports_a_pool_that_fails_and_goes_on(job, sim, monkeypatch):
    sim.configure(data=False, capacity=sim.held_bytes() + 2**30)
    monkeypatch.setitem(job.POOLS, "MemoryAsyncPool", cupool.MemoryPool)
    monkeypatch.setitem(job.POOLS, "cupool", lambda: cupool.MemoryPool(limit="64MiB"))
    measured = job.compare(2**28, [0] * len(job.SHARES), rounds=1)
    assert list(measured["seconds"]) == ["CuPy", "MemoryAsyncPool"]
    assert job.problem([{"device": "roomy", **measured}]) == "cupool on the roomy device: out of memory"
    assert job.trial("CuPy", 2**28, [1] * len(job.SHARES)) == "wrong results"


def test_ballast_leaves_the_room_asked_for_and_spares_a_device_in_use(job, sim, cupy):
    sim.fail("cuMemAlloc")
    with job.device.ballast(2**30):
        assert job.device.free_bytes() == 2**30
    neighbour = cupy.cuda.Memory(20 * 2**30)
    with pytest.raises(job.device.UnavailableError, match="is in use"), job.device.ballast(neighbour.size):
        pass
