import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import cupool
from cupool._diagnosis.holders import deadline, roots

TESTS = str(Path(__file__).parents[1])


@pytest.fixture(autouse=True)
def _same_holders_on_any_machine(request, monkeypatch):
    """The search gets ten times its usual time, and the suite's other modules do not count as the user's program."""

    def is_elsewhere(file):
        return isinstance(file, str) and file.startswith(TESTS) and file != str(request.path)

    def namespaces(frames):
        return [each for each in every_namespace(frames) if not is_elsewhere(each.get("__file__"))]

    every_namespace = roots._namespaces
    monkeypatch.setattr(roots, "_namespaces", namespaces)
    monkeypatch.setattr(deadline, "time", SimpleNamespace(thread_time=lambda: time.thread_time() / 10))


@pytest.fixture
def pool(sim):
    """cupool, installed on a simulated device of 1 GiB."""
    sim.configure(capacity="1GiB", data=False, streams="eager")
    pool = cupool.install()
    yield pool
    cupool.uninstall()
