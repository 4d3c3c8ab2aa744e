"""The core without Python, under AddressSanitizer, UndefinedBehaviorSanitizer and ThreadSanitizer.

CUPOOL_TEST_EXAMPLES makes the long setting: more steps, and every kind of fault at every call.
"""

import functools
import os
import re
from pathlib import Path

import pytest

from cupool._native import lib

BACKENDS = {"vmm": lib.CP_AUTO, "malloc": lib.CP_MALLOC, "managed": lib.CP_MANAGED, "pinned": lib.CP_PINNED}
EXAMPLES = int(os.environ.get("CUPOOL_TEST_EXAMPLES", "15"))
STRIDE = 1 if "CUPOOL_TEST_EXAMPLES" in os.environ else 11
NO_CAP = 2**64 - 1
MOVES = ("compaction", "offloading", "offloading_when_full")
SCENARIOS = [
    *(("streams", backend) for backend in BACKENDS),
    *(("graphs", backend) for backend in ("vmm", "malloc", "pinned")),
    *((scenario, "vmm") for scenario in ("idle_memory", "lanes", "overflow", *MOVES)),
]


def cases_in(program):
    return re.findall(r"CASE\((\w+)\)", Path(__file__).with_name(f"{program}.c").read_text())


def test_the_heap_agrees_with_a_naive_best_fit(asan):
    assert asan.run("heap_model") == ""


def test_each_of_the_validators_detectors_fires(asan, csrc):
    source = (csrc / "validate/validate.c").read_text()
    detectors = set(re.findall(r'(?:return|:)\s+"([^"]+)";', source))
    assert set(asan.run("validator", leaks=True).splitlines()) == detectors


@pytest.mark.parametrize("case", cases_in("corners"))
def test_corner(asan, case):
    assert asan.run("corners", case, 100 * EXAMPLES) == ""


@pytest.mark.parametrize("backend", ["vmm", "malloc", "pinned"])
@pytest.mark.parametrize("case", cases_in("frees"))
def test_a_free_is_safe(tsan, case, backend):
    assert tsan.run("frees", case, BACKENDS[backend], 10 * EXAMPLES) == ""


@pytest.mark.parametrize("sanitizer", ["asan", "tsan"])
@pytest.mark.parametrize(
    ("backend", "cache_limit"), [("vmm", NO_CAP), ("vmm", 2**24), ("malloc", NO_CAP), ("pinned", 2**24)]
)
def test_32_threads_share_a_pool(request, sanitizer, backend, cache_limit):
    output = request.getfixturevalue(sanitizer).run("threads", BACKENDS[backend], cache_limit, 8 * EXAMPLES)
    assert "handed over" in output


@pytest.fixture(scope="module")
def failed_in(asan):
    """The calls that a scenario has survived the failure of."""
    return functools.cache(lambda name, backend: set(asan.run("faults", name, BACKENDS[backend], STRIDE).splitlines()))


@pytest.mark.parametrize(("scenario", "backend"), SCENARIOS)
def test_each_driver_call_and_host_allocation_can_fail(failed_in, scenario, backend):
    assert "host allocation" in failed_in(scenario, backend)


@pytest.mark.parametrize("scenario", MOVES)
def test_a_move_that_cannot_map_memory_back_is_repaired(failed_in, scenario):
    assert failed_in(scenario, "vmm") >= {"cuMemMap", "cuMemSetAccess", "cuMemUnmap", "cuMemRelease", "repaired"}


def test_the_scenarios_reach_every_driver_call(failed_in, csrc):
    assert {scenario for scenario, _ in SCENARIOS} == set(cases_in("faults"))
    names = re.findall(r"^ +X\((\w+),", (csrc / "platform/driver.h").read_text(), re.MULTILINE)
    missed = {f"cu{name}" for name in names}.difference(*(failed_in(*each) for each in SCENARIOS))
    # Two are made only once another call has failed, so they fail in the runs where all calls do. The third needs a
    # thread on another device, which tests/proof/test_faults.py has.
    assert missed == {"cuUserObjectRelease", "cuCtxSetCurrent", "cuPointerGetAttribute"}
