"""Whole stacks: from the recorder, through the trace, to the reports and the comparison."""

import json
import pickle
import sys
import threading
import traceback
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import run_python

import cupool
from cupool._util.errors import InputError
from cupool.cli import main
from cupool.trace import Report
from cupool.trace._report import _flames

SAMPLE = Path(__file__).with_name("sample_v2.csv")
MiB = 1 << 20
JOB = """
def smooth(size):
    return pool.malloc(size)

def step():
    kept.append(smooth(1000))
    return smooth(30)

for _ in range(steps):
    last = step()
"""


def report(*arguments):
    return CliRunner().invoke(main, ["report", *map(str, arguments)], catch_exceptions=False)


def figures(*arguments):
    return json.loads(report("--json", *arguments).stdout)


def stacks_at_end(path):
    return {use["bytes"]: use["frames"] for use in figures(path)["stacks_at_end"]}


def true_stack():
    frames = traceback.extract_stack(sys._getframe(1))
    return [f"{each.filename}:{each.lineno} ({each.name})" for each in frames if "<frozen " not in each.filename]


@pytest.fixture
def record_job(pool, tmp_path):
    def record_job(name, code=JOB, steps=3):
        script = tmp_path / name / "job.py"
        script.parent.mkdir(exist_ok=True)
        script.write_text(code, "utf-8")
        names = {"pool": pool, "kept": [], "steps": steps}
        with cupool.record(tmp_path / f"{name}.csv"):
            exec(compile(code, script, "exec"), names)
        names.clear()
        return tmp_path / f"{name}.csv"

    return record_job


def test_stacks_are_pythons_own(pool, tmp_path):
    blocks, expected = [], {}

    def allocate(_=None):
        size = len(blocks) + 1
        block, expected[size] = pool.malloc(size), true_stack()
        blocks.append(block)

    def recurse(depth):
        return recurse(depth - 1) if depth else allocate()

    def generate():
        while True:
            yield allocate()

    generator = generate()
    with cupool.record(tmp_path / "job.csv.gz"):
        for _ in range(12):  # the second time is from the cache, and later ones run specialised instructions
            allocate()
            list(map(allocate, [0]))
            next(generator)
            next(generator)
            recurse(2)
            recurse(300)
            thread = threading.Thread(target=allocate)
            thread.start()
            thread.join()
    found = {tuple(use["frames"]): use["bytes"] for use in figures(tmp_path / "job.csv.gz")["stacks_at_end"]}
    assert len(found) == 7
    for frames, total in found.items():
        assert total == sum(size for size, stack in expected.items() if tuple(stack) == frames)


def test_a_stack_is_stored_once_with_its_code(record_job, tmp_path):
    trace = record_job("a", JOB.replace("smooth(1000))", 'smooth(1000))  # "é|%41"'), steps=500)
    assert trace.read_text().count("job.py:10 (<module>)") == 1
    (tmp_path / "a" / "job.py").unlink()
    assert Report(trace, folder="", page=True).page().count(rb"kept.append(smooth(1000))  # \"\u00e9|%41\"") == 1
    text = report(trace).stdout
    assert "return pool.malloc(size)" in text
    assert "488.28 KiB called from job.py:6 (step), from job.py:10 (<module>)" in text
    assert "30 B called from job.py:7 (step)" in text


@pytest.mark.parametrize(("filename", "depth"), [("deep.py", 1500), ("é" * 700 + ".py", 100)], ids=["deep", "long"])
def test_too_large_a_stack_keeps_its_inner_frames(pool, tmp_path, filename, depth):
    names = {"pool": pool}
    exec(compile("def f(n):\n if n: return f(n - 1)\n return pool.malloc(5)", filename, "exec"), names)
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(5000)
    try:
        with cupool.record(tmp_path / "job.csv"):
            names["kept"] = names["f"](depth)
    finally:
        sys.setrecursionlimit(limit)
    frames = stacks_at_end(tmp_path / "job.csv")[5]
    assert (frames[0], frames[-2], frames[-1]) == ("(outer frames)", f"{filename}:2 (f)", f"{filename}:3 (f)")
    names.clear()


def test_stacks_and_code_without_end_leave_the_call_site(tmp_path):
    code = """
import cupool, cupool.sim
cupool.sim.enable(data=False, streams="eager")
pool = cupool.install()
def chain(depth):
    return chain(depth - 1) if depth else pool.malloc(1)
def tree(depth):
    if not depth:
        return chain(60)
    tree(depth - 1)
    tree(depth - 1)
def late():
    return pool.malloc(77)
with cupool.record("/dev/null"):
    tree(13)
with cupool.record("job.csv"):
    kept = late()
with cupool.record("/dev/null"):
    call = compile("pool.malloc(1)", "generated", "eval")
    for number in range(70_000):
        eval(call.replace(co_name=f"f{number}"))
with cupool.record("later.csv"):
    last = pool.malloc(99)
"""
    run_python(code, cwd=tmp_path)
    outer, site = stacks_at_end(tmp_path / "job.csv")[77]
    assert (outer, site.endswith(" (late)")) == ("(outer frames)", True)
    assert stacks_at_end(tmp_path / "later.csv")[99][-1] == "(other sites)"


def test_the_second_format_opens():
    found = figures(SAMPLE)
    assert (found["events"], found["peak_live_bytes"], found["peak_host_bytes"]) == (6, 14 * MiB, 2 * MiB)
    assert found["warnings"] == []
    assert found["sites_at_end"] == [{"site": "/home/user/a,é.py:7 (smooth)", "bytes": 9 * MiB, "blocks": 2}]
    assert stacks_at_end(SAMPLE)[MiB] == [
        "/home/user/job.py:9 (<module>)",
        "/home/user/job.py:5 (main)",
        "/home/user/a,é.py:7 (smooth)",
        "/env/site-packages/cupy/basic.py:185 (ones)",
    ]
    assert "Peak on host 2.00 MiB" in report(SAMPLE).stdout
    assert "on host" not in report(SAMPLE.with_name("sample_v1.csv")).stdout


@pytest.mark.parametrize(("first_line", "frames"), [(3, 4), (4, 2)])
def test_the_tail_of_a_trace_keeps_what_it_has_of_its_stacks(tmp_path, first_line, frames):
    (tmp_path / "tail.csv").write_bytes(b"".join(SAMPLE.read_bytes().splitlines(keepends=True)[first_line:]))
    (use,) = figures(tmp_path / "tail.csv")["stacks_at_end"]
    assert (use["site"], use["frames"][0]) == ("/home/user/a,é.py:7 (smooth)", "(outer frames)")
    assert len(use["frames"]) == frames


def test_joined_traces_keep_their_own_numbers(tmp_path):
    text = SAMPLE.read_text("utf-8")
    other = text.replace("0x7f0", "0x7e0").replace("job.py", "other.py").replace("8388608,0x0,0,16", "5,0x0,0,16")
    (tmp_path / "both.csv").write_text(text + other, "utf-8")
    found = stacks_at_end(tmp_path / "both.csv")
    assert (found[8 * MiB][0], found[5][0]) == ("/home/user/job.py:9 (<module>)", "/home/user/other.py:9 (<module>)")


def test_damaged_frames_are_named(tmp_path):
    (tmp_path / "job.csv").write_bytes(SAMPLE.read_bytes().replace(b'"1|', b'"x|'))
    with pytest.raises(InputError, match="line 4: frames 'x"):
        Report(tmp_path / "job.csv", folder="")


def test_the_export_carries_the_stacks(tmp_path):
    report(SAMPLE, "--pytorch", tmp_path / "out.pickle")
    frames = pickle.loads((tmp_path / "out.pickle").read_bytes())["segments"][0]["blocks"][0]["frames"]
    assert [(each["name"], each["line"]) for each in frames] == [
        ("ones", 185),
        ("smooth", 7),
        ("main", 4),
        ("<module>", 9),
    ]
    assert figures(tmp_path / "out.pickle")["stacks_at_end"] == figures(SAMPLE)["stacks_at_end"]


def test_source_comes_from_disk_only_for_python_files(tmp_path):
    rows = ["Action,Pointer,Size,Stream,Site"]
    for pointer, name in enumerate(["job.py", "secret.txt"], 1):
        (tmp_path / name).write_text(f"first line of {name}\n")
        rows.append(f"allocate,{pointer},1,0,{tmp_path / name}:1 (f)")
    (tmp_path / "job.csv").write_text("\n".join(rows))
    text = report(tmp_path / "job.csv").stdout
    assert "first line of job.py" in text
    assert "first line of secret.txt" not in text


def test_stacks_left_out_of_a_flame_graph_still_count(monkeypatch):
    monkeypatch.setattr(_flames, "MAX_STACKS", 1)
    page = Report(SAMPLE, folder="", page=True).page().decode()
    flames = json.loads(page.partition('id="data">')[2].partition("</script>")[0])["flames"]
    roots = [(flames["frames"][stack["own"][0]]["label"], stack["bytes"] // MiB) for stack in flames["peak"]]
    assert roots == [("job.py:9 (<module>)", 8), ("(other sites)", 4), ("(other callers)", 2)]


def changes(before, after):
    found = figures("--compare", before, after)["changes_at_end"]
    return [(each["change_bytes"], *(frame.rpartition("/")[2] for frame in each["frames"][-2:])) for each in found]


def test_compare_names_the_caller_that_grew(record_job):
    before, after = record_job("a", steps=3), record_job("b", steps=10)
    assert changes(before, after) == [(7000, "job.py:6 (step)", "job.py:3 (smooth)")]
    assert changes(after, before) == [(-7000, "job.py:6 (step)", "job.py:3 (smooth)")]
    text = report("--compare", before, after).stdout
    assert "Grew at the end\n     +6.84 KiB" in text
    assert "job.py:3 (smooth): 2.93 KiB to 9.77 KiB, 3 to 10 blocks" in text
    assert "Shrank" not in text
    assert "No stack grew or shrank at the peak" in report("--compare", before, before).stdout


def test_compare_follows_lines_that_moved_or_were_edited(record_job):
    edited = "\n" + JOB.replace("smooth(1000)", "smooth(400)")
    assert changes(record_job("a"), record_job("b", edited)) == [(-1800, "job.py:7 (step)", "job.py:4 (smooth)")]


def test_compare_tells_another_branch_from_a_moved_line(record_job):
    code = "if steps:\n    x = pool.malloc(10)\nelse:\n    x = pool.malloc(20)\n"
    found = changes(record_job("a", code, steps=1), record_job("b", code, steps=0))
    assert [(change, site) for change, _, site in found] == [(20, "job.py:4 (<module>)"), (-10, "job.py:2 (<module>)")]


def test_compare_with_a_trace_that_has_no_stacks_or_no_sites(tmp_path):
    (tmp_path / "sites.csv").write_text(
        'Action,Pointer,Size,Stream,Site\nallocate,1,1048576,0,"a,é.py:7 (smooth)"', "utf-8"
    )
    assert changes(tmp_path / "sites.csv", SAMPLE) == [(8 * MiB, "a,é.py:7 (smooth)")]
    (tmp_path / "rmm.csv").write_text("Action,Pointer,Size,Stream\nallocate,1,1048576,0")
    result = report("--compare", tmp_path / "rmm.csv", SAMPLE)
    assert "+13.00 MiB" in result.stdout
    assert "rmm.csv has no call sites" in result.stderr


@pytest.mark.parametrize("arguments", [["--compare"], [SAMPLE], ["--compare", SAMPLE, "--html", "page.html"]])
def test_compare_takes_two_traces_and_writes_no_page(arguments):
    result = report(SAMPLE, *arguments)
    assert (result.exit_code, "--compare" in result.stderr) == (2, True)
