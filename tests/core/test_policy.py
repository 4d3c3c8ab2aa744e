"""What survivors pin, and what moves may cost."""

import math
import random

import pytest
from blocks import G, M, calls

import cupool


@pytest.fixture(autouse=True)
def _count_only(sim):
    sim.configure(data=False, devices=1)


@pytest.mark.parametrize(("large", "small"), [(16 * M, 1_865_956), (5 * M, 1_200_000), (100 * M, 9 * M + 512)])
@pytest.mark.parametrize("earlier", ["nothing", "the large blocks", "one huge block"])
def test_survivors_pin_little_more_than_their_own_pages(large, small, earlier):
    pool, count = cupool.MemoryPool(), 300
    if earlier == "one huge block":
        pool.malloc(count * (large + small))
    elif earlier == "the large blocks":
        assert [pool.malloc(large) for _ in range(count)]
    kept = []
    images = []
    for _ in range(count):
        images.append(pool.malloc(large))
        kept.append(pool.malloc(small))
    images.clear()
    pool.free_all_blocks()
    own_pages = count * -(-small // (2 * M)) * 2 * M
    assert pool.total_bytes() <= own_pages + count * (large + small) // 25


def churn(sim, pool, steps=600, seconds=0.001):
    """Sizes that never repeat, so that only moves keep the pool small."""
    draw, blocks = random.Random(0), [None] * 12
    for _ in range(steps):
        index = draw.randrange(len(blocks))
        blocks[index] = None
        blocks[index] = pool.malloc(draw.randrange(20 * M, 400 * M))
        sim.advance(seconds)
    return calls("cuMemMap") - calls("cuMemCreate")


@pytest.mark.parametrize("costs", ["typical", "slow", "blocking"])
def test_moves_stop_when_their_budget_is_spent(sim, costs):
    seconds, held = {}, {}
    sim.configure(costs=costs)
    for budget in (0, 0.02, math.inf):
        sim.reset()
        pool = cupool.MemoryPool(move_budget=budget)
        moves = churn(sim, pool, steps=3000)
        seconds[budget], held[budget] = pool.stats().driver_seconds, pool.stats().peak_held_bytes
        assert seconds[budget] == pytest.approx(sim.driver_seconds(), rel=0.01) and bool(moves) == bool(budget)
        del pool
    assert seconds[0.02] <= seconds[0] + 0.2 + 0.02 * (3 + seconds[0.02]) < seconds[math.inf]
    assert held[math.inf] < held[0]


def test_a_job_whose_kernels_take_long_can_afford_every_move(sim):
    sim.configure(costs="typical")
    moves = []
    for budget in (0.02, math.inf):
        sim.reset()
        moves.append(churn(sim, cupool.MemoryPool(move_budget=budget), seconds=1))
    assert moves[0] == moves[1] > 0


@pytest.mark.parametrize("bound", ["limit", "device"])
def test_with_no_budget_the_pool_still_moves_rather_than_pass_its_limit_or_crowd_the_device(sim, bound):
    sim.configure(costs="typical", capacity=10 * G if bound == "device" else 80 * G)
    pool = cupool.MemoryPool(move_budget=0, limit=9 * G if bound == "limit" else None)
    blocks = [pool.malloc(G) for _ in range(8)]
    del blocks[::2]
    blocks += [pool.malloc(3 * G // 2) for _ in range(3)]
    assert sim.peak_bytes() <= 9 * G


def test_a_program_that_trims_in_every_step_soon_gets_one_chunk_a_block(sim):
    sim.configure(costs="typical")
    pool = cupool.MemoryPool()
    for _ in range(30):
        before = calls("cuMemCreate")
        pool.malloc(G)
        pool.free_all_blocks()
    assert calls("cuMemCreate") - before == 1


def test_small_blocks_use_a_large_idle_range_when_no_move_can_be_afforded(sim):
    pool = cupool.MemoryPool(move_budget=0)
    pool.malloc(G)
    tiles = [pool.malloc(M) for _ in range(1000)]
    assert pool.total_bytes() <= 1.08 * G and tiles


def test_small_blocks_stay_out_of_the_gaps_between_large_ones():
    pool = cupool.MemoryPool(move_budget=0)
    pairs = [(pool.malloc(1_951_962), pool.malloc(50_000)) for _ in range(600)]
    kept = [small for _, small in pairs]
    pairs.clear()
    pool.free_all_blocks()
    assert pool.total_bytes() <= 1.2 * len(kept) * 50_000


def test_tiles_of_just_over_half_a_page_take_one_page_each_and_pin_no_other():
    pool = cupool.MemoryPool()
    tiles = [pool.malloc(1_100_000) for _ in range(1000)]
    assert pool.total_bytes() <= len(tiles) * 2 * M
    tiles = tiles[::3]
    pool.free_all_blocks()
    assert pool.total_bytes() <= 1.03 * len(tiles) * 2 * M


def test_the_results_of_a_program_that_trims_in_every_step_do_not_pin_its_temporaries(sim):
    sim.configure(costs="typical")
    pool, results = cupool.MemoryPool(), []
    for _ in range(25):
        pool.malloc(12 * G)
        results.append(pool.malloc(200 * M))
        pool.free_all_blocks()
    assert pool.total_bytes() <= 1.1 * len(results) * 200 * M
