"""The dry run's verdict, where the program does not simply run to its end or die of the error."""

import json
import os
import signal
import subprocess
import textwrap

import pytest
from run.command import DRY, RUN

MiB = 1 << 20
# Each function fails with a size of its own. Its docstring says whether the program got over that.
WAYS_TO_FAIL = """
import asyncio, concurrent.futures, contextlib, cupy, functools, multiprocessing.pool, threading
import library
threads = concurrent.futures.ThreadPoolExecutor(1)

def caught(fail):
    "True"
    try: fail()
    except MemoryError: pass
def suppressed(fail):
    "True"
    with contextlib.suppress(MemoryError): fail()
def kept(fail, errors=[]):
    "True"
    try: fail()
    except MemoryError as error: errors.append(error)
def wrap(fail):
    try: fail()
    except MemoryError: raise RuntimeError("too large")
def wrapped_and_caught(fail):
    "True"
    with contextlib.suppress(RuntimeError): threads.submit(wrap, fail).result()
def fetched_and_caught(fail):
    "True"
    with contextlib.suppress(MemoryError): threads.submit(fail).result()
def looked_at(fail):
    "True"
    threads.submit(fail).exception()
def awaited_and_caught(fail):
    "True"
    async def main():
        with contextlib.suppress(MemoryError): await asyncio.to_thread(fail)
    asyncio.run(main())
def never_fetched(fail):
    "False"
    concurrent.futures.wait([threads.submit(fail)])
def kept_and_never_fetched(fail, futures=[]):
    "False"
    futures.append(threads.submit(fail))
    concurrent.futures.wait(futures)
def wrapped_and_never_fetched(fail):
    "False"
    concurrent.futures.wait([threads.submit(wrap, fail)])
def in_an_old_thread_pool(fail):
    "False"
    with multiprocessing.pool.ThreadPool(1) as pool: pool.apply_async(fail).wait()
def in_a_thread(fail):
    "False"
    thread = threading.Thread(target=wrap, args=[fail]); thread.start(); thread.join()
def never_awaited(fail):
    "False"
    async def task(): fail()
    async def main(): await asyncio.wait([asyncio.create_task(task())])
    asyncio.run(main())
def caught_by_a_library(fail):
    "None"
    library.swallow(fail)

ways = [way for way in list(globals().values()) if callable(way) and way.__doc__ in ("True", "False", "None")]
for number, way in enumerate(ways):
    way(functools.partial(cupy.empty, (2 + number) << 30, "b"))
    cupy.empty(8)
    print(way.__name__, way.__doc__)

import json
from cupool.cli._run import _outcome, _process, _refusals, _settings
def leave(*_):
    notes = _outcome.work_out(_settings.Settings.inherited()).notes
    print(json.dumps([str(each.is_handled) for each in _refusals.find(notes)]))
_process.Process._report = leave  # in place of the summary, which names only one failure
"""


def test_a_failure_is_handled_only_if_the_programs_own_code_caught_it(run, tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/library.py").write_text("def swallow(f):\n try: f()\n except MemoryError: pass")
    result = run(WAYS_TO_FAIL, *DRY, "job.py", env={"PYTHONPATH": str(tmp_path / "site-packages")})
    *lines, found = result.stdout.splitlines()
    expected = dict(map(str.split, lines))
    assert len(expected) == 14
    assert dict(zip(expected, json.loads(found), strict=True)) == expected


def test_a_task_that_fails_unseen_does_not_fit(dry):
    code = """
        import concurrent.futures, cupy
        kept = cupy.empty(100)
        with concurrent.futures.ThreadPoolExecutor(2) as threads:
            for size in (100, 20 << 30, 100):
                threads.submit(lambda size: cupy.empty(size, "b"), size)
    """
    found, result = dry(code)
    assert (result.returncode, found["verdict"]) == (0, "does not fit")
    assert "job.py:5 (<lambda>) asks for 20.00 GiB" in found["sentence"]
    assert "never caught it" in found["remarks"][0] and "timing" in found["remarks"][1]


def test_a_task_that_dies_unseen_of_another_error_leaves_the_verdict_unknown(dry):
    code = """
        import concurrent.futures, cupy
        with concurrent.futures.ThreadPoolExecutor(1) as threads:
            threads.submit(lambda: cupy.empty(8).reshape(3))
    """
    found, _ = dry(code)
    assert (found["verdict"], "ValueError in a task" in found["reason"]) == ("unknown", True)


def test_an_error_from_a_worker_process_can_be_caught_by_its_parent(dry):
    code = """
        import concurrent.futures, cupy, multiprocessing
        def work(size): cupy.empty(size, "b")
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as workers:
            try: workers.submit(work, 2 << 30).result()
            except MemoryError: workers.submit(work, 100).result()
    """
    found, result = dry(code)
    assert (found["verdict"], "does not fit" in result.stderr) == ("fits", False)


@pytest.mark.parametrize(("cache_is_the_cause", "rest"), [(False, "pass"), (True, "del held")])
def test_a_request_outside_the_pool_has_its_line_and_size(dry, cache_is_the_cause, rest):
    code = f"""
        import cupy
        held = cupy.empty(800 << 20, "b")
        {rest}
        try: cupy.cuda.Memory(400 << 20)
        except Exception as error: print("gave up:", error)
    """
    found, _ = dry(code)
    assert found["verdict"] == "does not fit"
    assert "job.py:4 (<module>) asks for 400.00 MiB outside the pool" in found["reason"]
    assert ("idle in the pool's cache" in found["reason"]) == cache_is_the_cause
    assert ("free_all_blocks" in found["remarks"][0]) == cache_is_the_cause


def test_a_request_that_fails_with_no_error_is_not_passed_over(dry):
    code = """
        import ctypes, cupy
        x = cupy.empty(8)
        ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(2 << 30))
    """
    found, _ = dry(code)
    assert (found["verdict"], "2.00 GiB outside the pool failed" in found["reason"]) == ("unknown", True)


@pytest.mark.parametrize(
    "first", ["from cupyx.scipy import ndimage", "import cupy_backends.cuda.libs.cublas, cupyx.scipy.sparse.linalg"]
)
def test_cupys_modules_may_be_imported_in_any_order(dry, first):
    found, result = dry(f"{first}\nimport cupy, cupyx\ncupyx.scipy.sparse.eye(9) @ cupy.fft.fft(cupy.ones(9))")
    assert (result.returncode, found["verdict"], found["other_allocator"]) == (0, "fits", False)


def test_an_unknown_size_gives_no_room_to_spare_and_sparse_work_no_advice_to_compute(run):
    code = "import cupy\nfrom cupyx.scipy import sparse\na = sparse.csr_matrix(cupy.ones((50, 50)))"
    summary = run(code, *DRY, "job.py").stderr
    assert "verdict: unknown for 1.00 GiB: a size at job.py:3" in summary
    assert [words for words in ("fits", "to spare", "--compute") if words in summary] == []


def test_the_room_to_spare_is_what_the_peak_leaves(dry):
    code = """
        import cupy
        for size in (300, 100, 500):
            x = cupy.empty(size << 20, "b")
        outside = cupy.cuda.Memory(50 << 20)
    """
    found, _ = dry(code)
    spare = (1 << 30) - found["peak_held_bytes"] - found["other_bytes"]
    assert found["sentence"] == f"fits in 1.00 GiB with {spare / MiB:.2f} MiB to spare."
    assert found["remarks"] == []


def test_a_rank_that_runs_out_gives_its_verdict_before_it_waits_for_the_others(tmp_path):
    code = """
        import atexit, cupy, time
        atexit.register(time.sleep, 600)  # as MPI_Finalize does
        cupy.empty(2 << 30, "b")
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(code).lstrip())
    rank = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}
    with subprocess.Popen(
        [*RUN, *DRY, "job.py"], cwd=tmp_path, env=os.environ | rank, stderr=subprocess.PIPE, text=True
    ) as job:
        try:
            verdict = next(line for line in job.stderr if "verdict" in line)
            assert job.poll() is None
        finally:
            job.send_signal(signal.SIGKILL)
    assert verdict.startswith("cupool: verdict for rank 1: does not fit in 1.00 GiB: job.py:3 (<module>) asks for 2.00")
