"""cupool is never much worse than CuPy's pool in the device it needs, the bytes it holds, or its driver time."""

import importlib
from pathlib import Path

import pytest

from cupool.cli._bench import _compare, _contenders
from cupool.cli._bench._programs import PROGRAMS

pytestmark = pytest.mark.usefixtures("sim")


@pytest.fixture
def search(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    return importlib.import_module("search")


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_bundled_program_is_within_its_bounds(search, name):
    assert _compare.run(PROGRAMS[name], _contenders.cupool(), costs="blocking")
    assert search.breaches(PROGRAMS[name], _compare.DEVICE, _contenders.cupool()) == []


def test_the_quick_search_finds_nothing(search):
    """`python bench/search.py` prints a reproducer."""
    assert search.search(range(search.QUICK), _contenders.cupool()) == []
