"""The pool of device memory that CuPy allocates from."""

import functools
import operator
import sys
import warnings
from typing import TYPE_CHECKING, Any

from cupool._alloc import mpi, relocation, shortage
from cupool._alloc.base import Allocator, Pool, allocators, checked_size, pointer_of, stream_handle
from cupool._alloc.options import DEFAULT_MOVE_BUDGET, DEFAULT_SLACK, Size, device_options
from cupool._alloc.predecessors import Predecessors
from cupool._cupy import binding, classes, fft_plans, watch
from cupool._cupy.interrupts import WeakRegistry
from cupool._native import active_devices, ffi, lib
from cupool._util.frames import calling_line

if TYPE_CHECKING:
    from cupool._diagnosis.snapshot import Snapshot


class _DeviceMethods(Pool):
    """The methods that host pools lack."""

    def _where(self) -> tuple["MemoryPool", int]:
        raise NotImplementedError

    def free_all_blocks(self, stream: Any = None) -> None:
        """Return the idle memory to the device; with `stream`, what other streams have cached stays.

        This waits for the GPU. During a capture, it happens when that ends.
        """
        self._trim(None if stream is None else stream_handle(stream))
        if stream is None:
            allocator, device = self._where()
            allocator._trim_predecessors(device)  # the user has no other way to reach them

    def free_all_free(self) -> None:
        """CuPy's old name for `free_all_blocks`."""
        warnings.warn("free_all_free is deprecated: call free_all_blocks", DeprecationWarning, stacklevel=2)
        self.free_all_blocks()

    def snapshot(self, *, holders: bool = True) -> "Snapshot":
        """The live blocks, what keeps them alive, and the counters. It shows itself in a notebook.

        `holders=False` leaves out the search for holders, which can take a second or two in a large program.
        """
        from cupool._alloc.explain import take_snapshot as take

        allocator, device = self._where()
        return take(allocator.device(device), holders=holders)

    def compact(self) -> int:
        """Return all device memory but the pages under live arrays, and give the bytes gained.

        Addresses, data and captured graphs stay valid. No other thread may use the GPU meanwhile.
        """
        return relocation.compact(self)

    def offload(self, *arrays: Any) -> None:
        """Move those arrays, or everything, to host memory, and release their device memory.

        They stay usable, more slowly. No other thread may use the GPU meanwhile.
        """
        relocation.offload(self, arrays)

    def restore(self, *arrays: Any) -> None:
        """Bring those arrays, or everything, back from host memory. No other thread may use the GPU meanwhile.

        If the device is too full, it brings back what fits and raises `OutOfMemoryError`. The rest stays usable.
        """
        relocation.restore(self, arrays)


class MemoryPool(Allocator, _DeviceMethods):
    """A drop-in for `cupy.cuda.MemoryPool`. Its methods act on the current device, whose pool is made on first use.

    Args:
        backend: "vmm", "malloc", "managed" or "auto". `cupy.cuda.malloc_managed` means "managed".
        limit: The most bytes held per device: `2**30`, "8GiB" or "80%".
        cache_limit: The most idle bytes kept per device. A free that passes it trims the pool.
        slack: How far bytes held may exceed the peak of live bytes before free chunks are mapped again.
        move_budget: The share of the program's least GPU time that this may take while the device has room.
        compact: "always" compacts before a request fails. You vouch that nothing else is using the GPU then.
        overflow: The most host memory that stands in for device memory when that runs out, such as "32GiB".
        allocator: CuPy's name for the first argument. With a function of your own, you get CuPy's pool and a warning.
    """

    _cupy_class = "cupy.cuda.memory", "MemoryPool"

    def __init__(
        self,
        backend: Any = "auto",
        limit: Size | None = None,
        cache_limit: Size | None = None,
        slack: float = DEFAULT_SLACK,
        *,
        move_budget: float = DEFAULT_MOVE_BUDGET,
        compact: str | None = None,
        overflow: Size | None = None,
        allocator: Any = None,
    ) -> None:
        if allocator is not None and backend != "auto":
            raise ValueError("give backend or allocator, not both")
        options = device_options(
            allocator or backend, limit, cache_limit, slack, move_budget=move_budget, compact=compact, overflow=overflow
        )
        super().__init__(mpi.choose_backend(options))
        self._devices: WeakRegistry[DevicePool] = WeakRegistry()
        self._predecessors = Predecessors()
        self._used = False
        self._warned: set[str] = set()
        fft_plans.start()
        if "cupy.cuda.stream" in sys.modules:
            watch.start(binding.module())

    def __repr__(self) -> str:
        return f"<cupool.MemoryPool backend={self._options.backend!r}, in use on devices {list(self._handles())}>"

    def device(self, id: int) -> "DevicePool":
        """That device's pool, made on first use."""
        id = operator.index(getattr(id, "id", id))
        if not -(2**31) <= id < 2**31:
            raise ValueError(f"there is no device {id}")
        pool = next((pool for pool in self._devices.alive() if pool.id == id), None)
        if pool is None:
            pool = DevicePool(self, id)
            self._devices.add(pool)
        pool._handle()
        return pool

    def _where(self) -> tuple["MemoryPool", int]:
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
            from cupool._alloc.debug import GUARD_BYTES

            size -= GUARD_BYTES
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
        shortage.release_reserves(device)
        super()._make_room(device)
        for other in allocators():
            if other is not self and isinstance(other, MemoryPool) and device in other._handles():
                lib.cp_pool_trim(other._handles()[device], ffi.NULL)
        if binding.loaded() and device == binding.current_device():
            default = binding.module().get_default_memory_pool()
            if binding.is_cupys_pool(default):
                binding.trim(default, device)
        self._trim_predecessors(device)

    def _succeed(self, predecessors: Predecessors) -> None:
        """From now on, the limit also counts what these pools hold."""
        self._predecessors = predecessors
        limited = self._options.limit or self._options.limit_fraction
        for device in active_devices():
            if device in self._handles() or (limited and predecessors.held_bytes(device)):
                self._renew_limit(device)

    def _trim_predecessors(self, device: int) -> None:
        for earlier in self._predecessors.ours.alive():
            if device in earlier._handles():
                lib.cp_pool_trim(earlier._handles()[device], ffi.NULL)
        for theirs in self._predecessors.cupys:
            binding.trim(theirs, device)
        if self._limits.get(device):
            self._renew_limit(device)

    def _renew_limit(self, device: int) -> None:
        pool = self.device(device)
        self._set_limit(pool._handle(), device, pool.get_limit())

    def _set_limit(self, pool: Any, device: int, limit: int) -> None:
        """The core gets the part of the limit that the predecessors leave. That grows as their arrays die."""
        self._limits[device] = limit
        share = max(1, limit - self._predecessors.held_bytes(device)) if limit else 0
        lib.cp_pool_set_limit(pool, share)

    def _recover(self, device: int, size: int, round: int) -> bool:
        if round == 0:
            return super()._recover(device, size, round)
        return shortage.release_fft_plans(device, size - self.device(device)._survey().available_bytes)

    def _out_of_memory(self, size: int, device: int, reason: str = "", *, restoring: bool = False) -> Exception:
        from cupool._alloc.explain import out_of_memory

        notes = [] if restoring else [relocation.why_compaction_did_not_help(self.device(device), size)]
        if self._options.overflow and not restoring:
            notes.insert(0, f"The request could not overflow to the host: {reason}.")
        return out_of_memory(self.device(device), size, " ".join(notes).strip(), restoring=restoring)

    def _warn(self, device: int) -> None:
        counters = self.device(device)._counters()
        refused = [peer for peer in range(64) if counters.refused_peers >> peer & 1]
        news = {
            "overflow": counters.overflowed_bytes
            and f"gpu{device} is full, so from this line on some arrays overflow to host memory, where kernels read "
            "them more slowly. pool.stats().host_bytes says how much",
            "peers": refused
            and f"the driver would not let devices {refused} use the memory of gpu{device}: a GPU has at most eight "
            "peers. If they must, hide other GPUs with CUDA_VISIBLE_DEVICES, or use backend='malloc'",
        }
        for topic, message in news.items():
            if message and topic not in self._warned:
                self._warned.add(topic)
                warnings.warn_explicit(message, RuntimeWarning, *calling_line())


class DevicePool(_DeviceMethods):
    """One device's part of a `MemoryPool`, with the same methods, whichever device is current."""

    def __init__(self, pool: MemoryPool, id: int) -> None:
        self._pool = pool
        self.id = id
        self.name = f"gpu{id}"

    def __repr__(self) -> str:
        return f"<cupool.DevicePool {self.name}>"

    def _where(self) -> tuple[MemoryPool, int]:
        return self._pool, self.id

    def malloc(self, size: int) -> Any:
        """Allocate `size` bytes on this device, for its current stream."""
        return self._pool._malloc(size, self.id)


def _prefetch(block: Any, stream: Any, *, device_id: int | None = None) -> None:
    target = block.device_id if device_id is None else device_id
    binding.module().cuda.runtime.memPrefetchAsync(block.ptr, block.size, target, stream.ptr)


def _advise(block: Any, advise: int, dev: Any) -> None:
    binding.module().cuda.runtime.memAdvise(block.ptr, block.size, advise, dev.id)
