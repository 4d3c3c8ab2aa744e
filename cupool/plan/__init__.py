"""Memory that is laid out once, so that a loop allocates nothing. See docs/planning.md."""

from cupool.plan._arena import Arena
from cupool.plan._blob_pool import BlobPool, PoolSet
from cupool.plan._buffer_pool import BufferPool
from cupool.plan._buffers import Buffer
from cupool.plan._errors import (
    BadBufferError,
    OutgrownError,
    PlanError,
    PoolTimeoutError,
    StateError,
    UnknownBufferError,
)
from cupool.plan._plan import Placement, Plan
from cupool.plan._planned import planned
from cupool.plan._search import plan_blobs, plan_offsets
from cupool.plan._timeline import Timeline
from cupool.plan._workspace import Scratch, Slot, Workspace

__all__ = [
    "Arena",
    "BadBufferError",
    "BlobPool",
    "Buffer",
    "BufferPool",
    "OutgrownError",
    "Placement",
    "Plan",
    "PlanError",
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
