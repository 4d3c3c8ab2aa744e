"""The simulator's C sources: against NVIDIA's headers, and under the sanitizers."""

import platform
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[2] / "csrc/sim"
LAYOUTS = {
    "CUuuid": [],
    "CUipcMemHandle": [],
    "CUipcEventHandle": [],
    "CUmemLocation": ["type", "id"],
    "CUmemAccessDesc": ["location", "flags"],
    "CUmemAllocationProp": ["type", "requestedHandleTypes", "location", "allocFlags.gpuDirectRDMACapable"],
}


def run(*command, text=None):
    result = subprocess.run(command, input=text, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def cuda_h():
    found = [*Path(sysconfig.get_path("purelib")).glob("nvidia/cu13/include/cuda.h")]
    if not found:
        pytest.skip("needs cuda.h, from the nvidia-cuda-runtime wheel for CUDA 13")
    return found[0]


def test_constants_and_layouts_match_cuda_h(cuda_h, tmp_path):
    ours = SOURCES / "cuda_types.h"
    values = re.findall(r"^(?:    |#define )(CU(?:DA)?_\w+) ", ours.read_text(), re.MULTILINE)
    assert len(values) > 90
    values += [f"sizeof({name})" for name in LAYOUTS]
    values += [f"offsetof({name}, {field})" for name, fields in LAYOUTS.items() for field in fields]
    body = "".join(f'printf("{value} %ld\\n", (long){value});' for value in values)
    outputs = []
    for header in (ours, cuda_h):
        program = f'#include <stddef.h>\n#include <stdio.h>\n#include "{header}"\nint main(void) {{ {body} }}'
        run("cc", "-xc", "-", "-o", tmp_path / "print", text=program)
        outputs.append(run(tmp_path / "print").splitlines())
    assert outputs[0] == outputs[1]


def test_prototypes_match_cuda_h(cuda_h):
    """A prototype that differs from the header's is a compile error. The internal macro exposes older versions."""
    program = f'#include "{cuda_h}"\n#define SIM_CUDA_TYPES_H\n#include "{SOURCES}/api.h"\n'
    run("cc", "-fsyntax-only", "-xc", "-", text=program)
    declared = run("cc", "-E", "-D__CUDA_API_VERSION_INTERNAL", cuda_h)
    names = ["".join(parts) for parts in re.findall(r"^\w+\((\w+), (\w*),", (SOURCES / "calls.inc").read_text(), re.M)]
    assert [name for name in names if not re.search(rf"\b{name}\b", declared)] == []


@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_threads_under_a_sanitizer(tmp_path, sanitizer):
    program, flags = tmp_path / "threads", [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-pthread"]
    # ThreadSanitizer cannot start under the address randomisation of some kernels.
    launcher = ["setarch", platform.machine(), "-R"] if shutil.which("setarch") else []
    try:
        run("cc", *flags, "-xc", "-", "-o", program, text="int main(void) { return 0; }")
        run(*launcher, program)
    except AssertionError as error:
        pytest.skip(f"-fsanitize={sanitizer} does not work here: {error}")
    sources = [Path(__file__).with_name("threads.c"), *SOURCES.glob("*.c")]
    run("cc", "-std=c11", "-g", "-Wall", "-Wextra", "-Werror", *flags, f"-I{SOURCES}", *sources, "-o", program)
    run(*launcher, program)
