"""The steps of gpu_check.py, and its report in Markdown."""

import platform
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

PASSED, FAILED, SKIPPED = "passed", "FAILED", "skipped"
# A test that needs one of these is skipped where it is missing, even if the test itself does not look.
OPTIONAL = {"dask", "distributed", "hypothesis", "IPython", "matplotlib", "numba", "pandas", "rmm", "scipy", "torch"}
REHEARSAL = (
    "**This is a rehearsal on the simulator. No GPU took part.** It shows only that the check itself runs: no rule of "
    "the real driver was confirmed, and no time below says anything about hardware."
)
# All passed, some failed, collecting failed, and none was selected. Any other means that pytest itself was ended.
PYTEST_STATUSES = (0, 1, 2, 5)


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


def describe_tests(step: Step, results: Path) -> None:
    """Takes the step's result from pytest's JUnit file. A file of which no test passed is never called passed."""
    counts: Counter[str] = Counter()
    excused = False
    for case in ElementTree.parse(results).iter("testcase"):
        result, reason = outcome_of(case)
        counts[result] += 1
        excused |= result == SKIPPED and case.find("skipped") is None
        step.details.append(f"- {result}: `{case.get('name')}`" + (f" ({reason})" if reason else ""))
        step.details += [f"  - {fact.get('name')}: {fact.get('value')}" for fact in case.iter("property")]
    explained = step.status in (0, 5) or (step.status in PYTEST_STATUSES and (counts[FAILED] or excused))
    tally = [f"{count} {result}" for result, count in counts.items() if count]
    step.summary = ", ".join(tally if explained else [*tally, step.summary])
    if counts[FAILED] or not explained:
        step.result = FAILED
    else:
        step.result = PASSED if counts[PASSED] else SKIPPED


def outcome_of(case: ElementTree.Element) -> tuple[str, str]:
    for child in case:
        if child.tag in ("failure", "error"):
            missing = re.findall(r"^E .*ModuleNotFoundError: No module named '(\w+)'", child.text or "", re.MULTILINE)
            if missing and missing[-1] in OPTIONAL:
                return SKIPPED, f"needs {missing[-1]}"
            if "FileNotFoundError: [Errno 2] No such file or directory: 'c++'" in child.get("message", ""):
                return SKIPPED, "needs a C++ compiler"
            return FAILED, ""
    skipped = case.find("skipped")
    if skipped is None:
        return PASSED, ""
    return SKIPPED, (skipped.text if skipped.get("message") == "collection skipped" else skipped.get("message")) or ""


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
        output = (step.printed + step.errors)[-20_000:].strip() if step.result == FAILED else ""
        if step.details or output:
            lines += ["", f"## {step.title}", "", *step.details]
        if output:
            lines += ["", "````", output, "````"]
    return "\n".join(lines) + "\n"
