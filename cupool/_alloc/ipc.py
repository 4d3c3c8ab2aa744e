"""Memory that other processes can open by legacy CUDA IPC."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from cupool._alloc.lookup import find_block
from cupool._alloc.pool import MemoryPool
from cupool._cupy import binding
from cupool._cupy.patches import Patches


class _UncachedPool(MemoryPool):
    """Gives each block a `cuMemAlloc` of its own, since opening an IPC handle yields the start of that allocation."""

    def __init__(self) -> None:
        super().__init__("malloc", cache_limit=0)
        self._allocating = threading.RLock()

    def malloc(self, size: int) -> Any:
        return self._malloc(size)  # never by the native route, which would skip `_memory`

    def _memory(self, size: int, device: int, cached_only: bool = False) -> Any:
        pool = self.device(device)
        with self._allocating:
            mappings = pool._counters().mappings
            memory = super()._memory(size, device, cached_only)
            if not size or memory is None or pool._counters().mappings > mappings:
                return memory
        # It was cut from memory that could not be returned, as during a capture. A new pool has none of that.
        return _UncachedPool()._memory(size, device, cached_only)


@functools.cache
def _pool() -> MemoryPool:
    return _UncachedPool()


@contextlib.contextmanager
def ipc_memory() -> Iterator[MemoryPool]:
    """Within this block, each of this thread's CuPy arrays gets its own `cuMemAlloc`, which legacy IPC can share."""
    pool = _pool()
    with binding.module().cuda.using_allocator(pool.malloc):
        yield pool


def explain_refusals(cupy: ModuleType, patches: Patches) -> None:
    """The driver refuses a handle for vmm memory with "invalid argument". Make CuPy's error name the remedy."""
    get_handle = cupy.cuda.runtime.ipcGetMemHandle

    @functools.wraps(get_handle)
    def ipcGetMemHandle(devPtr: int) -> Any:
        try:
            return get_handle(devPtr)
        except cupy.cuda.runtime.CUDARuntimeError as error:
            found = find_block(devPtr)
            if found and found[0].backend == "vmm":
                error.args = (
                    f"{error}. Legacy CUDA IPC cannot share memory of cupool's vmm backend: "
                    "make this array inside `with cupool.ipc_memory():`",
                )
            raise

    patches.set_in_runtime(ipcGetMemHandle)
