"""`cupool doctor --check` as a whole: its process of checks, its verdict and its report."""

import json
import os
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import run_python

from cupool.cli import main
from cupool.cli._doctor import supervise
from cupool.cli._doctor.checks.catalogue import CHECKS
from cupool.cli._doctor.outcome import Feature, Outcome, Status
from cupool.cli._doctor.supervise import Results, run_checks
from cupool.cli._doctor.verdict import judge

pytestmark = pytest.mark.usefixtures("sim")
PRELUDE = """
import dataclasses, os, signal, time
from cupool import sim
from cupool.cli._doctor import worker
from cupool.cli._doctor.checks import driver
from cupool.cli._doctor.checks.catalogue import CHECKS

def keep(*names):
    for name in set(CHECKS) - set(names):
        del CHECKS[name]

def replace(name, body):
    CHECKS[name] = dataclasses.replace(CHECKS[name], body=body)

sim.enable()
"""


@pytest.fixture
def in_worker(monkeypatch):
    """Has each process of checks run some code first."""
    return lambda code: monkeypatch.setattr(supervise, "_WORKER", PRELUDE + code + supervise._WORKER)


def doctor(*options):
    return CliRunner().invoke(main, ["doctor", "--check", *options], catch_exceptions=False)


def test_a_sound_machine_passes_whatever_the_user_has_set(in_worker, monkeypatch):
    monkeypatch.setenv("CUPY_GPU_MEMORY_LIMIT", "4MiB")
    in_worker("keep('pool_lanes', 'trim_malloc', 'textures_lane', 'time_allocations', 'reset')")
    result = doctor()
    assert result.exit_code == 0, result.stdout
    assert "Verdict      passed (4 passed, 1 skipped)\n             Use the vmm backend" in result.stdout
    assert "skipped      Textures work on memory that was joined" in result.stdout
    assert "cuMemFree, 2 MiB" in result.stdout and "says nothing about any GPU" in result.stdout


def test_a_driver_that_cannot_map_leaves_the_malloc_backend(in_worker):
    in_worker("keep('reservations', 'trim_malloc')\nsim.fail('cuMemSetAccess', forever=True)")
    result = doctor("--json")
    check = json.loads(result.stdout)["check"]
    assert (result.exit_code, check["result"], check["backend"]) == (1, "failed", "malloc")
    assert check["outcomes"][0]["reason"].startswith(
        "cuMemSetAccess failed with CUDA_ERROR_UNKNOWN (999), at chunks.py"
    )


def test_a_crash_and_a_ruined_context_cost_one_check_each(in_worker):
    in_worker("""
replace("copies_host", lambda rig: os.kill(os.getpid(), signal.SIGSEGV))
replace("remap", lambda rig: sim.fail(None, forever=True, error=700))
""")
    crash, fault, after = run_checks(True, 300, ["copies_host", "remap", "reservations"]).outcomes
    assert (crash.status, fault.status, after.status) == ("failed", "failed", "passed")
    assert "Segmentation fault" in crash.reason and "(700)" in fault.reason


def test_a_hang_is_stopped_and_is_no_pass(in_worker, monkeypatch):
    in_worker("replace('aliases', lambda rig: time.sleep(600))")
    wait = supervise._await_outcome

    def impatiently(worker, blank, seconds):
        return wait(worker, blank, 0.1 if blank.name == "aliases" else seconds)

    monkeypatch.setattr(supervise, "_await_outcome", impatiently)
    results = run_checks(True, 300, ["aliases", "reservations"])
    assert [outcome.status for outcome in results.outcomes] == ["unfinished", "passed"]
    verdict = judge(results, "vmm")
    assert verdict.result == "incomplete" and "did not finish" in verdict.advice[0]


def test_time_runs_out():
    results = run_checks(True, 0.01)
    verdict = judge(results, "vmm")
    assert "--timeout" in results.problem and (verdict.result, verdict.backend) == ("incomplete", None)


@pytest.mark.parametrize(
    ("lie", "reason"),
    [
        ("faults.ignored('cuDevicePrimaryCtxReset_v2')", "still said to be active"),
        ("faults.answers('cuCtxGetId', 1, lambda arguments: 7)", "the old one's id"),
    ],
)
def test_a_reset_that_cannot_be_noticed_is_found(in_worker, monkeypatch, lie, reason):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    in_worker(f"import types\nfrom gpu import faults\n{lie}(faults.Liar(types.SimpleNamespace(setattr=setattr), None))")
    results = run_checks(True, 300, ["reset"])
    assert reason in results.outcomes[0].reason and "Do not reset" in " ".join(judge(results, "vmm").advice)
    assert list(CHECKS)[-1] == "reset"


def test_no_call_is_given_a_context_that_is_gone(in_worker):
    """Not even as the thread's current one. The simulator would forgive some of that for a context that is retained."""
    in_worker("""
import ctypes
bind, library, gone = driver.bind, ctypes.CDLL("libcuda.so.1"), set()

def current():
    context = ctypes.c_uint64()
    library.cuCtxGetCurrent(ctypes.byref(context))
    return context.value

def watchful_bind(name, *arguments):
    named = {getattr(each, "value", each) for each in arguments if isinstance(each, int | ctypes.c_uint64)}
    assert not gone & {current(), *named}, f"{name} was given a context that is gone"
    if name == "cuCtxDestroy_v2":
        result = bind(name, *arguments)()
        gone.update(named)
        return lambda: result
    if name == "cuDevicePrimaryCtxReset_v2":
        gone.add(primary)
    if name == "cuDevicePrimaryCtxRetain":
        gone.discard(primary)
    return bind(name, *arguments)

driver.call("cuInit", 0)
primary, driver.bind = driver.ask("cuDevicePrimaryCtxRetain", 0), watchful_bind
""")
    outcomes = run_checks(True, 300, ["other_context", "reset"]).outcomes
    assert [(outcome.status, outcome.reason) for outcome in outcomes] == [("passed", "")] * 2


def test_a_problem_with_the_installation_fails_the_command_although_the_checks_pass(monkeypatch):
    monkeypatch.setenv("CUPOOL_BACKEND", "nonsense")
    monkeypatch.setattr(
        supervise, "run_checks", lambda *_, **__: Results([Outcome("", "", Feature.VMM, Status.PASSED)])
    )
    result = doctor()
    assert result.exit_code == 1 and "Problem:" in result.stdout and "Verdict      passed" in result.stdout


def test_with_no_gpu_nothing_passes():
    code = "from cupool.cli import main; main()"
    result = run_python(code, {"CUDA_VISIBLE_DEVICES": ""}, args=["doctor", "--check"], check=False)
    assert result.returncode == 1 and "incomplete (nothing was checked)" in result.stdout
    assert "The checks could not start" in result.stdout and "passed" not in result.stdout


@pytest.mark.parametrize(
    ("vmm", "malloc", "usual", "backend"),
    [
        ("passed", "passed", "malloc", "malloc"),
        ("skipped", "passed", "malloc", "malloc"),
        ("passed", "failed", "malloc", "vmm"),
        ("skipped", "failed", "malloc", None),
        ("failed", "failed", "vmm", None),
        ("failed", "unfinished", "vmm", None),
        ("passed", "passed", None, "vmm"),
    ],
)
def test_the_backend_is_one_that_passed(vmm, malloc, usual, backend):
    outcomes = [Outcome("", "", Feature.VMM, Status(vmm)), Outcome("", "", Feature.MALLOC, Status(malloc))]
    assert judge(Results(outcomes), usual).backend == backend


def test_a_timeout_without_the_check_is_refused():
    result = CliRunner().invoke(main, ["doctor", "--timeout", "5"])
    assert result.exit_code == 2 and "--timeout needs --check" in result.output
