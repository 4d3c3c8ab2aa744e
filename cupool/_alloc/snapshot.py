"""One device's memory at one moment."""

import contextlib
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cupool._alloc import call_sites
from cupool._cupy import binding
from cupool._native import ffi, lib
from cupool._util import markup
from cupool._util.sites import UNKNOWN_SITE, SiteUse, site_lines, site_table
from cupool._util.sizes import format_bytes
from cupool._util.text import plural, printable

if TYPE_CHECKING:
    from cupool._alloc.pool import DevicePool

_ROWS = 5
_NOTEBOOK_ROWS = 15


@dataclass(frozen=True, slots=True)
class LiveBlock:
    address: int
    bytes: int
    """As requested."""
    stream: int
    site: str | None
    """`file:line (function)`, if the block was allocated while recording."""


@dataclass(frozen=True, repr=False)
class Snapshot:
    """What `pool.snapshot()` returns. held_bytes == live_bytes + cached_bytes + graph_bytes"""

    device: str
    backend: str
    live_bytes: int
    cached_bytes: int
    graph_bytes: int
    """Freed, but kept for captured graphs."""
    held_bytes: int
    fft_plan_bytes: int
    """The work areas in this thread's FFT plan cache, which are among the live blocks."""
    outside_bytes: int
    """In use on the device but not held by this pool: contexts, other libraries and other processes."""
    device_free_bytes: int
    device_total_bytes: int
    limit_bytes: int
    """0 if there is no limit."""
    available_bytes: int
    """The largest block that could be had."""
    blocks: tuple[LiveBlock, ...]
    """The largest first."""

    def by_site(self) -> list[SiteUse]:
        """The live blocks, summed by the line that allocated them, the largest sum first."""
        sizes: Counter[str | None] = Counter()
        counts = Counter(block.site for block in self.blocks)
        for block in self.blocks:
            sizes[block.site] += block.bytes
        return [SiteUse(site or UNKNOWN_SITE, size, counts[site]) for site, size in sizes.most_common()]

    def _title(self) -> str:
        limit = f", limited to {format_bytes(self.limit_bytes)}" if self.limit_bytes else ""
        return f"{self.device} has {format_bytes(self.device_total_bytes)}{limit} ({self.backend} backend)"

    def _parts(self) -> list[tuple[int, str]]:
        return [
            (self.live_bytes, f"live, in {plural(len(self.blocks), 'block')}"),
            (self.fft_plan_bytes, "of that held by CuPy's FFT plan cache"),
            (self.cached_bytes, "cached by the pool"),
            (self.graph_bytes, "held by graphs"),
            (self.outside_bytes, "held outside the pool (contexts, other libraries and processes)"),
            (self.device_free_bytes, "free on the device"),
        ]

    def __repr__(self) -> str:
        lines = [f"{self._title()}:", *(f"  {format_bytes(size):>11}  {what}" for size, what in self._parts())]
        if self.blocks:
            lines.append("Largest live blocks:")
            for block in self.blocks[:_ROWS]:
                lines.append(f"  {format_bytes(block.bytes):>11}  {printable(block.site or '', 200)}".rstrip())
        if len(self.blocks) > _ROWS and any(block.site for block in self.blocks):
            sites = self.by_site()
            lines += ["Live by call site:", *site_lines(sites, sum(use.bytes for use in sites), _ROWS)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        parts = [[markup.size(size), markup.bar(size, self.device_total_bytes), what] for size, what in self._parts()]
        page = f"<p><b>{markup.text(self._title())}</b></p>{markup.table(['Bytes', 'Share', ''], parts, names=2)}"
        if any(block.site for block in self.blocks):
            sites = self.by_site()
            page += site_table(sites[:_NOTEBOOK_ROWS], sum(use.bytes for use in sites))
        elif self.blocks:
            sizes = ", ".join(markup.size(block.bytes) for block in self.blocks[:_ROWS])
            page += f"<p>The largest blocks: {sizes}. Within <code>cupool.record</code>, blocks get call sites.</p>"
        return f"<div>{page}</div>"


def take(pool: "DevicePool") -> Snapshot:
    counters, survey = pool._counters(), pool._survey()
    idle = counters.held_bytes - counters.live_bytes
    graph_bytes = min(survey.graph_bytes, idle)  # other threads may have moved on between the two readings
    return Snapshot(
        device=pool.name,
        backend=pool.backend,
        live_bytes=counters.live_bytes,
        cached_bytes=idle - graph_bytes,
        graph_bytes=graph_bytes,
        held_bytes=counters.held_bytes,
        fft_plan_bytes=_fft_plan_bytes(pool.id),
        outside_bytes=max(0, survey.device_total_bytes - survey.device_free_bytes - counters.held_bytes),
        device_free_bytes=survey.device_free_bytes,
        device_total_bytes=survey.device_total_bytes,
        limit_bytes=counters.limit,
        available_bytes=survey.available_bytes,
        blocks=_blocks(pool),
    )


def _blocks(pool: "DevicePool") -> tuple[LiveBlock, ...]:
    room = 256
    while (count := lib.cp_pool_blocks(pool._handle(), listed := ffi.new("cp_block_info[]", room), room)) > room:
        room = 2 * count
    found = listed[0:count]
    names = {site: call_sites.name(site) or None for site in {block.site for block in found}}
    blocks = [LiveBlock(block.address, block.size, block.stream, names[block.site]) for block in found]
    return tuple(sorted(blocks, key=lambda block: -block.bytes))


def _fft_plan_bytes(device: int) -> int:
    if not binding.loaded():
        return 0
    cupy = binding.module()
    with contextlib.nullcontext() if device == binding.current_device() else cupy.cuda.Device(device):
        try:
            return int(cupy.fft.config.get_plan_cache().get_curr_memsize())
        except IndexError:  # a simulated device added after CuPy sized this thread's table, which so has no plans
            return 0
