"""Prints what a run came to, and writes its page."""

import contextlib
import dataclasses
import json
import linecache
import os
import subprocess
import sys
from pathlib import Path

from cupool._errors import CupoolError
from cupool._run._launch import BOOT
from cupool._run._outcome import Outcome, Usage, work_out
from cupool._run._settings import Settings
from cupool._sizes import format_bytes
from cupool.trace._format import split_site
from cupool.trace._summary import MAX_ROWS
from cupool.trace._terminal import exact_bytes, site_lines
from cupool.trace._text import printable

ESTIMATE_NOTE = (
    "This is an estimate from the simulator, for code with fixed shapes. "
    "It leaves out the CUDA context and library workspaces."
)
_CHILDREN_SHOWN = 8


def finish(settings: Settings) -> None:
    """Called as the program exits. It may have broken any module by then, so a fresh interpreter does the work."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    path = os.pathsep.join(part for part in os.environ.get("PYTHONPATH", "").split(os.pathsep) if part != BOOT)
    command = [sys.executable, "-P", "-m", __name__, json.dumps(dataclasses.asdict(settings))]
    with contextlib.suppress(KeyboardInterrupt):
        subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, stdin=subprocess.DEVNULL, check=False)


def _report(settings: Settings) -> None:
    outcome = work_out(settings)
    trace, outcome.main.trace = outcome.main.trace, outcome.main.trace and settings.trace
    if settings.as_json:
        print(json.dumps(_as_json(outcome)), flush=True)
    else:
        print("\n".join(_lines(outcome)).replace(f" {settings.folder}/", " "), file=sys.stderr)
    if settings.html and trace:
        try:
            _write_page(trace, Path(settings.html), settings)
        except CupoolError as error:
            print(f"cupool: no page was written: {error}", file=sys.stderr)


def _write_page(trace: str, page: Path, settings: Settings) -> None:
    from cupool.trace import _files, _page, _read, _summarise

    if not Path(trace).is_file():
        raise CupoolError(f"{trace} cannot be read back")
    summary = _summarise.summarise(_read.open_log(trace)).relative_to(settings.folder)
    summary = dataclasses.replace(summary, file=settings.title)
    _files.write_whole(page, _page.render(summary, "" if settings.simulate is None else ESTIMATE_NOTE).encode())
    print(f"cupool: wrote {page}".replace(f" {settings.folder}/", " "), file=sys.stderr)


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
    lines = _usage_lines("cupool:", peak, outcome.main, rows=10)
    children = sorted(outcome.children, key=lambda child: -child.peak_live_bytes)
    for child in children[:_CHILDREN_SHOWN]:
        lines += _usage_lines(f"cupool: child process {child.pid}:", peak, child, rows=3)
    if len(children) > _CHILDREN_SHOWN:
        lines.append(f"cupool: and {len(children) - _CHILDREN_SHOWN} more with less; --json lists all")
    if estimate:
        verdict = f"{estimate.verdict}: {printable(estimate.reason)}"
        lines += [f"cupool: verdict for {format_bytes(estimate.capacity_bytes)}: {verdict}", f"  {ESTIMATE_NOTE}"]
    return lines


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
    if usage.trace:
        lines.append(f"  Trace: {usage.trace}")
    return lines


def _source(site: str) -> str:
    filename, line, _ = split_site(site)
    return linecache.getline(filename, line).strip() if Path(filename).is_file() else ""


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError, KeyboardInterrupt):
        _report(Settings(**json.loads(sys.argv[1])))
