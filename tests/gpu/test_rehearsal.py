"""What can be checked of `make gpu-check` with no GPU."""

import subprocess
import sys
from pathlib import Path

import pytest
from cupy_backends.cuda.libs import nvrtc
from gpu.rig import SOURCE


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_the_kernels_compile(architecture):
    program = nvrtc.createProgram(SOURCE, "kernels.cu", [], [])
    try:
        nvrtc.compileProgram(program, [f"-arch={architecture}"])
        binary = nvrtc.getCUBIN(program)
    finally:
        log = nvrtc.getProgramLog(program)
        nvrtc.destroyProgram(program)
        assert not log.strip("\0")
    assert b".text.spin" in binary and b".text.add" in binary


def test_a_rehearsal_passes_and_says_what_it_is(tmp_path):
    script, report = Path(__file__).parents[2] / "bench/gpu_check.py", tmp_path / "report.md"
    command = [sys.executable, script, "--rehearse", "--here", "--no-benchmarks", "--report", report]
    result = subprocess.run(command, capture_output=True, text=True)
    text = report.read_text(encoding="utf-8")
    assert result.returncode == 0, text
    assert text.startswith("# cupool rehearsal: passed") and "No GPU took part" in text
    assert "- passed: `test_chunks_move_under_queued_work`" in text and "cuMemUnmap, 8 MiB" in text
    assert "- skipped: `test_results_equal_numpys[vmm-fft]` (the simulator has no cuFFT)" in text
