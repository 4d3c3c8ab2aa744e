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
from cupool._util.sizes import format_bytes
from cupool._util.text import printable
from cupool.cli._run import _outputs
from cupool.cli._run._outcome import Estimate, Outcome, Usage, work_out
from cupool.cli._run._settings import Settings
from cupool.trace._report._summary import MAX_ROWS
from cupool.trace._report._terminal import exact_bytes

ESTIMATE_NOTE = (
    "This is an estimate from the simulator, for code with fixed shapes. "
    "It leaves out the CUDA context and library workspaces."
)
_CHILDREN_SHOWN = 8


def _report(settings: Settings) -> None:
    outcome = work_out(settings)
    processes = [outcome.main, *outcome.children]
    # Of equals, the first process; but a killed child, whose peak is unknown, before one that allocated nothing.
    largest = max(processes, key=lambda usage: (usage.peak_live_bytes, not usage.finished))
    trace = largest.trace
    if settings.scratch:
        for usage in processes:
            usage.trace = None
    if settings.as_json:
        print(json.dumps(_as_json(outcome)), flush=True)
    else:
        _say("\n".join(_lines(outcome)), settings)
    if not settings.html:
        return
    notes = [ESTIMATE_NOTE, f"The {_verdict(outcome.estimate)}"] if outcome.estimate else []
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
    from cupool.trace._readers import _read
    from cupool.trace._report import _page, _summarise

    if not trace or not Path(trace).is_file():
        raise CupoolError("the trace cannot be read back")
    summary = _summarise.summarise(_read.open_log(trace)).relative_to(settings.folder)
    summary = dataclasses.replace(summary, file=settings.title)
    content = _page.render(summary, [_shortened(note, settings) for note in notes]).encode()
    with _outputs.unless_written_since(page, settings.html_version, settings.pid) as own:
        files.write_whole(own, content)
    return own


def _as_json(outcome: Outcome) -> dict[str, object]:
    for usage in (outcome.main, *outcome.children):
        del usage.sites_at_peak[MAX_ROWS:]
    result = dataclasses.asdict(outcome.main)
    result["children"] = [dataclasses.asdict(child) for child in outcome.children]
    result["simulated"] = outcome.estimate is not None
    if outcome.estimate:
        result |= dataclasses.asdict(outcome.estimate) | {"note": ESTIMATE_NOTE}
    return result


def _lines(outcome: Outcome) -> list[str]:
    estimate = outcome.estimate
    peak = "estimated peak" if estimate else "peak"
    lines = _usage_lines("cupool: first process:" if outcome.children else "cupool:", peak, outcome.main, rows=10)
    children = sorted(outcome.children, key=lambda child: -child.peak_live_bytes)
    for child in children[:_CHILDREN_SHOWN]:
        lines += _usage_lines(f"cupool: child process {child.pid}:", peak, child, rows=3)
    if len(children) > _CHILDREN_SHOWN:
        lines.append(f"cupool: and {len(children) - _CHILDREN_SHOWN} more with less; --json lists all")
    if estimate:
        lines += [f"cupool: {_verdict(estimate)}", f"  {ESTIMATE_NOTE}"]
    return lines


def _verdict(estimate: Estimate) -> str:
    return f"verdict for {format_bytes(estimate.capacity_bytes)}: {estimate.verdict}: {printable(estimate.reason)}"


def _usage_lines(label: str, peak: str, usage: Usage, rows: int) -> list[str]:
    if not usage.finished:
        lines = [f"{label} killed or still running, so its figures are missing"]
    else:
        live, held = exact_bytes(usage.peak_live_bytes), exact_bytes(usage.peak_held_bytes)
        lines = [f"{label} {peak} live {live}, {peak} held {held}"]
    if len(usage.devices) > 1:
        lines += [
            f"  gpu{it.device}: live {format_bytes(it.peak_live_bytes)}, held {format_bytes(it.peak_held_bytes or 0)}"
            for it in usage.devices
        ]
    if usage.sites_at_peak:
        lines.append("  The lines that held most at the peak:")
        lines += site_lines(usage.sites_at_peak, usage.peak_live_bytes, rows, _source)
    if usage.other_allocator:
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
