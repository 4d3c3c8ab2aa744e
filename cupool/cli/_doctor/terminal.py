"""The doctor's report as plain lines, which stay readable when pasted elsewhere."""

from collections import Counter
from collections.abc import Iterator

import click

from cupool._util.sizes import format_bytes
from cupool.cli._doctor.examine import Report
from cupool.cli._doctor.outcome import Cost, Outcome, Status
from cupool.cli._doctor.supervise import Results
from cupool.cli._doctor.verdict import Verdict

_COLOURS = {"passed": "green", "failed": "red", "skipped": None, "unfinished": "yellow", "incomplete": "yellow"}
_INDENT = " " * 13
_REHEARSAL = "This ran on the simulator. It shows that the checks work, and says nothing about any GPU."


def examination(report: Report) -> Iterator[str]:
    yield from _installation(report)
    if not report.problems:
        yield "\nNo problem found."


def full_report(report: Report, results: Results, verdict: Verdict) -> Iterator[str]:
    yield from _installation(report)
    if results.outcomes:
        yield ""
    for outcome in results.outcomes:
        yield from _outcome(outcome)
    yield from _costs([cost for outcome in results.outcomes for cost in outcome.costs])
    counts = Counter(outcome.status for outcome in results.outcomes)
    summary = ", ".join(f"{counts[status]} {status}" for status in Status if counts[status]) or "nothing was checked"
    yield f"\n{'Verdict':<13}{click.style(verdict.result, fg=_COLOURS[verdict.result], bold=True)} ({summary})"
    if results.problem:
        yield f"{_INDENT}The checks could not {'go on' if results.outcomes else 'start'}: {results.problem}"
    for advice in verdict.advice:
        yield _INDENT + advice
    if report.simulated and results.outcomes:
        yield _INDENT + _REHEARSAL


def _installation(report: Report) -> Iterator[str]:
    for topic, finding in _facts(report):
        yield f"{topic:<13}{finding}"
    for label, colour, advices in (("Problem", "red", report.problems), ("Note", "yellow", report.notes)):
        for advice in advices:
            yield f"\n{click.style(f'{label}:', fg=colour, bold=True)} {advice.finding}\n  Remedy: {advice.remedy}"


def _outcome(outcome: Outcome) -> Iterator[str]:
    label = outcome.status.upper() if outcome.status == Status.FAILED else outcome.status
    yield click.style(f"{label:<13}", fg=_COLOURS[outcome.status]) + outcome.claim
    if outcome.reason:
        yield f"{_INDENT}  {outcome.reason} [{outcome.name}]"
    for name, value in outcome.facts.items():
        yield f"{_INDENT}  {name}: {value}"


def _costs(costs: list[Cost]) -> Iterator[str]:
    if costs:
        yield f"\n{'Microseconds for one call':<40}{'idle GPU':>10}{'busy GPU':>12}"
    for cost in costs:
        remark = "  (it waited for the running kernel)" if cost.waited else ""
        yield f"{cost.call:<40}{cost.idle_microseconds:>10,.1f}{cost.busy_microseconds:>12,.1f}{remark}"


def _facts(report: Report) -> Iterator[tuple[str, str]]:
    where = " (checked on the simulator)" if report.simulated else ""
    yield "cupool", f"{report.cupool}, Python {report.python}, {report.platform}"
    release = f", release {report.driver_release}" if report.driver_release else ""
    yield "Driver", f"CUDA {report.driver_cuda}{release}{where}" if report.driver_cuda else "none that works"
    for device in report.devices:
        peers = f", peer devices: {device.peers or 'none'}" if len(report.devices) > 1 else ""
        vmm = "virtual memory" if device.vmm else "no virtual memory"
        yield f"Device {device.id}", f"{device.name}, {format_bytes(device.total_bytes)}, {vmm}{peers}"
    if not report.devices:
        yield "Devices", "none"
    yield "Backend", f"{report.backend}: {report.backend_reason}{where}" if report.backend else "none chosen"
    packages = f" ({', '.join(report.cupy_packages)})" if report.cupy_packages else ""
    yield "CuPy", f"{report.cupy} for CUDA {report.cupy_cuda}{packages}" if report.cupy else "none that works"
    yield "CuPy hook", f"{report.hook_route}: {report.hook_reason}{where}" if report.hook_route else "not checked"
    variables = " ".join(f"{name}={value!r}" for name, value in report.environment.items())
    yield "Environment", variables or "no variable that affects cupool is set"
