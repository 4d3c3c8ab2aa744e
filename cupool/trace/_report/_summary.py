"""What a report says about a trace. Every reporter works from this."""

from dataclasses import asdict, dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

from cupool._util.sites import SiteUse

if TYPE_CHECKING:
    from cupool.trace._report._timeline import Timeline

MAX_ROWS = 100
"""The longest list of sites, streams or blocks. Totals always cover everything."""


@dataclass(frozen=True)
class Block:
    bytes: int
    site: str
    device: int


@dataclass(frozen=True)
class SizeClass:
    """Blocks of at least `from_bytes`, and under twice that."""

    from_bytes: int
    allocations: int
    bytes_at_peak: int


@dataclass(frozen=True)
class StreamUse:
    stream: str
    allocations: int
    frees: int
    allocated_bytes: int


@dataclass(frozen=True)
class DeviceUse:
    device: int
    peak_live_bytes: int
    peak_held_bytes: int | None
    live_bytes_at_end: int


@dataclass(frozen=True)
class Summary:
    """Figures are over all devices together, except in `devices`."""

    file: str
    format: str
    events: int
    """Allocations, frees and failures, as the file lists them."""
    allocations: int
    frees: int
    failures: int
    largest_failure_bytes: int | None
    seconds: float | None
    peak_live_bytes: int
    peak_held_bytes: int | None
    peak_event: int
    """Counted from 0; -1 if the peak came before the first event."""
    peak_seconds: float | None
    blocks_at_peak: int
    live_bytes_at_end: int
    blocks_at_end: int
    has_sites: bool
    sites_at_peak: list[SiteUse]
    largest_at_peak: list[Block]
    sites_at_end: list[SiteUse]
    largest_at_end: list[Block]
    sizes: list[SizeClass]
    stream_count: int
    streams: list[StreamUse]
    devices: list[DeviceUse]
    warnings: list[str]
    timeline: "Timeline" = field(repr=False)
    failure_points: list[tuple[int, float, int, int]] = field(repr=False)
    """The event, time, live bytes and request of the first failures."""

    def relative_to(self, folder: str) -> "Summary":
        """With the sites under `folder` named from there, for people to read."""
        shortened: dict[str, Any] = {
            name: [replace(row, site=row.site.removeprefix(f"{folder}/")) for row in getattr(self, name)]
            for name in ("sites_at_peak", "largest_at_peak", "sites_at_end", "largest_at_end")
        }
        return replace(self, **shortened)

    def as_json(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.repr}
        return {
            name: [row if isinstance(row, str) else asdict(row) for row in value] if isinstance(value, list) else value
            for name, value in values.items()
        }
