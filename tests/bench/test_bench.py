"""`cupool bench`, on traces small enough that the right figures can be worked out by hand."""

import contextlib
import ctypes
import gzip
import json
import math
import re
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import run_python

import cupool
from cupool.cli import main
from cupool.cli._bench import _contenders, _machine, _measure, _overview, _programs, _run, _script

MiB = 2**20
HEADER = "Thread,Time,Action,Pointer,Size,Stream\n"
REPOSITORY = Path(__file__).parents[2]
pytestmark = pytest.mark.usefixtures("sim")

# CuPy cannot use the freed 100 MiB for the 200, nor give them back while a small block is carved out of them.
PINNED_DOWN = [("a", 100 * MiB), ("a", 0), ("b", 2 * MiB), ("c", 200 * MiB)]
# One block at a time, on each of three streams in turn.
RELAY = [(name, size, stream) for name, stream in zip("abc", (1, 2, 7), strict=True) for size in (64 * MiB, 0)]


@pytest.fixture
def write(tmp_path):
    def write(events, name="trace.csv"):
        """An event is a block's name, its size or 0 for its free, and optionally a stream."""
        addresses, sizes, lines = {}, {}, [HEADER]
        for block, size, *stream in events:
            address = addresses.setdefault(block, (len(addresses) + 1) << 44)
            sizes[block] = size or sizes[block]
            action = "allocate" if size else "free"
            lines.append(f"1,00:00:00.000000,{action},{address:#x},{sizes[block]},{sum(stream):#x}\n")
        data = "".join(lines).encode()
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return tmp_path / name

    return write


def bench(*arguments):
    return CliRunner().invoke(main, ["bench", *map(str, arguments)], catch_exceptions=False)


def figures(*arguments):
    result = bench("--json", *arguments)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def pools(*arguments):
    return figures(*arguments)["traces"][0]["pools"]


def test_cupys_figures_are_those_worked_out_by_hand(write):
    result = figures(write(PINNED_DOWN, "pinned.csv.gz"))
    trace = result["traces"][0]
    assert result["simulated"]
    assert (trace["name"], trace["events"], trace["peak_live_bytes"]) == ("pinned", 4, 202 * MiB)
    row = trace["pools"]["CuPy"]
    assert (row["peak_bytes"], row["mappings"], row["waits"], row["last_pass_mappings"]) == (300 * MiB, 2, 0, 0)
    assert row["peak"] == 300 / 202
    assert 300 * MiB <= row["fit_bytes"] <= 300 * MiB * 1.0025
    assert row["driver_seconds"] == pytest.approx(286e-6)
    ours = trace["pools"]["cupool"]
    assert 202 * MiB <= ours["fit_bytes"] <= ours["peak_bytes"] < 230 * MiB
    assert ours["cold_vs_cupy"] == ours["cold_seconds"] / row["cold_seconds"]


def test_times_include_what_the_driver_calls_cost(write):
    trace = write([("a", 100 * 1024 * MiB)])
    free, slow = (pools(trace, "--no-fit", "--costs", costs)["CuPy"] for costs in ("free", "slow"))
    assert free["driver_seconds"] == 0
    assert slow["cold_seconds"] > slow["driver_seconds"] == pytest.approx(102_400 * 34.2e-6 + 30e-6)


def test_a_replay_moves_the_clock_by_the_least_gpu_time(write):
    clock = ctypes.CDLL("libcuda.so.1").cusim_clock
    clock.restype = ctypes.c_uint64
    script = _script.load(write([("a", 3 * 10**10), ("a", 0), ("b", 8)]))
    start = clock()
    assert _measure.completes(_machine.Simulator(), script, _contenders.cupool(), 2**40)
    assert clock() - start == 20_000_000 + 5_000


def test_fit_is_below_the_peak_where_the_pool_can_give_memory_back(write):
    row = pools(write([("a", 100 * MiB), ("a", 0), ("b", 201 * MiB)]))["CuPy"]
    assert row["peak_bytes"] == 302 * MiB
    assert 202 * MiB <= row["fit_bytes"] <= 202 * MiB * 1.0025


def test_a_trace_of_one_byte_needs_one_page(write):
    for row in pools(write([("a", 1)])).values():
        assert row["peak_bytes"] == row["fit_bytes"] == 2 * MiB


def test_each_row_runs_on_its_own_stream_and_0_is_the_default(write, cupy):
    seen = []

    @contextlib.contextmanager
    def spy(limit):
        class Block:
            def __init__(self, size):
                seen.append(cupy.cuda.get_current_stream().ptr)

            def __del__(self):
                seen.append(cupy.cuda.get_current_stream().ptr)

        yield _contenders.OpenPool(Block)

    script = _script.load(write([("a", 8, 1), ("b", 8, 0), ("c", 8, 2), ("a", 0, 2), ("b", 0, 1)]))
    assert _measure.completes(_machine.Simulator(), script, _contenders.Contender("spy", spy), MiB)
    one, default, two = seen[:3]
    assert default == 0 and len({0, 1, 2, one, two}) == 5
    assert seen[3:] == [two, one, two]  # the last is the block that the trace never frees


def test_the_gpus_pace_decides_when_a_block_that_another_stream_freed_is_reused(write):
    trace = write([("a", 64 * MiB, 1), ("a", 0, 2), ("b", 64 * MiB, 1)])
    paces = [], ["--busy"], ["--catch-up", 2]
    assert [pools(trace, "--no-fit", *pace)["cupool"]["peak"] for pace in paces] == [1, 2, 1]


@pytest.mark.parametrize(
    ("sync", "shares"),
    [("device", True), ("stream:0x5", True), ("record:1:0x5 wait:1:0x9 stream:0x9", True), ("stream:0x6", False)],
)
def test_a_trace_that_says_when_it_waited_sets_the_gpus_pace(tmp_path, sync, shares):
    rows = [("allocate", 6, ""), ("free", 5, ""), ("allocate", 6, sync)]
    lines = [f"1,00:00:00.0,{action},0x100,{64 * MiB},{stream:#x},{cell}\n" for action, stream, cell in rows]
    (tmp_path / "t.csv").write_text(HEADER.replace("\n", ",Sync\n") + "".join(lines))
    result = pools(tmp_path / "t.csv", "--no-fit")
    assert (result["cupool"]["peak"] < 1.5) == shares
    assert result["CuPy"]["waits"] == 0


def test_a_stream_is_busy_again_once_the_trace_uses_it(cupy):
    machine = _machine.Simulator(busy=True)
    with machine.streams(2) as switches:
        machine.catch_up()
        switches[1]()
        machine.queue_work()
        stream = cupy.cuda.get_current_stream()
        assert not stream.done
        machine.catch_up()
        assert stream.done


def test_later_passes_are_counted_apart(write):
    trace = write([("a", 10 * MiB), ("b", 20 * MiB), ("a", 0), ("b", 0)])
    one, ten = pools(trace, "--passes", 1)["CuPy"], pools(trace, "--passes", 10, "--no-fit")["CuPy"]
    assert (one["mappings"], one["last_pass_mappings"], one["warm_seconds"]) == (2, 2, None)
    assert (ten["mappings"], ten["last_pass_mappings"], ten["fit"]) == (2, 0, None)
    assert ten["all_passes_peak_bytes"] == 30 * MiB


def test_every_pass_is_kept_on_a_roomy_and_a_nearly_full_device(write):
    theirs, ours = (pools(write(PINNED_DOWN))[name] for name in ("CuPy", "cupool"))
    assert theirs["roomy"]["device_bytes"] == 80 * 2**30
    assert [each["mappings"] for each in theirs["roomy"]["passes"]] == [2, 0, 0, 0, 0, 0, 0, 0]
    assert theirs["nearly_full"] == {"device_bytes": int(1.04 * 202 * MiB), "passes": [], "ran_out": True}
    first, *_, eighth = ours["nearly_full"]["passes"]
    assert first["mappings"] and first["driver_seconds"] and not ours["nearly_full"]["ran_out"]
    assert (eighth["mappings"], eighth["driver_seconds"]) == (0, 0)


def test_a_pool_that_needs_more_than_the_roomy_device_gets_more(write):
    """On each stream, a small array keeps CuPy's pool from releasing 30 GiB."""
    steps = [[(n, 30 * 2**30, n), (n, 0, n), (f"small{n}", MiB, n)] for n in (1, 2, 3)]
    row = pools(write([event for step in steps for event in step]), "--no-fit")["CuPy"]
    assert row["roomy"]["device_bytes"] > row["peak_bytes"] == 90 * 2**30


def test_the_pools_options_reach_it(write):
    trace = write(PINNED_DOWN)
    assert pools(trace, "--backend", "malloc")["cupool"]["peak_bytes"] >= 300 * MiB
    result = figures(trace, "--slack", "inf", "--no-rivals")
    assert result["settings"]["slack"] == "inf"
    assert list(result["summary"]) == ["cupool"]
    assert figures(trace, "--move-budget", "inf")["settings"]["move_budget"] == "inf"


def test_live_memory_moves_only_on_request(write):
    pairs = [[(f"kept{n}", 20 * MiB), (f"dropped{n}", 20 * MiB)] for n in range(128)]
    survivors = [event for pair in pairs for event in pair] + [(f"dropped{n}", 0) for n in range(128)]
    trace = write([("first", 16384 * MiB), ("first", 0), *survivors, ("last", 16384 * MiB)])
    assert pools(trace, "--compact")["cupool"]["fit"] < pools(trace)["cupool"]["fit"]


def test_a_limit_in_the_environment_reaches_no_pool(write, monkeypatch):
    monkeypatch.setenv("CUPY_GPU_MEMORY_LIMIT", "1MiB")
    monkeypatch.setenv("CUPOOL_OVERFLOW", "1GiB")
    for row in pools(write([("a", 3 * MiB)])).values():
        assert row["fit_bytes"] == 4 * MiB


def test_the_summary_is_over_the_traces_that_ran(write):
    result = figures(write(PINNED_DOWN, "a.csv"), write(RELAY, "b.csv"), write([("a", 2**50)], "huge.csv"))
    assert all("out of memory: 1.00 PiB is live" in row["problem"] for row in result["traces"][2]["pools"].values())
    summary = result["summary"]["CuPy"]
    assert (summary["traces"], summary["mappings"], summary["worst_peak"]) == (2, 5, 3)
    assert summary["peak"] == pytest.approx(math.sqrt(300 / 202 * 3))
    assert "out of memory" in "\n".join(_overview.lines(result))


def test_the_overview_has_a_column_for_each_pool_and_a_conclusion(write):
    text = " ".join(bench(write(PINNED_DOWN, "[red]\x1b.csv")).stdout.split())
    assert text.startswith("Live, GPU needed, GiB Held, GiB Driver time, s Trace GiB" + " CuPy cupool" * 3)
    assert "[red]\\x1b 0.20 0.29 0.20 0.29 0.2" in text
    assert re.search(r"On the simulator, cupool needs 20\d\.\d\d MiB of GPU memory where CuPy's pool needs 300", text)


def test_small_jobs_are_shown_in_mib_and_figures_that_were_not_asked_for_are_left_out(write):
    text = " ".join(bench(write([("a", 4 * MiB)]), "--no-fit", "--costs", "free").stdout.split())
    assert "Held, MiB" in text and "GPU needed" not in text
    assert text.endswith("holds 4.00 MiB of GPU memory where CuPy's pool holds 4.00 MiB, so it saves nothing here.")


def test_the_details_show_the_first_and_the_last_pass_on_both_devices(write):
    text = " ".join(bench(write(PINNED_DOWN), "--details").stdout.split())
    roomy, nearly_full = text.split("On a roomy GPU.")[1].split("only 4% more than the live memory")
    assert "Mappings, pass 8" in roomy and re.search(r" trace 2 \d+ 0 0 0\.000 ", roomy)
    assert re.search(r" trace fails \d+ fails 0 fails 0\.\d+ fails 0\.000 ", nearly_full)


@pytest.mark.parametrize(
    ("rows", "warning"),
    [
        (["allocate,0x10", "allocate failure,0x0", "free,0x10"], "ends with a request that failed"),
        (["allocate failure,0x0", "allocate,0x10"], "leaves out 1 request that failed"),
    ],
)
def test_a_failed_request_gets_a_warning(tmp_path, rows, warning):
    (tmp_path / "t.csv").write_text("Action,Pointer,Size,Stream\n" + "".join(f"{row},512,0\n" for row in rows))
    result = bench(tmp_path / "t.csv", "--json")
    (note,) = json.loads(result.stdout)["notes"]
    assert warning in note and result.stderr == f"Warning: {note}\n"


def test_empty_traces_alone_are_an_error(write):
    result = bench(write([], "a.csv"), write([], "b.csv"))
    assert (result.exit_code, result.stdout) == (1, "") and "no allocation to replay in any of the 2" in result.stderr


def test_it_leaves_the_process_as_it_was(write, cupy, sim):
    allocator, held, streams = cupy.cuda.get_allocator(), sim.held_bytes(), sim.live_objects()["streams"]
    figures(write(RELAY))
    assert (cupy.cuda.get_allocator(), cupy.cuda.get_current_stream().ptr) == (allocator, 0)
    assert sim.held_bytes() <= held and sim.live_objects()["streams"] <= streams


def test_a_pool_that_breaks_the_drivers_rules_gets_no_figures(write, cupy):
    def free_nonsense(size):
        with contextlib.suppress(cupy.cuda.runtime.CUDARuntimeError):
            cupy.cuda.runtime.free(0x1234)

    rogue = _contenders.Contender("rogue", lambda limit: contextlib.nullcontext(_contenders.OpenPool(free_nonsense)))
    row = _measure.measure(_machine.Simulator(), _script.load(write(RELAY)), rogue, passes=1)
    assert "rogue broke a rule of the driver" in row.problem and row.peak_bytes is None


@pytest.mark.parametrize(("suffix", "start"), [("png", b"\x89PNG"), ("svg", b"<?xml")])
def test_plot(write, tmp_path, suffix, start):
    trace, plot = write(PINNED_DOWN, "$x^$.csv"), tmp_path / f"held.{suffix}"
    plot.write_text("precious")
    assert "--force" in bench(trace, "--plot", plot).stderr
    assert plot.read_text() == "precious"
    assert bench(trace, "--plot", plot, "--force").exit_code == 0
    assert plot.read_bytes().startswith(start)


def test_the_plots_data(write):
    results = _run.run([write(PINNED_DOWN)], _run.Settings(), _machine.Simulator(), watch=True)
    assert results.traces[0][1]["CuPy"].held == [100 * MiB, 100 * MiB, 300 * MiB]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (HEADER + "1,00:00:00.0,allocate,0x10,8,0\n1,00:00:00.0,allocate,0x20,many,0\n", "line 3"),
        (HEADER, "bad.csv"),
        (HEADER.replace("\n", ",Sync\n") + "1,00:00:00.0,allocate,0x10,8,0,stream\n", "'stream' in the Sync column"),
        ("id,lower,upper,size\na,0,1,8\n", "lifetimes"),
        (HEADER + "".join(f"1,00:00:00.0,allocate,{n:#x},{2**62},0\n" for n in (16, 32, 48)), "bad.csv"),
        (None, "bad.csv"),
    ],
)
def test_a_bad_trace_is_named(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "bad.csv").write_text(content)
    result = bench(tmp_path / "bad.csv")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "bad.csv" in result.stderr and cause in result.stderr


@pytest.mark.parametrize(
    ("option", "accepted"),
    [("--backend=x", "'vmm'"), ("--slack=-1", "0 or more"), ("--slack=nan", "0 or more"), ("--plot=x.bmp", ".png")],
)
def test_a_bad_option_names_what_is_accepted(write, option, accepted):
    result = bench(write(RELAY), option)
    assert result.exit_code and accepted in result.stderr


class TestTheGpuPath:
    """The code for a real GPU reads no counter of the simulator's, so the simulator can stand in for one."""

    @pytest.fixture
    def on_gpu(self, sim, write):
        def run(events, room):
            sim.configure(capacity=sim.held_bytes() + room, data=False, streams="eager")
            return _run.run([write(events)], _run.Settings(), _machine.Gpu()).as_json()

        return run

    def test_it_agrees_with_the_simulators_counters(self, on_gpu, write):
        result = on_gpu(PINNED_DOWN, _machine.ROOMY)  # the same, since the size of a chunk follows the device's
        counted = pools(write(PINNED_DOWN))
        assert not result["simulated"] and _overview.conclusion(result)[0].startswith("On this GPU")
        for name in ("cupool", "CuPy"):
            row = result["traces"][0]["pools"][name]
            for key in ("peak_bytes", "mappings", "last_pass_mappings", "all_passes_peak_bytes"):
                assert row[key] == counted[name][key]
            assert row["fit"] == pytest.approx(counted[name]["fit"], rel=0.01)
            assert row["driver_seconds"] is None

    def test_a_rival_that_cannot_start_costs_only_its_row(self, on_gpu):
        result = on_gpu(RELAY, 2**30)
        assert result["traces"][0]["pools"]["MemoryAsyncPool"]["problem"]
        assert list(result["summary"]) == ["cupool", "CuPy"]

    def test_a_pool_that_runs_out_of_memory_is_reported(self, on_gpu):
        rows = on_gpu(PINNED_DOWN, 250 * MiB)["traces"][0]["pools"]
        assert rows["cupool"]["problem"] is None
        assert rows["CuPy"]["problem"].startswith("out of memory: 202.00 MiB is live")


@pytest.mark.parametrize(("problem", "simulated"), [("", False), ("the CUDA driver sees no device", True)])
def test_the_gpu_is_chosen_when_its_driver_starts(monkeypatch, problem, simulated):
    monkeypatch.setattr(cupool.sim, "enabled", lambda: False)
    monkeypatch.setattr("cupool.cli._probe.driver_problem", lambda: problem)
    assert _machine.choose().simulated == simulated
    assert _machine.choose(simulate=True).simulated and _machine.choose(busy=True).simulated


def test_the_bundled_programs_are_run_only_for_the_details_or_on_request(write, monkeypatch):
    monkeypatch.setattr(_script, "BUNDLED", (write(PINNED_DOWN),))
    monkeypatch.setattr(_run, "PROGRAMS", {"one_array": _programs.one_array})
    assert "one_array" not in bench().stdout + bench("--details", "--no-programs").stdout
    assert "one_array 6.00 6.00 6.20 " in " ".join(bench("--details").stdout.split())
    assert [program["name"] for program in figures()["programs"]] == ["one_array"]
    alone = " ".join(bench("--programs").stdout.split())
    assert "one_array 6.00 6.00 6.00 " in alone and "Trace" not in alone and "saves nothing" in alone


def test_without_cupy_it_measures_cupool_alone(write):
    code = "import sys; sys.modules['cupy'] = None; from cupool.cli import main; main()"
    trace = write(PINNED_DOWN)
    child = run_python(code, args=["bench", "--json", trace])
    assert "CuPy is not installed" in child.stderr and "pip install cupy-cuda12x" in child.stderr
    alone, through_cupy = json.loads(child.stdout)["traces"][0]["pools"], pools(trace)
    assert list(alone) == ["cupool"]
    for key in ("peak_bytes", "fit_bytes", "mappings"):
        assert alone["cupool"][key] == through_cupy["cupool"][key]


def test_the_bundled_traces_are_stored_once():
    for path in _script.BUNDLED:
        (link,) = (REPOSITORY / "bench" / "traces").rglob(path.name)
        assert link.is_symlink() and link.read_bytes() == path.read_bytes()
