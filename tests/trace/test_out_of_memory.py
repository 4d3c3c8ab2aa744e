import collections
import copy
import functools
import gc
import pickle
import re
import subprocess
import sys
import sysconfig
import types

import pytest
from support import run_python

import cupool
from cupool._diagnosis.places import origin

MiB = 1 << 20


@pytest.fixture
def refusal(cupy):
    def refusal(pool, size):
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError) as caught:
            pool.malloc(size)
        return caught.value

    return refusal


def advice(error):
    return str(error).partition("Most likely to help: ")[2]


def test_it_is_cupys_error_and_pickles(pool, cupy, refusal):
    error = refusal(pool, 2 << 30)
    assert type(error) is cupy.cuda.memory.OutOfMemoryError
    assert str(error).startswith("Out of memory allocating 2,147,483,648 bytes (allocated so far: 0 bytes).")
    assert "more than the whole device" in advice(error)
    twice = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(error))))
    for again in (twice, copy.copy(error), copy.deepcopy(error)):
        assert (type(again), str(again)) == (type(error), str(error))
    code = "import pickle, sys; print(pickle.loads(bytes.fromhex(sys.argv[1]))); assert 'cupool' not in sys.modules"
    assert run_python(code, args=[pickle.dumps(error).hex()]).stdout == f"{error}\n"


def test_live_arrays_are_named_while_recording(pool, cupy, refusal, tmp_path):
    early = cupy.empty(100 * MiB, "b")
    with cupool.record(tmp_path / "job.csv"):
        kept = [cupy.empty(300 * MiB, "b") for _ in range(2)]
        error = refusal(pool, 400 * MiB)
    assert "700.00 MiB  live, in 3 blocks" in str(error)
    assert re.search(r"Largest live blocks:\n +300.00 MiB  \S+test_out_of_memory.py:\d+", str(error))
    assert re.search(
        r"free [\d.]+ MiB before \S+:\d+: .* `kept` in test_live.* holds 2 arrays, 600.00 MiB", advice(error)
    )
    del early, kept
    assert pool.used_bytes() == 0


def test_the_limit(pool, refusal):
    pool.set_limit(64 * MiB)
    kept = pool.malloc(40 * MiB)
    assert "raise the limit" in advice(refusal(pool, 40 * MiB))
    assert "raise the limit" not in advice(refusal(pool, 1000 * MiB))
    del kept


def test_memory_outside_the_pool(pool, cupy, refusal):
    outside = cupy.cuda.Memory(800 * MiB)
    error = refusal(pool, 400 * MiB)
    assert "800.00 MiB  held outside the pool" in str(error)
    assert "nvidia-smi" in advice(error)
    del outside


def test_graphs(pool, cupy, refusal):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        cupy.zeros(600 * MiB, "b")
        graph = stream.end_capture()
    error = refusal(pool, 600 * MiB)
    assert "600.00 MiB  held by graphs" in str(error)
    assert "drop the CUDA graphs" in advice(error) and "`with cupool.SharedScratch():`" in advice(error)
    del graph


def test_graphs_that_fill_the_gpu_as_they_are_captured(pool, cupy):
    def capture(graphs):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            for _ in range(5):
                stream.begin_capture()
                try:
                    cupy.zeros(300 * MiB, "b")
                finally:
                    graphs.append(stream.end_capture())

    graphs = []
    with pytest.raises(MemoryError) as caught:
        capture(graphs)
    assert "SharedScratch" in advice(caught.value)
    graphs.clear()
    with cupool.SharedScratch():
        capture(graphs)


def test_a_capture_in_progress(pool, cupy, refusal):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        cupy.zeros(8, "b")
        assert "whole device" in advice(refusal(pool, 2 << 30))
        pool.snapshot()
        assert stream.end_capture() is not None


def test_the_fft_plan_cache(pool, cupy, refusal, monkeypatch):
    # cuFFT cannot run here, so the plan is a stand-in. The cache is CuPy's.
    plan = type("Plan", (), {"gpus": None})()
    plan.work_area = pool.malloc(600 * MiB)
    cache = cupy.fft.config.get_plan_cache()
    monkeypatch.setattr(cupy.cuda, "cufft", types.SimpleNamespace(Plan1d=type(plan), PlanNd=type(plan)), raising=False)
    cache[("key",)] = plan
    del plan, cache
    try:
        error = str(refusal(pool, 600 * MiB))
    finally:
        cupy.fft.config.get_plan_cache().clear()
    assert "600.00 MiB  of the live memory is in CuPy's FFT plan cache" in str(error)
    assert "CuPy's FFT plan cache holds 600.00 MiB in 1 block" in error
    assert "get_plan_cache().clear()" in advice(error)


def test_the_error_survives_a_fault_in_its_account(pool, cupy, refusal, monkeypatch):
    monkeypatch.setattr(cupy.fft.config, "get_plan_cache", None)
    assert str(refusal(pool, 2 << 30)) == "Out of memory allocating 2,147,483,648 bytes (allocated so far: 0 bytes)."


def test_a_device_that_cupys_fft_cache_has_not_counted():
    code = """
        import cupool.sim
        cupool.sim.enable(devices=2)
        import cupy
        cupy.cuda.get_current_stream()
        cupool.sim.enable(devices=1)
        cupy.fft.config.get_plan_cache()
        cupool.sim.enable(devices=2)
        print(cupool.MemoryPool().device(1).snapshot().fft_plan_bytes)
    """
    assert run_python(code).stdout == "0\n"


def test_memory_in_pieces(pool, refusal):
    split = cupool.MemoryPool("malloc")
    split.malloc(800 * MiB)
    kept = split.malloc(300 * MiB)
    assert advice(refusal(split, 600 * MiB)).startswith('use `cupool.MemoryPool(backend="vmm")`')
    assert "vmm" not in advice(refusal(split, 900 * MiB))
    del kept


def test_under_mpi_vmm_comes_with_its_conditions(pool, refusal, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    split = cupool.MemoryPool()
    split.malloc(800 * MiB)
    kept = split.malloc(300 * MiB)
    text = advice(refusal(split, 600 * MiB))
    assert re.match(r"if all your MPI messages are host arrays, or are made inside .*ipc_memory.*backend=\"vmm", text)
    assert "gpu1" not in advice(refusal(split, 900 * MiB))  # it is another rank's
    del kept


def test_vmm_is_not_advised_on_a_device_without_it(pool, sim, refusal):
    sim.configure(vmm=False)
    split = cupool.MemoryPool("malloc")
    split.malloc(800 * MiB)
    kept = split.malloc(300 * MiB)
    assert "vmm" not in advice(refusal(split, 600 * MiB))
    del kept


LEAK = """
    import cupool, cupool.sim
    cupool.sim.enable(capacity="16GiB", data=False)
    import cupy as cp
    cupool.install()

    def smooth(volume):
        return cp.empty_like(volume)

    volume = cp.empty((512, 512, 512), cp.float32)
    cache = {}
    with cupool.record("job.csv"):
        for i in range(100):
            preview = smooth(volume).shape
            cache[i] = smooth(volume)[0]
"""


def test_a_leak_of_views_ends_a_program(tmp_path):
    text = run_python(LEAK, cwd=tmp_path, check=False).stderr
    assert "`cache` in __main__ holds 31 views of 1.00 MiB that keep 15.50 GiB alive: shape (512, 512), float32" in text
    assert "every time it ran, 15.50 GiB in 31 blocks so far: <string>:8 (smooth), called from <string>:15" in text
    assert advice(text).startswith("call .copy() on the views that you keep in `cache`, which would free 15.47 GiB")


def test_a_launcher_is_not_shown_as_a_caller():
    launcher = f"{sysconfig.get_path('scripts')}/pytest:6 (<module>)"
    assert origin("a.py:1 (f)", ("a.py:5 (test_f)", launcher)) == "a.py:1 (f), called from a.py:5 (test_f)"


def test_a_ring_of_arrays_has_not_grown(pool, cupy, refusal, tmp_path):
    ring = collections.deque(maxlen=8)
    with cupool.record(tmp_path / "job.csv"):
        for _ in range(50):
            ring.append(cupy.empty(100 * MiB, "b"))
    error = refusal(pool, 400 * MiB)
    assert "`ring`" in advice(error) and "every time it ran" not in str(error)


def test_a_leak_comes_before_a_remedy_that_would_only_put_it_off(pool, cupy, refusal):
    pool.set_limit(500 * MiB)
    rows = [cupy.empty((100, MiB), "b")[0] for _ in range(5)]
    assert "views that you keep in `rows`" in advice(refusal(pool, MiB))
    del rows


def attempt(cupy):
    first = cupy.empty(600 * MiB, "b")
    return first, cupy.empty(600 * MiB, "b")


def test_the_failed_functions_variables_are_named(pool, cupy):
    with pytest.raises(MemoryError) as caught:
        attempt(cupy)
    assert re.search(r"Start here: `first` in attempt \(\S+:\d+\) holds an array of 600.00 MiB\.", str(caught.value))


def test_temporaries_are_told_apart(pool, cupy):
    with pytest.raises(MemoryError) as caught:
        max(cupy.empty(600 * MiB, "b"), cupy.empty(600 * MiB, "b"))
    again = cupy.empty(500 * MiB, "b")  # at the same address
    assert "the line that failed holds an array of 600.00 MiB: shape (629145600,), int8" in str(caught.value)
    assert "`again`" not in str(caught.value)
    del again


def test_a_variable_that_is_deleted_before_the_message_is_no_temporary(pool, cupy, refusal):
    early = cupy.empty(600 * MiB, "b")
    error = refusal(pool, 500 * MiB)
    del early
    assert "600.00 MiB  held by variables that were deleted before this message was printed" in str(error)
    assert "temporary" not in advice(error) and "`cupool run` names the lines" in advice(error)


def test_a_retry_inside_the_except_block(pool, cupy):
    with pytest.raises(MemoryError) as caught:
        try:
            attempt(cupy)
        except MemoryError:
            cupy.empty(500 * MiB, "b")
    assert re.search(r"the exception being handled holds .* through `first` in attempt", str(caught.value))
    assert "after the `except` block" in advice(caught.value)


def test_kept_errors(pool, cupy, refusal):
    errors = []
    try:
        attempt(cupy)
    except MemoryError as error:
        errors.append(error)
    assert re.match(r"keep the text of an error.* `errors` in .* 600.00 MiB", advice(refusal(pool, 500 * MiB)))


def test_a_function_cache(pool, cupy, refusal):
    load = functools.cache(lambda key: cupy.empty(300 * MiB, "b"))
    load(1), load(2)
    assert advice(refusal(pool, 500 * MiB)).startswith("call `load.cache_clear()`")


def test_the_prompts_saved_traceback_and_its_release():
    typed = [
        "import cupool.sim; cupool.sim.enable(capacity='1GiB', data=False); import cupy; pool = cupool.install()",
        "def work(): first = cupy.empty(600 << 20, 'b'); return cupy.empty(600 << 20, 'b')\n",
        "work()",
        "work()",
        "1 / 0",
        "work()",
        "import sys; sys.last_exc = sys.last_value = sys.last_traceback = None",
        "print(pool.used_bytes())\n",
    ]
    result = subprocess.run([sys.executable, "-i"], input="\n".join(typed), capture_output=True, text=True, timeout=300)
    assert f"run `{typed[-2]}` and try again: the traceback of an earlier error kept 600.00 MiB" in result.stderr
    assert result.stdout == "0\n"


def test_a_retry_pays_nothing_for_the_text(pool, cupy, monkeypatch):
    from cupool._diagnosis import oom

    written = []
    write = oom._Account._write
    monkeypatch.setattr(oom._Account, "_write", lambda account: written.append(1) or write(account))
    try:
        attempt(cupy)
    except MemoryError as error:
        assert error.args[0].startswith("Out of memory allocating") and isinstance(error.args[0], str)
        assert not written
        assert str(error) == f"{error.args[0]}" and "Who holds it" in repr(error)
    assert written == [1]


@pytest.mark.parametrize("read", [str, pickle.dumps, id])
def test_the_error_keeps_nothing_alive(pool, cupy, read):
    mine = cupy.empty(MiB, "b")
    gc.disable()
    try:
        try:
            attempt(cupy)
        except MemoryError as error:
            read(error)
            message = error.args[0]
        del mine
        assert pool.used_bytes() == 0
    finally:
        gc.enable()
    assert "601.00 MiB  live" in str(message)


def test_compaction_that_was_not_allowed(pool, sim, cupy, refusal):
    sim.configure(capacity="16GiB")
    pool = cupool.install(compact="never")
    pool.malloc(16000 * MiB)
    kept = [pool.malloc(size * MiB) for size in (12, 20) * 500][::2]
    *_, note, _, last = str(refusal(pool, 9500 * MiB)).splitlines()
    assert re.fullmatch(r'Compaction would have freed .* only with compact="always"\.', note)
    assert advice(last).startswith('use `cupool.install(compact="always")`')
    assert "no other thread or library uses the GPU while an allocation is short of memory" in last
    pool.compact()
    kept.append(pool.malloc(9500 * MiB))


@pytest.mark.filterwarnings("ignore:gpu0 is full")
@pytest.mark.parametrize("budget", [None, "100MiB"])
def test_the_suggested_overflow_is_enough(pool, cupy, refusal, budget):
    pool = cupool.install(overflow=budget)
    kept = pool.malloc(900 * MiB)
    text = str(refusal(pool, 1000 * MiB))
    assert ("could not overflow" in text) == ("budget of 100.00 MiB is too small" in text) == bool(budget)
    (suggested,) = re.findall(r'cupool.install\(overflow="(\w+)"\)', text)
    assert suggested == "2GiB"
    del kept
    pool = cupool.install(overflow=suggested)
    kept = [pool.malloc(900 * MiB), pool.malloc(1000 * MiB)]
    assert pool.snapshot().host_bytes >= (1900 - 1024) * MiB
    del kept


def test_overflow_is_not_suggested_where_it_cannot_work(pool, refusal):
    assert "overflow=" not in str(refusal(cupool.MemoryPool("malloc"), 2 << 30))
    assert "overflow=" not in str(refusal(pool, 1 << 50))


def test_host_bytes(pool, cupy, refusal):
    away, here = cupy.empty(300 * MiB, "b"), cupy.empty(500 * MiB, "b")
    pool.offload(away)
    now = pool.snapshot()
    assert (now.host_bytes, now.held_bytes, now.live_bytes, now.cached_bytes) == (300 * MiB, 500 * MiB, 800 * MiB, 0)
    assert "in host memory" in now._repr_html_()
    assert "300.00 MiB  of the memory above is in host memory" in str(refusal(pool, 600 * MiB))
    del here


def test_a_restore_that_does_not_fit(pool, cupy):
    away = cupy.empty(600 * MiB, "b")
    pool.offload()
    here = cupy.empty(800 * MiB, "b")
    with pytest.raises(MemoryError) as caught:
        pool.restore()
    assert "Nothing is lost: 376.00 MiB stays in host memory" in advice(caught.value)
    assert "overflow=" not in str(caught.value)
    del away, here
