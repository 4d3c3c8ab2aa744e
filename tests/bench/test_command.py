"""The installed `cupool bench`, outside the checkout."""

import os
import subprocess

import pytest
from run.command import PATH, RUN

from cupool.cli._bench import _script

COMMAND = RUN[:-1]
PARENT = """
import subprocess, sys
subprocess.run([sys.executable, "-c", "import cupy; kept = cupy.empty(2**29, 'b'); cupy.empty(2**30, 'b')"])
"""


@pytest.fixture
def cupool(tmp_path):
    def run(*arguments):
        variables = {**os.environ, "PATH": PATH, "CUDA_VISIBLE_DEVICES": ""}
        return subprocess.run([*COMMAND, *arguments], cwd=tmp_path, env=variables, capture_output=True, text=True)

    return run


def test_with_no_trace_it_replays_the_bundled_ones(cupool):
    result = cupool("bench", "--no-fit", "--passes=1")
    table, _, conclusion = result.stdout.split("\n\n")
    rows = {name: cells for name, *cells in map(str.split, table.splitlines()[2:])}
    assert len(rows) == len(_script.BUNDLED) and {"spectral_flow", "sirt_tomography"} <= set(rows)
    live, theirs, ours = map(float, rows["cupy_tomography"][:3])
    assert live == 6.10 and live <= ours < theirs
    assert conclusion.startswith("On the simulator, cupool holds ") and result.stderr == ""


def test_the_traces_of_an_idle_parent_and_of_a_worker_that_ran_out_of_memory(cupool, tmp_path):
    (tmp_path / "parent.py").write_text(PARENT)
    cupool("run", "--simulate", "1GiB", "--trace", "job.csv", "parent.py")
    (worker,) = {path.name for path in tmp_path.glob("job*.csv")} - {"job.csv"}
    result = cupool("bench", "job.csv", worker)
    skipped, failed = result.stderr.splitlines()
    assert skipped.startswith("Warning: job.csv: there is no allocation") and skipped.endswith("It is skipped.")
    assert failed.startswith(f"Warning: {worker} ends with a request that failed")
    assert result.returncode == 0 and result.stdout.splitlines()[2].split()[:3] == [worker[:-4], "0.50", "0.50"]
