"""Builds the core and the simulator from source, with sanitizers, for the C programs in this folder."""

import functools
import os
import platform
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
LAYERS = ("platform", "core", "relocate", "validate")
FLAGS = ["-std=gnu11", "-D_GNU_SOURCE", "-DCP_ASSERTIONS", "-g1", "-pthread", "-Wall", "-Wextra", "-Werror"]
# A small quarantine still catches a use after free, and spares the short runs most of their page faults.
ASAN_OPTIONS = "quarantine_size_mb=8"


class Build:
    def __init__(self, folder, sanitizers, in_simulator=True):
        self.folder = folder
        sanitize = f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"
        self.compiler = [os.environ.get("CC", "cc"), *FLAGS, *sanitize, "-fPIC", "-fexceptions", f"-I{CSRC}"]
        # The simulator carries the driver's soname, so the core's own dlopen finds it.
        self.driver = folder / "libcuda.so.1"
        sources = [path for layer in LAYERS for path in CSRC.glob(f"{layer}/*.c")]
        with ThreadPoolExecutor(2) as workers:
            shared = "-shared", "-Wl,-soname,libcuda.so.1", *CSRC.glob("sim/*.c"), "-o", self.driver
            simulator = workers.submit(self.compile, *shared, *([] if in_simulator else ["-fno-sanitize=all"]))
            self.objects = dict(zip(sources, workers.map(self.object, sources), strict=True))
            simulator.result()
        self.harness = self.object(HERE / "harness.c")
        # ThreadSanitizer cannot start under some kernels' address-space randomisation.
        steady = ["setarch", platform.machine(), "-R"]
        works = shutil.which("setarch") and not subprocess.run([*steady, "true"], capture_output=True).returncode
        self.launcher = steady if works else []
        self.program = functools.cache(self.link)

    def compile(self, *arguments):
        result = subprocess.run([*self.compiler, *map(str, arguments)], capture_output=True, text=True)
        assert not result.returncode, result.stderr

    def object(self, source, *flags):
        target = self.folder / f"{source.parent.name}-{source.stem}.o"
        self.compile("-c", source, "-o", target, *flags)
        return target

    def link(self, name, replacements=None):
        """The program of that name. `replacements` maps some of the core's files to those that stand in for them."""
        objects = dict(self.objects)
        for original, copy in (replacements or {}).items():
            objects[original] = self.object(copy, "-w", f"-I{original.parent}")
        inputs = HERE / f"{name}.c", self.harness, *objects.values(), self.driver
        self.compile(*inputs, f"-Wl,--wrap=aligned_alloc,-rpath,{self.folder}", "-ldl", "-o", self.folder / name)
        return self.folder / name

    def run(self, program, *arguments, leaks=False):
        """The output of a program, or of the one with that name, which must end well."""
        variables = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}
        variables |= {
            "ASAN_OPTIONS": f"{ASAN_OPTIONS}:detect_leaks={int(not leaks)}",
            "TSAN_OPTIONS": "halt_on_error=1",
        }
        path = self.program(program) if isinstance(program, str) else program
        command = [*self.launcher, path, *map(str, arguments)]
        result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=500)
        assert (result.returncode, result.stderr) == (0, ""), result.stdout + result.stderr
        return result.stdout


@pytest.fixture(scope="session")
def csrc():
    return CSRC


@pytest.fixture(scope="session")
def asan(tmp_path_factory):
    return Build(tmp_path_factory.mktemp("asan"), "address,undefined")


@pytest.fixture(scope="session")
def tsan(tmp_path_factory):
    """Watching the simulator too takes most of the time, so only the long setting does."""
    return Build(tmp_path_factory.mktemp("tsan"), "thread", in_simulator="CUPOOL_TEST_EXAMPLES" in os.environ)
