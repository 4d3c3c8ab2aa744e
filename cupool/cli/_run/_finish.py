"""Prints what a run came to, and writes its page."""

import contextlib
import dataclasses
import json
import linecache
import shutil
import sys
from pathlib import Path

from cupool._util.errors import CupoolError
from cupool._util.sites import site_lines, split_site
from cupool._util.sizes import exact_bytes, format_bytes
from cupool._util.text import printable
from cupool.cli._run import _outputs, _verdict
from cupool.cli._run._outcome import Callers, Outcome, Usage, work_out
from cupool.cli._run._settings import Settings
from cupool.cli._run._verdict import Estimate
from cupool.trace import MAX_ROWS

_CHILDREN_SHOWN = 8


def _report(settings: Settings) -> None:
    outcome = work_out(settings)
    estimate = None if settings.simulate is None else _verdict.estimate(outcome, settings.simulate)
    processes = [outcome.main, *outcome.children]
    # Of equals, the first process; but a killed child, whose peak is unknown, before one that allocated nothing.
    largest = max(processes, key=lambda usage: (usage.peak_live_bytes, not usage.finished))
    trace = largest.trace
    if settings.scratch:
        for usage in processes:
            usage.trace = None
    if settings.as_json:
        print(json.dumps(_as_json(outcome, estimate, settings)), flush=True)
    else:
        _say("\n".join(_lines(outcome, estimate, settings)), settings)
    if not settings.html:
        return
    notes = [_estimate_note(settings), f"The {_verdict_line(estimate)}"] if estimate else []
    if estimate and estimate.first_read:
        notes.insert(1, f"The program {_path_line(estimate)}")
    if outcome.children:
        which = "the first process" if largest is outcome.main else f"child process {largest.pid}"
        notes.append(f"This page shows {which}, which had the highest peak of {len(processes)} processes.")
    try:
        page = _write_page(trace, Path(settings.html), settings, notes)
    except (CupoolError, OSError) as error:
        _say(f"cupool: no page was written: {error}", settings)
    else:
        _say(f"cupool: wrote {printable(str(page))}", settings)


def _shortened(text: str, settings: Settings) -> str:
    return text.replace(f" {printable(settings.folder)}/", " ")


def _say(text: str, settings: Settings) -> None:
    print(_shortened(text, settings), file=sys.stderr)


def _write_page(trace: str | None, page: Path, settings: Settings, notes: list[str]) -> Path:
    from cupool._util import files
    from cupool.trace import Report

    if not trace or not Path(trace).is_file():
        raise CupoolError("the trace cannot be read back")
    report = Report(trace, folder=settings.folder, page=True)
    content = report.page(settings.title, [_shortened(note, settings) for note in notes])
    with _outputs.unless_written_since(page, settings.html_version, settings.pid) as own:
        files.write_whole(own, content)
    return own


def _estimate_note(settings: Settings) -> str:
    scope = "" if settings.compute else ", for code with fixed shapes"
    return (
        f"This is an estimate from the simulator{scope}. "
        "It leaves out the CUDA context and what the CUDA libraries allocate for themselves."
    )


def _as_json(outcome: Outcome, estimate: Estimate | None, settings: Settings) -> dict[str, object]:
    for usage in (outcome.main, *outcome.children):
        del usage.sites_at_peak[MAX_ROWS:]
    result = dataclasses.asdict(outcome.main)
    result["children"] = [dataclasses.asdict(child) for child in outcome.children]
    result["simulated"] = estimate is not None
    if estimate:
        result |= dataclasses.asdict(estimate) | {"note": _estimate_note(settings)}
    return result


def _lines(outcome: Outcome, estimate: Estimate | None, settings: Settings) -> list[str]:
    lines = []
    if estimate and estimate.first_read:
        lines += [
            f"cupool: {_path_line(estimate)}",
            f"  {printable(estimate.first_read)} reads a computed value, so a GPU may take another path.",
            "  --compute runs the kernels on the CPU and follows the true path; it may need a smaller input.",
        ]
    peak = "estimated peak" if estimate else "peak"
    label = "cupool: first process:" if outcome.children else "cupool:"
    lines += _usage_lines(label, peak, outcome.main, outcome.callers[outcome.main.pid], rows=10)
    children = sorted(outcome.children, key=lambda child: -child.peak_live_bytes)
    for child in children[:_CHILDREN_SHOWN]:
        lines += _usage_lines(f"cupool: child process {child.pid}:", peak, child, outcome.callers[child.pid], rows=3)
    if len(children) > _CHILDREN_SHOWN:
        lines.append(f"cupool: and {len(children) - _CHILDREN_SHOWN} more with less; --json lists all")
    if estimate:
        lines += [f"cupool: {_verdict_line(estimate)}", f"  {_estimate_note(settings)}"]
    return lines


def _verdict_line(estimate: Estimate) -> str:
    return f"verdict for {format_bytes(estimate.capacity_bytes)}: {estimate.verdict}: {printable(estimate.reason)}"


def _path_line(estimate: Estimate) -> str:
    answer = {True: "fits", False: "does not fit", None: "has no verdict"}[estimate.fits_on_this_path]
    return f"{answer} on the path taken: {printable(estimate.reason_on_this_path)}"


def _peak_lines(label: str, peak: str, usage: Usage) -> list[str]:
    if not usage.finished:
        return [f"{label} killed or still running, so its figures are missing"]
    figures = f"{peak} live {exact_bytes(usage.peak_live_bytes)}, {peak} held {exact_bytes(usage.peak_held_bytes)}"
    if usage.peak_host_bytes:
        figures += f", peak in host memory {exact_bytes(usage.peak_host_bytes)}"
    if not usage.other_bytes:
        return [f"{label} {figures}"]
    total = f"{label} {peak} held {exact_bytes(usage.peak_held_bytes + usage.other_bytes)}"
    if not usage.allocations:
        return [f"{total}, all of it through another allocator"]
    return [f"{total}, with other allocators", f"  Through cupool: {figures}"]


def _usage_lines(label: str, peak: str, usage: Usage, callers: Callers, rows: int) -> list[str]:
    lines = _peak_lines(label, peak, usage)
    if usage.peak_pinned_bytes:
        lines.append(f"  cupool also held up to {format_bytes(usage.peak_pinned_bytes)} of pinned host memory.")
    if usage.estimated_scratch_bytes:
        scratch = format_bytes(usage.estimated_scratch_bytes)
        lines.append(f"  {scratch} of the peak is estimated scratch, whose true size only a GPU knows.")
    if len(usage.devices) > 1:
        lines += [
            f"  gpu{it.device}: live {format_bytes(it.peak_live_bytes)}, held {format_bytes(it.peak_held_bytes or 0)}"
            for it in usage.devices
        ]
    if usage.sites_at_peak:
        lines.append("  The lines that held most at the peak:")
        lines += site_lines(usage.sites_at_peak, usage.peak_live_bytes, rows, _source, callers=callers)
    if usage.other_allocator and not usage.other_bytes:
        lines.append("  The program set an allocator of its own. What that allocated past cupool is not counted here.")
    if usage.trace:
        lines.append(f"  Trace: {printable(usage.trace)}")
    return lines


def _source(site: str) -> str:
    filename, line, _ = split_site(site)
    return linecache.getline(filename, line).strip() if Path(filename).is_file() else ""


if __name__ == "__main__":
    _settings = Settings(**json.loads(sys.argv[1]))
    with contextlib.suppress(BrokenPipeError, KeyboardInterrupt):
        if sys.stdin.buffer.readline():  # if not, the program crashed as Python shut down, and took the ledger with it
            _report(_settings)
    if _settings.scratch:
        shutil.rmtree(_settings.scratch, ignore_errors=True)
