"""cupool is never much worse than CuPy's pool in the device it needs, the bytes it holds, or its driver time."""

import pytest
from blocks import G, M

from bench.search import command, judge, phases
import cupool
from cupool.cli._bench import _compare, _contenders, _machine, _run
from cupool.cli._bench._programs import PROGRAMS


@pytest.fixture(autouse=True)
def quick_collections(sim):
    with _run.quick_collections():
        yield


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_bundled_program_is_within_its_bounds(name):
    assert _compare.run(PROGRAMS[name], _contenders.cupool(), costs="blocking")
    assert judge.breaches(PROGRAMS[name], _machine.ROOMY, _contenders.cupool()) == []


def test_the_quick_search_finds_nothing():
    """`python -m bench search` prints a reproducer."""
    assert command.search(range(command.QUICK), _contenders.cupool()) == []


def breaches_of(*steps, **options):
    """Each step is the name of a phase in bench/search/phases.py, and its arguments."""

    def program(job):
        for name, *arguments in steps:
            getattr(phases, name)(job, *arguments)

    return judge.breaches(program, 24 * G, _contenders.cupool(**options))


@pytest.mark.parametrize(("tile", "every"), [(720_000, 4), (1_500_000, 2)])
def test_survivors_in_a_row_of_packed_tiles_pin_only_the_pages_under_them(sim, tile, every):
    sim.configure(data=False)
    pool = cupool.MemoryPool()
    kept = [pool.malloc(tile) for _ in range(2000)][::every]
    pool.free_all_blocks()
    pages = {address // (2 * M) for block in kept for address in (block.ptr, block.ptr + tile - 1)}
    assert pool.total_bytes() == len(pages) * 2 * M


def test_a_row_of_tiles_leaves_no_gaps_in_memory_that_large_arrays_had():
    assert breaches_of(("thumbnails", 20 * M, 0, 14, 196), ("cache", 700_000, 0, 400, 1, False)) == []


@pytest.mark.parametrize(("size", "spread"), [(335_007_609, 50), (512 * M, 10)])
def test_a_loop_that_trims_now_and_then_gets_no_large_chunks_on_a_small_device(size, spread):
    assert breaches_of(("loop", size, spread, 3, 75, 0, 10)) == []
