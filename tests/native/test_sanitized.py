"""The core without Python, under AddressSanitizer, UndefinedBehaviorSanitizer and ThreadSanitizer."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from cupool._native import lib

BACKENDS = {"vmm": lib.CP_AUTO, "malloc": lib.CP_MALLOC, "managed": lib.CP_MANAGED, "pinned": lib.CP_PINNED}
STEPS = 10 * int(os.environ.get("CUPOOL_TEST_EXAMPLES", "30"))
NO_CAP = 2**64 - 1


def test_the_heap_agrees_with_a_naive_best_fit(asan):
    assert asan.run("heap_model") == ""


def test_each_of_the_validators_detectors_fires(asan, csrc):
    source = (csrc / "validate/validate.c").read_text()
    detectors = set(re.findall(r'(?:return|:) "([^"]+)";', source))
    assert set(asan.run("validator", leaks=True).splitlines()) == detectors


@pytest.mark.parametrize("sanitizer", ["asan", "tsan"])
@pytest.mark.parametrize(
    ("backend", "cache_limit"), [("vmm", NO_CAP), ("vmm", 2**24), ("malloc", NO_CAP), ("pinned", 2**24)]
)
def test_32_threads_share_a_pool(request, sanitizer, backend, cache_limit):
    assert "handed over" in request.getfixturevalue(sanitizer).run("threads", BACKENDS[backend], cache_limit, STEPS)


def test_every_driver_call_and_host_allocation_can_fail(asan, csrc):
    asan.link("faults", None)
    with ThreadPoolExecutor(2) as workers:
        outputs = workers.map(lambda backend: asan.run("faults", backend), [*BACKENDS.values(), "relocation"])
    failed = {line for output in outputs for line in output.splitlines()}
    table = {
        f"cu{name}" for name in re.findall(r"^ +X\((\w+),", (csrc / "platform/driver.h").read_text(), re.MULTILINE)
    }
    # Two are made only once another call has failed, so they fail in the runs where all calls do. The third is for
    # a thread with no context.
    assert table - failed == {"cuGetErrorName", "cuUserObjectRelease", "cuCtxSetCurrent"}
