"""The pool of device memory that CuPy allocates from."""

import operator
import warnings
from typing import TYPE_CHECKING, Any

from cupool._alloc import mpi, notices, relocation, shortage
from cupool._alloc.arguments import pointer_of, stream_handle
from cupool._alloc.base import Pool, native_options
from cupool._alloc.hook import CupyAllocator
from cupool._alloc.options import DEFAULT_MOVE_BUDGET, DEFAULT_SLACK, Options, Size, device_options
from cupool._alloc.predecessors import Predecessors
from cupool._cupy import binding, fft_plans
from cupool._cupy.interrupts import WeakRegistry
from cupool._native import active_devices, lib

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


class MemoryPool(CupyAllocator, _DeviceMethods):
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
        self._warned: set[str] = set()
        fft_plans.start()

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

    def _locate(self, array_or_pointer: Any) -> tuple[object, int, int]:
        if isinstance(array_or_pointer, int):
            return None, array_or_pointer, binding.current_device()
        cuda = binding.module().cuda
        pointer = pointer_of(array_or_pointer)
        memory = pointer.mem if isinstance(pointer, cuda.MemoryPointer) else pointer
        if not isinstance(memory, cuda.BaseMemory):
            raise TypeError(f"expected a CuPy array, a MemoryPointer or an address, not {type(array_or_pointer)}")
        return getattr(memory, "_block", memory), memory.ptr, memory.device_id

    def _configure(self, options: Options) -> None:
        """Take on new options. Their limit replaces those that were set on single devices."""
        self._options = options
        self._limits.clear()
        lib.cp_registry_configure(self._registry, native_options(options))

    def _succeed(self, predecessors: Predecessors) -> None:
        """From now on, the limit also counts what these pools hold."""
        self._predecessors = predecessors
        limited = self._options.limit or self._options.limit_fraction
        for device in active_devices():
            if device in self._handles() or (limited and predecessors.held_bytes(device)):
                self._set_limit(self.device(device)._handle(), device, self.device(device).get_limit())

    def _set_limit(self, pool: Any, device: int, limit: int) -> None:
        self._limits[device] = limit
        lib.cp_pool_set_limit(pool, self._predecessors.share_of(limit, device))

    def _trim_predecessors(self, device: int) -> None:
        self._predecessors.trim(device)
        if self._limits.get(device):
            self._set_limit(self._handles()[device], device, self._limits[device])

    def _make_room(self, device: int) -> None:
        shortage.release_reserves(device)
        super()._make_room(device)
        shortage.trim_other_pools(self, device)
        self._trim_predecessors(device)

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
        notices.warn(self.device(device)._counters(), device, self._warned)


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
