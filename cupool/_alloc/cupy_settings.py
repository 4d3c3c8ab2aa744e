"""Puts cupool's pools in the place of CuPy's default ones, and takes them out again."""

import sys
import warnings
import weakref
from types import ModuleType
from typing import Any

from cupool._alloc import ipc, own_pools
from cupool._alloc.base import Allocator
from cupool._alloc.host import PinnedMemoryPool
from cupool._alloc.pool import MemoryPool
from cupool._cupy import binding, watch
from cupool._cupy.patches import Patches
from cupool._native import active_devices, ffi, lib
from cupool._util.frames import calling_line


class CupySettings:
    """CuPy's allocators and default pools: what they were before cupool, and what cupool has made them."""

    def __init__(self, cupy: ModuleType) -> None:
        self._cupy: Any = cupy
        self._pool: MemoryPool | None = None
        self._pinned_pool: PinnedMemoryPool | None = None
        self._pinned_malloc: weakref.ref[Any] | None = None  # it dies when CuPy is given another
        self._malloc: weakref.ref[Any] | None = None  # so does this, which is how a displacement is noticed
        self._original_pool: Any = None
        self._original_pinned_pool: Any = None
        self._original_allocator: Any = None
        self._patches = Patches()
        self.replaced_pools: list[Any] = []  # those of CuPy's own class, in which older arrays live

    def check(self) -> None:
        """Inside `using_allocator`, CuPy refuses a new allocator."""
        self._cupy.cuda.set_allocator(self._cupy.cuda.get_allocator())

    def chosen_allocator(self) -> Any:
        """The allocator, if the user or a library has set one, and otherwise None."""
        allocator = self._cupy.cuda.get_allocator()
        return None if allocator == self._cupy._default_memory_pool.malloc else allocator

    def has_chosen_pinned_allocator(self) -> bool:
        """CuPy does not tell which it has. But the default one would refer to the default pool."""
        if self._pinned_malloc is not None:
            return self._pinned_malloc() is None
        return sys.getrefcount(self._cupy._default_pinned_memory_pool) <= 2  # CuPy's variable, and the argument

    def limits(self) -> dict[int, int]:
        """The limits, by device, of the pool of CuPy's own that is in use."""
        pools = self._cupys_pools()
        if not pools or not self._cuda_has_started():  # setting a limit starts it
            return {}
        limits = {}
        for device in {self._cupy.cuda.runtime.getDevice(), *active_devices()}:
            with binding.on_device(device):
                limits[device] = pools[0].get_limit()
        return {device: limit for device, limit in limits.items() if limit}

    def attach(self, pool: MemoryPool) -> None:
        cupy = self._cupy
        watch.start(cupy)
        ipc.explain_refusals(cupy, self._patches)
        self.replaced_pools += [each for each in self._cupys_pools() if each not in self.replaced_pools]
        if not self._has_our_allocator():
            self._original_allocator = cupy.cuda.get_allocator()
        if cupy._default_memory_pool is not self._pool:
            self._original_pool = cupy._default_memory_pool
        if cupy._default_pinned_memory_pool is not self._pinned_pool:
            self._original_pinned_pool = cupy._default_pinned_memory_pool
        if self._pinned_pool is None or is_lost(self._pinned_pool):
            self._pinned_pool = PinnedMemoryPool()
        self._pool = pool
        pinned_malloc = self._pinned_pool.malloc
        self._pinned_malloc = weakref.ref(pinned_malloc)
        malloc = pool.malloc
        self._malloc = weakref.ref(malloc, self._on_new_allocator)
        cupy.cuda.set_allocator(malloc)
        own_pools.attach(cupy)
        cupy.cuda.set_pinned_memory_allocator(pinned_malloc)
        self._set_default("_default_memory_pool", pool)
        self._set_default("_default_pinned_memory_pool", self._pinned_pool)
        for replaced in self.replaced_pools:
            trim(replaced)

    def detach(self) -> None:
        """Restore each setting that nobody else has changed since."""
        cupy = self._cupy
        self._malloc = None
        own_pools.detach(cupy)
        self._patches.undo()
        if self._has_our_allocator():
            cupy.cuda.set_allocator(self._original_allocator)
        if not self.has_chosen_pinned_allocator():
            cupy.cuda.set_pinned_memory_allocator(self._original_pinned_pool.malloc)
        if cupy._default_memory_pool is self._pool:
            cupy._default_memory_pool = self._original_pool
        if cupy._default_pinned_memory_pool is self._pinned_pool:
            self._set_default("_default_pinned_memory_pool", self._original_pinned_pool)

    def _on_new_allocator(self, _: object) -> None:
        """CuPy has let go of cupool's allocator. Warn, unless what it has now leads to cupool as well."""
        if sys.is_finalizing():
            return
        allocator = self._cupy.cuda.get_allocator()
        if is_on_cupool(allocator):
            self._malloc = weakref.ref(allocator, self._on_new_allocator)
            return
        remedy = "Remove the call of cupy.cuda.set_allocator, or call cupool.install() after it"
        warnings.warn_explicit(
            f"CuPy's allocator was set to {allocator!r}, so new arrays no longer come from cupool. {remedy}.",
            RuntimeWarning,
            *calling_line(),
        )

    def _has_our_allocator(self) -> bool:
        return self._pool is not None and self._cupy.cuda.get_allocator() == self._pool.malloc

    def _cupys_pools(self) -> list[Any]:
        """The pool behind the allocator, and then the default pool, where they are of CuPy's own class."""
        pools = getattr(self._cupy.cuda.get_allocator(), "__self__", None), self._cupy._default_memory_pool
        return list(dict.fromkeys(filter(binding.is_cupys_pool, pools)))

    def _cuda_has_started(self) -> bool:
        try:
            self._cupy.cuda.driver.ctxGetCurrent()
        except self._cupy.cuda.driver.CUDADriverError:
            return False
        return True

    def _set_default(self, name: str, pool: Any) -> None:
        old = getattr(self._cupy, name)
        setattr(self._cupy, name, pool)
        if old is not pool and not isinstance(old, MemoryPool) and old not in self.replaced_pools:
            trim(old)


def is_on_cupool(allocator: object) -> bool:
    """Whether an allocator of CuPy's is known to take its memory from cupool."""
    owner = getattr(allocator, "__self__", None)
    # Importing cuDF sends CuPy to RMM, which may be on cupool itself.
    by_rmm = getattr(allocator, "__name__", "") == "rmm_cupy_allocator" and "cupool.integrations._rmm" in sys.modules
    return by_rmm or isinstance(owner, Allocator) or type(owner).__module__.startswith("cupool.")


def is_lost(pool: Allocator) -> bool:
    return any(map(lib.cp_pool_is_lost, pool._handles().values()))


def trim(pool: Any) -> None:
    """Only devices that have a context can hold memory, so this neither starts CUDA nor makes a context."""
    if isinstance(pool, Allocator):
        for handle in pool._handles().values():
            lib.cp_pool_trim(handle, ffi.NULL)  # it fails if the context was reset, having returned what was left
    else:
        for device in active_devices():
            binding.trim(pool, device)
