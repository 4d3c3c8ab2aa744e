"""The figures of each process, as the terminal shows them."""

import linecache
from pathlib import Path

from cupool._util.sites import site_lines, split_site
from cupool._util.sizes import exact_bytes, format_bytes
from cupool._util.text import plural, printable
from cupool.cli._run._outcome import Callers, Outcome, Usage
from cupool.cli._run._settings import Settings

_CHILDREN_SHOWN = 8


def lines(outcome: Outcome, settings: Settings) -> list[str]:
    peak = "peak" if settings.simulate is None else "estimated peak"
    found = []
    if outcome.has_main:
        main = outcome.main
        label = main.name if main.rank is not None else "first process" if outcome.children else ""
        found += _usage_lines(label, peak, main, outcome.callers[main.pid], rows=10)
    elif not outcome.children:
        libraries = " or ".join(settings.libraries)
        found += [
            f"cupool: no process of this command used {libraries} through cupool.",
            "  If it runs the Python of another environment, install cupool there too.",
        ]
    children = sorted(outcome.children, key=lambda child: -child.peak_live_bytes)
    for child in sorted(children[:_CHILDREN_SHOWN], key=lambda child: child.rank or 0):
        is_child = outcome.has_main and child.rank == outcome.main.rank
        label = f"child process {child.pid}" if is_child else child.name
        found += _usage_lines(label, peak, child, outcome.callers[child.pid], rows=3)
    if len(children) > _CHILDREN_SHOWN:
        found.append(f"cupool: and {len(children) - _CHILDREN_SHOWN} more with less; --json lists all")
    if outcome.missing_ranks:
        found += [
            f"cupool: {plural(outcome.missing_ranks, 'rank')} left no figures, as happens on another machine.",
            "  For a summary from every rank, put the launcher first, as in `mpirun -n 2 cupool run job.py`.",
        ]
    return found


def _peak_lines(label: str, peak: str, usage: Usage) -> list[str]:
    start = f"cupool: {label}:" if label else "cupool:"
    facts = [] if label.endswith(f"process {usage.pid}") else [f"process {usage.pid}"]
    facts += [f"{usage.backend} backend"] if usage.backend else []
    end = f" ({', '.join(facts)})" if facts else ""
    if not usage.finished:
        return [f"{start} killed or still running, so its figures are missing{end}"]
    figures = f"{peak} live {exact_bytes(usage.peak_live_bytes)}, {peak} held {exact_bytes(usage.peak_held_bytes)}"
    if usage.peak_host_bytes:
        figures += f", peak in host memory {exact_bytes(usage.peak_host_bytes)}"
    if not usage.other_bytes:
        return [f"{start} {figures}{end}"]
    total = f"{start} {peak} held {exact_bytes(usage.peak_held_bytes + usage.other_bytes)}"
    if not usage.allocations:
        return [f"{total}, all of it through another allocator{end}"]
    return [f"{total}, with other allocators{end}", f"  Through cupool: {figures}"]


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
