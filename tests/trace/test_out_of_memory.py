import copy
import pickle
import re
import types

import pytest
from support import run_python

import cupool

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
    assert "`cupool run` names the lines" in advice(refusal(pool, 1000 * MiB))
    with cupool.record(tmp_path / "job.csv"):
        kept = [cupy.empty(300 * MiB, "b") for _ in range(2)]
        error = refusal(pool, 400 * MiB)
    assert "700.00 MiB  live, in 3 blocks" in str(error)
    assert re.search(r"Largest live blocks:\n +300.00 MiB  \S+test_out_of_memory.py:\d+", str(error))
    assert re.search(r"hold \d\d.00 MiB less .* 600.00 MiB in 2 blocks, comes from \S+test_out_of", advice(error))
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
    assert "drop the CUDA graphs" in advice(error)
    del graph


def test_a_capture_in_progress(pool, cupy, refusal):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        cupy.zeros(8, "b")
        assert "whole device" in advice(refusal(pool, 2 << 30))
        pool.snapshot()
        assert stream.end_capture() is not None


def test_the_fft_plan_cache(pool, cupy, refusal, monkeypatch):
    # cuFFT cannot run here, so the plan is a stand-in. The cache is CuPy's.
    plan = type("Plan", (), {"gpus": None, "work_area": pool.malloc(600 * MiB)})()
    cache = cupy.fft.config.get_plan_cache()
    monkeypatch.setattr(cupy.cuda, "cufft", types.SimpleNamespace(Plan1d=type(plan), PlanNd=type(plan)), raising=False)
    cache[("key",)] = plan
    try:
        error = refusal(pool, 600 * MiB)
    finally:
        cache.clear()
    assert "600.00 MiB  of that held by CuPy's FFT plan cache" in str(error)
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
    assert "use the vmm backend" in advice(refusal(split, 600 * MiB))
    del kept
