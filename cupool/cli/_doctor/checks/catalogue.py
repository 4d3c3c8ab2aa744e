"""Every check, in the order in which they run."""

from cupool.cli._doctor.checks import captures, costs, mappings, operations, pools, process, relocation, streams

CHECKS = {
    check.name: check
    for check in (
        *streams.CHECKS,
        *captures.CHECKS,
        *mappings.CHECKS,
        *pools.CHECKS,
        *operations.CHECKS,
        *relocation.CHECKS,
        *costs.CHECKS,
        *operations.LIBRARY_CHECKS,  # late, because a library can take seconds to load
        *process.CHECKS,  # last, because it ends with a reset
    )
}
