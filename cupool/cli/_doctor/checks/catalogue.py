"""Every check, in the order in which they run."""

from cupool.cli._doctor.checks import (
    allocations,
    captures,
    contexts,
    costs,
    full_device,
    host,
    mappings,
    operations,
    peers,
    pools,
    relocation,
    streams,
)

CHECKS = {
    check.name: check
    for check in (
        *contexts.CHECKS,
        *streams.CHECKS,
        *captures.CHECKS,
        *allocations.CHECKS,
        *mappings.CHECKS,
        *host.CHECKS,
        *peers.CHECKS,
        *pools.CHECKS,
        *operations.CHECKS,
        *relocation.CHECKS,
        *full_device.CHECKS,
        *costs.CHECKS,
        *mappings.SLOW_CHECKS,
        *operations.LIBRARY_CHECKS,  # late, because a library can take seconds to load
        *contexts.LAST_CHECKS,  # they end with a reset
    )
}
