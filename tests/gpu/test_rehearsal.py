"""What can be checked of `make gpu-check` with no GPU. `make test-bundle` rehearses the whole of it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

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
    "crashes": "def test(): pass\ndef test_more(): os.abort()",
    "is_interrupted": "def test(): pass\ndef test_more(): raise KeyboardInterrupt",
}


def gpu_check(report, *options):
    """The exit status and the report."""
    command = [sys.executable, BENCH / "gpu_check.py", "--here", "--report", report, *options]
    status = subprocess.run(command, capture_output=True).returncode
    return status, report.read_text(encoding="utf-8")


def test_a_file_has_passed_only_if_a_test_in_it_has(tmp_path, monkeypatch):
    (tmp_path / "libcuda.so.1").symlink_to(Path(cupool.sim.__file__).with_name("_libcuda.abi3.so"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    options = []
    for name, code in TESTS.items():
        path = tmp_path / f"test_{name}.py"
        path.write_text(f"import os, pytest\nfrom pytest import mark\npytestmark = mark.gpu\n{code}\n")
        options += ["--only", path]
    status, report = gpu_check(tmp_path / "report.md", *options)
    results = [line.split(" | ")[1] for line in report.splitlines() if line.startswith(f"| {tmp_path}")]
    assert results == ["passed", "skipped", "skipped", "skipped", "FAILED", "FAILED", "FAILED"], report
    assert status == 1 and report.startswith("# cupool GPU check: FAILED")
    assert "(no such thing here)" in report and "(needs numba)" in report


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
    result = subprocess.run([sys.executable, BENCH / "gpu_bundle.py", tmp_path], capture_output=True, text=True)
    assert result.returncode == 2 and "other than a bundle" in result.stderr and (tmp_path / "thesis.tex").exists()


@pytest.mark.usefixtures("sim")
@pytest.mark.parametrize("options", [[], ["--oversubscribe"]])
def test_the_overflow_benchmark_puts_the_excess_on_the_host(options):
    command = [sys.executable, BENCH / "overflow.py", "--simulate", "--json", "--passes", "1", *options]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert result["simulated"] and [row["ratio"] for row in result["rows"]] == [1.2, 2.0]
    for row in result["rows"]:
        excess = round((row["ratio"] - 1) * result["device_bytes"])
        assert excess <= row["overflow"]["host_bytes"] <= row["ratio"] * result["device_bytes"]
        if not options:
            assert row["overflow"]["host_bytes"] <= excess + 2**22 and row["managed"]["host_bytes"] == excess
