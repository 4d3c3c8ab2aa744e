"""Makes cupool CuPy's default allocator, and undoes that."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

from cupool import _cupy, _watch
from cupool._host import PinnedMemoryPool
from cupool._native import active_devices, check, ffi, lib
from cupool._options import DEFAULT_SLACK, Size
from cupool._pool import MemoryPool


@dataclasses.dataclass
class _Original:
    """What CuPy had before."""

    pool: Any
    pinned_pool: Any
    allocator: Any


_lock = threading.RLock()
_installed: MemoryPool | None = None
_original: _Original | None = None
_ipc_pool: MemoryPool | None = None


def install(
    backend: Any = "auto", limit: Size | None = None, cache_limit: Size | None = None, slack: float = DEFAULT_SLACK
) -> MemoryPool:
    """Make CuPy take device and pinned memory from cupool. The options are those of `MemoryPool`.

    Arrays that exist stay valid. Calling it again with the same options returns the same pool.
    """
    global _installed, _original
    pool = MemoryPool(backend, limit, cache_limit, slack)
    check(lib.cp_driver_find())
    cupy: Any = _cupy.module()
    _watch.start(cupy)
    with _lock:
        if _installed is not None and _installed._options == pool._options:
            pool = _installed
        before = _Original(cupy._default_memory_pool, cupy._default_pinned_memory_pool, cupy.cuda.get_allocator())
        pinned = before.pinned_pool if isinstance(before.pinned_pool, PinnedMemoryPool) else PinnedMemoryPool()
        _bind(cupy, pool, pinned, pool.malloc)
        _installed, _original = pool, _original or before
    return pool


def uninstall() -> None:
    """Give CuPy back the pools it had. Arrays made meanwhile stay valid."""
    global _installed, _original, _ipc_pool
    with _lock:
        if _original is not None:
            _bind(_cupy.module(), _original.pool, _original.pinned_pool, _original.allocator)
            _installed = _original = _ipc_pool = None


def installed() -> MemoryPool | None:
    return _installed


def _bind(cupy: Any, pool: Any, pinned_pool: Any, allocator: Any) -> None:
    old, old_pinned = cupy._default_memory_pool, cupy._default_pinned_memory_pool
    cupy.cuda.set_allocator(allocator)  # first, because it refuses inside using_allocator
    cupy.cuda.set_pinned_memory_allocator(pinned_pool.malloc)
    cupy._default_memory_pool, cupy._default_pinned_memory_pool = pool, pinned_pool
    if old is not pool:
        _trim(cupy, old)
    if old_pinned is not pinned_pool:
        _trim(cupy, old_pinned)


def _trim(cupy: Any, pool: Any) -> None:
    """Only devices that have a context can hold memory, so this neither starts CUDA nor makes a context."""
    if isinstance(pool, MemoryPool | PinnedMemoryPool):
        for handle in pool._handles().values():
            lib.cp_pool_trim(handle, ffi.NULL)  # a pool whose context is gone has nothing to return
        pool._let_go_of_streams()
    elif devices := active_devices():
        current = cupy.cuda.runtime.getDevice()
        for device in devices:
            with cupy.cuda.Device(device) if device != current else contextlib.nullcontext():
                pool.free_all_blocks()


@contextlib.contextmanager
def ipc_memory() -> Iterator[MemoryPool]:
    """Within this block, this thread's CuPy arrays get `cuMemAlloc` memory, which legacy IPC can share."""
    global _ipc_pool
    with _lock:
        if _installed is not None and _installed._options.backend == "malloc":
            pool = _installed
        else:
            pool = _ipc_pool = _ipc_pool or MemoryPool("malloc", cache_limit="256MiB")
    with _cupy.module().cuda.using_allocator(pool.malloc):
        yield pool
