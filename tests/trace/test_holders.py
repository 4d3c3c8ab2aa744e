"""`pool.snapshot().holders`, on the shapes that real programs take."""

import collections
import dataclasses
import functools
import gc
import pickle
import queue
import sys
import threading
import traceback
import types
import weakref

import cupy
import numpy as np
import pytest

import cupool
from cupool._diagnosis.holders import deadline, search

MiB = 1 << 20


def array(mebibytes=8):
    return cupy.empty((mebibytes, 512, 512), "float32")


def only(pool):
    (holder,) = pool.snapshot().holders
    return holder


class Plain:
    def __init__(self, **attributes):
        for name, value in attributes.items():
            setattr(self, name, value)

    def method(self):
        pass


class Slotted:
    __slots__ = ("__private", "unset", "weights")

    def __init__(self):
        self.weights = array()


@dataclasses.dataclass(slots=True, frozen=True)
class Record:
    image: object


Pair = collections.namedtuple("Pair", "key value")


def closure():
    weights = array()
    return lambda: weights


def generator():
    buffer = array()
    yield
    yield buffer


async def coroutine():
    buffer = array()
    await types.coroutine(lambda: (yield))()
    return buffer


def started(runnable):
    runnable.send(None)
    return runnable


def with_default():
    return lambda scratch=array(): None  # noqa: B008


def with_dict(thing):
    vars(thing)
    return thing


def queued():
    waiting = queue.Queue()
    waiting.put(array())
    return waiting


def object_array():
    things = np.empty(3, object)
    things[1] = array()
    return {"column": things}


def in_a_cycle():
    node = Plain(data=array())
    node.me = node
    return node


SHAPES = [
    ("thing", array),
    ("thing[1]", lambda: [0, array()]),
    ("thing['a'][0]", lambda: {"a": (array(),)}),
    ("thing[...]", lambda: {object(): array()}),
    ("thing[...]", lambda: {10**5000: array()}),
    ("thing[0]", lambda: collections.deque([array()])),
    ("thing[7]", lambda: collections.OrderedDict({7: array()})),
    ("thing['k'][0]", lambda: collections.defaultdict(list, k=[array()])),
    ("thing[...].data", lambda: {Plain(data=array())}),
    ("thing.model.weights", lambda: Plain(model=Plain(weights=array()))),
    ("thing.weights", lambda: with_dict(Plain(weights=array()))),
    ("thing.weights", lambda: types.SimpleNamespace(weights=array())),
    ("thing.weights", Slotted),
    ("thing.image", lambda: Record(array())),
    ("thing.value", lambda: Pair(1, array())),
    ("thing.table", lambda: type("Class", (), {"table": array()})),
    ("thing.<closure>.weights", closure),
    ("thing.__defaults__[0]", with_default),
    ("thing.args[0]", lambda: functools.partial(print, array())),
    ("thing.__self__.data", lambda: Plain(data=array()).method),
    ("thing.<locals>.buffer", lambda: started(generator())),
    ("thing.<locals>.buffer", lambda: started(coroutine())),
    ("thing.queue[0]", queued),
    ("thing['column'][...]", object_array),
    ("thing.data", in_a_cycle),
    ("thing", lambda: array().T),
    ("thing", lambda: cupy.from_dlpack(array())),
]


@pytest.mark.parametrize(("name", "make"), SHAPES, ids=[name for name, _ in SHAPES])
def test_the_path_is_named_and_nothing_is_kept(pool, name, make):
    thing = make()
    snapshot = pool.snapshot()
    (holder,) = snapshot.holders
    assert (holder.name, holder.bytes, holder.dtype, sorted(holder.shape)) == (name, 8 * MiB, "float32", [8, 512, 512])
    assert holder.where.startswith("test_the_path_is_named_and_nothing_is_kept (")
    assert snapshot.search_complete and not holder.holds_views
    needs_the_collector = make is in_a_cycle or isinstance(thing, type)
    del thing
    if needs_the_collector:
        gc.collect()
    assert pool.used_bytes() == 0


def test_views_and_the_loop_variable(pool):
    cache = {}
    for step in range(30):
        result = array(16)
        cache[step] = result[0]
    holder = only(pool)
    assert holder.summary.endswith("holds 30 views of 1.00 MiB that keep 480.00 MiB alive")
    assert (holder.name, holder.shape, holder.viewed_bytes, holder.also) == ("cache", (512, 512), 30 * MiB, ())


def test_the_whole_array_is_blamed_before_its_view(pool):
    row = array()[0]
    assert only(pool).summary.endswith("holds a view of 1.00 MiB that keeps 8.00 MiB alive")
    wrapped = [row.base]
    assert (only(pool).name, only(pool).also) == ("wrapped[0]", ("`row`",))
    del wrapped


def test_views_that_cover_their_array_are_no_waste(pool):
    rows = list(array())
    assert only(pool).summary.endswith("holds 8 arrays, 8.00 MiB in all")
    del rows


def test_items_are_added_up_and_attributes_are_not(pool):
    model = Plain(layers=[Plain(weight=array(size), bias=array(1)) for size in (4, 6)])
    weights, biases = pool.snapshot().holders
    assert (weights.name, weights.bytes, biases.name) == ("model.layers[*].weight", 10 * MiB, "model.layers[*].bias")
    assert str(weights).endswith("the largest has shape (6, 512, 512), float32")
    del model


def test_a_long_chain_is_one_holder(pool):
    state = None
    for _ in range(3000):
        state = Plain(previous=state, data=cupy.empty(256, "f"))
    largest = pool.snapshot().holders[0]
    assert (largest.name, largest.arrays) == ("state.previous.<...>.data", 2998)


def test_deep_nesting(pool):
    nest = array()
    for _ in range(20_000):
        nest = [nest]
    assert only(pool).name == "nest" + "[*]" * 10 + ".<...>"


def test_a_global_comes_before_an_argument(pool, monkeypatch):
    monkeypatch.setitem(globals(), "VOLUME", array())
    holder = (lambda argument: only(pool))(globals()["VOLUME"])
    assert holder.name == "VOLUME" and holder.where.endswith("test_holders.py")
    assert holder.also[0].startswith("`argument` in <lambda>")


def test_a_function_cache(pool):
    load = functools.lru_cache(maxsize=8)(array)
    for size in (1, 2, 3):
        load(size)
    assert (only(pool).name, only(pool).cause, only(pool).bytes) == ("load", "function cache", 6 * MiB)


def test_a_kept_exception(pool):
    def work():
        big = array()
        raise ValueError(len(big))

    errors = []
    try:
        work()
    except ValueError as error:
        errors.append(error)
    holder = only(pool)
    assert (holder.name, holder.cause) == ("errors", "kept exception")
    assert "through a kept traceback, which has `big` in work (" in str(holder)
    errors.clear()
    assert pool.used_bytes() == 0


def test_other_threads(pool):
    local = threading.local()
    ready, done = threading.Event(), threading.Event()

    def worker():
        tile = array(4)
        local.scratch = array(2)
        ready.set()
        done.wait()
        del tile
        left.append(pool.used_bytes())

    left = []
    thread = threading.Thread(target=worker)
    thread.start()
    ready.wait()
    tile, scratch = pool.snapshot().holders
    done.set()
    thread.join()
    assert tile.title.startswith("`tile` in worker (") and scratch.name.startswith("local")
    assert left == [2 * MiB]


def test_sparse_matrices(pool, monkeypatch):
    from cupyx import cusparse
    from cupyx.scipy import sparse

    monkeypatch.setattr(cusparse.MatDescriptor, "create", lambda: None)  # cuSPARSE needs a GPU
    parts = cupy.empty(1000, "f"), cupy.empty(1000, "i"), cupy.zeros(11, "i")
    matrix = sparse.csr_matrix((10, 10), dtype="f")
    matrix.data, matrix.indices, matrix.indptr = parts
    del parts
    assert {holder.name for holder in pool.snapshot().holders} == {"matrix.data", "matrix.indices", "matrix.indptr"}


def test_a_bare_pointer(pool):
    pointers = [pool.malloc(MiB), pool.malloc(MiB).mem]
    assert only(pool).summary.endswith("holds 2.00 MiB in 2 blocks") and only(pool).shape is None
    del pointers


def test_a_librarys_global(pool, monkeypatch):
    monkeypatch.setattr(pickle, "scratch", {"x": array()}, raising=False)
    monkeypatch.delitem(globals(), "pickle")
    assert only(pool).title == "`scratch['x']` in pickle"


def test_garbage_has_a_shape_but_no_name(pool):
    gc.disable()
    try:
        in_a_cycle()
        holder = only(pool)
        assert (holder.cause, holder.shape) == ("unnamed", (8, 512, 512))
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_a_weak_reference_holds_nothing(pool):
    owner = Plain(data=array())
    weak = [weakref.ref(owner), weakref.proxy(owner), weakref.WeakValueDictionary(a=owner)]
    assert (only(pool).name, only(pool).also) == ("owner.data", ())
    del weak


@pytest.mark.parametrize("debug", ["0", "1"])
def test_each_pool_and_device_has_its_own(pool, sim, monkeypatch, debug):
    sim.configure(data=True)
    monkeypatch.setenv("CUPOOL_DEBUG", debug)
    other = cupool.MemoryPool()
    here = array()
    with cupy.cuda.using_allocator(other.malloc), cupy.cuda.Device(1):
        there = cupy.empty(4, "f")
    assert (only(pool).name, only(other.device(1)).name) == ("here", "there")
    assert not only(other.device(1)).holds_views
    del here, there


def test_no_code_of_the_users_runs(pool, monkeypatch):
    calls = []
    special = "getattribute getattr repr str format eq hash len bool iter getitem contains instancecheck subclasscheck"
    methods = [f"__{name}__" for name in special.split()] + ["items", "keys", "values", "get"]

    def spies(base):
        def spy(name):
            def method(self, *arguments):
                calls.append(name)
                return getattr(base, name)(self, *arguments)

            return method

        members = {name: spy(name) for name in methods}
        return members | {name: property(spy(name)) for name in ("__class__", "shape", "data", "nbytes", "_fields")}

    meta = type("Meta", (type,), spies(type))

    def hostile(base, **extra):
        return meta("Hostile", (base,), spies(base) | extra)

    plain, hidden = hostile(object)(), hostile(object, __dict__=property(lambda _: calls.append("__dict__")))()
    plain.weights, hidden.weights = array(), array()
    module = hostile(types.ModuleType)("lazy")
    module.weights = array()
    monkeypatch.setitem(sys.modules, "lazy", module)
    error = hostile(Exception)(array())
    things = [
        plain,
        hidden,
        error,
        hostile(list)([array()]),
        hostile(tuple)([array()]),
        hostile(collections.deque)([array()]),
        hostile(dict)({hostile(str)("key"): array()}),
        hostile(object, table=array()),
        array().view(type=type("Array", (cupy.ndarray,), {"__repr__": spies(object)["__repr__"]})),
    ]
    calls.clear()
    snapshot = pool.snapshot()
    repr(snapshot), snapshot._repr_html_()
    assert calls == []
    assert sum(holder.bytes for holder in snapshot.holders if holder.cause == "variable") == 10 * 8 * MiB
    del things


def test_no_collection_runs_finalizers_in_the_search(pool):
    def note(phase, details):
        running.extend(frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1)))

    kept, running = [array(), [[] for _ in range(5000)]], []
    gc.callbacks.append(note)
    try:
        assert only(pool).name == "kept[0]"
    finally:
        gc.callbacks.remove(note)
    assert search._search.__code__ not in running and gc.isenabled()
    del kept


def test_a_huge_heap_ends_the_search_without_hiding_the_rest(pool, monkeypatch):
    class SlowGraph(search.Graph):
        """An hour passes when it has found its first block."""

        def __init__(self, *arguments):
            super().__init__(*arguments)
            found = self.addresses
            monkeypatch.setattr(deadline.time, "thread_time", lambda: 3600 if found else 0)

    monkeypatch.setattr(search, "Graph", SlowGraph)
    rows = [[]] * 200_000 + [array(2)] + [[]] * 200_000
    model = Plain(layers=[Plain(weights=array())])
    snapshot = pool.snapshot()
    near, far = snapshot.holders
    assert near.name == "model.layers[0].weights" and not snapshot.search_complete
    assert "no time to name holds an array of 2.00 MiB" in str(far)
    rows[200_000] = rows[200_000].data
    assert "2.00 MiB  not traced" in repr(pool.snapshot())
    del rows, model


def test_a_debugger_keeps_its_variables(pool):
    """Python writes `f_locals` back to the frame after a trace function."""

    def tracer(frame, event, argument):
        if frame.f_code is debugged.__code__:
            names.extend(holder.name for holder in pool.snapshot().holders)
            return tracer

    def debugged():
        mine = array()
        return mine.shape

    names, before = [], sys.gettrace()
    sys.settrace(tracer)
    try:
        assert debugged() == (8, 512, 512)
    finally:
        sys.settrace(before)
    assert "mine" in names


def test_the_result_of_locals_is_left_whole(pool):
    mine = array()
    variables = locals()
    pool.snapshot()
    assert variables["mine"] is mine


def test_a_snapshot_pickles_and_escapes_its_names(pool):
    table = {"<b>\x1b": array()}
    snapshot = pool.snapshot()
    assert pickle.loads(pickle.dumps(snapshot)) == snapshot
    assert "table[&#x27;&lt;b&gt;\\x1b&#x27;]" in snapshot._repr_html_()
    del table
