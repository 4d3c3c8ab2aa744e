"""What survivors pin, and what lanes may cost."""

import math
import random

import pytest
from blocks import MEMORY_CALLS, G, M, calls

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
    most_pages = -(-small // (2 * M)) + 1  # packed end to end, a block can reach into one more
    assert pool.total_bytes() <= count * (most_pages - 0.5) * 2 * M


def churn(pool, steps):
    """Sizes that never repeat, so that only new lanes keep the pool small. Gives each block's address."""
    draw, blocks, addresses = random.Random(0), [None] * 12, []
    for _ in range(steps):
        index = draw.randrange(len(blocks))
        blocks[index] = None
        blocks[index] = pool.malloc(draw.randrange(20 * M, 2 * G))
        addresses.append(blocks[index].ptr)
    return addresses


def aliases():
    return calls("cuMemMap") - calls("cuMemCreate")


def test_lanes_stop_when_their_budget_is_spent(sim):
    seconds, held, steps = {}, {}, 3000
    sim.configure(costs="typical")
    for budget in (0, 0.005, math.inf):
        sim.reset()
        pool = cupool.MemoryPool(slack=0, move_budget=budget)
        churn(pool, steps)
        seconds[budget], held[budget] = pool.stats().driver_seconds, pool.stats().peak_held_bytes
        assert seconds[budget] == pytest.approx(sim.driver_seconds(), rel=0.01) and bool(aliases()) == bool(budget)
        del pool
    head_start, least_gpu_seconds = 13, steps * G / 1.5e12
    assert seconds[0.005] <= seconds[0] + 0.005 * (head_start + least_gpu_seconds) < seconds[math.inf]
    assert held[math.inf] < held[0]


def test_the_budget_also_covers_a_trim_after_sizes_that_never_repeat(sim):
    sim.configure(costs="typical")
    pool, draw, blocks, steps = cupool.MemoryPool(), random.Random(0), [None] * 16, 2000
    for _ in range(steps):
        blocks[draw.randrange(len(blocks))] = pool.malloc(draw.randrange(75 * M, 150 * M))
    blocks.clear()
    pool.free_all_blocks()
    assert aliases() > 1000 and sim.driver_seconds() <= 0.3 + 0.02 * steps * 150 * M / 1.5e12


@pytest.mark.parametrize("capacity", [80 * G, 20 * G])
def test_a_program_gets_the_same_places_and_bytes_whatever_calls_cost(sim, capacity):
    outcomes = []
    for costs in (None, "optimistic", "typical", "slow", "blocking"):
        sim.configure(costs=costs, capacity=capacity)
        sim.reset()
        pool = cupool.MemoryPool()
        addresses = churn(pool, 300)
        # The simulator never gives the same addresses twice, so each is named by its first use.
        first_uses = {}
        places = [(first_uses.setdefault(address, step), address % (2 * M)) for step, address in enumerate(addresses)]
        outcomes.append((places, sim.peak_bytes(), aliases()))
        del pool
    assert all(outcome == outcomes[0] for outcome in outcomes) and outcomes[0][2]


@pytest.mark.parametrize("capacity", [80 * G, 19 * G])
def test_a_loop_stops_calling_the_driver(sim, capacity):
    sim.configure(capacity=capacity)
    pool, made = cupool.MemoryPool(), []
    for _ in range(8):
        before = calls(*MEMORY_CALLS)
        churn(pool, 100)
        made.append(calls(*MEMORY_CALLS) - before)
    assert aliases() and made[-1] == 0 and sim.peak_bytes() <= 1.1 * pool.stats().peak_live_bytes


@pytest.mark.parametrize("seed", range(12))
def test_a_pass_that_makes_no_chunk_is_repeated_exactly(seed):
    """A few sizes come back many times in each pass, as in a solver, so each size has many runs to choose from."""
    pool = cupool.MemoryPool(move_budget=math.inf)

    def one_pass():
        draw, blocks, addresses = random.Random(seed), [None] * 12, []
        sizes = [draw.randrange(50 * M, 700 * M) for _ in range(4)]
        for _ in range(400):
            index = draw.randrange(len(blocks))
            blocks[index] = None
            blocks[index] = pool.malloc(draw.choice(sizes))
            addresses.append(blocks[index].ptr)
        return addresses

    chunks = None
    while chunks != calls("cuMemCreate"):
        chunks, addresses = calls("cuMemCreate"), one_pass()
    before = calls(*MEMORY_CALLS)
    assert one_pass() == addresses and calls(*MEMORY_CALLS) == before and aliases()


@pytest.mark.parametrize("bound", ["limit", "device"])
def test_with_no_budget_the_pool_still_makes_lanes_rather_than_pass_its_limit_or_crowd_the_device(sim, bound):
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


def test_small_blocks_use_a_large_idle_range_when_no_lane_can_be_afforded(sim):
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


@pytest.mark.parametrize("size", [1_100_000, 734_004])
def test_tiles_are_packed_end_to_end(size):
    pool = cupool.MemoryPool()
    tiles = [pool.malloc(size) for _ in range(1000)]
    assert pool.total_bytes() <= 1.1 * len(tiles) * size


def test_the_results_of_a_program_that_trims_in_every_step_do_not_pin_its_temporaries(sim):
    sim.configure(costs="typical")
    pool, results = cupool.MemoryPool(), []
    for _ in range(25):
        pool.malloc(12 * G)
        results.append(pool.malloc(200 * M))
        pool.free_all_blocks()
    assert pool.total_bytes() <= 2 * len(results) * 200 * M
