"""Checks cupool on a real GPU, in under 8 minutes, and writes one report.

    python -m bench gpu-check wheels      fetch what the check needs; the only step that uses the network
    python -m bench gpu-check             set up from those wheels, run everything, write the report
    python -m bench gpu-check --rehearse  the same on the simulator, which says nothing about any GPU

It needs Python and a C compiler. Fetch the wheels with the Python version and processor that will use them.
For a machine that already has CuPy and pytest, gpu-bundle makes something far smaller.
"""

import argparse
import ctypes
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
import zipfile
from collections.abc import Callable
from pathlib import Path

from bench.gpu import child
from bench.gpu.report import FAILED, PASSED, SKIPPED, Step, describe_tests, read_journal, render, stack_in

ROOT = Path(__file__).resolve().parents[2]
ALL_SECONDS = 465
CONFORMANCE = "tests/core/test_conformance.py"
PYTORCH = "torch==2.14.*"
TOOLKITS = {12: "12.*", 13: "13.0.3"}  # the one that this PyTorch asks for
REHEARSED_CAPACITIES = ["8GiB", "80GiB"]
SLOWER_ON_THE_SIMULATOR = 3
SIMULATORS_NAMES = ("simulator", "cupool simulated GPU")
TEST_SECONDS = 60


class NoDriverError(Exception):
    pass


class BrokenDriverError(Exception):
    pass


class Check:
    """Runs the steps. The report is rewritten as each begins, so a check that is killed still leaves one."""

    def __init__(self, rehearse: bool, report: Path, scratch: Path, test_seconds: float | None) -> None:
        self.rehearse, self.report, self.scratch = rehearse, report, scratch
        self.patience = SLOWER_ON_THE_SIMULATOR if rehearse else 1
        self.test_seconds = test_seconds or TEST_SECONDS * self.patience
        self.capacity = ""  # of the simulated device, in a rehearsal
        self.python, self.root = sys.executable, ROOT
        self.import_path = [Path(part) for part in os.environ.get("PYTHONPATH", "").split(os.pathsep) if part]
        self.deadline = time.monotonic() + ALL_SECONDS
        self.steps: list[Step] = []

    def write_report(self) -> str:
        text = render(self.steps, self.rehearse)
        self.report.write_text(text, encoding="utf-8")
        return text

    def environment(self, purpose: str | None) -> dict[str, str]:
        """Without the user's own settings and pytest plugins, which would change what is being checked."""
        ignored = ("CUPOOL_", "PYTEST_", "CUPY_GPU_MEMORY_LIMIT")
        variables = {name: value for name, value in os.environ.items() if not name.startswith(ignored)}
        if "CUPOOL_CACHE_DIR" in os.environ:
            variables["CUPOOL_CACHE_DIR"] = os.environ["CUPOOL_CACHE_DIR"]
        first = [self.boot_folder(purpose)] if purpose else []
        variables["PYTHONPATH"] = os.pathsep.join(map(str, first + self.import_path))
        return variables | {"CUPOOL_TEST_GPU": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    def boot_folder(self, purpose: str) -> Path:
        """Holds the pytest plugin, and in a rehearsal a sitecustomize, which also reaches the processes of tests."""
        folder = self.scratch / f"boot-{purpose}-{self.capacity}"
        folder.mkdir(exist_ok=True)
        for name in ("gpu_plugin.py", "gpu_rehearsal.py"):
            shutil.copyfile(Path(__file__).with_name(name), folder / name)
        if self.rehearse:
            start = f"import gpu_rehearsal\ngpu_rehearsal.start({self.capacity!r}, {purpose!r})\n"
            (folder / "sitecustomize.py").write_text(start)
        return folder

    def begin(self, title: str) -> Step:
        title += f" on {self.capacity}" if self.capacity else ""
        print(f"{title} ...", flush=True)
        self.steps.append(Step(title, FAILED, "the check was ended during this step"))
        self.write_report()
        return self.steps[-1]

    def attempt(self, step: Step, arguments: list[object], purpose: str | None, is_late: Callable[[], bool]) -> None:
        """Runs Python once for the step, until it ends, `is_late` says so, or the whole check's time is over."""
        start = time.monotonic()
        if start >= self.deadline:
            step.result, step.status, step.summary = FAILED, None, "the check's time ran out"
            return
        ending = child.run(
            self.python,
            list(map(str, arguments)),
            self.root,
            self.environment(purpose),
            lambda: time.monotonic() > self.deadline or is_late(),
        )
        step.seconds += time.monotonic() - start
        step.status, step.printed, step.errors = ending.status, ending.printed, ending.errors
        step.result = PASSED if step.status == 0 else FAILED
        if step.status is None:
            step.summary = "was stopped as the check's time ran out" if time.monotonic() > self.deadline else "hung"
        else:
            step.summary = f"ended with exit status {step.status}" if step.status else ""

    def run(self, title: str, seconds: float, *arguments: object, purpose: str | None = None) -> Step:
        step, end = self.begin(title), time.monotonic() + seconds * self.patience
        self.attempt(step, list(arguments), purpose, lambda: time.monotonic() > end)
        return step

    def set_up_from_wheels(self, wheels: Path, cuda: int) -> bool:
        folder = ROOT / ".venv-gpu"
        if self.run("Making the environment", 60, "-m", "venv", "--clear", folder).result != PASSED:
            return False
        self.python = str(folder / "bin/python")
        return self.install("Installing", wheels, "-e", ".", *needs(cuda))

    def install(self, title: str, wheels: Path, *packages: str) -> bool:
        offline = "--no-index", "--find-links", wheels, "--disable-pip-version-check", "--no-compile"
        return self.run(title, 180, "-m", "pip", "install", *offline, *packages).result == PASSED

    def set_up_from_bundle(self, wheels: Path) -> bool:
        """Needs no pip, and changes neither the bundle nor this Python's packages."""
        self.root, packages = self.scratch / "cupool", self.scratch / "packages"
        shutil.copytree(ROOT, self.root, copy_function=shutil.copyfile)
        for folder, _, _ in os.walk(self.root):
            Path(folder).chmod(0o755)  # the bundle may be read-only
        for wheel in wheels.glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(packages)
        self.import_path[:0] = self.root, packages
        if self.run("Finding CuPy and pytest", 60, "-c", "import cupy, pytest").result != PASSED:
            return False
        build = "setup.py", "--quiet", "egg_info", "build_ext", "--inplace"
        return self.run("Building cupool", 150, *build).result == PASSED

    def doctor(self) -> None:
        options = ["--simulate"] if self.rehearse else ["--timeout", 75]
        step = self.run("cupool doctor --check", 90, "-m", "cupool", "doctor", "--check", *options, purpose="tests")
        step.details = ["```", step.printed.strip(), "```"]
        counts = re.search(r"^Verdict .*\((.*)\)$", step.printed, re.MULTILINE)
        step.summary, step.printed = counts[1] if counts else step.summary, ""

    def test(self, name: str) -> None:
        """A process for each file, since a fault on the GPU ruins its process. After a hang or a crash, a new one."""
        step, journal = self.begin(name), self.scratch / "journal"
        journal.write_text("")
        arguments = ["-m", "pytest", name, "-q", "--tb=short", "-p", "no:cacheprovider", "-p", "pytest_timeout"]
        arguments += ["-p", "gpu_plugin", f"--journal={journal}", *([] if name == CONFORMANCE else ["-m", "gpu"])]
        lost: dict[str, tuple[str, str]] = {}  # the tests that took their process with them: how, and the stack

        def running() -> str | None:
            tests = read_journal(journal)
            return next((path for path, test in tests.items() if not test.finished and path not in lost), None)

        def is_late() -> bool:
            """pytest gets the usual time to start and to end, however little the tests get."""
            silence = time.time() - journal.stat().st_mtime
            return silence > self.test_seconds and (silence > TEST_SECONDS * self.patience or running() is not None)

        self.attempt(step, arguments, "tests", is_late)
        while path := running():
            lost[path] = step.summary, stack_in(step.errors)
            journal.touch()
            self.attempt(step, arguments, "tests", is_late)
        tests = read_journal(journal)
        for path, (how, stack) in lost.items():
            tests[path].result, tests[path].reason = FAILED, how
            tests[path].output += f"\n{stack}" if stack else ""
        describe_tests(step, tests)

    def measure(self, title: str, seconds: float, *arguments: object, purpose: str = "benchmark") -> None:
        step = self.run(title, seconds, *arguments, "--json", purpose=purpose)
        try:
            figures = json.loads(step.printed)
        except ValueError:
            step.result, step.summary = FAILED, step.summary or "it printed no JSON"
            return
        # A benchmark may fall back to the simulator by itself, and its figures must never pass for a GPU's.
        figures["simulated"] = bool(figures.get("simulated")) or figures.get("device") in SIMULATORS_NAMES
        table = [*figures.pop("table"), ""] if "table" in figures else []
        step.details, step.printed = [*table, "```json", json.dumps(figures, indent=1), "```"], ""
        if figures["simulated"] != self.rehearse:
            step.result, step.summary = FAILED, "it did not run where it should have"
        elif "skipped" in figures:
            step.result, step.summary = SKIPPED, figures["skipped"]

    def benchmarks(self, oversubscribe: bool) -> None:
        rounds, pairs, passes = (1, 1000, 1) if self.rehearse else (5, 20_000, 3)
        self.measure("bench job", 90, "-m", "bench", "job", "--rounds", passes)
        self.measure("bench speed", 60, "-m", "bench", "speed", "--rounds", rounds, "--pairs", pairs)
        overflow = "-m", "bench", "overflow", "--passes", passes
        self.measure("bench overflow", 60, *overflow)
        traces = "-m", "cupool", "bench", "--no-fit", "--no-programs", "--passes", passes
        self.measure("cupool bench", 150, *traces, purpose="disguised")
        if oversubscribe:  # last, since it can hang the GPU
            self.measure("bench overflow --oversubscribe", 90, *overflow, "--oversubscribe")


def files_with_gpu_tests() -> list[str]:
    paths = sorted(ROOT.glob("tests/**/test_*.py"))
    return [str(path.relative_to(ROOT)) for path in paths if "pytest.mark.gpu" in path.read_text(encoding="utf-8")]


def needs(cuda: int) -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    extras = project["project"]["optional-dependencies"]
    toolkit = f"cuda-toolkit[cublas,cudart,cufft,nvrtc]=={TOOLKITS[cuda]}"
    building = project["build-system"]["requires"]
    return [*building, *project["project"]["dependencies"], *extras[f"cuda{cuda}"], *extras["test"], toolkit]


def fetch(wheels: Path, packages: list[str]) -> int:
    """Through an environment of its own, because the system's Python may have no pip."""
    (wheels / "complete").unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        download = [f"{folder}/bin/python", "-m", "pip", "download", "--quiet", "--only-binary=:all:", "-d", wheels]
        status = subprocess.call([sys.executable, "-m", "venv", folder]) or subprocess.call([*download, *packages])
    if not status:
        (wheels / "complete").write_text("\n".join(packages))
        print(f"The wheels are in {wheels}")
    return status


def start_driver() -> int:
    """The major version of CUDA to use with this driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        if str(error).startswith("libcuda.so.1: cannot open"):
            raise NoDriverError("no CUDA driver was found") from error
        raise BrokenDriverError(f"the CUDA driver does not load: {error}") from error
    version, devices = ctypes.c_int(), ctypes.c_int()
    try:
        result = driver.cuDriverGetVersion(ctypes.byref(version)) or driver.cuInit(0)
        result = result or driver.cuDeviceGetCount(ctypes.byref(devices))
    except AttributeError as error:
        raise BrokenDriverError(f"libcuda.so.1 is no CUDA driver: {error}") from error
    if result:
        raise BrokenDriverError(f"the CUDA driver did not start (error {result})")
    if not devices.value:
        raise BrokenDriverError("the CUDA driver sees no device")
    if version.value < 12000:
        raise BrokenDriverError("the driver is older than CUDA 12")
    return min(version.value // 1000, 13)


def parse_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument("action", nargs="?", choices=["check", "wheels"], default="check")
    parser.add_argument("--cuda", type=int, choices=[12, 13], help="default: the driver's version, or 13")
    parser.add_argument("--wheels", type=Path, default=ROOT / "wheelhouse", help="where they are kept")
    parser.add_argument("--report", type=Path, default=ROOT / "build/gpu-check.md")
    parser.add_argument("--rehearse", action="store_true", help="use the simulator")
    parser.add_argument(
        "--capacity",
        action="append",
        metavar="SIZE",
        help="the device to rehearse on. With several, the later ones get only the steps that are sized by the free "
        f"memory. Default: {' and '.join(REHEARSED_CAPACITIES)}",
    )
    parser.add_argument(
        "--test-timeout", type=float, metavar="SECONDS", help=f"when a test counts as hung; default: {TEST_SECONDS}"
    )
    setting_up = parser.add_mutually_exclusive_group()
    setting_up.add_argument("--here", action="store_true", help="use this Python's packages, and install nothing")
    setting_up.add_argument("--bundled", type=Path, metavar="WHEELS", help="what a bundle's check.py passes")
    parser.add_argument("--only", action="append", metavar="FILE", help="of the checks, run only this file of tests")
    parser.add_argument("--no-benchmarks", action="store_true")
    parser.add_argument(
        "--oversubscribe", action="store_true", help="also page managed memory, which can hang a virtual machine's GPU"
    )
    parser.add_argument("--no-torch", action="store_true", help="do not fetch PyTorch, which is most of the wheels")
    given = parser.parse_args()
    if given.capacity and not given.rehearse:
        parser.error("--capacity needs --rehearse")
    for capacity in given.capacity or ():
        if not re.fullmatch(r"[1-9]\d*GiB", capacity):
            parser.error(f"--capacity must be a whole number of GiB, such as 24GiB, not {capacity!r}")
    if given.test_timeout is not None and not given.test_timeout > 0:
        parser.error("--test-timeout must be more than 0")
    if given.action == "check":
        try:
            given.report.parent.mkdir(parents=True, exist_ok=True)
            given.report.open("a").close()
        except OSError as error:
            parser.error(f"cannot write the report to {given.report}: {error.strerror}")
    return given


def packages_for(cuda: int, with_torch: bool) -> list[str]:
    # PyPI's PyTorch is built for CUDA 13.
    return ([PYTORCH] if cuda == 13 and with_torch else []) + needs(cuda)


def run_steps(check: Check, given: argparse.Namespace, cuda: int) -> None:
    wheels = given.wheels.resolve() / f"cuda{cuda}"
    from_wheels = not given.here and not given.bundled
    if given.bundled and not check.set_up_from_bundle(given.bundled):
        return
    if from_wheels:
        if not (wheels / "complete").exists() and fetch(wheels, packages_for(cuda, not given.no_torch)):
            check.steps.append(Step("Fetching the wheels", FAILED, "pip's error is on the terminal"))
            return
        check.deadline = time.monotonic() + ALL_SECONDS
        if not check.set_up_from_wheels(wheels, cuda):
            return
    check.capacity, *other_capacities = (given.capacity or REHEARSED_CAPACITIES) if given.rehearse else [""]
    if given.only:
        for name in given.only:
            check.test(name)
        return

    check.doctor()
    # The doctor has just run the checks of test_driver_rules.py.
    names = [name for name in files_with_gpu_tests() if name not in (CONFORMANCE, "tests/gpu/test_driver_rules.py")]
    integrations = [name for name in names if name.startswith("tests/integrations/")]
    for name in [CONFORMANCE, *(name for name in names if name not in integrations)]:
        check.test(name)
    # PyTorch is slow to install, so it comes late. Without it, its tests skip and say why.
    if from_wheels and not given.no_torch and not given.rehearse and any(wheels.glob("torch-*")):
        check.install("Installing PyTorch", wheels, PYTORCH)
    for name in integrations:
        check.test(name)
    if not given.no_benchmarks:
        check.benchmarks(given.oversubscribe)
    # The tests take the same memory on any device, so only the other steps are rehearsed again.
    for check.capacity in other_capacities:
        check.doctor()
        if not given.no_benchmarks:
            check.benchmarks(given.oversubscribe)


def main(parser: argparse.ArgumentParser) -> int:
    given = parse_arguments(parser)
    driver_cuda, obstacle = 13, None
    try:
        driver_cuda = start_driver()
    except NoDriverError as error:
        # A bundle is run for no other purpose, but `make gpu-check` may be part of a script for any machine.
        obstacle = Step("Starting the driver", FAILED if given.bundled else SKIPPED, str(error))
    except BrokenDriverError as error:
        obstacle = Step("Starting the driver", FAILED, str(error))
    cuda = given.cuda or driver_cuda
    if given.action == "wheels":
        return fetch(given.wheels.resolve() / f"cuda{cuda}", packages_for(cuda, not given.no_torch))

    with tempfile.TemporaryDirectory() as scratch:
        check = Check(given.rehearse, given.report, Path(scratch), given.test_timeout)
        if obstacle and not given.rehearse:
            obstacle.summary += "; --rehearse tries the check itself on the simulator"
            check.steps.append(obstacle)
        else:
            run_steps(check, given, cuda)
    overview = check.write_report().partition("\n## ")[0]
    print(f"\n{overview}\nThe report is {given.report}")
    return 1 if any(step.result == FAILED for step in check.steps) else 0
