"""How much pinned host memory the process's pools hold."""

import contextlib
from typing import Any

from cupool._alloc.base import allocators
from cupool._util.errors import DriverError


def pinned_counters() -> list[Any]:
    """The core's counters for each pool of pinned host memory that is in use."""
    found = []
    for pool in allocators():
        if pool._options.backend == "pinned" and pool._handles():
            with contextlib.suppress(DriverError):  # the pool was lost to a fork or a reset
                found.append(pool._counters())
    return found
