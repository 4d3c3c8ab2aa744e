"""Recording what a program allocates. See docs/profiling.md."""

from cupool._alloc.snapshot import LiveBlock, Snapshot
from cupool._util.sites import SiteUse
from cupool.trace._record import record

__all__ = ["LiveBlock", "SiteUse", "Snapshot", "record"]
