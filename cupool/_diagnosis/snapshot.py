"""One device's memory at one moment."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from cupool._cupy import fft_plans
from cupool._diagnosis import call_sites
from cupool._diagnosis.holders import search
from cupool._diagnosis.holders.model import Holder
from cupool._diagnosis.places import origin, short_site
from cupool._diagnosis.subject import Subject
from cupool._native import ffi, lib
from cupool._util import markup
from cupool._util.sites import UNKNOWN_SITE, SiteUse, site_lines, site_table
from cupool._util.sizes import format_bytes
from cupool._util.text import plural

_ROWS = 5
_LARGEST_ROWS = 3
_NOTEBOOK_ROWS = 15


@dataclass(frozen=True, slots=True)
class LiveBlock:
    address: int
    bytes: int
    """As requested."""
    stream: int
    site: str | None
    """`file:line (function)`, if the block was allocated while recording."""
    callers: tuple[str, ...] = field(default=(), compare=False)
    """The lines of the user's code that led to `site`, the innermost first."""


@dataclass(frozen=True, repr=False)
class Snapshot:
    """What `pool.snapshot()` returns. held_bytes + host_bytes == live_bytes + cached_bytes + graph_bytes"""

    device: str
    backend: str
    live_bytes: int
    cached_bytes: int
    graph_bytes: int
    """Freed, but kept for captured graphs."""
    held_bytes: int
    fft_plan_bytes: int
    """The work areas in the FFT plan caches of all threads, which are among the live blocks."""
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
    host_bytes: int = field(default=0, kw_only=True)
    """The part of the pool that is in host memory, after overflow or offloading. `held_bytes` leaves it out."""
    compactable_bytes: int = field(default=0, kw_only=True)
    """What `pool.compact()` could gain."""
    pinned_bytes: int = field(default=0, kw_only=True)
    """The pinned host memory that cupool holds for transfers, in the whole process."""
    pinned_live_bytes: int = field(default=0, kw_only=True)
    """The part of that which is in use."""
    holders: tuple[Holder, ...] = field(default=(), kw_only=True)
    """What keeps the blocks alive, the largest first."""
    search_complete: bool = field(default=False, kw_only=True)
    """False if the search for holders ran out of time, or was left out."""
    _freed_bytes: int = field(default=0, kw_only=True)
    """In an error's account, the blocks whose variables the program dropped before the search."""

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
            *_if_any(self.fft_plan_bytes, "of the live memory is in CuPy's FFT plan cache"),
            *_if_any(self.graph_bytes, "held by graphs, for their temporary arrays"),
            (self.cached_bytes, "cached by the pool"),
            *_if_any(self.host_bytes, "of the memory above is in host memory, after overflow or offloading"),
            (self.outside_bytes, "held outside the pool, by CUDA itself, other libraries or other processes"),
            (self.device_free_bytes, "free on the device"),
        ]

    def _pinned_line(self) -> str:
        if not self.pinned_bytes:
            return ""
        held, live = format_bytes(self.pinned_bytes), format_bytes(self.pinned_live_bytes)
        return f"cupool also holds {held} of pinned host memory, of which {live} is in use."

    def _holder_rows(self, count: int) -> list[tuple[int, str]]:
        rows = [(holder.bytes, str(holder)) for holder in self.holders[:count]]
        others = self.holders[count:]
        if others:
            rows.append((sum(holder.bytes for holder in others), plural(len(others), "other holder")))
        if self._freed_bytes:
            rows.append((self._freed_bytes, "held by variables that were deleted before this message was printed"))
        rest = sum(block.bytes for block in self.blocks) - sum(size for size, _ in rows)
        if rest and rows and not self.search_complete:
            rows.append((rest, "not traced to a holder, because the search reached its time limit"))
        elif rest and self.search_complete:
            rows.append((rest, "held by no Python variable, so probably by compiled code such as PyTorch"))
        return rows

    def _origins(self) -> list[SiteUse]:
        """As `by_site`, but a line that has several callers is listed once for each."""
        stacks = Counter((block.site, block.callers, block.bytes) for block in self.blocks)
        sizes: Counter[str] = Counter()
        counts: Counter[str] = Counter()
        for (site, callers, size), count in stacks.items():
            name = origin(site, callers) if site else UNKNOWN_SITE
            sizes[name] += size * count
            counts[name] += count
        return [SiteUse(name, size, counts[name]) for name, size in sizes.most_common()]

    def _largest_rows(self) -> list[tuple[int, str]]:
        kinds = Counter((block.bytes, block.site) for block in self.blocks)
        rows = []
        for (size, site), count in itertools.islice(kinds.items(), _LARGEST_ROWS):
            repeats = f"({count:,} of these)" if count > 1 else ""
            rows.append((size, f"{short_site(site or '')} {repeats}".strip()))
        return rows

    def __repr__(self) -> str:
        lines = _section(self._title(), self._parts())
        lines += filter(None, [self._pinned_line()])
        lines += _section("Who holds it", self._holder_rows(_ROWS))
        has_sites = any(block.site for block in self.blocks)
        if has_sites or not self.holders:
            lines += _section("Largest live blocks", self._largest_rows())
        if has_sites and len(self.blocks) > _LARGEST_ROWS:
            origins = self._origins()
            lines += ["Live by call site:", *site_lines(origins, sum(use.bytes for use in origins), _ROWS)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        whole = max(self.device_total_bytes, self.live_bytes)
        page = f"<p><b>{markup.text(self._title())}</b></p>{_table('', self._parts(), whole)}"
        if self.pinned_bytes:
            page += f"<p>{markup.text(self._pinned_line())}</p>"
        total = sum(block.bytes for block in self.blocks)
        page += _table("Who holds it", self._holder_rows(_NOTEBOOK_ROWS), total)
        if any(block.site for block in self.blocks):
            page += site_table(self._origins()[:_NOTEBOOK_ROWS], total)
        elif self.blocks:
            sizes = ", ".join(markup.size(block.bytes) for block in self.blocks[:_ROWS])
            page += f"<p>The largest blocks: {sizes}. To see the line that allocates each new block, "
            page += "run <code>%load_ext cupool</code>.</p>"
        return f"<div>{page}</div>"


def _if_any(size: int, what: str) -> list[tuple[int, str]]:
    return [(size, what)] if size else []


def _section(title: str, rows: list[tuple[int, str]]) -> list[str]:
    lines = [f"  {format_bytes(size):>11}  {what}".rstrip() for size, what in rows]
    return [f"{title}:", *lines] if rows else []


def _table(title: str, rows: list[tuple[int, str]], total: int) -> str:
    cells = [[markup.size(size), markup.bar(size, total), what] for size, what in rows]
    return markup.table(["Bytes", "Share", title], cells, names=2) if rows else ""


def with_blocks(now: Snapshot, pool: Subject, *, holders: bool) -> Snapshot:
    """Completes a snapshot from `totals`."""
    blocks = BlockList(pool)
    now = dataclasses.replace(now, blocks=blocks.described())
    if not holders:
        return now
    found = search.find(blocks.sizes())
    return dataclasses.replace(now, holders=found.found, search_complete=found.complete)


def totals(pool: Subject, pinned_bytes: int, pinned_live_bytes: int) -> Snapshot:
    """A snapshot without its blocks and holders, which are the costly part."""
    counters, survey = pool._counters(), pool._survey()
    idle = counters.held_bytes + counters.host_bytes - counters.live_bytes
    graph_bytes = min(survey.graph_bytes, idle)  # other threads may have moved on between the two readings
    return Snapshot(
        device=pool.name,
        backend=pool.backend,
        live_bytes=counters.live_bytes,
        cached_bytes=idle - graph_bytes,
        graph_bytes=graph_bytes,
        held_bytes=counters.held_bytes,
        fft_plan_bytes=fft_plans.cached_bytes(pool.id),
        outside_bytes=max(0, survey.device_total_bytes - survey.device_free_bytes - counters.held_bytes),
        device_free_bytes=survey.device_free_bytes,
        device_total_bytes=survey.device_total_bytes,
        limit_bytes=pool.get_limit(),
        available_bytes=survey.available_bytes,
        blocks=(),
        host_bytes=counters.host_bytes,
        compactable_bytes=lib.cp_pool_compactable(pool._handle()),
        pinned_bytes=pinned_bytes,
        pinned_live_bytes=pinned_live_bytes,
    )


class BlockList:
    """The live blocks as the core lists them. Making one takes no Python work for each block."""

    def __init__(self, pool: Subject) -> None:
        room = 0
        self._listed = ffi.NULL
        self._count = lib.cp_pool_blocks(pool._handle(), self._listed, room)
        while self._count > room:  # other threads may allocate between the calls
            room = self._count + 64
            self._listed = ffi.new("cp_block_info[]", room)
            self._count = lib.cp_pool_blocks(pool._handle(), self._listed, room)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._listed[0 : self._count] if self._count else ())

    def sizes(self) -> dict[int, int]:
        """By address."""
        return {block.address: block.size for block in self}

    def described(self) -> tuple[LiveBlock, ...]:
        stacks = {block.site for block in self}
        names = {stack: (call_sites.name(stack) or None, call_sites.callers(stack)) for stack in stacks}
        blocks = [LiveBlock(block.address, block.size, block.stream, *names[block.site]) for block in self]
        return tuple(sorted(blocks, key=lambda block: -block.bytes))
