"""The planned function. Memsets and copies stand in for kernels, since the simulator carries them out."""

import gc
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from interrupts import interrupted_at_each_step
from support import run_python

import cupool
from cupool.plan import _stream_arena, planned
from cupool.plan._planned_stats import PlannedStats

KiB, MiB = 2**10, 2**20


@pytest.fixture
def new(cupy, fill):
    return lambda size, value=0: fill(cupy.empty(size, "u1"), value)


@pytest.fixture
def pipeline(new, copied):
    """Three temporaries, of which the third can take the place of the first, and a result."""

    def pipeline(value, size=4 * KiB, hook=lambda array: None):
        first = new(size, value)
        hook(first)
        second = copied(first)
        del first
        third = copied(second)
        return copied(third)

    return pipeline


def requests(pool):
    stats = pool.stats()
    return stats.hits + stats.misses


def test_later_calls_take_only_their_result_from_the_pool(pool, pipeline, values):
    function = planned(pipeline)
    results = [function(1)]
    assert function.stats() == PlannedStats(calls=1, recordings=1)
    results.append(function(2))
    before = requests(pool)
    results += [function(3), function(4)]
    assert requests(pool) == before + 2
    assert function.stats() == PlannedStats(calls=4, recordings=1, hits=9, fallbacks=0, arena_bytes=8 * KiB)
    assert [values(result) for result in results] == [{1}, {2}, {3}, {4}]
    [plan] = function.plans()
    assert plan.size == plan.lower_bound == 8 * KiB


def test_clear_and_reset_give_the_arena_back(pool, pipeline):
    function = planned(pipeline)
    function(1), function(1)
    function.clear()
    assert pool.used_bytes() == function.stats().arena_bytes == 0
    function(1)
    assert (pool.used_bytes(), function.stats().recordings) == (8 * KiB, 1)
    function.reset()
    function(1)
    assert (pool.used_bytes(), function.stats().recordings) == (0, 2)
    function(1)
    del function
    gc.collect()
    assert pool.used_bytes() == 0


def test_a_temporary_that_is_kept_is_never_overwritten(pool, pipeline, values):
    function, kept = planned(pipeline), []
    function(1)
    assert values(function(2, hook=lambda array: kept.append(array[100:]))) == {2}
    assert values(function(3)) == {3} and function.stats().fallbacks > 0
    assert values(kept[0]) == {2}
    kept.clear()
    before = function.stats().fallbacks
    function(4)
    assert function.stats().fallbacks == before


def test_a_kept_temporary_outlives_its_function(pool, pipeline, values):
    function, kept = planned(pipeline), []
    function(1)
    function(2, hook=kept.append)
    function.reset()
    del function
    gc.collect()
    pool.free_all_blocks()
    assert values(kept.pop()) == {2}
    assert pool.used_bytes() == 0


@pytest.mark.parametrize("size", [KiB, 64 * KiB])
def test_another_size_falls_back_to_the_pool(pool, pipeline, values, size):
    function = planned(pipeline)
    function(1)
    assert values(function(2, size)) == {2}
    assert (function.stats().hits, function.stats().fallbacks) == (0, 4)
    function(3)
    assert (function.stats().hits, function.stats().recordings) == (3, 1)


def test_what_only_the_first_call_allocates_does_not_disturb_the_rest(pool, pipeline, new):
    function, cache = planned(pipeline), []
    function(1, hook=lambda _: cache.append(new(100)))
    function(2)
    assert (function.stats().hits, function.stats().fallbacks) == (3, 0)


def test_a_function_that_keeps_straying_is_recorded_again_ever_more_seldom(pool, pipeline):
    function = planned(pipeline)
    function(1, KiB)
    for _ in range(6):
        function(1, 16 * KiB)
    assert function.stats() == PlannedStats(calls=7, recordings=2, hits=6, fallbacks=12, arena_bytes=32 * KiB)
    for size in range(40, 100):
        function(1, size * KiB)
    assert function.stats().recordings == 5


@pytest.mark.parametrize("seed", range(6))
def test_no_stray_in_size_order_or_lifetime_corrupts_a_block(pool, cupy, streams, new, copied, values, seed):
    rng, kept, checks = random.Random(seed), [], []
    outs = [cupy.empty(8 * KiB, "u1") for _ in range(900)]
    script = [rng.choice([512, 1000, 4 * KiB, 8 * KiB, -1, -1, -2]) for _ in range(30)]

    def check(array, value, stream):
        with stream:
            checks.append((copied(array, outs.pop()[: array.size]), value))

    @planned(time_limit=0.05)
    def function(script):
        live = []
        for step in script:
            if step > 0:
                value = rng.randrange(256)
                live.append((new(step, value), value, cupy.cuda.get_current_stream()))
            elif len(live) >= -step:
                check(*live.pop(step))
        return live

    for _ in range(25):
        changed = list(script)
        for _ in range(rng.choice([0, 0, 1, 4])):
            changed.insert(rng.randrange(30), changed.pop(rng.randrange(30)) if rng.random() < 0.7 else 2 * KiB)
        with rng.choice(streams):
            kept += function(changed)
        while len(kept) > 4:
            check(*kept.pop(rng.randrange(len(kept))))
        if rng.random() < 0.3:
            rng.choice(streams).synchronize()
    assert function.stats().hits > 0 and function.stats().fallbacks > 0
    assert all(values(out, *streams) == {value} for out, value in checks)


def test_an_exception_discards_a_recording_and_leaves_later_calls_right(pool, cupy, pipeline, values):
    def fail(array):
        raise ValueError(array)

    function, allocator = planned(pipeline), cupy.cuda.get_allocator()
    with pytest.raises(ValueError):
        function(1, hook=fail)
    assert function.stats().recordings == 0
    function(1)
    with pytest.raises(ValueError) as failure:
        function(2, hook=fail)
    assert values(function(3)) == {3} and values(failure.value.args[0]) == {2}
    assert cupy.cuda.get_allocator() == allocator


def test_nested_and_recursive_calls_join_the_outer_plan(pool, pipeline, values):
    inner = planned(pipeline)

    @planned
    def outer(value, depth=2):
        return inner(value, hook=lambda _: depth and outer(value + 1, depth - 1))

    assert [values(outer(value)) for value in (10, 20, 30)] == [{10}, {20}, {30}]
    assert (outer.stats().hits, outer.stats().fallbacks, inner.stats().recordings) == (22, 0, 0)


@pytest.mark.parametrize(("arenas", "hits"), [(1, 3), (2, 6)])
def test_threads_never_share_an_arena(pool, pipeline, values, arenas, hits):
    function, both_inside = planned(arenas=arenas)(pipeline), threading.Barrier(2)
    with ThreadPoolExecutor(2) as threads:
        for _ in range(2):  # at first one thread records, and the other is left alone
            results = threads.map(lambda value: function(value, hook=lambda _: both_inside.wait(60)), (1, 2))
            assert [values(result) for result in list(results)] == [{1}, {2}]
    assert (function.stats().hits, function.stats().recordings) == (hits, 1)


def test_an_allocator_that_escapes_the_call_is_the_pools(pool, cupy, pipeline):
    function, escaped = planned(pipeline), []
    function(1)
    function(1, hook=lambda _: escaped.append(cupy.cuda.get_allocator()))
    before = requests(pool)
    escaped[0](4 * KiB)
    assert requests(pool) == before + 1


@pytest.mark.parametrize("arenas", [1, 2])
def test_calls_on_different_streams_are_ordered_or_apart(sim, pool, streams, pipeline, values, arenas):
    function, addresses = planned(pipeline, arenas=arenas), []
    function(0)
    results = []
    for value, stream in enumerate(streams, 1):
        with stream:
            results.append(function(value, hook=lambda array: addresses.append(array.data.ptr)))
    assert (addresses[0] == addresses[1]) == (arenas == 1) and sim.waits() == 0
    sim.drain(streams[1])
    assert streams[0].done == (arenas == 1)
    assert [values(result) for result in results] == [{1}, {2}]


def test_each_stream_and_device_of_a_call_has_its_own_arena(pool, cupy, streams, pipeline, values):
    @planned
    def function(value):
        results = []
        for stream in streams:
            with stream:
                results.append(pipeline(value := value + 1))
        with cupy.cuda.Device(1):
            return [*results, pipeline(value + 1)]

    function(0)
    results = function(10)
    assert [values(result, *reversed(streams)) for result in results] == [{11}, {12}, {13}]
    assert (len(function.plans()), function.stats().hits, results[2].device.id) == (3, 9, 1)


def test_calls_on_another_device_are_recorded_apart(pool, cupy, pipeline):
    function, devices = planned(pipeline), []
    for device in (0, 1, 0, 1):
        with cupy.cuda.Device(device):
            function(1, hook=lambda array: devices.append(array.device.id))
    assert devices == [0, 1, 0, 1] and (function.stats().recordings, function.stats().hits) == (2, 6)


@pytest.mark.parametrize("how", ["record_stream", "freed there", "freed by a thread"])
@pytest.mark.parametrize("recorded", [False, True])
def test_a_block_that_another_stream_reads_is_not_reused_under_it(
    sim, pool, cupy, streams, new, copied, values, how, recorded
):
    def free_there(held):
        with streams[1]:
            held.clear()

    @planned
    def function(value, out):
        held = [new(4 * KiB, value)]
        if out is not None:
            streams[1].wait_event(streams[0].record())
            with streams[1]:
                copied(held[0], out)
            if how == "record_stream":
                pool.record_stream(held[0], streams[1])
            elif how == "freed there":
                free_there(held)
            else:
                with ThreadPoolExecutor(1) as thread:
                    thread.submit(free_there, held).result()
        held.clear()
        new(4 * KiB, 99)

    outs = [cupy.empty(4 * KiB, "u1") for _ in range(3)]
    with streams[0]:
        function(1, outs[0] if recorded else None)
        function(2, outs[1])
        function(3, outs[2])
    assert [values(out, streams[0]) for out in outs[1:]] == [{2}, {3}]
    assert (function.stats().fallbacks == 0) == recorded


@pytest.mark.parametrize("how", ["record_stream", "by handle", "freed there"])
@pytest.mark.parametrize("recorded", [False, True])
def test_a_block_that_another_device_reads_is_not_reused_under_it(pool, cupy, new, copied, values, how, recorded):
    null = cupy.cuda.Stream.null

    @planned
    def function(value, out):
        held = [new(4 * KiB, value)]
        if out is not None:
            written = null.record()
            with out.device:
                null.wait_event(written)
                copied(held[0], out)
                if how == "freed there":
                    held.clear()
                else:
                    pool.record_stream(held[0], 0 if how == "by handle" else null)
        held.clear()
        new(4 * KiB, 99)

    with cupy.cuda.Device(1):
        outs = [cupy.empty(4 * KiB, "u1") for _ in range(3)]
    function(1, outs[0] if recorded else None)
    function(2, outs[1])
    function(3, outs[2])
    assert [values(out, null) for out in outs[1:]] == [{2}, {3}]
    assert (function.stats().fallbacks == 0) == recorded


def test_a_kept_temporary_is_waited_for_after_its_late_free(pool, cupy, streams, pipeline, copied, values):
    function, kept, out = planned(pipeline), [], cupy.empty(4 * KiB, "u1")
    with streams[0]:
        function(1)
        function(2, hook=kept.append)
        streams[0].synchronize()
        copied(kept.pop(), out)
    with streams[1]:
        function(3)
    assert values(out, streams[1]) == {2}


def test_a_captured_call_leaves_the_arena_alone(pool, streams, pipeline, values):
    function = planned(pipeline)
    with streams[0]:
        function(1), function(2)
        streams[0].begin_capture()
        result = function(3)
        graph = streams[0].end_capture()
        assert function.stats().hits == 3
        function.reset()
        pool.free_all_blocks()
        graph.launch()
    assert values(result) == {3}


def test_a_block_freed_into_a_capture_stays_the_graphs(pool, streams, new, copied, values):
    @planned
    def function(value, capture):
        temporary = new(4 * KiB, value)
        if capture:
            streams[0].begin_capture()
        result = copied(copied(temporary))
        del temporary
        return result, capture and streams[0].end_capture()

    with streams[0]:
        function(1, False)
        result, graph = function(2, True)
        function(3, False)
        function.reset()
        new(8 * KiB, 4)
        pool.free_all_blocks()
        graph.launch()
    assert values(result) == {2}
    _stream_arena._in_graphs.clear()  # the arena is kept for good, which would shrink the device for later tests


def test_a_call_that_fits_only_without_its_arena_still_runs(pool, pipeline, values):
    function = planned(pipeline)
    function(1, 16 * MiB), function(1, 16 * MiB)
    pool.set_limit(size=80 * MiB)
    assert values(function(2, 24 * MiB)) == {2}
    assert function.stats().arena_bytes == 0


def test_an_arena_that_cannot_be_had_is_no_error(pool, new):
    function = planned(lambda *sizes: sum(array.size for array in [new(size) for size in sizes]))
    function(32 * MiB, 32 * MiB)
    pool.free_all_blocks()
    pool.set_limit(size=48 * MiB)
    assert function(32 * MiB) == 32 * MiB


def test_it_works_over_cupys_own_pool_and_on_methods(sim, pipeline, values):
    class Model:
        value = 7

        @planned
        def step(self):
            """Documented."""
            return pipeline(self.value)

    model = Model()
    assert values(model.step()) == values(model.step()) == {7}
    assert (model.step.stats().hits, model.step.__doc__) == (3, "Documented.")


def test_what_cannot_be_planned_is_refused():
    async def later():
        pass

    for function in (later, lambda: (yield), 5):
        with pytest.raises(TypeError):
            planned(function)
    with pytest.raises(ValueError, match="arenas"):
        planned(arenas=0)


def test_a_planned_function_pickles_and_needs_no_cupy_until_it_is_called():
    run_python("""
        import pickle, sys
        from cupool.plan import planned

        @planned
        def step(): pass

        assert pickle.loads(pickle.dumps(step)) is step and "cupy" not in sys.modules
    """)
    state = next(cell.cell_contents for cell in planned(len).__closure__ if cell.cell_contents is not len)
    assert state.dispatcher is not pickle.loads(pickle.dumps(state)).dispatcher  # as cloudpickle would copy it


def test_the_example_runs_with_real_cupy_operations():
    example = Path(__file__).parents[2] / "examples" / "plan_function.py"
    result = run_python(f"import runpy; runpy.run_path({str(example)!r})", args=["--simulate"])
    assert "calls=20, recordings=1" in result.stdout and "fallbacks=0" in result.stdout and not result.stderr


@pytest.mark.gpu
def test_results_equal_those_of_the_plain_function(cupy):
    def plain(x):
        y = cupy.sin(x) * 2 + cupy.roll(x, 1)
        return cupy.cumsum(y[y > 0] ** 2) - y.max()

    function, inputs = planned(plain), [cupy.linspace(0, stop, 100_000) for stop in (9, 9, 5, 9, 20)]
    for result, x in zip([function(x) for x in inputs], inputs, strict=True):
        cupy.testing.assert_allclose(result, plain(x), rtol=1e-9, atol=1e-9)
    assert function.stats().hits > 0


def test_the_collector_may_take_a_function_its_streams_and_its_blocks_together(pool, cupy, pipeline, fill, values):
    cycle = [cupy.cuda.Stream(non_blocking=True) for _ in range(3)]
    function = planned(pipeline)
    with cycle[0]:
        function(1), function(1)
    with cycle[1]:
        function(2, hook=cycle.append)
    pool.record_stream(cycle[3], cycle[2])
    with cycle[2]:
        fill(cycle[3], 3)
    cycle += [function, cycle]
    del cycle, function
    gc.collect()
    assert pool.used_bytes() == 0
    assert values(fill(cupy.empty(8 * KiB, "u1"), 4), cupy.cuda.Stream.null) == {4}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_kept_temporary_may_outlive_the_raw_stream_that_made_it(pool, cupy, streams, pipeline, values):
    function, kept, handle = planned(pipeline), [], cupy.cuda.runtime.streamCreate()
    with streams[0]:
        function(1), function(1)
    with cupy.cuda.ExternalStream(handle):
        function(2, hook=kept.append)
    cupy.cuda.runtime.streamDestroy(handle)
    kept.clear()
    with streams[0]:
        assert values(function(3)) == {3}


@pytest.mark.parametrize("result_size", [KiB, 4 * KiB])
def test_a_first_call_that_fills_a_cache_is_recorded_again(pool, new, copied, result_size):
    cache = []

    @planned
    def function(_):
        if not cache:
            cache.append(new(4 * KiB))
        return copied(copied(new(4 * KiB))[:result_size])

    result = None
    for _ in range(6):
        result = function(result)
    before, asked = function.stats(), requests(pool)
    for _ in range(10):
        result = function(result)
    after = function.stats()
    assert (after.hits - before.hits, after.fallbacks - before.fallbacks, requests(pool) - asked) == (20, 0, 10)


@pytest.mark.parametrize("allocator", ["cupool", "another cupool", "cupy"])
def test_an_idle_arena_gives_way_to_any_allocation(sim, cupy, pipeline, values, allocator):
    sim.configure(capacity="32MiB")
    first = cupy.get_default_memory_pool() if allocator == "cupy" else cupool.MemoryPool()
    second = cupool.MemoryPool() if allocator == "another cupool" else first
    function = planned(pipeline)
    with cupy.cuda.using_allocator(first.malloc):
        function(1, 8 * MiB), function(1, 8 * MiB)
    assert function.stats().arena_bytes == 16 * MiB
    with cupy.cuda.using_allocator(second.malloc):
        cupy.empty(24 * MiB, "u1")
        assert function.stats().arena_bytes == 0
        assert values(function(2, 8 * MiB)[:8]) == {2} and function.stats().hits == 6


def test_an_arena_stays_while_it_is_in_use_and_while_memory_is_plentiful(pool, pipeline, values):
    def run_short(_):
        with pytest.raises(MemoryError):
            pool.malloc(8 * MiB)

    function = planned(pipeline)
    function(1), function(1)
    pool.set_limit(8 * MiB)
    assert values(function(2, hook=run_short)) == {2}
    gc.collect()
    assert (function.stats().arena_bytes, function.stats().fallbacks) == (8 * KiB, 0)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("call", ["recorded", "first replay", "replay"])
def test_an_interrupted_call_leaves_nothing_behind(pool, cupy, streams, call):
    def body():
        first, second = cupy.empty(KiB, "u1"), cupy.empty(KiB, "u1")
        pool.record_stream(second, streams[1])
        del first, second
        cupy.empty(2 * KiB, "u1")

    def prepare():
        function.reset()
        assert pool.used_bytes() == 0
        for _ in range(["recorded", "first replay", "replay"].index(call)):
            function()

    def check():
        assert cupy.cuda.get_allocator() == pool.malloc
        function()
        before = function.stats()
        function()
        assert (function.stats().hits - before.hits, function.stats().fallbacks) == (2, 0)
        prepare()

    function = planned(body, time_limit=0)
    with streams[0]:
        prepare()
        assert interrupted_at_each_step(function, check) > 50


def test_interrupted_calls_do_not_count_against_the_plan(pool, pipeline):
    def interrupt(_):
        raise KeyboardInterrupt

    function = planned(pipeline)
    function(1)
    for _ in range(4):
        with pytest.raises(KeyboardInterrupt):
            function(1, hook=interrupt)
    function(1)
    assert function.stats().recordings == 1
