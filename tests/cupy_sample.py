"""Runs a random sample of CuPy's own numerical tests on the simulator, once on cupool and once on CuPy's pool.

    python tests/cupy_sample.py CUPY_CHECKOUT [--count 300] [--seed 0]

The checkout must be of the installed version of CuPy. Each test function of each class is equally likely, and one
that has parameters runs with one random set of them. The exit status is 1 if any outcome differs between the pools.
"""

import argparse
import inspect
import json
import random
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

import cupool.sim

FOLDERS = ["cupy_tests", "cupyx_tests/scipy_tests", "cupyx_tests/signal_tests"]
# Sparse matrices and linalg need cuSPARSE and cuSOLVER. The other two test CUDA's bindings and CuPy's test helpers.
LEFT_OUT = {"sparse_tests", "linalg_tests", "cuda_tests", "testing_tests"}
POOLS = ["cupool", "cupy"]


class Plugin:
    """With no sample, lists the test functions. With one, runs it. Either way `found` has the answer."""

    def __init__(self, sample: list[str] | None, seed: int) -> None:
        self.sample, self.seed = sample, seed
        self.found: dict[str, list[str]] = {}

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        return True if collection_path.name in LEFT_OUT else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: Any, name: str, obj: object) -> list[Any] | None:
        """Functions are dropped before their parameters multiply them."""
        if inspect.isclass(obj) or not collector.istestfunction(obj, name):
            return None
        return None if self.wants(f"{collector.nodeid}::{name}") else []

    def wants(self, function: str) -> bool:
        if self.sample is None:
            self.found[function] = []
        return function in (self.sample or ())

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        cases: dict[str, list[pytest.Item]] = {}
        for item in items:
            function = item.nodeid.partition("[")[0]
            if self.wants(function):
                cases.setdefault(function, []).append(item)
        items[:] = [random.Random(f"{self.seed}{function}").choice(choices) for function, choices in cases.items()]
        for item in items:
            if item.get_closest_marker("slow"):
                item.add_marker(pytest.mark.skip(reason="marked as slow"))

    @pytest.fixture(autouse=True)
    def no_violations(self) -> Iterator[None]:
        yield
        cupool.sim.drain()
        assert cupool.sim.violations() == []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.nodeid not in self.found or self.found[report.nodeid][0] == "passed":
            cause = getattr(getattr(report.longrepr, "reprcrash", None), "message", "")
            self.found[report.nodeid] = [report.outcome, cause]


def run_pytest(checkout: Path, pool: str, sample: list[str] | None, seed: int) -> dict[str, list[str]]:
    cupool.sim.enable(devices=2, kernels=True)
    if pool == "cupool":
        cupool.install()
    random.seed(seed)  # CuPy draws the combinations of dtypes that it tests
    plugin, tests = Plugin(sample, seed), checkout / "tests"
    paths = FOLDERS if sample is None else sorted({function.partition("::")[0] for function in sample})
    options = ["-q", "--tb=line", "-p", "no:cacheprovider", "--continue-on-collection-errors", f"--rootdir={tests}"]
    pytest.main([*options, *(str(tests / path) for path in paths)], plugins=[plugin])
    return plugin.found


def in_new_process(*arguments: object) -> dict[str, list[str]]:
    with tempfile.NamedTemporaryFile("r") as answer:
        request = json.dumps([answer.name, *arguments])
        subprocess.run([sys.executable, __file__, *sys.argv[1:], "--child", request], check=True, stdout=sys.stderr)
        return json.load(answer)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if not (given.checkout / "tests/cupy_tests").is_dir():
        parser.error(f"{given.checkout} is not a checkout of CuPy: it has no tests/cupy_tests")
    if given.child:
        answer, pool, sample = given.child
        Path(answer).write_text(json.dumps(run_pytest(given.checkout.resolve(), pool, sample, given.seed)))
        return 0

    functions = sorted(in_new_process("cupy", None))
    sample = random.Random(given.seed).sample(functions, min(given.count, len(functions)))
    ours, theirs = (in_new_process(pool, sample) for pool in POOLS)
    for test, (outcome, cause) in ours.items():
        if outcome == "failed":
            print(f"failed: {test}\n    {' '.join(cause.split())[-300:]}")
    differing = [test for test in ours | theirs if ours.get(test, [None])[0] != theirs.get(test, [None])[0]]
    for test in differing:
        print(f"differs: {test}")
    print(f"{len(sample)} of {len(functions)} test functions, with seed {given.seed}")
    for pool, outcomes in zip(POOLS, (ours, theirs), strict=True):
        print(f"{pool}: {dict(Counter(outcome for outcome, _ in outcomes.values()))}")
    return 1 if differing else 0


if __name__ == "__main__":
    sys.exit(main())
