"""Which pool is installed in this process, and what it took the place of."""

import dataclasses
import threading
from collections.abc import Sequence
from typing import Any, Protocol

from cupool._alloc import capi
from cupool._alloc.base import Allocator
from cupool._alloc.host import PinnedMemoryPool
from cupool._alloc.pool import MemoryPool
from cupool._alloc.predecessors import Predecessors
from cupool._cupy import binding, watch
from cupool._cupy.interrupts import WeakRegistry
from cupool._native import active_devices, check, ffi, lib


class Adapter(Protocol):
    """Makes a library allocate from `installation.shared_pool()`. Both calls may be repeated."""

    def _check(self) -> None:
        """Raise if `_attach` would fail."""

    def _attach(self) -> None: ...


@dataclasses.dataclass
class _CupySettings:
    pool: Any
    pinned_pool: Any
    allocator: Any


class Installation:
    def __init__(self) -> None:
        self.pool: MemoryPool | None = None
        self._lock = threading.RLock()
        self._latest: MemoryPool | None = None  # the installed pool, or the one that is kept after uninstall
        self._keep_latest = False  # a library uses it that cannot change its allocator again
        self._every_pool: WeakRegistry[MemoryPool] = WeakRegistry()  # that has been installed
        self._original: _CupySettings | None = None  # what CuPy had before
        self._ipc_pool: MemoryPool | None = None

    def install(self, pool: MemoryPool, with_cupy: bool, adapters: Sequence[Adapter]) -> MemoryPool:
        """Install `pool`, or keep the present one if it has the same options. Returns the one that is installed."""
        cupy: Any = binding.module() if with_cupy or self._original else None
        with self._lock:
            for adapter in adapters:
                adapter._check()
            previous = self._latest
            if previous is not None and previous._options == pool._options and not _is_lost(previous):
                pool = previous
            trimmed = cupy._default_memory_pool if cupy else None
            if cupy:
                self._attach_cupy(cupy, pool)
            capi.lend_from(pool, installed=True)
            self.pool = self._latest = pool
            for adapter in adapters:
                adapter._attach()
                self._keep_latest = True
            if previous is not None and previous not in (pool, trimmed):
                _trim(previous)
            self._hand_down(pool)
        return pool

    def uninstall(self) -> None:
        with self._lock:
            if self._original is not None:
                _bind(binding.module(), self._original)
            elif self.pool is not None:
                _trim(self.pool)
            self.pool = self._original = self._ipc_pool = None
            if not self._keep_latest:
                self._latest = None
            capi.lend_from(self._latest, installed=False)

    def shared_pool(self) -> MemoryPool:
        """The pool of the adapters. Numba can choose cupool by itself, so one is installed now if there is none."""
        with self._lock:
            self._keep_latest = True
            if self._latest is not None:
                return self._latest
            check(lib.cp_driver_find())
            return self.install(MemoryPool(), with_cupy=False, adapters=())

    def ipc_pool(self) -> MemoryPool:
        with self._lock:
            if self.pool is not None and self.pool._options.backend == "malloc":
                return self.pool
            if self._ipc_pool is None:
                self._ipc_pool = MemoryPool("malloc", cache_limit="256MiB")
            return self._ipc_pool

    def _attach_cupy(self, cupy: Any, pool: MemoryPool) -> None:
        watch.start(cupy)
        before = _CupySettings(cupy._default_memory_pool, cupy._default_pinned_memory_pool, cupy.cuda.get_allocator())
        keep_pinned = isinstance(before.pinned_pool, PinnedMemoryPool) and not _is_lost(before.pinned_pool)
        _bind(cupy, _CupySettings(pool, before.pinned_pool if keep_pinned else PinnedMemoryPool(), pool.malloc))
        self._original = self._original or before

    def _hand_down(self, pool: MemoryPool) -> None:
        """Tell `pool` which pools it stands in for, so that its limit counts what they still hold."""
        predecessors = Predecessors()
        for earlier in self._every_pool.alive():
            if earlier is not pool:
                predecessors.ours.add(earlier)
        if self._original is not None and binding.is_cupys_pool(self._original.pool):
            predecessors.cupys.append(self._original.pool)
        self._every_pool.add(pool)
        pool._succeed(predecessors)


installation = Installation()


def _is_lost(pool: Allocator) -> bool:
    return any(map(lib.cp_pool_is_lost, pool._handles().values()))


def _bind(cupy: Any, settings: _CupySettings) -> None:
    old, old_pinned = cupy._default_memory_pool, cupy._default_pinned_memory_pool
    cupy.cuda.set_allocator(settings.allocator)  # first, because it refuses inside using_allocator
    cupy.cuda.set_pinned_memory_allocator(settings.pinned_pool.malloc)
    cupy._default_memory_pool, cupy._default_pinned_memory_pool = settings.pool, settings.pinned_pool
    if old is not settings.pool:
        _trim(old)
    if old_pinned is not settings.pinned_pool:
        _trim(old_pinned)


def _trim(pool: Any) -> None:
    """Only devices that have a context can hold memory, so this neither starts CUDA nor makes a context."""
    if isinstance(pool, Allocator):
        for handle in pool._handles().values():
            lib.cp_pool_trim(handle, ffi.NULL)  # it fails if the context was reset, having returned what was left
        pool._let_go_of_streams()
    else:
        for device in active_devices():
            binding.trim(pool, device)
