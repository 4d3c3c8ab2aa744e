"""Idle FFT plans give way. The caches and the transforms are CuPy's, and the plans are the simulator's stand-ins."""

import gc
import sys
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import blocks
import pytest
from support import run_python

import cupool
from cupool.sim import _cupy_fft

MiB = 1 << 20
ROW = 1 << 17  # complex64 elements in 1 MiB


@pytest.fixture
def cufft(pool, cupy, monkeypatch):
    """Its `plans` refer weakly to every plan that has run, by batch. A transform only writes to the work area."""
    module = types.ModuleType("cupy.cuda.cufft")
    module.plans, module.during = {}, lambda: None

    def transform(plan, a, out, direction):
        module.plans[plan.batch] = weakref.ref(plan)
        module.during()
        plan.work_area.memset_async(0, 8)

    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(vars(cupy.cuda), "cufft", module)
    monkeypatch.setattr(_cupy_fft.Plan, "transform", None, raising=False)
    _cupy_fft.install(transform)
    yield module
    cupy.fft.config.get_plan_cache().clear()


@pytest.fixture
def fft(cupy, cufft):
    """Leaves a plan with a work area of that many MiB in the cache. It needs three times as much while it runs."""

    def fft(mebibytes):
        cupy.fft.fft(cupy.empty((mebibytes, ROW), "F"))

    return fft


def alive(cufft):
    return sorted(batch for batch, plan in cufft.plans.items() if plan())


def test_a_job_over_many_lengths_fits():
    code = """
        import cupool, cupool.sim
        cupool.sim.enable(capacity="1GiB", data=False)
        from cupool.sim import _dry
        _dry.attach(print)
        import cupy, cupyx.scipy.fft, cupyx.scipy.signal
        pool = cupool.install()
        for n in range(100, 120):
            cupy.fft.fft(cupy.empty((n, 1 << 17), "F"))
            cupy.fft.fftn(cupy.empty((n, 256, 512), "F"))
            cupyx.scipy.fft.irfft2(cupy.empty((n, 256, 257), "F"))
        print(pool.stats().host_bytes, cupool.sim.violations())
    """
    assert run_python(code).stdout == "0 []\n"


def test_the_oldest_go_first_and_no_more_than_needed(pool, fft, cufft, cupy):
    for size in (100, 101, 102, 103, 100):
        fft(size)
    assert alive(cufft) == [100, 101, 102, 103]
    pool.malloc(770 * MiB)
    assert alive(cufft) == [100, 103]
    assert [node.plan.batch for _, node in cupy.fft.config.get_plan_cache()] == [100, 103]
    fft(101)
    assert alive(cufft) == [100, 101, 103]


def test_they_go_under_a_limit_and_before_an_overflow(pool, fft, cufft):
    pool = cupool.install(limit="700MiB", overflow="1GiB")
    fft(200)
    kept = pool.malloc(600 * MiB)
    assert (alive(cufft), pool.stats().host_bytes) == ([], 0)
    del kept


def test_every_threads_plans_go_in_one_order(pool, fft, cufft):
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for thread, size in ((first, 100), (second, 101), (first, 102), (second, 103)):
            thread.submit(fft, size).result()
        assert pool.snapshot().fft_plan_bytes == 406 * MiB
        pool.malloc(770 * MiB)
        assert alive(cufft) == [102, 103]
        first.submit(fft, 100).result()
    gc.collect()
    assert alive(cufft) == []


def test_another_devices_plans_stay(pool, fft, cufft, cupy):
    with cupy.cuda.Device(1):
        fft(100)
    fft(200)
    pool.malloc(1000 * MiB)
    assert alive(cufft) == [100]
    pool.device(1).malloc(1000 * MiB)
    assert alive(cufft) == []


def test_a_running_calls_plan_stays_cached(pool, fft, cufft):
    running, finish = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(fft, 100).result()
        cufft.during = lambda: (running.set(), finish.wait())
        call = thread.submit(fft, 200)
        running.wait()
        try:
            with pytest.raises(MemoryError):
                pool.malloc(500 * MiB)
        finally:
            finish.set()
        call.result()
        assert alive(cufft) == [200]


def test_a_plan_outlives_its_queued_work(pool, sim, fft, cufft, cupy):
    sim.configure(streams="lazy")
    fft(200)
    stream = blocks.stream()
    finished = []
    with ThreadPoolExecutor(1) as thread:
        thread.submit(stream.use).result()
        thread.submit(fft, 100).result()
        weakref.finalize(cufft.plans[100](), lambda: finished.append(work.done))

        def queue_more():
            fft(100)
            return stream.record()

        # The pool's own wait is over, and this work comes just before the plan is chosen.
        work = thread.submit(queue_more).result()
        assert cupool._alloc.shortage.release_fft_plans(0, 300 * MiB)
    assert finished == [True]


def test_a_plan_that_is_used_during_the_wait_stays(pool, fft, cufft, monkeypatch):
    from cupool._cupy import fft_plans

    with ThreadPoolExecutor(1) as thread:
        thread.submit(fft, 100).result()
        wait = types.SimpleNamespace(CP_OK=0, cp_wait_for_devices=lambda: thread.submit(fft, 100).result() or 0)
        monkeypatch.setattr(fft_plans, "lib", wait)
        fft_plans.drop_idle(0, MiB)
        assert alive(cufft) == [100]


@pytest.mark.parametrize("announced", [True, False])
def test_a_graphs_plan_stays_and_the_others_go(pool, fft, cufft, cupy, announced):
    runtime = cupy.cuda.runtime
    fft(100), fft(200)
    with blocks.stream() as stream:
        stream.begin_capture() if announced else runtime.streamBeginCapture(stream.ptr, 2)
        fft(100)
        graph = stream.end_capture() if announced else runtime.streamEndCapture(stream.ptr)
    fft(100)
    with pytest.raises(MemoryError):
        pool.malloc(1000 * MiB)
    assert alive(cufft) == [100]
    if not announced:
        runtime.graphDestroy(graph)


def test_nothing_is_dropped_during_a_capture(pool, fft, cufft):
    fft(200)
    with blocks.stream() as stream:
        stream.begin_capture()
        with pytest.raises(MemoryError):
            pool.malloc(900 * MiB)
        assert stream.end_capture() is not None
    assert alive(cufft) == [200]


def test_a_plan_that_the_program_was_given_stays(pool, fft, cufft, cupy):
    from cupyx.scipy.fftpack import get_fft_plan

    fft(100)
    cupy.fft.fft2(cupy.empty((101, 256, 512), "F"))
    get_fft_plan(cupy.empty((100, ROW), "F"), axes=1)
    get_fft_plan(cupy.empty((101, 256, 512), "F"), axes=(1, 2))
    fft(102)
    with pytest.raises(MemoryError) as caught:
        pool.malloc(1000 * MiB)
    assert alive(cufft) == [100, 101]
    assert "get_plan_cache().clear()" in str(caught.value) and "set_memsize" not in str(caught.value)


def test_a_cache_that_its_thread_is_shrinking_is_left_alone(pool, fft, cufft, cupy):
    """CuPy lets other threads run while it destroys a plan, and would crash if the next one went meanwhile."""
    destroying, finish = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: (fft(100), fft(101))).result()
        weakref.finalize(cufft.plans[100](), lambda: (destroying.set(), finish.wait()))
        shrinking = thread.submit(lambda: cupy.fft.config.get_plan_cache().set_size(0))
        destroying.wait()
        try:
            with pytest.raises(MemoryError):
                pool.malloc(1000 * MiB)
            assert alive(cufft) == [101]
        finally:
            finish.set()
        shrinking.result()


def test_the_program_may_change_its_cache(pool, fft, cufft, cupy):
    fft(100), fft(101), fft(102)
    cache = cupy.fft.config.get_plan_cache()
    del cache[next(iter(cache))[0]]
    pool.malloc(1000 * MiB)
    assert (alive(cufft), cache.get_curr_size(), cache.get_size()) == ([], 0, 16)


def test_uninstall_gives_cupy_its_functions_back(pool, fft, cufft, cupy):
    fft(100)
    cupool.uninstall()
    assert cupy.fft._fft.get_plan_cache is cupy.fft._cache.get_plan_cache
    assert not hasattr(cupy.fft._fft._exec_fft, "__wrapped__")
    pool = cupool.install()
    fft(100), fft(200)  # the first may have gone into a graph meanwhile
    pool.malloc(900 * MiB)
    assert alive(cufft) == [100]
