"""`cupool run --savings`"""

import json

import pytest
from run.command import DRY, README_JOB

from cupool.cli._run._savings_text import size

MiB, GiB = 1 << 20, 1 << 30


def page_data(path):
    return json.loads(path.read_text("utf-8").partition('id="data">')[2].partition("</script>")[0])


def test_the_readmes_example_after_a_dry_run(run, tmp_path):
    env = {"CUPY_GPU_MEMORY_LIMIT": str(8 * GiB), "CUPOOL_INSTALL": "1", "TMPDIR": str(tmp_path)}  # none may matter
    summary = run(README_JOB, "--simulate", "16GiB", "--savings", "--html", "job.html", "job.py", env=env).stderr
    sentence = "This job needs a 12.5 GiB GPU with CuPy's pool, and 7.5"
    assert summary.index("peak live") < summary.index(f"cupool: {sentence}")
    assert "saves nothing" not in summary and "only the part that ran" not in summary
    page = (tmp_path / "job.html").read_text("utf-8")
    assert '"needs-cupy">GPU needed<b>12.5 GiB' in page and '"needs-cupool">GPU needed<b>7.5' in page
    assert page.count('"note">Fits in 16.00 GiB with') == 1
    data = page_data(tmp_path / "job.html")
    assert (data["capacity"], data["isDryRun"]) == (16 * GiB, True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["job.html", "job.py"]


def test_a_real_run_is_replayed_with_the_backend_that_it_got(run, tmp_path):
    start = "import cupool.sim\ncupool.sim.enable(capacity='20GiB', data=False, vmm=False)"
    found = json.loads(run(start + README_JOB, "--savings", "--json", "--html", "job.html", "job.py").stdout)
    assert (found["simulated"], found["backend"], found["needs_bytes_with_vmm"]) == (False, "malloc", None)
    assert set(found["needs_bytes"]) == {"cupy", "cupool"} and found["needs_bytes"]["cupy"] == 12.5 * GiB
    assert found["needs_bytes"]["cupool"] == pytest.approx(found["peak_held_bytes"], rel=0.01)
    data = page_data(tmp_path / "job.html")
    assert (data["capacity"], data["isDryRun"]) == (20 * GiB, False)


def test_each_device_is_replayed_alone_and_a_failure_is_mentioned(dry):
    code = """
        import cupy
        x = cupy.empty(300 << 20, "b")
        with cupy.cuda.Device(1):
            y = cupy.empty(500 << 20, "b")
            z = cupy.empty(600 << 20, "b")
    """
    found, result = dry(code, "--savings", "--devices", "2")
    assert (result.returncode, found["needs_bytes"]["cupy"]) == (1, 500 * MiB)
    assert found["savings"][1:3] == [
        "cupool saves nothing here.",
        "The job ran out of memory, so these figures cover only the part that ran.",
    ]


def test_a_job_that_allocates_nothing(run):
    result = run("pass", *DRY, "--savings", "--json", "job.py")
    assert (result.returncode, json.loads(result.stdout)["needs_bytes"]) == (0, None)
    assert "no savings to show: the job allocated nothing" in result.stderr


def test_sizes_have_three_digits():
    sizes = 12.5 * GiB, 7.5 * GiB, 8 * GiB, 4.184 * GiB, 1000 * MiB, 140.4 * GiB
    assert list(map(size, sizes)) == ["12.5 GiB", "7.5 GiB", "8 GiB", "4.18 GiB", "1000 MiB", "140 GiB"]
