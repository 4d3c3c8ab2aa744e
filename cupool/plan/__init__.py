"""Memory that is laid out once, so that a loop allocates nothing. See docs/planning.md and docs/planned-pools.md."""

from cupool.plan._arena import Arena
from cupool.plan._blob_pool import Binding, BlobPool, PoolSet
from cupool.plan._buffer_pool import BufferPool, PoolBuffer
from cupool.plan._buffers import MAX_BUFFERS, Buffer
from cupool.plan._errors import (
    BadBufferError,
    OutgrownError,
    PlanError,
    PoolTimeoutError,
    StateError,
    UnknownBufferError,
)
from cupool.plan._plan import Blob, Placement, Plan
from cupool.plan._planned import planned
from cupool.plan._planned_stats import PlannedStats
from cupool.plan._search import plan_blobs, plan_offsets
from cupool.plan._timeline import Timeline
from cupool.plan._workspace import Operator, Scratch, Slot, Workspace

__all__ = [
    "MAX_BUFFERS",
    "Arena",
    "BadBufferError",
    "Binding",
    "Blob",
    "BlobPool",
    "Buffer",
    "BufferPool",
    "Operator",
    "OutgrownError",
    "Placement",
    "Plan",
    "PlanError",
    "PlannedStats",
    "PoolBuffer",
    "PoolSet",
    "PoolTimeoutError",
    "Scratch",
    "Slot",
    "StateError",
    "Timeline",
    "UnknownBufferError",
    "Workspace",
    "plan_blobs",
    "plan_offsets",
    "planned",
]
