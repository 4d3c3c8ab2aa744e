"""The planners, against slow and obvious versions of the same questions."""

import _thread
import itertools
import random
import signal
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cupool.plan import BadBufferError, Buffer, Timeline, plan_blobs, plan_offsets
from cupool.plan._buffers import MAX_BUFFERS


def meet(a, b):
    return max(a.lower, b.lower) < min(a.upper, b.upper) and a.size and b.size


def assert_valid(plan):
    places = list(plan.values())
    for place in places:
        blob = plan.blobs[place.blob]
        assert place.offset >= 0 and place.offset % place.alignment == 0 and blob.alignment % place.alignment == 0
        assert place.offset + place.size <= blob.size
    for a, b in itertools.combinations(places, 2):
        if meet(a, b) and a.blob == b.blob:
            assert a.offset + a.size <= b.offset or b.offset + b.size <= a.offset
    assert plan.size >= plan.lower_bound
    plan.check()


def live_sizes(buffers):
    return [sorted((b.size for b in buffers if b.lower <= a.lower < b.upper), reverse=True) for a in buffers]


def greedy_blobs(buffers):
    blobs = []
    for buffer in sorted(buffers, key=lambda b: -b.size):
        idle = [blob for blob in blobs if not any(meet(buffer, member) for member in blob)]
        if idle:
            min(idle, key=lambda blob: blob[0].size).append(buffer)
        else:
            blobs.append([buffer])
    return sum(blob[0].size for blob in blobs)


def fits(buffers, height, placed=()):
    if len(placed) == len(buffers):
        return True
    new = buffers[len(placed)]
    taken = [(at, at + old.size) for old, at in zip(buffers, placed, strict=False) if meet(old, new)]
    free = (at for at in range(height - new.size + 1) if all(at + new.size <= a or b <= at for a, b in taken))
    return any(fits(buffers, height, (*placed, at)) for at in free)


def scattered(seed, count, span, life, size):
    rng = random.Random(seed)
    starts = [rng.randrange(span) for _ in range(count)]
    return [Buffer(i, start, start + rng.randint(1, life), rng.randint(1, size)) for i, start in enumerate(starts)]


def tiled(seed, width, height):
    """Rectangles that fill the whole arena, so that `height` is both the bound and possible."""
    rng, floor, rows = random.Random(seed), [0] * width, []
    while (level := min(floor)) < height:
        first = end = floor.index(level)
        for _ in range(rng.randint(1, width // 2)):
            end += end < width and floor[end] == level
        size = min(rng.randint(1, height // 4), height - level)
        floor[first:end] = [level + size] * (end - first)
        rows.append((first, end, size))
    rng.shuffle(rows)
    return [Buffer(i, *row) for i, row in enumerate(rows)]


ROWS = st.tuples(st.integers(-5, 15), st.integers(0, 8), st.integers(0, 200), st.sampled_from([1, 1, 1, 3, 8, 64]))


@settings(max_examples=120, deadline=None)
@given(st.lists(ROWS, max_size=25), st.sampled_from([None, 16]), st.booleans())
def test_every_plan_is_valid(rows, alignment, own_alignments):
    buffers = [
        Buffer(i, a, a + life, size, own if own_alignments else 1) for i, (a, life, size, own) in enumerate(rows)
    ]
    for planner in (plan_offsets, plan_blobs):
        plan = planner(buffers, alignment=alignment, time_limit=0.003)
        assert_valid(plan)
        assert all(place.offset % (alignment or 1) == 0 for place in plan.values())


@pytest.mark.parametrize("seed", range(8))
def test_bounds_are_the_live_peak_and_the_positional_maxima(seed):
    buffers = scattered(seed, 120, 150, 30, 1000)
    live = live_sizes(buffers)
    assert plan_offsets(buffers, time_limit=0).lower_bound == max(map(sum, live))
    assert plan_blobs(buffers, time_limit=0).lower_bound == sum(map(max, itertools.zip_longest(*live, fillvalue=0)))


def test_small_problems_that_are_full_at_every_step_are_solved_exactly():
    above_bound = 0
    for seed in range(400):
        rng, load, buffers = random.Random(seed), [0] * 12, []
        for now in range(8):
            while load[now] < 5:
                buffers.append(
                    new := Buffer(len(buffers), now, now + rng.randint(1, 4), rng.randint(1, min(3, 5 - load[now])))
                )
                load[now : new.upper] = [total + new.size for total in load[now : new.upper]]
        plan = plan_offsets(buffers, time_limit=60)
        assert plan.size == 5 or not fits(buffers, plan.size - 1)
        above_bound += plan.size > 5
    assert above_bound


def test_a_bound_that_cannot_be_reached_is_proved_so_and_ends_the_search():
    rows = [(0, 2, 3), (0, 3, 2), (2, 5, 2), (2, 6, 1), (3, 5, 1), (3, 6, 1), (5, 8, 3), (6, 7, 2)]
    buffers = [Buffer(i, *row) for i, row in enumerate(rows)]
    plan = plan_offsets(buffers, time_limit=float("inf"))
    assert (plan.lower_bound, plan.size) == (5, 6)
    assert not fits(buffers, 5)


@pytest.mark.parametrize("seed", range(12))
def test_a_perfect_packing_is_found(seed):
    plan = plan_offsets(tiled(seed, 12, 64), time_limit=60)
    assert plan.size == plan.lower_bound == 64
    assert_valid(plan)


def test_a_hard_knot_in_a_large_problem_is_undone():
    knot = [Buffer(f"k{b.name}", b.lower + 3000, b.upper + 3000, b.size * 1000) for b in tiled(3, 12, 64)]
    chain = [Buffer(i, i, i + 2, 500) for i in range(6000)]
    assert plan_offsets(knot + chain, time_limit=60).size == 65_000


@pytest.mark.parametrize("seed", range(4))
def test_blobs_are_no_larger_than_greedy_by_size(seed):
    buffers = scattered(seed, 200, 200, 40, 1000)
    target = greedy_blobs(buffers)
    plan = plan_blobs(buffers, time_limit=60, progress=lambda size, bound: size < target)
    assert plan.size < target
    assert [blob.size for blob in plan.blobs] == sorted((blob.size for blob in plan.blobs), reverse=True)
    assert_valid(plan)


def test_the_same_input_gives_the_same_plan():
    assert plan_offsets(tiled(1, 12, 64), time_limit=60) == plan_offsets(tiled(1, 12, 64), time_limit=50)


@pytest.mark.parametrize("planner", [plan_offsets, plan_blobs])
def test_no_time_still_gives_a_plan_that_shares_memory(planner):
    random = np.random.default_rng(0)
    lower, size = random.integers(0, 10**5, 10**5), random.integers(1, 1000, 10**5)
    plan = planner(zip(range(10**5), lower, lower + 50, size, strict=True), time_limit=0)
    plan.check()
    assert plan.size < 2 * plan.lower_bound


@pytest.mark.parametrize("planner", [plan_offsets, plan_blobs])
def test_progress_is_reported_and_can_stop_an_endless_search(planner):
    seen = []

    def progress(size, bound):
        seen.append((size, bound))
        return len(seen) == 2

    plan = planner(scattered(0, 5000, 2000, 100, 10**6), time_limit=float("inf"), progress=progress)
    plan.check()
    assert seen[0][0] >= seen[1][0] >= plan.size > plan.lower_bound == seen[0][1]


def test_ctrl_c_ends_the_search_thread():
    before = _thread._count()
    with pytest.raises(KeyboardInterrupt):
        buffers = scattered(0, 5000, 2000, 100, 10**6)
        plan_offsets(buffers, time_limit=float("inf"), progress=lambda *_: signal.raise_signal(signal.SIGINT))
    while _thread._count() > before:
        time.sleep(0.01)


def test_sizes_near_the_limit_do_not_overflow():
    buffers = [Buffer(b.name, b.lower - 2**62, b.upper - 2**62, b.size * 2**52 + b.name) for b in tiled(0, 8, 16)]
    assert_valid(plan_offsets(buffers, time_limit=0.05))
    assert_valid(plan_blobs(buffers, time_limit=0.05))


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([("a", 0, 1, 1), ("a", 1, 2, 1)], "'a' is used twice"),
        ([("a", 2, 1, 1)], "'a' ends before it starts"),
        ([("a", 0, 1, -1)], "'a' has a negative size"),
        ([("a", 0, 1, 2**64)], "size of buffer 'a' must be from"),
        ([("a", 0, 1, 2**61), ("b", 0, 1, 2**62)], "'b' has a size that overflows"),
        ([("a", 0, 1, 1.5)], "size of buffer 'a' must be a whole number"),
        ([("a", 0, 1, 1, 0)], "'a' needs an alignment"),
        ([(None, 0, 1, 1)], "a name must be"),
        ([("a", 0, 1)], "expected a Buffer"),
        (range(MAX_BUFFERS + 1), "limit of 10,000,000"),
    ],
)
def test_bad_buffers_are_refused(rows, cause):
    with pytest.raises(BadBufferError, match=cause):
        plan_offsets(rows)


@pytest.mark.parametrize("limit", [-1, float("nan"), "1", None])
def test_a_bad_time_limit_is_refused(limit):
    with pytest.raises(ValueError, match="time_limit"):
        plan_offsets([], time_limit=limit)


def test_a_plan_can_be_planned_again_in_the_other_kind():
    timeline = Timeline()
    timeline.allocate("a", 10)
    timeline.alias("b", of="a")
    assert plan_blobs(plan_offsets(timeline))["b"].size == 10


def test_numpys_true_stops_a_search_and_other_results_do_not():
    answers = [7, np.False_, np.True_]
    plan_offsets(scattered(0, 5000, 5000, 200, 10**6), time_limit=30, progress=lambda *_: answers.pop(0))
    assert answers == []
