"""Checks cupool on a real GPU, in under 8 minutes, and writes one report.

    python bench/gpu_check.py wheels      fetch what the check needs; the only step that uses the network
    python bench/gpu_check.py             set up from those wheels, run everything, write the report
    python bench/gpu_check.py --rehearse  the same on the simulator, which says nothing about any GPU

It needs Python and a C compiler. Fetch the wheels with the Python version and processor that will use them.
"""

import argparse
import ctypes
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
ALL_SECONDS = 465
CONFORMANCE = ROOT / "tests/core/test_conformance.py"
PYTORCH = "torch==2.14.*"
TOOLKITS = {12: "12.*", 13: "13.0.3"}  # the one that this PyTorch asks for
PYTEST_ON_SIMULATOR = "import cupool.sim, pytest; cupool.sim.enable(devices=2); raise SystemExit(pytest.main())"
REHEARSAL = (
    "**This is a rehearsal on the simulator. No GPU took part.** It shows only that the check itself runs: no kernel "
    "computed anything, no rule of the real driver was confirmed, and no time below says anything about hardware."
)


@dataclass
class Step:
    title: str
    passed: bool
    seconds: float
    output: str
    summary: str = ""
    details: list[str] = field(default_factory=list)


class Check:
    def __init__(self, rehearse: bool) -> None:
        self.rehearse, self.python = rehearse, sys.executable
        self.deadline = time.monotonic() + ALL_SECONDS
        self.steps: list[Step] = []

    def run(self, title: str, seconds: float, *arguments: object) -> tuple[Step, str]:
        """Runs Python, and also returns its standard output. A step that hangs is ended with all its children."""
        print(f"{title} ...", flush=True)
        start = time.monotonic()
        seconds = max(0.0, min(seconds, self.deadline - start))
        # The user's own settings would change what is being checked.
        variables = {name: value for name, value in os.environ.items() if not name.startswith(("CUPOOL_", "PYTEST_"))}
        variables.pop("CUPY_GPU_MEMORY_LIMIT", None)
        with (
            tempfile.TemporaryFile("w+", errors="replace") as out,
            tempfile.TemporaryFile("w+", errors="replace") as err,
        ):
            command = [self.python, *map(str, arguments)]
            variables["CUPOOL_TEST_GPU"] = "1"
            child = subprocess.Popen(command, cwd=ROOT, env=variables, stdout=out, stderr=err, start_new_session=True)
            try:
                ending = f"exit status {child.returncode}" if child.wait(seconds) else ""
            except subprocess.TimeoutExpired:
                ending = f"stopped after {seconds:.0f} s"
            finally:
                if child.poll() is None:
                    os.killpg(child.pid, signal.SIGKILL)
            out.seek(0), err.seek(0)
            printed = out.read()
            self.steps.append(Step(title, not ending, time.monotonic() - start, printed + err.read(), ending))
        return self.steps[-1], printed

    def set_up(self, wheels: Path, cuda: int) -> bool:
        folder = ROOT / ".venv-gpu"
        if not self.run("Making the environment", 60, "-m", "venv", "--clear", folder)[0].passed:
            return False
        self.python = str(folder / "bin/python")
        return self.install("Installing", wheels, "-e", ".", *needs(cuda))

    def install(self, title: str, wheels: Path, *packages: str) -> bool:
        offline = "--no-index", "--find-links", wheels, "--disable-pip-version-check", "--no-compile"
        return self.run(title, 180, "-m", "pip", "install", *offline, *packages)[0].passed

    def test(self, path: Path) -> None:
        """One process for each file, since a fault on the GPU ruins the rest of its process."""
        start = ["-c", PYTEST_ON_SIMULATOR] if self.rehearse else ["-m", "pytest"]
        options = ["-q", "--tb=short", "-p", "no:cacheprovider", *([] if path == CONFORMANCE else ["-m", "gpu"])]
        title = str(path.relative_to(ROOT))
        if self.rehearse and path != CONFORMANCE and path.parent.name != "gpu":
            step, _ = self.run(title, 60, *start, path, *options, "--collect-only")
            step.summary = step.summary or "collected only: its results come from kernels"
            return
        with tempfile.TemporaryDirectory() as folder:
            results = Path(folder, "results.xml")
            step, _ = self.run(title, 150, *start, path, *options, f"--junitxml={results}", "-o", "junit_family=legacy")
            if results.exists():
                describe_tests(step, results)

    def measure(self, title: str, seconds: float, *arguments: object) -> None:
        step, printed = self.run(title, seconds, *arguments, "--json", *(["--simulate"] if self.rehearse else []))
        try:
            figures = json.loads(printed)
        except ValueError:
            step.passed, step.summary = False, step.summary or "it printed no JSON"
            return
        step.details = ["```json", json.dumps(figures, indent=1), "```"]
        # A benchmark falls back to the simulator by itself, and its figures must never pass for a GPU's.
        if figures.get("simulated", figures.get("device") == "simulator") != self.rehearse:
            step.passed, step.summary = False, "it did not run where it should have"

    def report(self) -> str:
        verdict = "passed" if all(step.passed for step in self.steps) else "FAILED"
        total = sum(step.seconds for step in self.steps)
        lines = [f"# cupool {'rehearsal' if self.rehearse else 'GPU check'}: {verdict}", ""]
        lines += [REHEARSAL, ""] if self.rehearse else []
        lines += [f"{platform.platform()}, Python {platform.python_version()}, {total:.0f} s in all.", ""]
        lines += ["| Step | Result | Seconds | |", "|---|---|---|---|"]
        for step in self.steps:
            result = "passed" if step.passed else "FAILED"
            lines.append(f"| {step.title} | {result} | {step.seconds:.0f} | {step.summary} |")
        for step in self.steps:
            output = [] if step.passed else ["", "````", step.output[-20_000:].strip(), "````"]
            lines += ["", f"## {step.title}", "", *step.details, *output] if step.details or output else []
        return "\n".join(lines) + "\n"


def describe_tests(step: Step, results: Path) -> None:
    counts: Counter[str] = Counter()
    for case in ElementTree.parse(results).iter("testcase"):
        skipped = case.find("skipped")
        failed = any(child.tag in ("failure", "error") for child in case)
        outcome = "FAILED" if failed else "passed" if skipped is None else "skipped"
        counts[outcome] += 1
        reason = "" if skipped is None else f" ({skipped.get('message')})"
        step.details.append(f"- {outcome}: `{case.get('name')}`{reason}")
        step.details += [f"  - {fact.get('name')}: {fact.get('value')}" for fact in case.iter("property")]
    step.summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.items()) or step.summary


def needs(cuda: int) -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = project["project"]["optional-dependencies"]
    tools = ["cffi", "pycparser", f"cuda-toolkit[cublas,cudart,cufft,nvrtc]=={TOOLKITS[cuda]}"]
    building = project["build-system"]["requires"]
    return [*building, *project["project"]["dependencies"], *extras[f"cuda{cuda}"], *extras["test"], *tools]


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


def find_driver() -> tuple[int, str]:
    """The driver's major CUDA version, and why no GPU can be used, or ""."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return 13, f"no CUDA driver was found ({error})"
    version = ctypes.c_int()
    if result := driver.cuDriverGetVersion(ctypes.byref(version)) or driver.cuInit(0):
        return 13, f"the CUDA driver did not start (error {result})"
    return min(version.value // 1000, 13), "" if version.value >= 12000 else "the driver is older than CUDA 12"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", nargs="?", choices=["check", "wheels"], default="check")
    parser.add_argument("--cuda", type=int, choices=[12, 13], help="default: the driver's version, or 13")
    parser.add_argument("--wheels", type=Path, default=ROOT / "wheelhouse", help="where they are kept")
    parser.add_argument("--report", type=Path, default=ROOT / "build/gpu-check.md")
    parser.add_argument("--rehearse", action="store_true", help="use the simulator")
    parser.add_argument("--here", action="store_true", help="use this Python's packages, and install nothing")
    parser.add_argument("--no-benchmarks", action="store_true")
    parser.add_argument("--no-torch", action="store_true", help="do not fetch PyTorch, which is most of the wheels")
    given = parser.parse_args()
    driver_version, problem = find_driver()
    cuda = given.cuda or max(driver_version, 12)
    wheels = given.wheels.resolve() / f"cuda{cuda}"
    # PyPI's PyTorch is built for CUDA 13.
    packages = ([PYTORCH] if cuda == 13 and not given.no_torch else []) + needs(cuda)
    if given.action == "wheels":
        return fetch(wheels, packages)
    if problem and not given.rehearse:
        print(f"Skipped, and nothing was checked: {problem}. --rehearse tries the check itself on the simulator.")
        return 0
    if not given.here and not (wheels / "complete").exists() and (status := fetch(wheels, packages)):
        return status

    given.report.parent.mkdir(parents=True, exist_ok=True)
    check = Check(given.rehearse)
    if given.here or check.set_up(wheels, cuda):
        if not given.rehearse:
            step, printed = check.run("cupool doctor", 60, "-m", "cupool", "doctor")
            step.details = ["```", printed.strip(), "```"]
        marked = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "pytest.mark.gpu" in path.read_text()]
        integrations = [path for path in marked if path.parent.name == "integrations"]
        for path in dict.fromkeys([CONFORMANCE, *marked]):
            if path not in integrations:
                check.test(path)
        if not given.no_benchmarks:
            check.measure("bench/speed.py", 60, "bench/speed.py", "--rounds", 5, "--pairs", 20_000)
            check.measure("cupool bench", 180, "-m", "cupool", "bench", "--no-fit")
        # PyTorch is slow to install, so it comes last. Without it, its tests skip and say why.
        if not given.here and not given.no_torch and any(wheels.glob("torch-*")):
            check.install("Installing PyTorch", wheels, PYTORCH)
        for path in integrations:
            check.test(path)
    report = check.report()
    given.report.write_text(report, encoding="utf-8")
    print(f"\n{report.split(chr(10) + '## ')[0]}\nThe report is {given.report}")
    return 0 if all(step.passed for step in check.steps) else 1


if __name__ == "__main__":
    sys.exit(main())
