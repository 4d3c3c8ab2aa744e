"""Memory that other processes can open by legacy CUDA IPC."""

import contextlib
from collections.abc import Iterator

from cupool._alloc.installation import installation
from cupool._alloc.pool import MemoryPool
from cupool._cupy import binding


@contextlib.contextmanager
def ipc_memory() -> Iterator[MemoryPool]:
    """Within this block, this thread's CuPy arrays get `cuMemAlloc` memory, which legacy IPC can share."""
    pool = installation.ipc_pool()
    with binding.module().cuda.using_allocator(pool.malloc):
        yield pool
