"""What cupool assumes of the driver: the checks of `cupool doctor --check`, with one test for each."""

import pytest

import cupool
from cupool import sim
from cupool.cli._doctor.checks.catalogue import CHECKS
from cupool.cli._doctor.supervise import run_checks

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def outcomes():
    results = run_checks(sim.enabled(), seconds=600 if sim.enabled() else 80)
    assert results.outcomes, results.problem
    return {outcome.name: outcome for outcome in results.outcomes}


@pytest.mark.parametrize("name", CHECKS)
def test_assumption(outcomes, name):
    outcome = outcomes[name]
    if outcome.status == "skipped":
        pytest.skip(outcome.reason)
    assert outcome.status == "passed", f"{outcome.claim}: {outcome.reason}"


def test_auto_chooses_vmm_for_a_lone_device_that_has_it(vmm, cupy):
    if cupy.cuda.runtime.getDeviceCount() > 1 and not sim.enabled():
        pytest.skip("there are several devices")
    pool = cupool.MemoryPool()
    pool.malloc(2**23)
    assert pool.backend == "vmm"
