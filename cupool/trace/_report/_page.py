"""The report as one HTML page that needs no network."""

import json
from collections.abc import Sequence
from importlib import resources
from string import Template

import numpy as np

from cupool._util import markup
from cupool._util.sites import SiteUse, shortened, site_table
from cupool._util.sizes import format_bytes
from cupool._util.text import plural
from cupool.trace._report._flames import flame_data, label
from cupool.trace._report._job import Job
from cupool.trace._report._source_lines import source_line
from cupool.trace._report._summary import Block, Summary

_FORMATS = {"rmm": "RMM log", "cupool": "cupool trace", "pytorch": "PyTorch snapshot"}


def render(summary: Summary, notes: Sequence[str], job: Job) -> str:
    """`notes` go at the top, with the warnings."""
    from plotly.offline import get_plotlyjs

    files = resources.files(__package__)
    facts = [_FORMATS[summary.format], plural(summary.events, "event"), plural(summary.stream_count, "stream")]
    if summary.seconds:
        facts.append(f"{summary.seconds:,.3f} s")
    group = summary.timeline.group
    return Template((files / "_page.html").read_text("utf-8")).substitute(
        title=markup.text(summary.file),
        facts=", ".join(facts),
        notes="".join(map(_note, [*(note.split("\n") for note in notes), *([line] for line in summary.warnings)])),
        cards=_cards(summary, job),
        held="" if summary.peak_held_bytes is None else " Held bytes were taken from the device.",
        thinned=f" The highest and lowest points of every {group:,} events are drawn." if group > 1 else "",
        at_peak=_blocks(summary, summary.sites_at_peak, summary.largest_at_peak, summary.peak_live_bytes),
        at_end=_blocks(summary, summary.sites_at_end, summary.largest_at_end, summary.live_bytes_at_end),
        streams=_streams(summary),
        devices=_devices(summary),
        data=json.dumps(_data(summary, job), separators=(",", ":")).replace(
            "<", "\\u003c"
        ),  # so no name ends the script
        plotly=get_plotlyjs(),
        script="".join((files / name).read_text("utf-8") for name in ("_page.js", "_flames.js")),
    )


def _note(lines: list[str]) -> str:
    return f'<p class="note">{"<br>".join(map(markup.text, lines))}</p>'


def _cards(summary: Summary, job: Job) -> str:
    live, held = summary.peak_live_bytes, job.peak_held_bytes or summary.peak_held_bytes
    cards = [
        ("peak-live", "Peak live", markup.size(live), f"{live:,} bytes in {plural(summary.blocks_at_peak, 'block')}")
    ]
    if held is not None:
        cards.append(("peak-held", "Peak held", markup.size(held), f"{held / live:.3f} × peak live" if live else ""))
    if job.needs:
        cards += [
            ("needs-cupy", "GPU needed", markup.text(job.needs[0]), "with CuPy's pool"),
            ("needs-cupool", "GPU needed", markup.text(job.needs[1]), "with cupool"),
        ]
    if summary.peak_host_bytes:
        cards.append(("peak-host", "Peak on host", markup.size(summary.peak_host_bytes), "moved off the device"))
    cards += [
        ("at-end", "Never freed", markup.size(summary.live_bytes_at_end), plural(summary.blocks_at_end, "block")),
        ("allocations", "Allocations", markup.text(f"{summary.allocations:,}"), plural(summary.frees, "free")),
    ]
    if summary.largest_failure_bytes is not None:
        largest = f"the largest for {format_bytes(summary.largest_failure_bytes)}"
        cards.append(("failures", "Failed requests", markup.text(f"{summary.failures:,}"), largest))
    return "".join(
        f'<div class="card" id="{key}">{title}<b>{value}</b>{detail}</div>' for key, title, value, detail in cards
    )


def _blocks(summary: Summary, sites: list[SiteUse], largest: list[Block], total: int) -> str:
    if not total:
        return "<p>Nothing.</p>"
    rows = [
        [markup.size(it.bytes), markup.bar(it.bytes, total), f"gpu{it.device}", shortened(it.site, summary.folder)]
        for it in largest
    ]
    blocks = markup.table(["Bytes", "Share", "Device", "Call site"], rows, names=3)
    if not summary.has_sites:
        return (
            '<p class="hint">The largest blocks. This trace has no call sites: <code>cupool run</code> records them.'
            f'</p><div class="scroll">{blocks}</div>'
        )
    return (
        '<label class="libraries"><input type="checkbox"> Library frames</label>'
        '<p class="hint">Each line sits under its caller, and is as wide as the memory allocated through it. '
        'Click a box to zoom.</p><div class="tall scroll"><div class="flames"></div></div>'
        f'<div class="scroll">{site_table(sites, total, lambda site: _site_cell(summary, site))}</div>'
        f"<details><summary>The largest blocks</summary>{blocks}</details>"
    )


def _site_cell(summary: Summary, site: str) -> markup.Markup:
    name, code = markup.text(shortened(site, summary.folder)), markup.text(source_line(summary.stacks, site))
    return markup.Markup(f"{name}<code>{code}</code>" if code else name)


def _streams(summary: Summary) -> str:
    rows = [
        [it.stream, f"{it.allocations:,}", f"{it.frees:,}", markup.size(it.allocated_bytes)] for it in summary.streams
    ]
    more = summary.stream_count - len(rows)
    return markup.table(["Stream", "Allocations", "Frees", "Bytes allocated"], rows, names=0) + (
        f'<p class="hint">And {plural(more, "smaller stream")}.</p>' if more else ""
    )


def _devices(summary: Summary) -> str:
    if len(summary.devices) < 2:
        return ""
    rows = [
        [
            f"gpu{it.device}",
            markup.size(it.peak_live_bytes),
            "" if it.peak_held_bytes is None else markup.size(it.peak_held_bytes),
            markup.size(it.live_bytes_at_end),
        ]
        for it in summary.devices
    ]
    return (
        '<section id="devices"><h2>Devices</h2><p class="hint">The rest of the page adds the devices up. '
        "<code>cupool report --device N</code> shows one.</p>"
        f"{markup.table(['Device', 'Peak live', 'Peak held', 'Never freed'], rows, names=0)}</section>"
    )


def _data(summary: Summary, job: Job) -> dict[str, object]:
    timeline = summary.timeline
    # To keep the page small, a band is a list of steps, in a unit of about a millionth of the peak.
    unit = 1 << max(0, summary.peak_live_bytes.bit_length() - 21)
    bands = [
        {"label": label(site), "steps": np.diff(levels // unit, prepend=0).tolist()}
        for site, levels in summary.bands.items()
    ]
    return {
        "event": (timeline.event + 1).tolist(),
        "time": timeline.time.round(6).tolist() if summary.seconds else None,
        "isDryRun": job.is_dry_run,
        "capacity": job.capacity_bytes,
        "live": timeline.live.tolist(),
        "held": None if summary.peak_held_bytes is None else timeline.held.tolist(),
        "host": timeline.host.tolist() if summary.peak_host_bytes else None,
        "bands": bands,
        "bandUnit": unit,
        "hasOtherSites": bool(bands) and bool(np.any(sum(summary.bands.values()) != timeline.live)),
        "flames": flame_data(summary) if summary.has_sites else None,
        "peak": {"event": summary.peak_event + 1, "time": summary.peak_seconds, "bytes": summary.peak_live_bytes},
        "failures": [
            {"event": event + 1, "time": time, "live": live, "bytes": size}
            for event, time, live, size in summary.failure_points
        ],
        "sizes": [[it.from_bytes, it.allocations, it.bytes_at_peak] for it in summary.sizes],
    }
