"""The examples of the integrations, and a job that shares one pool."""

import importlib.util
import json
import re
import statistics
from pathlib import Path

import pytest
from support import ON_GPU, run_python

ROOT = Path(__file__).parents[2]
SIMULATE = "import os" if ON_GPU else "import cupool.sim; cupool.sim.enable()"
NEEDS_TORCH = [pytest.mark.gpu, pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")]


def run_script(path, *arguments):
    code = f"{SIMULATE}; import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    preload = json.dumps([SIMULATE])
    return run_python(code, {"DASK_DISTRIBUTED__WORKER__PRELOAD": preload}, args=[ROOT / path, *arguments]).stdout


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("share_with_c", "held 64 MiB"),
        ("share_with_numba", "held 64 MiB"),
        pytest.param("share_with_torch", "held 1.0 GiB", marks=NEEDS_TORCH),
        ("dask_cluster", f"Total: {28.0 * 2**20}\ntcp://127.0.0.1"),
    ],
)
def test_example(name, expected):
    assert expected in run_script(f"examples/{name}.py")


@pytest.mark.usefixtures("sim")
@pytest.mark.parametrize(("second", "figure"), [("numba", statistics.mean), ("c", max)])
def test_one_pool_holds_little_more_than_is_live(second, figure):
    peaks = [float(run_script("tests/integrations/sharing_job.py", second, seed)) for seed in range(5)]
    assert min(peaks) >= 1 and figure(peaks) <= 1.05


def test_the_manuals_examples_run(sim):
    sharing, ipc, _ = re.findall(r"```python\n(.*?)```", (ROOT / "docs/libraries.md").read_text(), re.DOTALL)
    for code, expected in ((sharing, "1.0 GiB held\n"), (f"{ipc}print(len(handle))", "64\n")):
        result = run_python(f"import cupool.sim; cupool.sim.enable()\n{code}")
        assert (result.stdout, result.stderr) == (expected, "")
