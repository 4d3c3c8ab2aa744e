"""The peaks that a recording works out as it goes, with no file."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from cupool._diagnosis import call_sites
from cupool._native import ffi, lib
from cupool._util.sites import UNKNOWN_SITE, SiteUse


@dataclass(frozen=True)
class Peaks:
    """Over all devices together. Live bytes are as requested, with no rounding."""

    live_bytes: int
    held_bytes: int
    host_bytes: int
    start_bytes: int
    """Live when the recording began."""
    end_bytes: int
    sites: list[SiteUse]
    """What was live at the peak, the largest first."""
    stacks: list[tuple[int, int, int]]
    """The same by stack: its number for `call_sites`, its bytes and its blocks."""


def read_peaks(usage: Any) -> Peaks:
    stacks = []
    amount = ffi.new("cp_amount *")
    stack = lib.cp_usage_next_stack(usage, 0, amount)
    while stack >= 0:
        stacks.append((stack, amount.bytes, amount.blocks))
        stack = lib.cp_usage_next_stack(usage, stack + 1, amount)
    stacks.sort(key=lambda use: -use[1])

    site_bytes: Counter[str] = Counter()
    site_blocks: Counter[str] = Counter()
    for stack, size, blocks in stacks:
        site = call_sites.name(stack) or UNKNOWN_SITE
        site_bytes[site] += size
        site_blocks[site] += blocks
    sites = [SiteUse(site, size, site_blocks[site]) for site, size in site_bytes.most_common()]
    peaks = lib.cp_usage_peaks(usage)
    return Peaks(
        peaks.live_bytes, peaks.held_bytes, peaks.host_bytes, peaks.start_bytes, peaks.end_bytes, sites, stacks
    )
