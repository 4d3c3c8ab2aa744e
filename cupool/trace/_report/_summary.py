"""What a report says about a trace. Every reporter works from this."""

from dataclasses import asdict, dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

from cupool._util.sites import SiteUse

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from cupool.trace._report._holdings import Holdings
    from cupool.trace._report._timeline import Timeline
    from cupool.trace._stacks import Stacks

MAX_ROWS = 100
"""The longest list of sites, stacks, streams or blocks. Totals always cover everything."""


@dataclass(frozen=True)
class Block:
    bytes: int
    site: str
    device: int


@dataclass(frozen=True)
class StackUse:
    site: str
    frames: tuple[str, ...]
    """The outermost first."""
    bytes: int
    blocks: int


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
    peak_host_bytes: int | None
    peak_event: int
    """Counted from 0; -1 if the peak came before the first event."""
    peak_seconds: float | None
    blocks_at_peak: int
    live_bytes_at_end: int
    blocks_at_end: int
    has_sites: bool
    sites_at_peak: list[SiteUse]
    stacks_at_peak: list[StackUse]
    largest_at_peak: list[Block]
    sites_at_end: list[SiteUse]
    stacks_at_end: list[StackUse]
    largest_at_end: list[Block]
    sizes: list[SizeClass]
    stream_count: int
    streams: list[StreamUse]
    devices: list[DeviceUse]
    warnings: list[str]
    timeline: "Timeline" = field(repr=False)
    failure_points: list[tuple[int, float, int, int]] = field(repr=False)
    """The event, time, live bytes and request of the first failures."""
    stacks: "Stacks" = field(repr=False)
    at_peak: "Holdings" = field(repr=False)
    at_end: "Holdings" = field(repr=False)
    bands: dict[str, "NDArray[np.int64]"] = field(repr=False)
    """The live bytes of the main call sites at each point of the timeline, if they were asked for."""
    folder: str = field(default="", repr=False)

    def relative_to(self, folder: str) -> "Summary":
        """A copy whose text and page name the files under `folder` from there."""
        return replace(self, folder=folder)

    def as_json(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.repr}
        return {
            name: [row if isinstance(row, str) else asdict(row) for row in value] if isinstance(value, list) else value
            for name, value in values.items()
        }
