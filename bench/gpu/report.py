"""The steps of the GPU check, and its report in Markdown."""

import json
import platform
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

PASSED, FAILED, SKIPPED = "passed", "FAILED", "skipped"
# A test that needs one of these is skipped where it is missing, even if the test itself does not look.
OPTIONAL = {"dask", "distributed", "hypothesis", "IPython", "matplotlib", "numba", "pandas", "rmm", "scipy", "torch"}
REHEARSAL = (
    "**This is a rehearsal on the simulator. No GPU took part.** It shows only that the check itself runs: no rule of "
    "the real driver was confirmed, and no time below says anything about hardware."
)
# All passed, some failed, collecting failed, and none was selected. Any other means that pytest itself was ended.
PYTEST_STATUSES = (0, 1, 2, 5)
MOST_OUTPUT = 20_000  # characters, of one step or one test


@dataclass
class Step:
    title: str
    result: str
    summary: str = ""
    seconds: float = 0.0
    status: int | None = None
    printed: str = ""
    errors: str = ""
    details: list[str] = field(default_factory=list)


@dataclass
class Test:
    result: str = PASSED
    reason: str = ""
    output: str = ""
    facts: dict[str, str] = field(default_factory=dict)
    finished: bool = False
    excused: bool = False
    """pytest counts it as failed, but it only lacks something optional."""


def read_journal(journal: Path) -> dict[str, Test]:
    """What gpu_plugin.py has written, by each test's id. A file that could not be collected counts as one test."""
    tests: dict[str, Test] = {}
    *whole_lines, _ = journal.read_text(encoding="utf-8").split("\n")
    for entry in map(json.loads, whole_lines):
        test = tests.setdefault(entry["test"], Test())
        test.finished = entry["phase"] in ("teardown", "collect")
        test.facts |= entry.get("facts", {})
        if entry.get("outcome") == "skipped":
            test.result, test.reason = SKIPPED, entry["text"]
        elif entry.get("outcome") == "failed" and test.result != FAILED:
            lack = what_is_lacking(entry["text"])
            test.result, test.reason, test.excused = SKIPPED if lack else FAILED, lack, bool(lack)
            test.output = "" if lack else entry["text"]
    return tests


def what_is_lacking(failure: str) -> str:
    missing = re.findall(r"^E .*ModuleNotFoundError: No module named '(\w+)'", failure, re.MULTILINE)
    if missing and missing[-1] in OPTIONAL:
        return f"needs {missing[-1]}"
    if re.search(r"^E .*FileNotFoundError: .* No such file or directory: 'c\+\+'", failure, re.MULTILINE):
        return "needs a C++ compiler"
    return ""


def stack_in(errors: str) -> str:
    """What faulthandler printed, without the frames of pytest itself."""
    lines = errors[max(errors.rfind("Fatal Python error"), 0) :].splitlines()
    noise = re.compile(r'^Extension modules: |^  File ".*(/_pytest/|/pluggy/|/pytest/|<frozen runpy>)')
    return "\n".join(line for line in lines if not noise.search(line)).strip()


def describe_tests(step: Step, tests: dict[str, Test]) -> None:
    """Takes the step's result from its tests. A file of which no test passed is never called passed."""
    counts = Counter(test.result for test in tests.values())
    unfinished = []
    for path, test in tests.items():
        name = path.partition("::")[2] or path
        step.details.append(f"- {test.result}: `{name}`" + (f" ({test.reason})" if test.reason else ""))
        step.details += [f"  - {fact}: {value}" for fact, value in test.facts.items()]
        if test.output:
            step.details += ["", "````", test.output[-MOST_OUTPUT:].strip(), "````", ""]
        if not test.finished:
            unfinished.append(f"`{name}` {test.reason}")
    failures_are_known = counts[FAILED] or any(test.excused for test in tests.values())
    explained = step.status in (0, 5) or (step.status in PYTEST_STATUSES and failures_are_known)
    tally = [*(f"{count} {result}" for result, count in counts.items()), *unfinished]
    step.summary = ", ".join(tally if explained else [*tally, step.summary])
    if explained:
        step.printed = step.errors = ""  # each failure's text stands beside its test
    if counts[FAILED] or not explained:
        step.result = FAILED
    else:
        step.result = PASSED if counts[PASSED] else SKIPPED


def render(steps: list[Step], rehearsal: bool) -> str:
    results = {step.result for step in steps}
    verdict = FAILED if FAILED in results else PASSED if PASSED in results else "nothing was checked"
    total = sum(step.seconds for step in steps)
    lines = [f"# cupool {'rehearsal' if rehearsal else 'GPU check'}: {verdict}", ""]
    lines += [REHEARSAL, ""] if rehearsal else []
    lines += [f"{platform.platform()}, Python {platform.python_version()}, {total:.0f} s in all.", ""]
    lines += ["| Step | Result | Seconds | |", "|---|---|---|---|"]
    lines += [f"| {step.title} | {step.result} | {step.seconds:.0f} | {step.summary} |" for step in steps]
    for step in steps:
        output = (step.printed + step.errors)[-MOST_OUTPUT:].strip() if step.result == FAILED else ""
        if step.details or output:
            lines += ["", f"## {step.title}", "", *step.details]
        if output:
            lines += ["", "````", output, "````"]
    return "\n".join(lines) + "\n"
