"""The pool of device memory that CuPy allocates from."""

import functools
import operator
import sys
import warnings
import weakref
from typing import TYPE_CHECKING, Any

from cupool._alloc import mpi
from cupool._alloc.base import Allocator, Pool, allocators, checked_size, pointer_of, stream_handle
from cupool._alloc.options import DEFAULT_SLACK, Size, device_options
from cupool._cupy import binding, watch
from cupool._native import ffi, lib

if TYPE_CHECKING:
    from cupool._alloc.snapshot import Snapshot

replaced: list[Any] = []  # CuPy's default pool while ours stands in for it. Older arrays still go back there.


class _DeviceMethods(Pool):
    """The methods that host pools lack."""

    def free_all_blocks(self, stream: Any = None) -> None:
        """Return the idle memory to the device; with `stream`, what other streams have cached stays.

        This waits for the GPU, and does nothing while a stream is capturing.
        """
        self._trim(None if stream is None else stream_handle(stream))
        allocator, device = self._where()
        if stream is None and replaced and allocator is binding.module().get_default_memory_pool():
            _trim_cupys_pool(device)  # the user has no other way to reach it

    def free_all_free(self) -> None:
        """CuPy's old name for `free_all_blocks`."""
        warnings.warn("free_all_free is deprecated: call free_all_blocks", DeprecationWarning, stacklevel=2)
        self.free_all_blocks()

    def snapshot(self) -> "Snapshot":
        """The live blocks and counters as they are now. It shows itself in a notebook."""
        from cupool._alloc.snapshot import take

        allocator, device = self._where()
        return take(allocator.device(device))  # type: ignore[attr-defined]


class MemoryPool(Allocator, _DeviceMethods):
    """A drop-in for `cupy.cuda.MemoryPool`. Its methods act on the current device, whose pool is made on first use.

    Args:
        backend: "vmm", "malloc", "managed" or "auto". `cupy.cuda.malloc_managed` means "managed".
        limit: The most bytes held per device: `2**30`, "8GiB" or "80%".
        cache_limit: The most idle bytes kept per device. A free that passes it trims the pool.
        slack: How far bytes held may exceed the peak of live bytes before idle chunks are moved.
        allocator: CuPy's name for the first argument.
    """

    def __init__(
        self,
        backend: Any = "auto",
        limit: Size | None = None,
        cache_limit: Size | None = None,
        slack: float = DEFAULT_SLACK,
        *,
        allocator: Any = None,
    ) -> None:
        if allocator is not None and backend != "auto":
            raise ValueError("give backend or allocator, not both")
        super().__init__(device_options(allocator or backend, limit, cache_limit, slack))
        self._devices: weakref.WeakValueDictionary[int, DevicePool] = weakref.WeakValueDictionary()
        self._used = False
        if "cupy.cuda.stream" in sys.modules:
            watch.start(binding.module())

    def __repr__(self) -> str:
        return f"<cupool.MemoryPool backend={self._options.backend!r}, in use on devices {list(self._handles())}>"

    def device(self, id: int) -> "DevicePool":
        """That device's pool, made on first use."""
        id = operator.index(getattr(id, "id", id))
        if not -(2**31) <= id < 2**31:
            raise ValueError(f"there is no device {id}")
        pool = self._devices.setdefault(id, DevicePool(self, id))
        pool._handle()
        return pool

    def _where(self) -> tuple[Allocator, int]:
        return self, binding.current_device()

    def _malloc(self, size: Any, device: int | None = None) -> Any:
        """Whatever the native `malloc` leaves to Python: the first call, hooks, debugging and the public route."""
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
            if self.device(device).backend == "vmm":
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
            from cupool._alloc.debug import guarded

            return guarded(self, size, device, cached_only)
        block = self._take(size, device, cached_only)
        if not block.ptr:
            return None
        return block if isinstance(block, base) else binding.wrapper_type()(block)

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
            from cupool._alloc.debug import GUARD_BYTES

            size -= GUARD_BYTES
        for hook in watch.hooks():
            getattr(hook, method)(device_id=device, mem_size=size, mem_ptr=address, pmem_id=name)

    def _block_attribute(self, block: Any, name: str) -> Any:
        managed = self._options.backend == "managed"
        if name == "identity":
            return "ManagedMemory" if managed else "Memory"
        if not managed:
            raise AttributeError(f"only a block of the managed backend has {name}")
        return functools.partial(_prefetch if name == "prefetch" else _advise, block)

    def _locate(self, array_or_pointer: Any) -> tuple[object, int, int]:
        if isinstance(array_or_pointer, int):
            return None, array_or_pointer, binding.current_device()
        cuda = binding.module().cuda
        pointer = pointer_of(array_or_pointer)
        memory = pointer.mem if isinstance(pointer, cuda.MemoryPointer) else pointer
        if not isinstance(memory, cuda.BaseMemory):
            raise TypeError(f"expected a CuPy array, a MemoryPointer or an address, not {type(array_or_pointer)}")
        return getattr(memory, "_block", memory), memory.ptr, memory.device_id

    def _make_room(self, device: int) -> None:
        super()._make_room(device)
        for other in allocators():
            if other is not self and isinstance(other, MemoryPool) and device in other._handles():
                lib.cp_pool_trim(other._handles()[device], ffi.NULL)
        _trim_cupys_pool(device)

    def _out_of_memory(self, size: int, device: int) -> Exception:
        from cupool._alloc.oom import out_of_memory

        return out_of_memory(self.device(device), size)


class DevicePool(_DeviceMethods):
    """One device's part of a `MemoryPool`, with the same methods, whichever device is current."""

    def __init__(self, pool: MemoryPool, id: int) -> None:
        self._pool = pool
        self.id = id
        self.name = f"gpu{id}"

    def __repr__(self) -> str:
        return f"<cupool.DevicePool {self.name}>"

    def _where(self) -> tuple[Allocator, int]:
        return self._pool, self.id

    def malloc(self, size: int) -> Any:
        """Allocate `size` bytes on this device, for its current stream."""
        return self._pool._malloc(size, self.id)


def _trim_cupys_pool(device: int) -> None:
    if not binding.loaded() or device != binding.current_device():
        return
    cupy = binding.module()
    theirs = replaced[0] if replaced else cupy.get_default_memory_pool()
    if isinstance(theirs, cupy.cuda.MemoryPool):
        binding.trim(theirs, device)


def _prefetch(block: Any, stream: Any, *, device_id: int | None = None) -> None:
    target = block.device_id if device_id is None else device_id
    binding.module().cuda.runtime.memPrefetchAsync(block.ptr, block.size, target, stream.ptr)


def _advise(block: Any, advise: int, dev: Any) -> None:
    binding.module().cuda.runtime.memAdvise(block.ptr, block.size, advise, dev.id)
