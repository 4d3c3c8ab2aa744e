"""The out-of-memory error."""

from typing import TYPE_CHECKING

from cupool import _cupy

if TYPE_CHECKING:
    from cupool._pool import DevicePool


def out_of_memory(pool: "DevicePool", size: int) -> Exception:
    error: Exception = _cupy.module().cuda.memory.OutOfMemoryError(size, pool.total_bytes(), pool.get_limit())
    return error
