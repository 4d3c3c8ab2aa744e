"""`cupool.record` and `pool.snapshot()`, with real CuPy."""

import csv
import datetime
import gc
import gzip
import signal
import sys
import threading
import weakref
from pathlib import Path

import pandas
import pytest
from support import run_python

import cupool
from cupool._diagnosis import call_sites
from cupool._diagnosis.snapshot import LiveBlock
from cupool._util.sites import SiteUse
from cupool.trace import Recording
from cupool.trace._readers._read import open_log, read
from cupool.trace._report._summarise import summarise

MiB = 1 << 20
START = """
import os, sys, time, cupool, cupool.sim
cupool.sim.enable(data=False, streams="eager")
import cupy
pool = cupool.install()
"""


def here(offset=0):
    frame = sys._getframe(1)
    return f"{__file__}:{frame.f_lineno + offset} ({frame.f_code.co_name})"


def summary(path):
    return summarise(open_log(path))


@pytest.mark.parametrize("name", ["job.csv", "job.csv.gz"])
def test_a_trace_has_every_event_with_its_site(pool, cupy, tmp_path, name):
    stream = cupy.cuda.Stream()
    with cupool.record(tmp_path / name):
        first, first_site = cupy.zeros(1000, "b"), here()
        with stream, cupy.cuda.Device(0):
            second, second_site = cupy.tile(first, 3), here()
        with cupy.cuda.Device(1):
            cupy.empty(7, "b")
        pointer = first.data.ptr
        del first
    del second
    rows = pandas.read_csv(tmp_path / name)
    assert list(rows.columns[:6]) == ["Thread", "Time", "Action", "Pointer", "Size", "Stream"]
    assert rows[["Action", "Size", "Device"]].to_numpy().tolist() == [
        ["allocate", 1000, 0],
        ["allocate", 3000, 0],
        ["allocate", 7, 1],
        ["free", 7, 1],
        ["free", 1000, 0],
    ]
    now = datetime.datetime.now()
    written = datetime.datetime.combine(now, datetime.time.fromisoformat(rows.Time[0]))
    assert (now - written).total_seconds() % 86400 < 600
    assert rows.Site[:2].tolist() == [first_site, second_site]
    assert (rows.Pointer[0], rows.Stream[1], rows.Thread[0]) == (
        hex(pointer),
        hex(stream.ptr),
        threading.get_native_id(),
    )
    found = summary(tmp_path / name)
    assert (found.format, found.warnings, found.peak_live_bytes, found.live_bytes_at_end) == ("cupool", [], 4007, 3000)
    assert found.peak_held_bytes == sum(pool.device(device).stats().peak_held_bytes for device in (0, 1))


def test_the_first_format_still_opens():
    found = summary(Path(__file__).with_name("sample_v1.csv"))
    assert (found.events, found.peak_live_bytes, found.peak_held_bytes, found.warnings) == (4, 12582912, 16777216, [])
    assert found.sites_at_peak[0].site == "/home/user/a,b.py:7 (main)"


def test_blocks_from_before_count_but_are_no_allocations(pool, cupy, tmp_path):
    kept, dropped = cupy.empty(100, "b"), cupy.empty(20, "b")
    with cupool.record(tmp_path / "job.csv", sites=False):
        cupy.empty(3, "b")
        del dropped
    found = summary(tmp_path / "job.csv")
    assert (found.allocations, found.peak_live_bytes, found.live_bytes_at_end) == (1, 123, kept.nbytes)
    assert (found.has_sites, found.warnings) == (False, [])


def test_recordings_nest_and_survive_an_exception(pool, cupy, tmp_path):
    with cupool.record(tmp_path / "outer.csv"):
        cupy.empty(1, "b")
        with pytest.raises(KeyError), cupool.record(tmp_path / "inner.csv"):
            cupy.empty(2, "b")
            raise KeyError
        cupy.empty(3, "b")
    assert read(tmp_path / "outer.csv").size.tolist() == [1, 1, 2, 2, 3, 3]
    assert read(tmp_path / "inner.csv").size.tolist() == [2, 2]


def test_two_pools_on_a_device_add_up(pool, tmp_path):
    other = cupool.MemoryPool("malloc")
    with cupool.record(tmp_path / "job.csv"):
        blocks = pool.malloc(8 * MiB), other.malloc(16 * MiB)
    assert summary(tmp_path / "job.csv").peak_held_bytes == pool.total_bytes() + other.total_bytes()
    del blocks


@pytest.mark.parametrize("sites", [True, False])
def test_only_a_request_that_raises_is_a_failure(pool, cupy, tmp_path, sites):
    gc.disable()
    try:
        with cupool.record(tmp_path / "job.csv", sites=sites):
            cycle = [pool.malloc(600 * MiB)]
            cycle.append(cycle)
            del cycle
            kept = pool.malloc(700 * MiB)
            with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
                pool.malloc(500 * MiB)
    finally:
        gc.enable()
    found = summary(tmp_path / "job.csv")
    assert (found.failures, found.largest_failure_bytes, found.live_bytes_at_end) == (1, 500 * MiB, kept.mem.size)


def test_odd_file_names_stay_text(pool, tmp_path):
    with cupool.record(tmp_path / "job.csv"):
        for name in ('=1+1,"x"\n\x1b.py', "caf\xe9\udcff.py", "x" * 9000):
            exec(compile("pool.malloc(1)", name, "exec"), {"pool": pool})
    with (tmp_path / "job.csv").open(encoding="utf-8") as file:
        assert next(csv.DictReader(file))["Site"] == '\'=1+1,"x"??.py:1 (<module>)'
    log = open_log(tmp_path / "job.csv")
    list(log.batches())
    assert list(log.stacks.sites.values())[2:4] == ['=1+1,"x"??.py:1 (<module>)', "café\\udcff.py:1 (<module>)"]


def test_a_librarys_line_gives_way_to_the_users(pool, tmp_path):
    library = {"pool": pool}
    exec(compile("def make(): return pool.malloc(1)", "/env/site-packages/lib.py", "exec"), library)
    with cupool.record(tmp_path / "job.csv"):
        _, site = library["make"](), here()
        thread = threading.Thread(target=library["make"])
        thread.start()
        thread.join()
    assert pandas.read_csv(tmp_path / "job.csv").Site[:2].tolist() == [site, "/env/site-packages/lib.py:1 (make)"]


def test_recording_keeps_no_array_alive(pool, cupy, tmp_path):
    def work():
        return weakref.ref(local := cupy.ones(5)), local.size

    with cupool.record(tmp_path / "job.csv"):
        assert work()[0]() is None


def test_stacks_are_kept_with_no_recording(pool, cupy):
    def make():
        return cupy.ones(5), here()

    call_sites.keep()
    call_sites.keep()
    call_sites.release()
    try:
        recording = Recording(peaks=True)
        recording.stop()
        (kept, site), caller = make(), here()
    finally:
        call_sites.release()
    later = cupy.ones(3)
    recording = Recording(peaks=True)
    recording.stop()
    (stack, *amount), (no_stack, *other) = recording.peaks.stacks
    assert (amount, other) == ([kept.nbytes, 1], [later.nbytes, 1])
    assert (call_sites.name(stack), call_sites.callers(stack)[0], call_sites.passes(stack)) == (site, caller, 1)
    assert call_sites.stack(stack)[-3:-1] == (caller, site)
    assert call_sites.stack(stack)[-1].endswith("(ones)")
    assert call_sites.stack(no_stack) == ()


def test_peaks_with_no_file(pool, tmp_path):
    earlier = pool.malloc(1000)
    with cupool.record(tmp_path / "job.csv"):
        everything, new = Recording(peaks=True), Recording(peaks=True, count_earlier=False)
        first, site = pool.malloc(30), here()
        del earlier
        pool.malloc(500)
        everything.stop()
        new.stop()
    del first
    assert (everything.peaks.live_bytes, everything.peaks.start_bytes, everything.peaks.end_bytes) == (1030, 1000, 30)
    assert everything.peaks.sites == [SiteUse("(no call site)", 1000, 1), SiteUse(site, 30, 1)]
    assert (new.peaks.live_bytes, new.peaks.start_bytes, new.peaks.end_bytes) == (530, 0, 30)
    assert [use.bytes for use in new.peaks.sites] == [500, 30]


def test_bytes_in_host_memory_are_recorded(sim, cupy, tmp_path):
    sim.configure(capacity="128MiB", streams="eager")
    pool = cupool.MemoryPool(overflow="128MiB", compact="always")
    with cupool.record(tmp_path / "job.csv"):
        recording = Recording(peaks=True)
        with pytest.warns(RuntimeWarning, match="overflow"):
            blocks = [pool.malloc(50 * MiB) for _ in range(4)]
        on_host = pool.stats().host_bytes
        blocks.clear()
        recording.stop()
    found = summary(tmp_path / "job.csv")
    assert on_host >= 72 * MiB
    assert found.peak_host_bytes == recording.peaks.host_bytes == on_host
    assert found.peak_held_bytes <= 128 * MiB < found.peak_live_bytes
    assert pandas.read_csv(tmp_path / "job.csv").Host[:2].tolist() == [0, 0]


def test_a_bad_path_fails_at_once(pool, tmp_path):
    with pytest.raises(FileNotFoundError), cupool.record(tmp_path / "absent" / "job.csv"):
        pytest.fail("the block ran")


def test_it_says_when_cupool_is_not_in_use(tmp_path):
    result = run_python("import cupool\nwith cupool.record('job.csv'): pass", cwd=tmp_path)
    assert "call cupool.install()" in result.stderr


def test_no_deadlock_between_threads_with_and_without_the_gil(pool, tmp_path):
    """pytorch#97833. With no cache every allocation is a miss, which lets go of the GIL; hits and frees keep it."""
    uncached = cupool.MemoryPool(cache_limit=0)
    handed = []

    def allocate_by_missing():
        for _ in range(300):
            handed.append(uncached.malloc(3 * MiB))
            pool.free_all_blocks()

    def free_and_hit():
        for _ in range(40_000):
            handed.clear()
            pool.malloc(512)

    threads = [threading.Thread(target=work, daemon=True) for work in (allocate_by_missing, free_and_hit, free_and_hit)]
    with cupool.record(tmp_path / "job.csv.gz"):
        for thread in threads:
            thread.start()
        for _ in range(10):
            with cupool.record(tmp_path / "part.csv"):
                pass
            assert summary(tmp_path / "part.csv").warnings == []
        for thread in threads:
            thread.join(120)
            assert not thread.is_alive()
        handed.clear()
    found = summary(tmp_path / "job.csv.gz")
    assert (found.allocations, found.frees, found.live_bytes_at_end, found.warnings) == (80_300, 80_300, 0, [])


@pytest.mark.parametrize("name", ["job.csv", "job.csv.gz"])
def test_a_killed_job_leaves_a_trace(tmp_path, name):
    code = f"""{START}
with cupool.record({name!r}):
    size = os.path.getsize({name!r})
    kept = pool.malloc(1234)
    while os.path.getsize({name!r}) == size:
        time.sleep(0.01)
    os.kill(os.getpid(), 9)
"""
    assert run_python(code, cwd=tmp_path, check=False).returncode == -signal.SIGKILL
    found = summary(tmp_path / name)
    assert found.live_bytes_at_end == 1234
    assert "cut off" in found.warnings[0]
    assert len(pandas.read_csv(tmp_path / name)) == 1


@pytest.mark.parametrize("name", ["job.csv", "job.csv.gz"])
def test_a_full_disk_stops_the_recording_and_not_the_job(tmp_path, name):
    code = f"""{START}
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
with cupool.record({name!r}):
    for size in range(1, 100_000):
        pool.malloc(size)
with cupool.record("/dev/full"):
    pool.malloc(1)
print("done")
"""
    result = run_python(code, cwd=tmp_path)
    assert result.stdout == "done\n"
    assert f"recording to {name} has stopped (File too large)" in result.stderr
    assert "RuntimeWarning: the trace /dev/full is incomplete, as its recording stopped: No space left" in result.stderr
    found = summary(tmp_path / name)
    assert found.events > 400
    assert "cut off" in found.warnings[0]


def test_a_fork_and_an_exit_leave_the_trace_whole(tmp_path):
    code = f"""{START}
recording = cupool.record("job.csv.gz")
recording.__enter__()
kept = pool.malloc(5)
if os.fork() == 0:
    del kept
    sys.exit()
os.wait()
pool.malloc(6)
"""
    assert run_python(code, {"PYTHONWARNINGS": "ignore::DeprecationWarning"}, cwd=tmp_path).stderr == ""
    trace = read(tmp_path / "job.csv.gz")
    assert (trace.size.tolist(), trace.warnings) == ([5, 6, 6], ())
    assert gzip.decompress((tmp_path / "job.csv.gz").read_bytes()).count(b"\n") == 4


def test_memory_is_bounded(tmp_path):
    code = f"""{START}
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
with cupool.record("/dev/null"):
    for count in (100_000, 500_000):
        before = resident()
        for _ in range(count):
            pool.malloc(1)
print(resident() - before)
"""
    assert int(run_python(code, cwd=tmp_path).stdout) < 4 * MiB  # the last round's rows would take 56 MB


def test_snapshot(pool, cupy, tmp_path):
    before = [pool.malloc(10) for _ in range(300)]
    with cupool.record(tmp_path / "job.csv"):
        names = {"pool": pool}
        exec(compile("x = pool.malloc(3 << 20)", "<b>.py", "exec"), names)
        pool.malloc(8 * MiB)
        snapshot = pool.snapshot()
    assert snapshot.blocks[0] == LiveBlock(names["x"].ptr, 3 * MiB, 0, "<b>.py:1 (<module>)")
    assert [(use.bytes, use.blocks) for use in snapshot.by_site()] == [(3 * MiB, 1), (3000, len(before))]
    assert (snapshot.live_bytes, snapshot.cached_bytes) == (pool.used_bytes(), pool.free_bytes())
    assert snapshot.held_bytes + snapshot.outside_bytes + snapshot.device_free_bytes == 1 << 30
    assert "&lt;b&gt;.py:1 (&lt;module&gt;)" in snapshot._repr_html_()
    assert "3.00 MiB  <b>.py:1" in repr(snapshot)
    assert (pool.device(2).snapshot().device, pool.device(2).snapshot().blocks) == ("gpu2", ())
    assert cupy.cuda.Device().id == 0
