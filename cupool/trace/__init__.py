"""Recording what a program allocates. See docs/profiling.md."""

from cupool.trace._record import record
from cupool.trace._snapshot import LiveBlock, Snapshot
from cupool.trace._summary import SiteUse

__all__ = ["LiveBlock", "SiteUse", "Snapshot", "record"]
