"""Summaries as plain lines of text. Names pass through `printable`, so a terminal acts on none of them."""

import functools
from collections.abc import Sequence

from cupool._util.sites import site_lines
from cupool._util.sizes import exact_bytes, format_bytes
from cupool._util.text import plural
from cupool.trace._report._source_lines import source_line
from cupool.trace._report._summary import Block, Summary


def _block_lines(blocks: Sequence[Block]) -> list[str]:
    return ["  " + ", ".join(format_bytes(block.bytes) for block in blocks[:8]) + (", ..." if len(blocks) > 8 else "")]


def report_lines(summary: Summary) -> list[str]:
    span = f" over {summary.seconds:,.3f} s" if summary.seconds else ""
    moment = f"{summary.peak_seconds:,.3f} s" if summary.seconds else f"event {summary.peak_event + 1:,}"
    lines = [
        f"{summary.file}: {plural(summary.events, 'event')}{span} on {plural(summary.stream_count, 'stream')}",
        f"  Allocations  {summary.allocations:,}",
        f"  Peak live    {exact_bytes(summary.peak_live_bytes)} in {plural(summary.blocks_at_peak, 'block')}"
        + (f", at {moment}" if summary.events else ""),
    ]
    if summary.peak_held_bytes is not None:
        lines.append(f"  Peak held    {exact_bytes(summary.peak_held_bytes)}")
    if summary.peak_host_bytes:
        lines.append(f"  Peak on host {exact_bytes(summary.peak_host_bytes)}")
    lines.append(f"  Never freed  {exact_bytes(summary.live_bytes_at_end)} in {plural(summary.blocks_at_end, 'block')}")
    if summary.largest_failure_bytes is not None:
        largest = format_bytes(summary.largest_failure_bytes)
        lines.append(f"  Failed       {plural(summary.failures, 'request')}, the largest for {largest}")
    if len(summary.devices) > 1:
        lines += ["", "Peak live by device"]
        lines += [f"  {format_bytes(use.peak_live_bytes):>11}  gpu{use.device}" for use in summary.devices]
    for moment, total, sites, holdings, blocks in (
        ("at the peak", summary.peak_live_bytes, summary.sites_at_peak, summary.at_peak, summary.largest_at_peak),
        ("at the end", summary.live_bytes_at_end, summary.sites_at_end, summary.at_end, summary.largest_at_end),
    ):
        if total and summary.has_sites:
            lines += ["", f"Live {moment}, by call site"]
            source = functools.partial(source_line, summary.stacks)
            lines += site_lines(sites, total, source=source, callers=holdings.by_callers(), folder=summary.folder)
        elif total:
            lines += ["", f"Largest blocks {moment}", *_block_lines(blocks)]
    return lines
