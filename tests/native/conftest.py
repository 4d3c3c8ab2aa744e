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
FLAGS = ["-std=gnu11", "-D_GNU_SOURCE", "-g1", "-pthread", "-Wall", "-Wextra", "-Werror", "-fno-sanitize-recover=all"]


class Build:
    def __init__(self, folder, sanitizers):
        self.folder = folder
        self.compiler = [os.environ.get("CC", "cc"), *FLAGS, f"-fsanitize={sanitizers}", f"-I{CSRC}", f"-I{CSRC}/core"]
        # The simulator carries the driver's soname, so the core's own dlopen finds it.
        self.driver = folder / "libcuda.so.1"
        sources = [*(path for layer in LAYERS for path in CSRC.glob(f"{layer}/*.c")), HERE / "harness.c"]
        with ThreadPoolExecutor(2) as workers:
            shared = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *CSRC.glob("sim/*.c"), "-o", self.driver
            simulator = workers.submit(self.compile, *shared)
            self.objects = dict(zip((path.name for path in sources), workers.map(self.object, sources), strict=True))
            simulator.result()
        # ThreadSanitizer cannot start under some kernels' address-space randomisation.
        steady = ["setarch", platform.machine(), "-R"]
        works = shutil.which("setarch") and not subprocess.run([*steady, "true"], capture_output=True).returncode
        self.launcher = steady if works else []
        self.object, self.link = functools.cache(self.object), functools.cache(self.link)

    def compile(self, *arguments):
        result = subprocess.run([*self.compiler, *map(str, arguments)], capture_output=True, text=True)
        assert not result.returncode, result.stderr

    def object(self, source, *flags):
        target = self.folder / f"{source.parent.name}-{source.stem}.o"
        self.compile("-c", source, "-o", target, *flags)
        return target

    def link(self, name, replacement=None):
        objects = dict(self.objects)
        if replacement:
            objects[replacement.name] = self.object(replacement, "-w", f"-I{CSRC}/platform")
        target = (replacement.parent if replacement else self.folder) / name
        wrapping = ["-Wl,--wrap=aligned_alloc"] if name == "faults" else []
        inputs = self.object(HERE / f"{name}.c"), *objects.values(), self.driver
        self.compile(*inputs, *wrapping, f"-Wl,-rpath,{self.folder}", "-ldl", "-o", target)
        return target

    def run(self, name, *arguments, replacement=None, leaks=False):
        """The output of a program, which must end well. `replacement` stands in for the core's file of its name."""
        variables = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}
        variables |= {"ASAN_OPTIONS": f"detect_leaks={int(not leaks)}", "TSAN_OPTIONS": "halt_on_error=1"}
        command = [*self.launcher, self.link(name, replacement), *map(str, arguments)]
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
    return Build(tmp_path_factory.mktemp("tsan"), "thread")
