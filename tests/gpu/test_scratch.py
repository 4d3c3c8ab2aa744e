"""Compares the scratch that a dry run estimates with what the CUDA libraries ask for on a GPU."""

import functools
import json
import subprocess
import sys

import pytest
from gpu import library_calls
from gpu.rig import needs_hardware

pytestmark = pytest.mark.gpu
MiB = 1 << 20


@functools.cache
def estimates():
    command = [sys.executable, "-m", "cupool", "run", "--simulate", "16GiB", library_calls.__file__]
    return json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


@pytest.mark.parametrize("name", library_calls.CALLS)
def test_a_dry_run_estimates_the_peak_of_a_library_call(gpu, name, record_property):
    needs_hardware("CUDA libraries")
    real, estimated = library_calls.peak(name), estimates()[name]
    figures = f"{estimated / MiB:.1f} MiB in a dry run, {real / MiB:.1f} MiB on this GPU"
    record_property("figures", figures)
    # Too low an estimate says that a job fits when it does not, so that side has the tighter bound.
    assert 0.8 * real - MiB <= estimated <= 2.5 * real + MiB, figures
