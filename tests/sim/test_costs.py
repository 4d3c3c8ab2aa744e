"""Calls that cost virtual time."""

import ctypes

import pytest

MiB = 2**20
PAGE = 2 * MiB


def microseconds(sim, action):
    before = sim.driver_seconds()
    action()
    return pytest.approx((sim.driver_seconds() - before) * 1e6, abs=0.01)


@pytest.mark.parametrize(
    ("costs", "create", "map_", "unmap", "release"),
    [
        (None, 0, 0, 0, 0),
        ("optimistic", 10, 21, 12, 25),
        ("typical", 70, 67.4, 38, 33.7),
        ("slow", 280, 92, 120, 60),
        ("blocking", 70, 67.4, 38, 33.7),
    ],
)
def test_a_handle_and_an_allocation_cost_what_the_profile_says(cu, sim, costs, create, map_, unmap, release):
    size = 10 * MiB
    base, blocks = cu.reserve(size), []
    sim.configure(costs=costs)
    assert microseconds(sim, lambda: cu.create(size)) == create
    assert microseconds(sim, lambda: cu.map(base, cu.handles[0], size)) == map_
    assert microseconds(sim, lambda: cu.ok("MemUnmap", base, size)) == unmap
    assert microseconds(sim, lambda: cu.release(cu.handles[0])) == release
    assert microseconds(sim, lambda: blocks.append(cu.alloc(size))) == create + map_
    assert microseconds(sim, lambda: cu.ok("MemFree_v2", blocks[0])) == unmap + release


@pytest.mark.parametrize(("costs", "expected"), [("optimistic", 4 * 12 * 1.5), ("slow", 4 * 60 * 1.5 + 2000)])
def test_a_batch_pays_for_each_handle_and_peer(cu, sim, costs, expected):
    base = cu.reserve(4 * PAGE)
    for page in range(4):
        cu.map(base + page * PAGE, cu.create())
    cu.ok("MemSetAccess", base, 4 * PAGE, cu.access(cu.device + 1), 1)
    sim.configure(costs=costs)
    assert microseconds(sim, lambda: cu.ok("MemUnmap", base, 4 * PAGE)) == expected


def test_pinning_a_gibibyte_takes_about_an_eighth_of_a_second(cu, sim):
    sim.configure(costs="typical")
    cu.get("MemHostAlloc", 2**30, 0)
    assert sim.driver_seconds() == pytest.approx(0.127, abs=0.001)


def test_the_clock_moves_by_costs_and_advances_and_survives_a_reset(cu, sim):
    clock = ctypes.CDLL("libcuda.so.1").cusim_clock
    clock.restype = ctypes.c_uint64
    sim.configure(costs="optimistic")
    start = clock()
    cu.create()
    sim.advance(1.5)
    assert sim.driver_seconds() == 10e-6
    sim.reset()
    assert (clock() - start, sim.driver_seconds()) == (1_500_010_000, 0)
    with pytest.raises(ValueError, match="0 or more"):
        sim.advance(-1)


def test_a_blocking_driver_drains_the_device_and_is_sometimes_not_ready(cu, sim):
    base, stream = cu.reserve(PAGE), cu.stream()
    cu.map(base, cu.create())
    sim.configure(costs="blocking")
    answers = []
    for _ in range(32):
        cu.fill(base, 1, stream)
        answers.append((cu.MemSetAccess(base, PAGE, cu.access(), 1), cu.StreamQuery(stream)))
    assert answers == ([(0, 0)] * 15 + [(600, 600)]) * 2
    cu.ok("MemUnmap", base, PAGE)
    assert (cu.StreamQuery(stream), sim.waits()) == (0, 31)


@pytest.mark.parametrize(
    "option", [{"costs": "fast"}, {"driver_version": 12.2}, {"not_peers": (0, 1)}, {"host_chunks": True}]
)
def test_a_bad_option_is_named(sim, option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must"):
        sim.configure(**option)
