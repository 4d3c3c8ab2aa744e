"""cupool is never much worse than CuPy's pool in the device it needs, the bytes it holds, or its driver time."""

import importlib
from pathlib import Path

import pytest
from blocks import G, M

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


def breaches_of(search, *phases):
    """Each phase is the name of one in bench/phases.py, and its arguments."""

    def program(job):
        for name, *arguments in phases:
            getattr(search.phases, name)(job, *arguments)

    return search.breaches(program, 24 * G, _contenders.cupool())


@pytest.mark.parametrize(("tile", "every"), [(720_000, 4), (1_500_000, 2)])
def test_survivors_in_a_row_of_tiles_pin_one_page_each(search, tile, every):
    assert breaches_of(search, ("load", tile, 0, 2000, every), ("one_array", 2 * G, False)) == []


def test_a_row_of_tiles_leaves_no_gaps_in_memory_that_large_arrays_had(search):
    assert breaches_of(search, ("thumbnails", 20 * M, 0, 14, 196), ("cache", 700_000, 0, 400, 1, False)) == []


@pytest.mark.parametrize(("size", "spread"), [(335_007_609, 50), (512 * M, 10)])
def test_a_loop_that_trims_now_and_then_gets_no_large_chunks_on_a_small_device(search, size, spread):
    assert breaches_of(search, ("loop", size, spread, 3, 75, 0, 10)) == []
