"""The Python half of CuPy's hook: what the native `malloc` and its blocks leave to it."""

import functools
from typing import Any

from cupool._alloc import debug, mpi
from cupool._alloc.arguments import checked_size
from cupool._alloc.base import Allocator
from cupool._cupy import binding, classes, watch


class CupyAllocator(Allocator):
    """Hands out CuPy's `MemoryPointer`s, and tells its `MemoryHook`s."""

    _used = False

    def _malloc(self, size: Any, device: int | None = None) -> Any:
        """Serves the first call, hooks, debugging and the public route."""
        size = checked_size(size)
        binding.route()
        if device is None:
            device = binding.current_device()
        cuda = binding.module().cuda
        hooks = watch.hooks()
        memory = self._memory_with_hooks(size, device, hooks) if hooks else self._memory(size, device)
        if not self._used and size:
            self._used = True
            self._direct = binding.route() == "native" and not self._options.debug
            if self._backends() == {"vmm"}:
                mpi.warn_once()
        return cuda.MemoryPointer(memory, 0)

    def _memory(self, size: int, device: int, cached_only: bool = False) -> Any:
        """A BaseMemory; or None, if `cached_only` and the pool would have to ask the driver."""
        base = binding.module().cuda.BaseMemory
        if not size:
            memory = binding.module().cuda.Memory(0)
            memory.device_id = device
            return memory
        if self._options.debug:
            return debug.guarded(self, size, device, cached_only)
        block = self._take(size, device, cached_only)
        if not block.ptr:
            return None
        return block if issubclass(type(block), base) else binding.wrapper_type()(block)

    def _memory_with_hooks(self, size: int, device: int, hooks: list[Any]) -> Any:
        memory = None
        known = {"device_id": device, "mem_size": -(-size // 512) * 512}
        for hook in hooks:
            hook.malloc_preprocess(size=size, **known)
        try:
            memory = self._memory(size, device, cached_only=True)
            if memory is None:
                for hook in hooks:
                    hook.alloc_preprocess(**known)
                try:
                    memory = self._memory(size, device)
                finally:
                    for hook in hooks:
                        hook.alloc_postprocess(mem_ptr=0 if memory is None else memory.ptr, **known)
        finally:
            address, name = (0, 0) if memory is None else (memory.ptr, id(getattr(memory, "_block", memory)))
            for hook in hooks:
                hook.malloc_postprocess(size=size, mem_ptr=address, pmem_id=name, **known)
        return memory

    def _tell_hooks(self, method: str, device: int, size: int, address: int, name: int) -> None:
        if self._options.debug:
            size -= debug.GUARD_BYTES
        for hook in watch.hooks():
            getattr(hook, method)(device_id=device, mem_size=size, mem_ptr=address, pmem_id=name)

    def _block_attribute(self, block: Any, name: str) -> Any:
        managed = self._options.backend == "managed"
        if name == "__class__":
            return classes.passing_for(type(block), "cupy.cuda.memory", "ManagedMemory") if managed else type(block)
        if name == "identity":
            return "ManagedMemory" if managed else "Memory"
        if not managed:
            raise AttributeError(f"only a block of the managed backend has {name}")
        return functools.partial(_prefetch if name == "prefetch" else _advise, block)


def _prefetch(block: Any, stream: Any, *, device_id: int | None = None) -> None:
    target = block.device_id if device_id is None else device_id
    binding.module().cuda.runtime.memPrefetchAsync(block.ptr, block.size, target, stream.ptr)


def _advise(block: Any, advise: int, dev: Any) -> None:
    binding.module().cuda.runtime.memAdvise(block.ptr, block.size, advise, dev.id)
