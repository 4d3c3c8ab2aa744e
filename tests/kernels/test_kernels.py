"""Kernels that compute. They are on for a whole process, so the check_*.py files here run in a process of their own."""

import shutil
from pathlib import Path

import pytest
from support import ON_GPU, run_python

TESTS = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(ON_GPU, reason="tests the simulator")


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return {"CUPOOL_CACHE_DIR": tmp_path_factory.mktemp("cache"), "CXX": None, "OPENBLAS_NUM_THREADS": 1}


def run_pytest(environment, *arguments, **machine):
    start = f"import cupool.sim, pytest, sys; cupool.sim.enable(2, kernels=True, **{machine}); sys.exit(pytest.main())"
    summary = run_python(
        start, environment, args=["-q", "--tb=short", "-p", "no:cacheprovider", *arguments]
    ).stdout.splitlines()[-1]
    assert "passed" in summary and "skipped" not in summary, summary


def test_the_checks_here_pass(environment):
    run_pytest(environment, *sorted(Path(__file__).parent.glob("check_*.py")))


def test_the_programs_for_a_gpu_give_the_right_results(environment):
    paths = [TESTS / name for name in ("gpu/test_programs.py", "plan/test_planned.py")]
    run_pytest({**environment, "CUPOOL_TEST_GPU": "1"}, "-m", "gpu", *paths, streams="busy", fresh_fences="pending")


def test_a_kernel_is_compiled_once_for_all_processes(environment, tmp_path):
    log, compiler = tmp_path / "log", tmp_path / "compiler with a log"
    compiler.write_text(f'#!/bin/sh\necho >> "{log}"\nexec {shutil.which("c++")} "$@"\n')
    compiler.chmod(0o755)
    code = """
        from cupool import sim
        sim.enable(kernels=True)
        import cupy
        print(cupy.arange(3))
    """
    for _ in range(2):
        assert run_python(code, {**environment, "CXX": f"'{compiler}'"}).stdout == "[0 1 2]\n"
        assert log.read_text().count("\n") == 2  # the headers, and the kernel


def test_starting_wrongly_names_the_cause_and_can_be_retried(environment, tmp_path):
    (tmp_path / "file").touch()
    code = """
        import os, sys, pytest
        from cupool import DriverError, sim

        with pytest.raises(ValueError, match="data=True"):
            sim.enable(data=False, kernels=True)
        os.environ["CXX"] = "no-such-compiler"
        with pytest.raises(DriverError, match=r"need a C\\+\\+ compiler.*no-such-compiler"):
            sim.enable(kernels=True)
        os.environ.update(CXX="", CUPOOL_CACHE_DIR=sys.argv[1])
        with pytest.raises(DriverError, match="CUPOOL_CACHE_DIR"):
            sim.enable(kernels=True)
        assert not sim.enabled()
        sim.enable()
        with pytest.raises(DriverError, match="first enable"):
            sim.enable(kernels=True)
    """
    run_python(code, environment, args=[tmp_path / "file"])


def test_nothing_of_it_is_loaded_unless_asked_for():
    run_python("import sys, cupool.sim; cupool.sim.enable(); assert 'cupool.sim._kernels' not in sys.modules")


def test_the_manuals_example_runs(environment):
    page = (TESTS.parent / "docs/simulator.md").read_text()
    code, output = (page.partition(f"```{kind}\n")[2].partition("```")[0] for kind in ("python", "text"))
    assert run_python(code, environment).stdout == output
