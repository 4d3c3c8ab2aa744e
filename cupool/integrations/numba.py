"""Numba's device memory from cupool, as an external memory manager.

Choose it with `cupool.install(libraries=["numba"])`, or with `NUMBA_CUDA_MEMORY_MANAGER=cupool.integrations.numba`.
"""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Iterator
from typing import Any

from cuda.bindings.driver import CUdeviceptr, CUpointer_attribute, CUresult
from numba.cuda.cudadrv import driver

from cupool._alloc.base import allocators
from cupool._alloc.installation import installation
from cupool._native import check, ffi, lib, text
from cupool.integrations import IntegrationError

__all__ = ["MemoryManager", "OutOfMemoryError"]

_site_of_caller = ctypes.PYFUNCTYPE(ctypes.c_uint32)(int(ffi.cast("uintptr_t", ffi.addressof(lib, "cp_lender_site"))))


class OutOfMemoryError(driver.CudaAPIError, MemoryError):  # type: ignore[misc]
    """Caught by handlers for Numba's own out-of-memory error, and by those for `MemoryError`."""


class MemoryManager(driver.GetIpcHandleMixin, driver.HostOnlyCUDAMemoryManager):  # type: ignore[misc]
    """Numba makes one for each context. Pinned and managed arrays stay with Numba."""

    interface_version = 1

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._deferred: list[int] = []
        self._deferrals: list[None] = []  # one for each open defer_cleanup, in any thread
        _watch_resets()

    def initialize(self) -> None:
        """Numba calls this before each use of the context."""
        if not self.deallocations.memory_capacity:
            self.deallocations.memory_capacity = driver.driver.cuMemGetInfo()[1]

    def memalloc(self, size: int) -> Any:
        """Numba names no stream, so the block is idle on all of them, and after its free it waits for all."""
        pool = installation.shared_pool()
        device, site, result = self.context.device.id, _site_of_caller(), ffi.new("uint64_t *")
        if (status := lib.cp_lend_unseen(size, device, site, result)) == lib.CP_NO_MEMORY:
            pool._make_room(device)
            self.deallocations.clear()
            if (status := lib.cp_lend_unseen(size, device, site, result)) == lib.CP_NO_MEMORY:
                message = text(lib.cp_error())
                lib.cp_record_failure()
                raise OutOfMemoryError(CUresult.CUDA_ERROR_OUT_OF_MEMORY, message)
        check(status)
        address = int(result[0])
        free = functools.partial(self._free, address)
        memory = driver.AutoFreePointer(weakref.proxy(self.context), CUdeviceptr(address), size, finalizer=free)
        self.allocations[address] = memory
        return memory.own()

    def _free(self, address: int) -> None:
        self.allocations.pop(address, None)
        self._deferred.append(address)
        self._flush()

    def _flush(self) -> None:
        with contextlib.suppress(IndexError):  # the list is empty, perhaps thanks to another thread
            while not self._deferrals:
                lib.cp_take_back_unseen(self._deferred.pop())

    @contextlib.contextmanager
    def defer_cleanup(self) -> Iterator[None]:
        """Within this block, freed arrays stay out of the pool."""
        self._deferrals.append(None)
        try:
            with super().defer_cleanup():
                yield
        finally:
            self._deferrals.pop()
            self._flush()

    def get_memory_info(self) -> Any:
        """What the pool has cached counts as free, and its limit as the total."""
        pool = installation.shared_pool().device(self.context.device.id)
        free, total = driver.driver.cuMemGetInfo()
        free += pool.free_bytes()
        if limit := pool.get_limit():
            free, total = min(free, max(0, limit - pool.used_bytes())), min(total, limit)
        return driver.MemoryInfo(free=free, total=total)

    def get_ipc_handle(self, memory: Any) -> Any:
        """Numba shares memory by legacy IPC, which only the malloc backend allows."""
        capable = CUpointer_attribute.CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE
        if not driver.driver.cuPointerGetAttribute(capable, driver.device_pointer(memory)):
            raise IntegrationError(
                "Numba shares arrays by legacy CUDA IPC, which works only on memory from cuMemAlloc, and this array's "
                'is not. Use cupool.install(backend="malloc", ...) or CUPOOL_BACKEND=malloc'
            )
        return super().get_ipc_handle(memory)


_numba_memory_manager = MemoryManager


@functools.cache
def _watch_resets() -> None:
    """`cuda.close()` resets every device, even one on which Numba has no context and so no manager to tell."""
    reset = driver.Device.reset

    @functools.wraps(reset)
    def announced_reset(device: Any) -> None:
        if device.primary_context is not None:
            device.primary_context.memory_manager.reset()
        for allocator in allocators():
            for pool in allocator._handles().values():
                lib.cp_pool_before_reset(pool, device.id)
        reset(device)

    driver.Device.reset = announced_reset


def _check() -> None:
    contexts = [device.primary_context for device in driver.driver.devices.values()]
    if any(context is not None and not isinstance(context.memory_manager, MemoryManager) for context in contexts):
        raise IntegrationError(
            "it is too late for cupool to serve Numba, which has already made a CUDA context. Call "
            'cupool.install(libraries=["numba", ...]) before anything uses numba.cuda, or set '
            f"NUMBA_CUDA_MEMORY_MANAGER={__name__}"
        )


def _attach() -> None:
    driver.set_memory_manager(MemoryManager)
