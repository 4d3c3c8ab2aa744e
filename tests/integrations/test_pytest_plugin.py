"""`@pytest.mark.limit_gpu_memory`, in suites of their own."""

import os
import re
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).parents[2]
SUITE = """
    import threading

    import cupool.sim

    cupool.sim.enable(capacity="16GiB", data=False)

    import cupy as cp
    import pytest
    import unittest

    limit = pytest.mark.limit_gpu_memory
    MiB = 1 << 20
    cupys_pool = cp.get_default_memory_pool()
    left_over = []

    def smooth():
        return cp.empty(600 * MiB, "b")

    @limit("1GiB")
    def test_over():
        first = smooth()
        second = smooth()

    @limit(600 * MiB)
    def test_exactly_at_the_limit():
        for _ in range(5):
            smooth()
        left_over.append(smooth())

    def test_unmarked():
        assert cp.get_default_memory_pool() is cupys_pool
        assert left_over[0].data.mem.ptr

    @limit(size="1MiB")
    def test_in_a_thread():
        thread = threading.Thread(target=smooth)
        thread.start()
        thread.join()

    @limit("1MiB")
    def test_own_failure():
        smooth()
        assert "this" == "that"

    @limit("1MiB")
    def test_skipped():
        smooth()
        pytest.skip()

    @pytest.mark.xfail(strict=True)
    @limit("1MiB")
    def test_expected():
        smooth()

    @limit("1MiB")
    class TestClass(unittest.TestCase):
        def test_unittest(self):
            smooth()

        @limit("1GiB")
        def test_closest_marker(self):
            smooth()

    @pytest.fixture
    def installed():
        pool = cupool.install(limit="8GiB")
        yield pool, [smooth(), smooth()]
        assert cp.get_default_memory_pool() is pool
        cupool.uninstall()

    @limit("700MiB")
    def test_fixtures_do_not_count(installed):
        assert cp.get_default_memory_pool() is installed[0]
        smooth()

    @limit("1MiB")
    def test_fixtures_give_no_credit(installed):
        installed[1].clear()
        smooth()

    @pytest.fixture
    def other_allocator(installed):
        with pytest.warns(RuntimeWarning, match="no longer come from cupool"):
            cp.cuda.set_allocator(None)

    @limit("1MiB")
    def test_another_allocator(other_allocator):
        smooth()

    @limit("a lot")
    def test_bad_size():
        pass

    @limit
    def test_no_size():
        pass

    def test_last():
        assert cp.get_default_memory_pool() is cupys_pool
"""


def run_suite(folder, code):
    """Each test's outcome and message, by name."""
    (folder / "test_suite.py").write_text(textwrap.dedent(code))
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "pytest_cupool",
        "--strict-markers",
        "-Werror",
        "--junitxml=out.xml",
    ]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=400)
    assert result.returncode in (0, 1), result.stdout + result.stderr
    cases = ElementTree.parse(folder / "out.xml").iter("testcase")
    return {case.get("name"): "".join(f"{part.tag}: {part.text}" for part in case) or "passed" for case in cases}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return run_suite(tmp_path_factory.mktemp("suite"), SUITE)


def test_the_failure_names_the_lines(outcomes):
    text = outcomes["test_over"]
    assert text.startswith("failure: GPU memory peaked at 1.17 GiB (1,258,291,200 bytes), over the limit of 1.00 GiB")
    callers = re.findall(
        r"600.00 MiB  50% +1 block  test_suite.py:18 \(smooth\), called from test_suite.py:(\d+)", text
    )
    assert sorted(callers) == ["22", "23"]
    assert 'return cp.empty(600 * MiB, "b")' in text


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("exactly_at_the_limit", "passed"),
        ("unmarked", "passed"),
        ("in_a_thread", "failure: GPU memory peaked at 600.00 MiB"),
        ("own_failure", "failure: @limit"),
        ("skipped", "skipped"),
        ("expected", "skipped"),
        ("unittest", "failure: GPU memory peaked"),
        ("closest_marker", "passed"),
        ("fixtures_do_not_count", "passed"),
        ("fixtures_give_no_credit", "failure: GPU memory peaked at 600.00 MiB"),
        ("another_allocator", "failure: GPU memory peaked"),
        ("bad_size", "failure: limit_gpu_memory: the limit must be a number of bytes"),
        ("no_size", "failure: limit_gpu_memory: give one size"),
        ("last", "passed"),
    ],
)
def test_outcome(outcomes, name, start):
    assert outcomes[f"test_{name}"].startswith(start)


def test_a_suite_without_the_marker_imports_nothing(tmp_path):
    code = """
        import sys

        def test_it():
            assert "pytest_cupool" in sys.modules and not {"cupool", "cupy", "cffi", "numpy"} & set(sys.modules)
    """
    assert run_suite(tmp_path, code) == {"test_it": "passed"}


def test_the_package_declares_the_plugin():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert project["project"]["entry-points"]["pytest11"] == {"cupool": "pytest_cupool"}
    assert "pytest_cupool" in project["tool"]["setuptools"]["py-modules"]
