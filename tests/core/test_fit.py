"""Programs whose live blocks fit must run, and hold little more. A test's id cites the report it was built from."""

import math
import random

import pytest
from blocks import MEMORY_CALLS, G, K, M, OutOfMemoryError, Read, allocate, calls, contents, cycle, write

import cupool


@pytest.fixture
def vmm(sim):
    def make(capacity="80GiB", **options):
        sim.configure(capacity=capacity)
        return cupool.MemoryPool(**options)

    return make


def test_httomo_667_small_blocks_do_not_strand_a_large_range(vmm):
    pool = vmm(8 * G)
    kept = [allocate(pool, G, value=1)]
    cycle(pool, 4 * G)
    kept += [allocate(pool, size, value=value) for value, size in enumerate((G, G, 4 * G), 2)]
    assert [contents(block) for block in kept] == [{1}, {2}, {3}, {4}]


def test_cupy_536_alternate_gaps_make_one_block(vmm):
    pool = vmm(4 * G)
    blocks = [allocate(pool, 512 * M) for _ in range(7)]
    blocks.clear()
    blocks = [allocate(pool, 256 * M, value=index) for index in range(14)]
    del blocks[1::2]
    assert contents(allocate(pool, 2 * G, value=99)) == {99}
    assert [contents(block) for block in blocks] == [{index} for index in range(0, 14, 2)]


def test_pytorch_35901_a_split_range_can_be_had_whole_again(vmm):
    pool = vmm(16 * G)
    cycle(pool, 11_600_000_000)
    kept = [allocate(pool, 16_500_000) for _ in range(30)]
    assert contents(allocate(pool, 11_600_000_000, value=2)) == {2} and contents(kept[-1]) == {1}


def test_cupy_4171_a_small_block_pins_one_page(sim, make_pool):
    pool = make_pool()
    cycle(pool, G)
    kept = allocate(pool, 512)
    pool.free_all_blocks()
    assert pool.total_bytes() == sim.held_bytes() == 2 * M
    del kept
    pool.free_all_blocks()
    assert pool.total_bytes() == sim.held_bytes() == sim.reserved_address_bytes() == 0


def test_cupy_8646_a_growing_array_does_not_hoard(sim, vmm):
    pool = vmm()
    block = None
    for size in range(1, 301):
        block = allocate(pool, size * M)
    assert block.mem.size == 300 * M and sim.peak_bytes() <= 920 * M


@pytest.mark.parametrize("together", [False, True])
def test_a_repeated_round_needs_no_driver_call(sim, make_pool, together):
    pool, draw = make_pool(), random.Random(3)
    sizes = [int(2 ** draw.uniform(9, 28)) for _ in range(40)]
    for _ in range(20):
        sim.reset()
        blocks = [pool.malloc(size) if together else pool.malloc(size).ptr for size in sizes]
        blocks.clear()
    asked_by_cupy = {"cuCtxGetCurrent", "cuCtxGetDevice"}
    assert set(sim.calls()) <= asked_by_cupy


def test_a_new_lane_waits_for_nothing_and_keeps_queued_work_right(sim, vmm):
    pool = vmm()
    blocks = [allocate(pool, 64 * M, value=index) for index in range(8)]
    reads = [Read(block) for block in blocks]
    del blocks[::2]
    large = allocate(pool, 256 * M, value=99)
    assert (sim.waits(), calls("cuMemUnmap")) == (0, 0)
    assert sim.peak_bytes() <= 512 * M * 1.03
    assert contents(large) == {99}
    assert [read.values() for read in reads] == [{index} for index in range(8)]


def test_with_endless_slack_lanes_are_made_only_when_memory_runs_out(sim, vmm):
    pool = vmm(800 * M, slack=math.inf)
    blocks = [allocate(pool, 64 * M) for _ in range(8)]
    del blocks[::2]
    blocks.append(allocate(pool, 192 * M))
    assert calls("cuMemMap") == calls("cuMemCreate")
    blocks.append(allocate(pool, 256 * M))
    assert sim.live_objects()["mappings"] > sim.live_objects()["handles"] and pool.used_bytes() == 704 * M


def scattered_round(pool, draw, survivors):
    """Leaves free pages all over the device, and then needs them as one block."""
    kept = draw.sample([pool.malloc(2 * M) for _ in range(2 * survivors)], survivors)
    return pool.malloc((2 * survivors + 10) * M), kept


def test_sizes_that_never_repeat_keep_mappings_and_addresses_bounded(sim, vmm):
    sim.configure(data=False)
    pool, draw, mappings, addresses = vmm(256 * M), random.Random(1), [], []
    for _ in range(1500):
        scattered_round(pool, draw, 60)
        mappings.append(sim.live_objects()["mappings"])
        addresses.append(sim.reserved_address_bytes())
    assert calls("cuMemMap") > 2 * max(mappings) and max(mappings) < 33_000 and max(addresses) < 2**39
    pool.free_all_blocks()
    assert sim.live_objects()["mappings"] == sim.reserved_address_bytes() == 0


def test_lanes_give_way_when_the_driver_allows_no_more_mappings(sim, vmm):
    sim.configure(max_mappings=400)
    pool, draw = vmm(256 * M), random.Random(1)
    for value in range(20):
        block, kept = scattered_round(pool, draw, 60)
        assert contents(write(block, value)) == {value}
        del block, kept
    assert calls("cuMemMap") > 1000


def test_a_small_address_range_is_used_again(sim, vmm):
    sim.configure(max_reservation=256 * M)
    pool = vmm(G)
    kept = [allocate(pool, 200 * M, value=index) for index in range(4)]
    assert pool.backend == "vmm" and [contents(block) for block in kept] == [{0}, {1}, {2}, {3}]


def test_a_block_larger_than_any_reservation_still_fits(sim, vmm):
    sim.configure(max_reservation=256 * M)
    pool = vmm(G)
    kept = allocate(pool, 8 * M)
    assert contents(allocate(pool, 600 * M, value=2)) == {2} and contents(kept) == {1}


def test_when_memory_is_short_small_and_large_blocks_share_chunks(make_pool):
    pool = make_pool(4 * M)
    large = allocate(pool, 3 * M)
    small = [allocate(pool, 512 * K) for _ in range(2)]
    assert pool.used_bytes() == large.mem.size + sum(block.mem.size for block in small) == 4 * M


@pytest.mark.parametrize("limit", [None, 700 * M + 512])
def test_available_bytes_is_the_largest_block_that_can_be_had(make_pool, limit):
    pool = make_pool(G, limit=limit)
    cycle(pool, 400 * M)
    blocks = [allocate(pool, size * M) for size in (100, 64, 100, 37)]
    del blocks[::2]
    available = pool.stats().available_bytes
    assert cycle(pool, available)
    with pytest.raises(OutOfMemoryError):
        pool.malloc(available + 20 * M)


def test_a_failed_request_does_not_keep_the_device_full(sim, make_pool):
    other = cupool.MemoryPool("malloc")
    pool = make_pool(G)
    ballast = other.malloc(600 * M)
    with pytest.raises(OutOfMemoryError):
        pool.malloc(600 * M)
    assert sim.held_bytes() == ballast.mem.size


def test_another_pools_cache_is_returned_before_failing(make_pool):
    first, second = make_pool(G), make_pool(G)
    cycle(first, 800 * M)
    assert cycle(second, 800 * M) and first.total_bytes() == 0


def test_cupys_own_cache_is_returned_before_failing(cupy, make_pool):
    pool = make_pool(G)
    cupy.empty(800 * M, "uint8")
    assert cycle(pool, 800 * M) and cupy.get_default_memory_pool().total_bytes() == 0


def test_garbage_is_collected_before_failing(make_pool):
    pool = make_pool(G)
    garbage = [allocate(pool, 800 * M)]
    garbage.append(garbage)
    del garbage
    assert cycle(pool, 800 * M)


def test_a_hit_makes_no_memory_call(sim, make_pool):
    pool = make_pool()
    cycle(pool, 64 * M)
    sim.reset()
    blocks = [pool.malloc(size * M) for size in (12, 30, 9)]
    assert len(blocks) == pool.stats().hits and calls(*MEMORY_CALLS) == 0
