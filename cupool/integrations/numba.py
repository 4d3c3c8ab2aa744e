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
from numba.cuda import config
from numba.cuda.cudadrv import driver

from cupool._alloc.base import allocators
from cupool._alloc.installation import installation
from cupool._alloc.lookup import find_block
from cupool._native import check, ffi, lib, text
from cupool.integrations import IntegrationError

__all__ = ["MemoryManager", "OutOfMemoryError"]

_site_of_caller = ctypes.PYFUNCTYPE(ctypes.c_uint32)(int(ffi.cast("uintptr_t", ffi.addressof(lib, "cp_capi_site"))))
_chunk_extents = driver.device_extents


class OutOfMemoryError(driver.CudaAPIError, MemoryError):  # type: ignore[misc]
    """Caught by handlers for Numba's own out-of-memory error, and by those for `MemoryError`."""


class MemoryManager(driver.HostOnlyCUDAMemoryManager):  # type: ignore[misc]
    """Numba makes one for each context. Pinned and managed arrays stay with Numba."""

    interface_version = 1

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._deferred: list[int] = []
        self._deferrals: list[None] = []  # one for each open defer_cleanup, in any thread
        _watch_resets()
        driver.device_extents = _block_extents

    def initialize(self) -> None:
        """Numba calls this before each use of the context."""
        if not self.deallocations.memory_capacity:
            self.deallocations.memory_capacity = driver.driver.cuMemGetInfo()[1]

    def memalloc(self, size: int) -> Any:
        """Numba names no stream, so the block is idle on all of them, and after its free it waits for all."""
        pool = installation.shared_pool()
        device, site, result = self.context.device.id, _site_of_caller(), ffi.new("uint64_t *")
        status = lib.cp_capi_allocate_any_stream(size, device, site, result)
        if status == lib.CP_NO_MEMORY:
            pool._make_room(device)
            self.deallocations.clear()
            status = lib.cp_capi_allocate_any_stream(size, device, site, result)
        if status == lib.CP_NO_MEMORY:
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
                lib.cp_capi_free_any_stream(self._deferred.pop())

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
        limit = pool.get_limit()
        if limit:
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
        start = _chunk_extents(memory)[0]  # the handle opens the whole chunk
        handle = driver.driver.cuIpcGetMemHandle(start)
        source = self.context.device.get_device_identity()
        return driver.IpcHandle(memory, handle, memory.size, source, offset=driver.device_pointer(memory) - start)


_numba_memory_manager = MemoryManager


def _block_extents(memory: Any) -> tuple[int, int]:
    """Numba's `device_memory_size` rests on this. The driver would answer with a chunk, which many arrays share."""
    found = find_block(driver.device_pointer(memory))
    if found is None:
        start, end = _chunk_extents(memory)
        return start, end
    return found[1].start, found[1].stop


@functools.cache
def _watch_resets() -> None:
    """`cuda.close()` resets every device, even one on which Numba has no context and so no manager to tell."""
    reset, get_primary_context = driver.Device.reset, driver.Device.get_primary_context
    released: set[int] = set()

    @functools.wraps(reset)
    def announced_reset(device: Any) -> None:
        if device.primary_context is not None:
            device.primary_context.memory_manager.reset()
            released.add(device.id)
        for allocator in allocators():
            for pool in allocator._handles().values():
                lib.cp_pool_before_reset(pool, device.id)
        reset(device)

    @functools.wraps(get_primary_context)
    def retained_context(device: Any) -> Any:
        # A reset context is dead until it is retained again. Numba retains it only once, and releases it at each reset.
        if device.id in released:
            driver.driver.cuDevicePrimaryCtxRetain(device.id)
            released.discard(device.id)
        return get_primary_context(device)

    driver.Device.reset = announced_reset
    driver.Device.get_primary_context = retained_context


def _check() -> object:
    contexts = [device.primary_context for device in driver.driver.devices.values()]
    if any(context is not None and not isinstance(context.memory_manager, MemoryManager) for context in contexts):
        raise IntegrationError(
            "it is too late for cupool to serve Numba, which has already made a CUDA context. Call "
            'cupool.install(libraries=["numba", ...]) before anything uses numba.cuda, or set '
            f"NUMBA_CUDA_MEMORY_MANAGER={__name__}"
        )
    chosen = driver._memory_manager or config.CUDA_MEMORY_MANAGER
    return None if chosen in ("default", __name__, driver.NumbaCUDAMemoryManager, MemoryManager) else chosen


def _attach() -> None:
    driver.set_memory_manager(MemoryManager)


def _detach() -> None:
    """A context keeps the manager that it was made with."""
