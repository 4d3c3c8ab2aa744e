"""Timelines, what a plan says of itself, and its file."""

import json
from pathlib import Path

import pytest

from cupool._util.errors import InputError
from cupool.plan import BadBufferError, Plan, StateError, Timeline, UnknownBufferError, plan_blobs, plan_offsets
from cupool.plan._plan import Blob

SAMPLES = Path(__file__).parent


def timeline(*steps):
    """A tuple allocates, and a name frees."""
    result = Timeline()
    for step in steps:
        result.allocate(*step) if isinstance(step, tuple) else result.free(step)
    return result


def test_a_new_buffer_takes_the_blob_that_suits_it_not_the_last_freed():
    plan = plan_blobs(timeline(("k", 1), ("a", 100), ("b", 10), "a", "b", ("c", 100)))
    assert plan.size == plan.lower_bound == 111


def test_an_arena_is_padded_only_where_alignment_needs_it():
    assert plan_offsets(timeline(("a", 100, 64), ("b", 10, 64), "a", "b")).size <= 164


def test_two_small_buffers_share_the_space_of_a_large_one():
    assert plan_offsets(timeline(("a", 100), "a", ("b", 50), ("c", 50))).size == 100


def test_a_hole_at_the_end_is_extended():
    assert plan_offsets(timeline(("a", 10), ("b", 10), "b", ("c", 30))).size == 40


@pytest.mark.parametrize("time_limit", [0, 1])
def test_a_free_between_two_holes_joins_all_three(time_limit):
    steps = timeline(("a", 10), ("b", 10), ("c", 10), ("d", 10), "a", "c", "b", ("e", 30))
    assert plan_offsets(steps, time_limit=time_limit).size == 40


def test_alignment_is_applied():
    plan = plan_offsets(timeline(("a", 1), ("b", 4)), alignment=32)
    assert {plan["a"].offset, plan["b"].offset} == {0, 32}


def test_an_empty_buffer_takes_no_hole_and_frees_no_neighbour():
    plan = plan_offsets(timeline(("a", 10), "a", ("empty", 0), ("b", 10), "empty", ("c", 10)))
    assert plan.size == 20
    assert {plan["b"].offset, plan["c"].offset} == {0, 10}


def test_a_blob_has_the_size_and_alignment_of_its_most_demanding_members():
    assert plan_blobs(timeline(("a", 100, 8), "a", ("b", 10, 64))).blobs == (Blob(100, 64),)


def test_a_buffer_lives_until_all_its_names_are_freed():
    steps = timeline(("a", 10))
    steps.alias("view", of="a")
    steps.free("a")
    steps.allocate("b", 10)
    steps.free("view")
    steps.allocate("c", 10)
    plan = plan_offsets(steps)
    assert plan["view"].offset == plan["a"].offset == plan["c"].offset != plan["b"].offset


def test_the_size_may_come_after_the_start():
    steps = timeline(("a", 0), ("b", 10), "b")
    steps.resize("a", 64, alignment=16)
    assert plan_blobs(steps).blobs == (Blob(64, 16), Blob(10, 1))


@pytest.mark.parametrize(
    ("misuse", "error"),
    [
        (lambda t: t.free("unknown"), UnknownBufferError),
        (lambda t: t.free("freed"), StateError),
        (lambda t: t.alias("new", of="freed"), StateError),
        (lambda t: t.alias("freed", of="live"), BadBufferError),
        (lambda t: t.allocate("live", 1), BadBufferError),
        (lambda t: t.allocate("new", -1), BadBufferError),
        (lambda t: t.allocate("new", 1, alignment=0), BadBufferError),
        (lambda t: t.resize("live", 5, alignment=0), BadBufferError),
    ],
)
def test_misuse_of_a_timeline_raises_and_changes_nothing(misuse, error):
    steps = timeline(("freed", 10), "freed", ("live", 10))
    before = list(steps)
    with pytest.raises(error):
        misuse(steps)
    assert list(steps) == before
    steps.allocate("new", 1)


def test_a_cupy_function_is_recorded(pool, cupy):
    def function(size):
        first, second = cupy.empty(size, "u1"), cupy.empty(2 * size, "u1")
        del first
        return cupy.empty(size, "u1"), second

    steps = Timeline.record(function, 1024)
    assert [(b.lower, b.upper, b.size, b.alignment) for b in steps] == [
        (0, 2, 1024, 512),
        (1, 4, 2048, 512),
        (3, 4, 1024, 512),
    ]
    assert plan_offsets(steps).size == 3072
    assert pool.used_bytes() == 0


@pytest.mark.parametrize("planner", [plan_offsets, plan_blobs])
@pytest.mark.parametrize("empty", [False, True])
def test_a_plan_survives_its_file(planner, empty, tmp_path):
    steps = Timeline() if empty else timeline(("é", 100, 8), (7, 10), "é", ("7", 0))
    if not empty:
        steps.alias(8, of=7)
    plan = planner(steps)
    plan.save(tmp_path / "plan.json")
    loaded = Plan.load(tmp_path / "plan.json")
    assert (loaded, loaded.kind, loaded.blobs, loaded.lower_bound) == (plan, plan.kind, plan.blobs, plan.lower_bound)
    assert [path.name for path in tmp_path.iterdir()] == ["plan.json"]


def test_version_1_files_open():
    offsets, blobs = (Plan.load(SAMPLES / f"{kind}_v1.json") for kind in ("offsets", "blobs"))
    assert (offsets.size, offsets["c"].offset, offsets["view"].offset) == (138, 0, 128)
    assert (blobs.blobs, blobs["view"].blob) == ((Blob(100, 64), Blob(10, 64)), 1)


@pytest.mark.parametrize(
    ("kind", "change", "cause"),
    [
        ("offsets", {"offset": [0, 64, 0]}, "'a' and 'b' share memory"),
        ("offsets", {"offset": [64, 128, 0]}, "'a' and 'b' share memory"),
        ("offsets", {"offset": [0, 128, 100]}, "'b' and 'c' share memory"),
        ("offsets", {"offset": [0, 129, 0]}, "'b' has the offset 129"),
        ("offsets", {"offset": [-64, 128, 0]}, "'a' has the offset -64"),
        ("offsets", {"offset": [0, 128, 2**63 - 1]}, "out of range"),
        ("offsets", {"size": [1, 2]}, "3 names but 2 values"),
        ("offsets", {"size": None}, "damaged"),
        ("offsets", {"name": ["a", "x", "c"]}, "alias of 'b'"),
        ("offsets", {"version": 2}, "format version 2"),
        ("offsets", {"format": "other"}, "not a saved plan"),
        ("offsets", {"kind": "blobs"}, "'blob' is missing"),
        ("blobs", {"blob": [0, 0, 0]}, "share memory"),
        ("blobs", {"blob": [0, 10**12, 0]}, "out of range"),
    ],
)
def test_a_damaged_file_is_refused(kind, change, cause, tmp_path):
    document = json.loads((SAMPLES / f"{kind}_v1.json").read_text())
    (document if change.keys() <= document.keys() else document["buffers"]).update(change)
    (tmp_path / "plan.json").write_text(json.dumps(document))
    with pytest.raises(InputError, match=cause):
        Plan.load(tmp_path / "plan.json")


def test_a_clash_is_found_among_many_buffers(tmp_path):
    plan = plan_offsets((i, i, 10_000, 8) for i in range(10_000))
    plan.save(path := tmp_path / "plan.json")
    document = json.loads(path.read_text())
    document["buffers"]["offset"][1] = document["buffers"]["offset"][9000] + 7
    path.write_text(json.dumps(document))
    with pytest.raises(InputError, match="share memory"):
        Plan.load(path)


@pytest.mark.parametrize("content", [None, b"", b"id,lower\n", b"[]", b"\xff\xfe{", b"[" * 100_000], ids=range(6))
def test_what_is_not_a_plan_is_refused(content, tmp_path):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    with pytest.raises(InputError, match="file: "):
        Plan.load(tmp_path / "file")


def test_an_unknown_name_is_a_key_error():
    plan = plan_offsets([("a", 0, 1, 1)])
    assert "b" not in plan
    with pytest.raises(UnknownBufferError, match=r"^the plan has no buffer named 'b'"):
        plan["b"]
