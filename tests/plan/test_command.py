import csv
import io
import json
import random
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

from cupool.cli import main
from cupool.plan import Plan, plan_offsets

PLAIN = "id,lower,upper,size\na,0,2,100\nb,1,4,10\nc,2,4,50\nd,3,5,45\n"
TRACE = """Thread,Time,Action,Pointer,Size,Stream
1,00:00:00.1,allocate,0x1000,100,0x0
1,00:00:00.2,allocate,0x2000,100,0x0
1,00:00:00.3,free,0x1000,100,0x0
1,00:00:00.4,allocate,0x3000,100,0x5
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(content, *options, status=0):
        (tmp_path / "in.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        result = CliRunner().invoke(main, ["plan", "in.csv", *options], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture
def written(tmp_path):
    def written(column=None):
        with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        return [row[column] for row in rows] if column else rows

    return written


def test_the_rows_come_back_with_offsets(run, written, tmp_path):
    result = run(PLAIN, "--output", "out.csv", "--save", "plan.json", "--time-limit", "5")
    assert "4 buffers in one arena: 110 B (110 bytes), at the lower bound" in result.stdout
    plan = Plan.load("plan.json")
    lines = [f"{line},{plan[line[0]].offset}" for line in PLAIN.splitlines()[1:]]
    assert (tmp_path / "out.csv").read_text().splitlines() == ["id,lower,upper,size,offset", *lines]
    assert plan == plan_offsets("in.csv")


def test_minimallocs_old_columns_come_back_as_they_were(run, tmp_path):
    """`end` is inclusive, so these two buffers meet at step 5."""
    assert "(12 bytes)" in run("buffer,start,end,size\na,0,5,4\nb,5,9,8\n", "--output", "out.csv").stdout
    rows = [line.rpartition(",")[0] for line in (tmp_path / "out.csv").read_text().splitlines()]
    assert rows == ["buffer,start,end,size", "a,0,5,4", "b,5,9,8"]


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.replace(",", ";"),
        PLAIN.replace(",", "\t").encode("utf-16"),
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        "Buffers of the model\n\n" + PLAIN.replace("id,lower,upper,size", "ID,Lower,UPPER,Size") + "\n\n",
        "\n".join(",".join(reversed(line.split(","))) for line in PLAIN.splitlines()),
    ],
    ids=["semicolons", "utf-16 tabs", "bom and crlf", "title and case", "column order"],
)
def test_a_file_gives_the_same_plan_however_it_was_saved(run, written, content):
    run(PLAIN, "-o", "out.csv")
    expected = written()
    run(content, "-o", "out.csv", "--force")
    assert written() == expected


@pytest.mark.parametrize(
    ("row", "cause"),
    [("a,0,1,1", "duplicate"), ("e,2,1,1", "ends before"), ("e,0,1,-1", "negative"), (f"e,0,1,{2**64}", "size")],
)
def test_a_bad_row_is_named_by_line_and_cause(run, tmp_path, row, cause):
    message = run(PLAIN + row, "-o", "out.csv", status=1).stderr
    assert "line 6" in message and cause in message and not (tmp_path / "out.csv").exists()


def test_sizes_that_overflow_together_are_refused(run):
    assert "line 7" in run(PLAIN + f"e,0,1,{2**61}\nf,0,1,{2**62}\n", status=1).stderr


def test_names_and_other_columns_survive_and_the_output_can_be_planned_again(run, written, tmp_path):
    content = 'id,lower,upper,size,alignment,Note\n"x,""y""",0,2,3,8,é\n=1+1,1,3,3,8,-4\n'
    run(content, "-o", "out.csv", "--blobs")
    first = written()
    assert (written("id"), written("Note"), written("offset")) == (['x,"y"', "'=1+1"], ["é", "-4"], ["0", "8"])
    run((tmp_path / "out.csv").read_bytes(), "-o", "out.csv", "--blobs", "--force")
    assert written() == first


def test_alignment_defaults_to_one_for_lifetimes_and_to_the_pools_for_a_trace(run, written):
    assert "2 streams" in run(TRACE, "-o", "out.csv").stderr
    assert set(written("offset")) == {"0", "512"}
    run(TRACE, "-o", "out.csv", "--force", "--alignment", "1")
    assert set(written("offset")) == {"0", "100"}
    run(PLAIN, "-o", "out.csv", "--force", "--alignment", "1KiB")
    assert set(written("offset")) == {"0", "1024", "2048"}


def test_blobs_and_json(run, written):
    result = json.loads(run(PLAIN, "-o", "out.csv", "--blobs", "--json").stdout)
    assert (result["kind"], result["blobs"], result["size"], result["ratio"]) == ("blobs", 3, 155, 1)
    assert (written("blob"), written("offset")) == (["0", "2", "0", "1"], ["0", "145", "0", "100"])


@pytest.mark.parametrize(("name", "start"), [("p.png", b"\x89PNG"), ("p.SVG", b"<?xml")])
def test_the_packing_is_drawn(run, tmp_path, name, start):
    run(PLAIN, "--plot", name)
    assert (tmp_path / name).read_bytes().startswith(start)


@pytest.mark.parametrize("blobs", [[], ["--blobs"]])
def test_a_file_with_no_rows_has_an_empty_plan(run, written, blobs):
    assert "0 buffers" in run("id,lower,upper,size\n", "-o", "out.csv", "--plot", "p.svg", *blobs).stdout
    assert written() == []


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        (["-o", "in.csv"], 1, "--force"),
        (["-o", "missing/out.csv"], 1, "does not exist"),
        (["-o", "x", "--save", "x"], 2, "different files"),
        (["--plot", "p.txt"], 2, ".png"),
        (["--time-limit", "nan"], 2, "seconds"),
        (["--alignment", "0"], 1, "alignment must be"),
        (["--alignment", "wide"], 2, "alignment must be"),
    ],
)
def test_bad_options_are_refused_before_any_work(run, tmp_path, options, status, cause):
    assert cause in run(PLAIN, *options, status=status).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == [PLAIN]


def test_ctrl_c_keeps_the_best_plan_so_far(tmp_path, written):
    rng = random.Random(0)
    rows = (f"{i},{i},{i + rng.randint(1, 200)},{rng.randint(1, 10**6)}\n" for i in range(5000))
    (tmp_path / "in.csv").write_text("id,lower,upper,size\n" + "".join(rows))
    options = ["in.csv", "-o", "out.csv", "--save", "plan.json", "--time-limit", "inf", "--json"]
    command = [sys.executable, "-m", "cupool", "plan", *options]
    with subprocess.Popen(command, cwd=tmp_path, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        line = process.stderr.readline()
        process.send_signal(signal.SIGINT)
        result = json.loads(process.stdout.read())
    assert "Best so far" in line and process.returncode == 0
    assert result["interrupted"] and result["size"] == Plan.load(tmp_path / "plan.json").size
    assert len(written()) == 5000


def test_blobs_whose_common_alignment_overflows_are_refused(run, tmp_path):
    primes = (2147483647, 2147483629, 2147483587)
    rows = "".join(f"b{step},{step},{step + 1},1,{prime}\n" for step, prime in enumerate(primes))
    content = f"id,lower,upper,size,alignment\nbig,0,3,9,1\n{rows}"
    assert "alignments" in run(content, "-o", "out.csv", "--blobs", status=1).stderr
    assert not (tmp_path / "out.csv").exists()


def test_any_cell_and_number_is_written_as_it_was_read(run, written):
    names = ["é😀", 'a "b"', "two\nlines", '"', *map(str, range(20_000))]
    rows = [[name, str(-(2**63) + 1 + at), str(2**63 - 1), "0", ""] for at, name in enumerate(names)]
    text = io.StringIO()
    csv.writer(text).writerows([["id", "lower", "upper", "size", "note"], *rows])
    run(text.getvalue(), "-o", "out.csv")
    assert [list(row.values()) for row in written()] == [[*row, "0"] for row in rows]


def test_the_padding_between_aligned_blobs_is_reported(run, written):
    assert "span" not in run(PLAIN, "--blobs").stdout
    assert "take 522 bytes" in run(PLAIN, "--blobs", "--alignment", "256").stdout
    result = json.loads(run(PLAIN, "-o", "out.csv", "--blobs", "--alignment", "256", "--json").stdout)
    assert (result["size"], result["extent"]) == (155, max(int(r["offset"]) + int(r["size"]) for r in written()))
