import runpy
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import run_python

import cupool
from cupool.plan import BadBufferError, OutgrownError, Scratch, Slot, StateError, UnknownBufferError, Workspace

EXAMPLE_PATH = str(Path(__file__).parents[2] / "examples" / "plan_matmul.py")
EXAMPLE = runpy.run_path(EXAMPLE_PATH)


class Probe:
    """An operator that does whatever the caller asks with its scratch memory."""

    def __init__(self, *slots):
        self.slots = list(slots)

    def run(self, scratch, action=dict):
        return action(scratch)


class PreparedProbe(Probe):
    prepare = Probe.run


def layered():
    return PreparedProbe(Slot("t", 512), Slot("kept", 1024, kind="persistent"), Slot("once", 2048, kind="prepare"))


def spans(arrays):
    return sorted((array.data.ptr, array.data.ptr + array.size) for array in arrays.values())


def test_the_matrix_product_is_right_with_numpy(sim):
    assert EXAMPLE["main"]() < 1e-3


@pytest.mark.gpu
def test_the_matrix_product_is_right_with_cupy():
    assert EXAMPLE["main"](gpu=True) < 1e-3


def test_the_matrix_product_is_right_on_the_simulator(tmp_path):
    code = f"import runpy; runpy.run_path({EXAMPLE_PATH!r}, run_name='__main__')"
    printed = run_python(code, {"CUPOOL_CACHE_DIR": tmp_path}, args=["--simulate"]).stdout
    assert float(printed.rpartition("Largest error:")[2]) < 1e-3


def test_the_matrix_product_allocates_nothing_as_it_runs(pool, cupy):
    operator = EXAMPLE["TiledMatmul"](20, 40)
    workspace = Workspace(operator)
    workspace.prepare(operator, cupy.empty((20, 40), "f4"))
    sets = [(cupy.empty((rows, 20), "f4"), cupy.empty((rows, 40), "f4")) for rows in (33, 5)]
    before = pool.stats()
    for inputs, out in sets:
        workspace.run(operator, inputs, out)
    assert (pool.stats().hits, pool.stats().misses) == (before.hits, before.misses)


def test_the_caller_can_supply_the_slots(sim):
    operator, host = EXAMPLE["TiledMatmul"](3, 5, tile=2), cupool.host_pool()
    scratch = Scratch(operator.slots, {slot.name: host.empty(slot.size, "u1") for slot in operator.slots})
    weights, inputs, out = np.arange(15.0).reshape(3, 5), np.arange(9.0).reshape(3, 3), np.empty((3, 5))
    operator.prepare(scratch, weights)
    operator.run(scratch, inputs, out)
    assert (out == inputs @ weights).all()


def test_supplied_slots_are_checked(sim):
    slots, array = [Slot("a", 64)], cupool.host_pool().empty(256, "u1")
    for arrays, error in [
        ({"a": array[:63]}, OutgrownError),
        ({"a": array[1:]}, BadBufferError),
        ({"a": array[::2]}, BadBufferError),
        ({"b": array}, UnknownBufferError),
    ]:
        with pytest.raises(error):
            Scratch(slots, arrays)


def test_operators_share_temporaries_but_an_operators_own_never_overlap(pool):
    first, second = Probe(Slot("a", 1024), Slot("b", 1024), Slot("none", 0)), Probe(Slot("a", 2048))
    workspace = Workspace(first, second)
    own = workspace.run(first)
    assert own.pop("none").size == 0
    (start, middle), (also_middle, end) = spans(own)
    assert middle == also_middle and spans(workspace.run(second)) == [(start, end)]
    assert workspace.total_bytes == pool.used_bytes() == 2048


def test_prepare_slots_are_freed_after_prepare_and_absent_from_runs(pool, fill, values):
    operator = layered()
    workspace = Workspace(operator)

    def prepare(scratch):
        fill(scratch["kept"], 4)
        return set(scratch), pool.used_bytes()

    assert workspace.prepare(operator, prepare) == ({"kept", "once"}, 3584)
    assert pool.used_bytes() == workspace.total_bytes == 1536
    workspace.run(operator, lambda scratch: fill(scratch["t"], 5))
    arrays = workspace.run(operator)
    assert (set(arrays), values(arrays["kept"])) == ({"t", "kept"}, {4})
    with pytest.raises(UnknownBufferError, match="'once' is not supplied"):
        workspace.run(operator, lambda scratch: scratch["once"])


def test_slots_have_one_default_alignment_and_merge_by_name():
    assert Slot("a", 1).alignment == Slot("a", 1, kind="persistent").alignment == 64
    assert Slot("a", 10, 128, "persistent").merge(Slot("a", 20)) == Slot("a", 20, 128, "persistent")
    for bad in (
        lambda: Slot("a", 1).merge(Slot("b", 1)),
        lambda: Slot("a", -1),
        lambda: Slot("a", 1, 0),
        lambda: Slot("a", 1, kind="forever"),
        lambda: Workspace(Probe(Slot("a", 1), Slot("a", 2, kind="prepare"))),
    ):
        with pytest.raises(BadBufferError):
            bad()


def test_misuse_raises_and_leaves_the_workspace_usable(pool):
    operator = layered()
    workspace = Workspace(operator, timeout=0)
    with pytest.raises(ZeroDivisionError):
        workspace.prepare(operator, lambda scratch: 1 / 0)
    with pytest.raises(StateError, match="not been prepared"):
        workspace.run(operator)
    workspace.prepare(operator)
    with pytest.raises(UnknownBufferError):
        workspace.run(layered())
    with pytest.raises(StateError, match="already acquired"):
        workspace.run(operator, lambda scratch: workspace.run(operator))
    with pytest.raises(StateError, match="has ended"):
        workspace.run(operator, lambda scratch: scratch)["t"]
    operator.slots[0] = Slot("t", 513)
    with pytest.raises(OutgrownError):
        workspace.run(operator)


def test_runs_on_any_stream_follow_prepare(pool, cupy, streams, fill, copied, values):
    operator = layered()
    workspace, outs = Workspace(operator, count=2), [cupy.empty(1024, "u1") for _ in streams]
    for value in (1, 2):
        with cupy.cuda.Stream(non_blocking=True):
            workspace.prepare(operator, lambda scratch, value=value: fill(scratch["kept"], value))
        for stream, out in zip(streams, outs, strict=True):
            with stream:
                workspace.run(operator, lambda scratch, out=out: copied(scratch["kept"], out))
        assert values(outs[0], *streams) == values(outs[1]) == {value}


def test_threads_have_their_own_temporaries_and_share_persistent_slots(pool):
    operator, both_inside = layered(), threading.Barrier(2)
    workspace = Workspace(operator, count=2)
    workspace.prepare(operator)

    def addresses(scratch):
        both_inside.wait(60)
        return scratch["t"].data.ptr, scratch["kept"].data.ptr

    with ThreadPoolExecutor(2) as threads:
        one, other = threads.map(lambda _: workspace.run(operator, addresses), range(2))
    assert one[0] != other[0] and one[1] == other[1]


def test_supplied_slots_may_touch_but_not_overlap(sim):
    slots, array = [Slot("a", 128), Slot("b", 64), Slot("none", 0)], cupool.host_pool().empty(256, "u1")
    assert len(Scratch(slots, {"a": array, "b": array[128:], "none": array[64:]})) == 3
    with pytest.raises(BadBufferError, match="'a' and 'b' overlap"):
        Scratch(slots, {"b": array[64:], "a": array})


def test_a_bad_timeout_is_refused_at_once(pool):
    with pytest.raises(ValueError, match="timeout"):
        Workspace(Probe(Slot("a", 64)), timeout=-1)
