"""`cupool run`, in real processes."""

import importlib.util
import json
import os
import re
import signal
import subprocess
import sys

import pytest
from run.command import DRY, RUN
from support import ON_GPU

from cupool.trace._readers._read import open_log, read
from cupool.trace._report._summarise import summarise

MiB = 1 << 20


@pytest.mark.parametrize("program", [["job.py"], ["-m", "job"], ["."]])
def test_the_program_sees_what_python_shows_it(run, tmp_path, program):
    code = """
        import signal, sys
        print(sys.argv, sys.path, __name__, __file__, __spec__ and __spec__.name, sorted(globals()), input())
        print([signal.getsignal(number) for number in (2, 13, 15)], "cupy" in sys.modules, sys.customized)
        def fail():
            raise KeyError(1)
        fail()
    """
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("import sys; sys.customized = True")
    (tmp_path / "__main__.py").symlink_to("job.py")
    arguments = [*program, "--json", "-m", "--", "--help", "a b", ""]
    options = {"env": {"PYTHONPATH": str(tmp_path / "site")}, "input": "typed"}
    plain, ours = run(code, *arguments, command=[sys.executable], **options), run(code, *arguments, **options)
    assert "True" in plain.stdout
    assert (ours.returncode, ours.stdout) == (1, plain.stdout)
    assert ours.stderr.startswith(plain.stderr + "cupool: peak live 0 B")


@pytest.mark.parametrize(
    ("ending", "status", "summarised"),
    [
        ("sys.exit(7)", 7, True),
        ("raise SystemExit(3)", 3, True),
        ("exit('no input')", 1, True),
        ("os._exit(5)", 5, True),
        ("os.kill(os.getpid(), signal.SIGINT); time.sleep(60)", -signal.SIGINT, True),
        ("os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)", -signal.SIGTERM, False),
        ("signal.signal(15, lambda *_: sys.exit(9)); os.kill(os.getpid(), 15); time.sleep(60)", 9, True),
    ],
)
def test_however_it_ends_the_status_and_the_trace_are_kept(run, tmp_path, ending, status, summarised):
    code = f"import cupy, os, signal, sys, time; os.chdir('/'); x = cupy.empty(1234, 'b'); {ending}"
    result = run(code, *DRY, "--trace", "job.csv.gz", "job.py")
    assert (result.returncode, "stopped early" in result.stderr) == (status, summarised)
    assert read(tmp_path / "job.csv.gz").peak_live_bytes == 1234


def test_an_interrupt_before_cupy_is_imported_still_ends_by_the_signal(run, tmp_path):
    """Python forgets the interrupt if an exit handler evaluates a string, as importing a dataclass does."""
    result = run("raise KeyboardInterrupt", "--html", "job.html", "job.py")
    assert (result.returncode, (tmp_path / "job.html").exists()) == (-signal.SIGINT, True)


@pytest.mark.parametrize("ending", ["raise SystemExit(0)", "with contextlib.suppress(SystemExit): sys.exit(2)"])
def test_an_exit_that_is_no_failure_still_fits(dry, ending):
    found, _ = dry(f"import contextlib, cupy, sys\ncupy.show_config()\nx = cupy.empty(1234, 'b')\n{ending}")
    assert found["verdict"] == "fits"


def test_a_child_that_fails_makes_the_verdict_unknown(dry):
    code = """
        import subprocess, sys
        subprocess.run([sys.executable, "-c", "import cupy; cupy.empty(8); raise SystemExit(4)"])
    """
    found, result = dry(code)
    assert (result.returncode, found["verdict"], "exit status 4" in found["reason"]) == (0, "unknown", True)


def test_only_killed_children_that_used_the_gpu_are_listed(dry):
    code = """
        import cupy, os
        for size in (0, 100):
            if not (child := os.fork()):
                x = size and cupy.empty(size)
                os.kill(os.getpid(), 9)
            os.waitpid(child, 0)
        print(child)
    """
    found, result = dry(code)
    assert [(it["pid"], it["finished"]) for it in found["children"]] == [(int(result.stdout.split()[0]), False)]
    assert (found["verdict"], "killed" in found["reason"]) == ("unknown", True)


def test_the_page_shows_the_process_with_the_highest_peak(run, tmp_path):
    code = """
        import cupy, multiprocessing
        def small(): cupy.empty(1111, "b")
        def large(): cupy.empty(2222, "b")
        for work in (small, large, small):
            child = multiprocessing.get_context("fork").Process(target=work)
            child.start()
            child.join()
    """
    result = run(code, *DRY, "--html", "job.html", "job.py")
    page = (tmp_path / "job.html").read_text("utf-8")
    assert "2,222 bytes" in page
    assert "job.py:3 (large)" in page
    assert "the highest peak of 4 processes" in page
    assert "Trace:" not in result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["job.html", "job.py"]


@pytest.mark.parametrize(
    ("allocator", "other", "reason"),
    [
        ("cupool.install(slack=0.5).malloc", False, "to spare"),
        ("cupy.cuda.MemoryPool(cupy.cuda.memory._malloc).malloc", True, "424.00 MiB to spare"),
        ("cupy.cuda.malloc_managed; y = cupy.empty(1 << 30, 'b')", True, "with managed memory it peaks at 1.59 GiB"),
    ],
)
def test_a_program_that_chooses_its_own_allocator(dry, allocator, other, reason):
    allocator, _, more = allocator.partition(";")
    found, _ = dry(f"import cupool, cupy; cupy.cuda.set_allocator({allocator}); x = cupy.empty(600 << 20, 'b');{more}")
    assert (found["other_allocator"], found["peak_live_bytes"]) == (other, 0 if other else 600 * MiB)
    assert reason in found["reason"]


def test_a_program_that_installs_cupool_keeps_the_options_it_leaves_out(dry):
    code = """
        import cupool
        for options in ({}, {"backend": "vmm"}, {"limit": 4 << 20}):
            pool = cupool.install(**options)
            print(pool.backend, pool.get_limit() >> 20)
    """
    _, result = dry(code, "--backend", "malloc", "--limit", "64MiB")
    assert result.stdout.splitlines()[:3] == ["malloc 64", "vmm 64", "vmm 4"]


def test_an_error_after_a_read_is_put_down_to_the_zeros(dry):
    found, result = dry("import cupy\ncupy.histogram(cupy.ones(9))")
    assert "may be the cause of this error" in result.stderr
    assert "stopped early, with ValueError" in found["reason"]


def test_the_summary_names_the_lines_at_the_peak(run, tmp_path):
    code = """
        import cupy
        cupy.empty(150 << 20, "b")
        small = [cupy.empty(10 << 20, "b") for _ in range(3)]
        large = cupy.empty(170 << 20, "b")
        del large
        late = cupy.empty(100 << 20, "b")
    """
    result = run(code, *DRY, "--html", "job.html", "job.py")
    lines = [" ".join(line.split()) for line in result.stderr.splitlines()]
    assert lines[0].startswith("cupool: estimated peak live 200.00 MiB (209,715,200 bytes), estimated peak held 2")
    assert lines[2:4] == ["170.00 MiB 85% 1 block job.py:4 (<module>)", 'large = cupy.empty(170 << 20, "b")']
    assert lines[4].startswith("30.00 MiB 15% 3 blocks job.py:3")
    assert lines[6].startswith("cupool: verdict: fits in 1.00 GiB with")
    assert re.search(r"\(process \d+, vmm backend\)$", lines[0])
    assert "computed no values" in lines[7]
    page = (tmp_path / "job.html").read_text("utf-8")
    assert ">job.py:4" in page
    assert "This is an estimate" in page
    assert sorted(path.name for path in tmp_path.iterdir()) == ["job.html", "job.py"]


def test_the_pools_options_and_a_real_run(run, tmp_path):
    code = f"""
        import cupool.sim
        {"" if ON_GPU else "cupool.sim.enable()"}
        import cupy
        x = cupy.zeros(1000)
        pool = cupy.get_default_memory_pool()
        print(pool.backend, pool.get_limit())
    """
    result = run(code, "--backend", "malloc", "--limit", "64MiB", "--trace", "job.csv", "--json", "job.py")
    printed, found = result.stdout.splitlines()
    assert (printed, result.stderr) == (f"malloc {64 * MiB}", "")
    found, report = json.loads(found), summarise(open_log(tmp_path / "job.csv"))
    assert (found["simulated"], found["peak_live_bytes"], found["peak_held_bytes"]) == (
        False,
        8000,
        report.peak_held_bytes,
    )


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
def test_child_processes_get_the_pool_and_a_trace_each(dry, tmp_path, method):
    code = f"""
        import multiprocessing, subprocess, sys, cupy
        def work(size):
            return cupy.empty(size, "b").nbytes
        if __name__ == "__main__":
            context = multiprocessing.get_context({method!r})
            with context.Pool(1) as workers:  # leaving this block kills the worker
                workers.map(work, [100])
            child = context.Process(target=work, args=[200])
            child.start()
            child.join()
            subprocess.run([sys.executable, "-c", "pass"], check=True)
            work(300)
    """
    found, _ = dry(code, "--trace", "job.csv.gz")
    assert [each["peak_live_bytes"] for each in (*found["children"], found)] == [100, 200, 300]
    assert [read(each["trace"]).peak_live_bytes for each in (*found["children"], found)] == [100, 200, 300]
    names = {f"job.{child['pid']}.csv.gz" for child in found["children"]}
    assert {path.name for path in tmp_path.glob("*.gz")} == {"job.csv.gz", *names}


@pytest.mark.parametrize(
    ("launcher", "options"), [({}, []), ({}, ["--force", "--html", "job.html"]), ({"OMPI_COMM_WORLD_SIZE": "2"}, [])]
)
def test_runs_at_the_same_time_get_a_file_each(tmp_path, launcher, options):
    (tmp_path / "job.py").write_text(
        "import cupy, sys\nx = cupy.empty(int(sys.argv[1]), 'b')\nprint(flush=True)\ninput()"
    )
    runs = [
        subprocess.Popen(
            [*RUN, *DRY, "--trace", "job.csv", *options, "job.py", str(size)],
            cwd=tmp_path,
            env={**os.environ, **launcher, "OMPI_COMM_WORLD_RANK": str(rank)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        for rank, size in enumerate([111, 222])
    ]
    for each in runs:
        each.stdout.readline()
    for each in runs:
        each.communicate(b"\n", timeout=120)
    assert [each.returncode for each in runs] == [0, 0]
    peaks = {path.name: read(path).peak_live_bytes for path in tmp_path.glob("*.csv")}
    assert sorted(peaks.values()) == [111, 222]
    assert peaks == {"job.rank0.csv": 111, "job.rank1.csv": 222} if launcher else "job.csv" in peaks
    assert len(list(tmp_path.glob("*.html"))) == (2 if options else 0)


def test_a_name_that_has_the_rank_in_it_is_kept(run, tmp_path):
    run("pass", "--trace", "job.03.csv", "job.py", env={"PMI_RANK": "3", "PMI_SIZE": "4"})
    assert [path.name for path in tmp_path.glob("*.csv")] == ["job.03.csv"]


def test_processes_that_fit_only_one_at_a_time(dry):
    code = """
        import cupy, subprocess, sys
        x = cupy.empty(600 << 20, "b")
        subprocess.run([sys.executable, "-c", "import cupy; cupy.empty(600 << 20, 'b')"], check=True)
    """
    found, _ = dry(code)
    assert (found["verdict"], "add up to" in found["reason"]) == ("unknown", True)


def test_a_dry_run_that_does_not_fit(dry):
    found, result = dry("import cupy\nx = cupy.ones(100 << 20)\ny = x + 1")
    assert (result.returncode, found["verdict"]) == (1, "does not fit")
    assert found["reason"].endswith("job.py:3 (<module>) asks for 800.00 MiB with 800.00 MiB live")
    assert "OutOfMemoryError" in result.stderr


@pytest.mark.parametrize(
    ("rest", "sentence"),
    [
        ("pass", r"fits in 1.00 GiB with \S+ MiB to spare, unless later sizes depend on the value read at job.py:2 "),
        ("cupy.empty(1 << 30)", r"does not fit in 1.00 GiB, unless .* read at job.py:2 .*: job.py:3 .* asks for 8.00"),
        ("x = cupy.ones(9); x[x > 0]", r"unknown for 1.00 GiB: a size at job.py:3 \(<module>\) depends on computed"),
    ],
)
def test_after_a_read_there_is_still_one_verdict(run, rest, sentence):
    summary = run(f"import cupy\nprint(float(cupy.arange(100).sum()))\n{rest}", *DRY, "job.py").stderr
    own = summary[summary.index("cupool: estimated") :]  # the program's traceback comes before it
    (verdict,) = [line for line in own.splitlines() if re.search(r"\bfits?\b|unknown|to spare", line)]
    assert re.match(f"cupool: verdict: {sentence}", verdict)
    assert "--compute" in summary


def test_after_a_read_only_the_path_taken_is_known_to_fit(dry):
    found, result = dry("import cupy\nprint(float(cupy.arange(100).sum()))")
    assert (found["verdict"], found["fits_on_this_path"], result.stdout.splitlines()[0]) == ("unknown", True, "0.0")
    assert found["first_read"].endswith("job.py:2 (<module>)")


@pytest.mark.parametrize(
    "setup", ["", "cupy.cuda.set_allocator(cupy.cuda.MemoryPool(cupy.cuda.memory._malloc).malloc)"]
)
@pytest.mark.parametrize(
    ("sizes", "verdict", "reason"),
    [
        ([1600, 800], "fits", "caught an out-of-memory error and went on: "),
        ([3200, 1600], "does not fit", "job.py:5 (<module>) asks for 1.56 GiB with 0 B live"),
    ],
)
def test_a_program_that_catches_the_error_fits_if_it_goes_on(dry, setup, sizes, verdict, reason):
    code = f"""
        import contextlib, cupy
        {setup}
        for size in {sizes}:
            with contextlib.suppress(MemoryError):
                cupy.empty(size << 20, "b")
    """
    found, result = dry(code)
    assert (result.returncode, found["verdict"], found["fits_on_this_path"]) == (0, verdict, verdict == "fits")
    assert reason in " ".join([found["reason"], *found["remarks"]])


def test_overflow_lets_a_job_fit_and_the_host_bytes_are_shown(run):
    code = """
        import cupy
        size = cupy.asarray([700 << 20])
        x = cupy.ones(int(size[0]), "b")
        y = x + 1
        z = cupy.empty(int(size[0]) // 7, "b")
    """
    options = ["--overflow", "1GiB", "--compact", "never"]
    summary = run(code, *DRY, *options, "job.py").stderr
    host, unit = re.search(r"peak in host memory ([\d.]+) (\w+)", summary).groups()
    assert (1500 - 1024 <= float(host) <= 1024, unit) == (True, "MiB")
    assert "verdict: fits in 1.00 GiB" in summary
    assert f"Up to {host} MiB of its arrays are in host memory" in summary


def test_memory_from_another_allocator_is_shown_and_can_run_out(run):
    code = "import cupy\ncupy.cuda.set_allocator(None)\nx = cupy.empty(600 << 20, 'b')\ny = x + 1"
    summary = run(code, *DRY, "job.py").stderr
    assert "estimated peak held 600.00 MiB (629,145,600 bytes), all of it through another allocator" in summary
    assert "verdict: does not fit in 1.00 GiB: job.py:4 (<module>) asks for 600.00 MiB outside the pool" in summary


def test_library_calls_finish_and_their_estimated_scratch_is_shown_apart(dry):
    code = """
        import cupy
        size = cupy.asarray([1024, 1024])
        x = cupy.ones(size.tolist(), "F")
        y = cupy.fft.fft(x @ x)
        del x, y
        z = cupy.linalg.solve(cupy.ones((2048, 2048), "f"), cupy.ones(2048, "f"))
    """
    found, _ = dry(code)
    scratch = [(use["site"].rpartition("/")[2], use["bytes"]) for use in found["sites_at_peak"]]
    assert ("job.py:6 (estimated cuSOLVER scratch)", 16 * MiB) in scratch
    assert ("job.py:4 (estimated cuFFT scratch)", 8 * MiB) in scratch
    assert (found["verdict"], found["estimated_scratch_bytes"]) == ("fits", 24 * MiB)


def test_calls_that_cannot_be_served_are_named(dry):
    code = """
        import contextlib, cupy
        x = cupy.ones((8, 8))
        with contextlib.suppress(Exception): cupy.cuda.cufft.Plan1d(64, cupy.cuda.cufft.CUFFT_C2C, 1, devices=2)
        cupy.RawModule(code="").get_global("table")
    """
    found, result = dry(code)
    assert (result.returncode, found["verdict"], found["fits_on_this_path"]) == (1, "unknown", None)
    assert [call["site"].rpartition("/")[2] for call in found["unserved_calls"]] == [
        "job.py:3 (<module>)",
        "job.py:4 (<module>)",
    ]
    assert "several GPUs (cuFFT), which needs a real GPU" in found["reason"]
    assert "the dry run stops here: cuModuleGetGlobal" in result.stderr
    assert "Traceback" not in result.stderr


def test_with_compute_the_program_takes_its_true_path(dry):
    code = "import cupy\nx = cupy.empty(int(cupy.asarray([100, 200]).sum()) << 20, 'b')"
    found, _ = dry(code, "--compute")
    assert (found["verdict"], found["first_read"], found["peak_live_bytes"]) == ("fits", None, 300 * MiB)


def test_compute_without_a_compiler_is_refused_before_the_program_runs(run):
    result = run("print('ran')", *DRY, "--compute", "job.py", env={"CXX": "no-such-compiler"})
    assert (result.returncode, result.stdout, "need a C++ compiler" in result.stderr) == (1, "", True)


@pytest.mark.skipif(not importlib.util.find_spec("numba_cuda"), reason="numba-cuda is not installed")
def test_other_libraries_share_the_pool(dry):
    code = "from numba import cuda\nx = cuda.device_array(1000, 'b')\nimport cupy\ny = cupy.empty(24, 'b')"
    found, _ = dry(code, "--libraries", "cupy,numba")
    assert (found["verdict"], [use["bytes"] for use in found["sites_at_peak"]]) == ("fits", [1000, 24])


def test_several_devices(dry):
    code = "import cupy\nx = cupy.empty(600 << 20, 'b')\nwith cupy.cuda.Device(1): y = cupy.empty(700 << 20, 'b')"
    found, _ = dry(code, "--devices", "2")
    assert (found["verdict"], [each["peak_live_bytes"] // MiB for each in found["devices"]]) == ("fits", [600, 700])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py"], "no file absent.py"),
        (["no-such-command"], "no such command on PATH"),
        (["--savings", "--trace", "/dev/null", "job.py"], "not a regular file"),
        (["--limit", "lots", "job.py"], "such as '512MiB'"),
        (["--simulate", "16", "job.py"], "give a unit"),
        (["--overflow", "1GiB", "--backend", "malloc", "job.py"], "needs the vmm backend"),
        (["--compute", "job.py"], "needs --simulate"),
        (["--libraries", "jax", "job.py"], "cupy, torch, numba"),
        (["--trace", "old.csv", "job.py"], "--force"),
        (["--force", "--trace", "job.py", "job.py"], "different files"),
    ],
)
def test_bad_arguments_are_refused_before_the_program_runs(run, tmp_path, arguments, message):
    (tmp_path / "old.csv").write_text("mine")
    result = run("print('ran')", *arguments)
    assert (result.returncode > 0, result.stdout, (tmp_path / "old.csv").read_text()) == (True, "", "mine")
    assert message in result.stderr
