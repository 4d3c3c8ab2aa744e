"""The measurements behind the published figures, on small inputs. No time is asserted."""

import gzip
import importlib
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import cupool
from bench.__main__ import COMMANDS
from bench.memory import bounds, loops, replays, rivals, streams
from bench.pages import blocks, command, headline
from bench.timing import scaling, speed

ROOT = Path(__file__).parents[2]
UNET = replays.FOLDER / "torch_unet_infer_varsize.csv.gz"
pytestmark = pytest.mark.usefixtures("sim")


def run(folder, *arguments):
    return subprocess.run([sys.executable, ROOT / "bench", *arguments], cwd=folder, capture_output=True, text=True)


@pytest.fixture
def pinned_down(tmp_path):
    """The README's example, in which CuPy's pool needs 12.5 GiB for 7.5."""
    rows = [("allocate", 1, 6), ("free", 1, 6), ("allocate", 2, 1), ("allocate", 3, 6.5)]
    lines = [f"{action},{block << 40:#x},{int(size * 2**30)},0\n" for action, block, size in rows]
    (tmp_path / "pinned.csv").write_text("Action,Pointer,Size,Stream\n" + "".join(lines))
    return tmp_path / "pinned.csv"


def test_every_measurement_has_a_module_and_a_line_in_the_readme():
    readme = (ROOT / "bench" / "README.md").read_text(encoding="utf-8")
    for name, (module, _) in COMMANDS.items():
        assert callable(importlib.import_module(f"bench.{module}").main) and f"| `{name}" in readme


def test_an_expected_error_has_no_traceback(tmp_path):
    result = run(tmp_path, "loops", "missing.csv")
    assert (result.returncode, result.stderr) == (1, "Error: missing.csv: cannot be read: No such file or directory\n")


def test_speed_times_hits_that_make_no_memory_call():
    result = speed.in_child("--simulate", "--rounds=1", "--pairs=1000", "--case=streams_1k", "--case=mixed_10k")
    rows = result["cases"]
    assert [row["case"] for row in rows] == ["mixed_10k", "streams_1", "streams_1k"]
    for row in rows[1:]:
        assert row["times_as_fast"] == row["nanoseconds"]["CuPy"] / row["nanoseconds"]["cupool"]
        assert all(counts and not any("Mem" in name for name in counts) for counts in row["driver_calls"].values())
    assert f"| One size, on 1,000 streams in turn | {rows[2]['times_as_fast']:.2f} |" in speed.table(result)


@pytest.mark.parametrize(("case", "call"), [(0, "cuMemCreate"), (1, "cuMemRelease")])
def test_scaling_times_work_that_goes_to_the_driver(sim, case, call):
    prepare, _ = list(scaling.CASES.values())[case]
    scaling.seconds_of(scaling.contenders()[0], prepare, count=10, rounds=1)
    assert sim.calls()[call] >= scaling.REPEATS


def test_scaling_gives_ratios():
    rows = scaling.measure(rounds=1, most=10)
    ratio = rows[1]["seconds"]["cupool"] / rows[1]["seconds"]["CuPy"]
    assert scaling.table(rows).endswith(f"| A trim among 10 live blocks | {ratio:.1f} |")


def test_the_tables_of_traces(pinned_down):
    summary = loops.summary([pinned_down])
    assert "worst trace | 1.667 | 1.0" in summary and "| Traces that fit in 1.04 × live | 0 of 1 | 1 of 1 |" in summary
    assert "| Mappings in the eighth pass of the traces that fit | - | 0 |" in summary
    name, live, _, *mappings = loops.each_trace([pinned_down]).splitlines()[-1].strip("| ").split(" | ")
    assert (name, live, [count == "0" for count in mappings]) == ("`pinned`", "7.50", [False, True, False, True])
    assert "| GPU needed, when the GPU is busy | 12.50 | 7.5" in streams.table(pinned_down)


def test_the_table_of_programs():
    (program,) = bounds.measure(["one_array"])
    assert "| `one_array` | 6.00 | 6.00 | 6.00 | 6.00 |" in bounds.table([program])
    assert bounds.table([program]).endswith("| yes |")
    assert bounds.table([program | {"broken": ["held_bytes"]}]).endswith("| no |")


def test_rivals_are_compared_only_on_traces_that_they_were_measured_on(pinned_down):
    assert "| PyTorch | 1.12 | 1.12 | 1.39 | 1.39 | 21 |" in rivals.table([UNET])
    with pytest.raises(cupool.CupoolError, match="no figures for torch on pinned"):
        rivals.table([pinned_down])


def test_the_readmes_table_and_plot(monkeypatch):
    assert all((replays.FOLDER / f"{job}.csv.gz").is_file() for job in headline.JOBS)
    monkeypatch.setattr(headline, "JOBS", {headline.PLOTTED: "The job"})
    assert "| The job | 6.1 GiB | " in headline.block()
    words = list(ElementTree.fromstring(headline.picture()).itertext())
    assert "Live arrays" in words and "Held by CuPy's pool: up to 37.9 GiB" in words


def test_every_block_has_a_place_in_its_page_and_only_that_place_is_rewritten(tmp_path):
    for name in command.makers(range(1)):
        blocks.check(command.page_of(name), name)
    page = tmp_path / "page.md"
    page.write_text("<!-- open -->\nprose\n<!-- a -->old<!-- end -->\nmore\n")
    blocks.replace(page, "a", r"new \1")
    assert page.read_text() == "<!-- open -->\nprose\n<!-- a -->\n\nnew \\1\n\n<!-- end -->\nmore\n"
    with pytest.raises(cupool.CupoolError, match="0 places"):
        blocks.replace(page, "open", "this would swallow the prose")


def test_a_recording_has_the_programs_allocations_and_waits(tmp_path):
    code = "import cupy\nx = cupy.empty(4096, 'b')\ncupy.cuda.Device().synchronize()\ndel x\n"
    (tmp_path / "job.py").write_text(code)
    assert run(tmp_path, "record", "job.py", "job.csv.gz").returncode == 0
    rows = [line.split(",") for line in gzip.decompress((tmp_path / "job.csv.gz").read_bytes()).decode().splitlines()]
    assert [(row[2], row[4], row[6]) for row in rows[1:]] == [("allocate", "4096", ""), ("free", "4096", "device")]
