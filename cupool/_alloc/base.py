"""What device pools and host pools share."""

import gc
import sys
import threading
import time
import warnings
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from cupool._alloc.arguments import pointer_of, stream_handle
from cupool._alloc.options import Options, Size
from cupool._cupy import binding, classes, watch
from cupool._cupy.interrupts import WeakRegistry
from cupool._native import check, core, error_for, ffi, lib, text
from cupool._util.sizes import parse_bytes

if TYPE_CHECKING:
    from cupool._alloc.callbacks import Callbacks

    class _CoreAllocator(core.Allocator, Callbacks): ...
else:
    _CoreAllocator = core.Allocator

_BACKENDS = ("auto", "vmm", "malloc", "managed", "pinned", "pageable")  # in the order of cp_backend
_REPAIR_SECONDS = 0.01


@dataclass(frozen=True)
class Stats:
    """One pool's counters. Sizes are rounded up to 512 bytes."""

    live_bytes: int
    held_bytes: int
    peak_live_bytes: int
    peak_held_bytes: int
    available_bytes: int
    """The largest block that could be had now."""
    hits: int
    misses: int
    mappings: int
    """Calls that mapped or allocated memory."""
    waits: int
    """Times that the pool waited for the GPU."""
    driver_seconds: float = 0.0
    """The time spent in the driver's calls that make, map and release memory."""
    host_bytes: int = 0
    """The host memory that stands in for device memory, by overflow or offloading. It is not in `held_bytes`."""


class Pool:
    """The methods of one of the core's pools. A subclass says which."""

    def _where(self) -> tuple["Allocator", int]:
        raise NotImplementedError

    def _handle(self) -> Any:
        allocator, device = self._where()
        pool = ffi.new("cp_pool **")
        check(lib.cp_registry_pool(allocator._registry, device, pool))
        return pool[0]

    def _counters(self) -> Any:
        counters = ffi.new("cp_counters *")
        check(lib.cp_pool_counters(self._handle(), counters))
        return counters

    def _survey(self) -> Any:
        survey = ffi.new("cp_survey *")
        check(lib.cp_pool_survey(self._handle(), survey))
        return survey

    def _validate(self) -> None:
        """Check every invariant of the heap and the pool."""
        fault = lib.cp_pool_check(self._handle())
        if fault:
            raise AssertionError(text(fault))

    def _trim(self, stream: int | None = None) -> None:
        try:
            check(lib.cp_pool_trim(self._handle(), ffi.NULL if stream is None else ffi.new("uintptr_t *", stream)))
        finally:
            core.close_orphans()

    @property
    def backend(self) -> str:
        """The backend in use. `auto` is settled by the first allocation."""
        return _BACKENDS[int(self._counters().backend)]

    def free_all_blocks(self) -> None:
        """Return the idle memory. This waits for the GPU. During a capture, it happens when that ends."""
        self._trim()

    def n_free_blocks(self) -> int:
        """The number of free ranges."""
        return int(self._survey().free_ranges)

    def used_bytes(self) -> int:
        """The bytes in live blocks."""
        return int(self._counters().live_bytes)

    def free_bytes(self) -> int:
        """The bytes held but not in live blocks."""
        counters = self._counters()
        return int(counters.held_bytes + counters.host_bytes - counters.live_bytes)

    def total_bytes(self) -> int:
        """The bytes held."""
        return int(self._counters().held_bytes)

    def set_limit(self, size: Size | float | None = None, fraction: float | None = None) -> None:
        """Hold at most `size` bytes, or `fraction` of all the memory there is. 0, or neither, lifts the limit."""
        if size is not None and fraction is not None:
            raise ValueError("give the memory limit as size or as fraction, not both")
        if fraction is not None:
            if not 0 <= fraction <= 1:
                raise ValueError(f"memory limit fraction out of range: {fraction} is not from 0 to 1")
            size = fraction * self._survey().device_total_bytes
        if isinstance(size, str):
            size = parse_bytes(size)
        elif size is not None and size < 0:
            raise ValueError(f"memory limit size out of range: {size} is negative")
        allocator, device = self._where()
        allocator._set_limit(self._handle(), device, int(size or 0))
        if 0 < self._counters().limit < self.total_bytes():
            self._trim()

    def get_limit(self) -> int:
        """The limit in bytes, or 0 if there is none."""
        allocator, device = self._where()
        return allocator._limits.get(device, int(self._counters().limit))

    def stats(self) -> Stats:
        """The counters. This walks the heap; in a tight loop, use `used_bytes` and `total_bytes`."""
        available, now = self._survey().available_bytes, self._counters()
        sizes = now.live_bytes, now.held_bytes, now.peak_live_bytes, now.peak_held_bytes
        return Stats(
            *sizes, available, now.hits, now.misses, now.mappings, now.waits, now.driver_seconds, now.host_bytes
        )

    def reset_peak(self) -> None:
        """Start the peaks in `stats()` again from the present values."""
        lib.cp_pool_reset_peak(self._handle())

    def record_stream(self, array_or_pointer: Any, stream: Any) -> None:
        """Note that the block is also in use on `stream`, so that after its free it waits for that stream too."""
        memory = getattr(pointer_of(array_or_pointer), "mem", None)
        if hasattr(memory, "_record_stream"):  # a piece of a block, whose owner orders its reuse
            memory._record_stream(self, stream)  # type: ignore[union-attr]
            return
        allocator = self._where()[0]
        block, address, device = allocator._locate(array_or_pointer)
        allocator = getattr(block, "_pool", allocator)  # an earlier install's block, or one from ipc_memory
        handle = stream_handle(stream)
        if address:  # an empty array has no block
            stream_device = getattr(stream, "device_id", -1)
            if not isinstance(stream_device, int) or stream_device < 0:
                stream_device = allocator._default_stream_device(device)
            check(allocator._record(block, address, device, stream, handle, stream_device, watch.stream_lasts(stream)))


class Allocator(_CoreAllocator, Pool):
    """Owns the core's pools: one for each device, or one for host memory. C calls the methods of `Callbacks`."""

    _cupy_class: ClassVar[tuple[str, str] | None] = None  # the module and name of the class that this is a drop-in for

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        """cupool gets its memory from the driver. So a pool over the user's own allocator has to be one of CuPy's."""
        given = [*arguments, *options.values()]
        allocator = arguments[0] if arguments else options.get("allocator")
        if cls._cupy_class is None or not cls._is_custom(allocator) or not cls.__module__.startswith("cupool."):
            return super().__new__(cls)
        if len(given) > 1:
            raise ValueError(f"a pool over a custom allocator takes no other option, and {allocator!r} is one")
        name = cls._cupy_class[1]
        message = f"cupool cannot pool the memory of {allocator!r}, so this pool is a cupy.cuda.{name}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return getattr(binding.module().cuda, name)(allocator)

    def __init__(self, options: Options) -> None:
        native = native_options(options)
        self._registry = ffi.cast("cp_registry *", self._open(int(ffi.cast("uintptr_t", native))))
        self._options = options
        self._limits: dict[int, int] = {}  # by device, as the user gave them. The core's may be lower.
        _allocators.add(self)
        if "cupy.cuda.stream" in sys.modules:
            watch.start(binding.module())

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return classes.passing_for(type(self), *self._cupy_class) if self._cupy_class else type(self)

    @classmethod
    def _is_custom(cls, allocator: object) -> bool:
        """Whether it is an allocator function, other than those of CuPy's that a backend is equal to."""
        ours = cls._cupy_class is not None and getattr(allocator, "__module__", None) == cls._cupy_class[0]
        return callable(allocator) and not (
            ours and getattr(allocator, "__name__", "") in ("_malloc", "malloc_managed")
        )

    def __reduce__(self) -> Any:
        raise TypeError(f"a {type(self).__name__} holds this process's memory, and cannot be copied or pickled")

    def _handles(self) -> dict[int, Any]:
        """The pools that exist, by device."""
        found = ((device, lib.cp_registry_find(self._registry, device)) for device in range(64))
        return {device: pool for device, pool in found if pool}

    def _backends(self) -> set[str]:
        """Those of the pools that exist."""
        counters = ffi.new("cp_counters *")
        pools = self._handles().values()
        return {_BACKENDS[counters.backend] for pool in pools if lib.cp_pool_counters(pool, counters) == lib.CP_OK}

    def _locate(self, array_or_pointer: Any) -> tuple[object, int, int]:
        """The core's block if it is at hand, the address, and the id of its pool."""
        raise NotImplementedError

    def _default_stream_device(self, device: int) -> int:
        return device

    def _out_of_memory(self, size: int, device: int, reason: str = "", *, restoring: bool = False) -> Exception:
        raise NotImplementedError

    def _warn(self, device: int) -> None:
        """Only a device pool has anything to warn of."""

    def _make_room(self, device: int) -> None:
        gc.collect()

    def _recover(self, device: int, size: int, round: int) -> bool:
        limit = self._limits.get(device) or self._options.limit
        if round or 0 < limit < size - self._options.overflow:
            return False
        self._make_room(device)
        return True

    def _set_limit(self, pool: Any, device: int, limit: int) -> None:
        lib.cp_pool_set_limit(pool, limit)

    def _failed(self, status: int, message: bytes, size: int, device: int) -> None:
        reason = message.decode(errors="replace")
        shortages = lib.CP_NO_MEMORY, lib.CP_TOO_LARGE, lib.CP_UNSUPPORTED
        if status in shortages and lib.cp_registry_find(self._registry, device):
            raise self._out_of_memory(size, device, reason)
        raise self._error(status, reason, device)

    def _error(self, status: int, message: str, device: int) -> Exception:
        if status == lib.CP_UNMAPPED:
            threading.Thread(
                target=_keep_repairing, name="cupool repair", args=(weakref.ref(self), device), daemon=True
            ).start()
        return error_for(status, message)


def _keep_repairing(reference: "weakref.ref[Allocator]", device: int) -> None:
    """Any call on the pool tries to map its memory back, but the program may make none before it uses its arrays."""
    counters = ffi.new("cp_counters *")
    core.may_call_cuda()
    while allocator := reference():
        if lib.cp_pool_counters(allocator._handles()[device], counters) or not counters.needs_repair:
            return
        del allocator
        time.sleep(_REPAIR_SECONDS)


def native_options(options: Options) -> Any:
    fields = {name: getattr(options, name) for name in ("limit", "limit_fraction", "slack", "move_budget", "overflow")}
    fields["backend"] = _BACKENDS.index(options.backend)
    fields["cache_limit"] = 2**64 - 1 if options.cache_limit is None else options.cache_limit
    fields["always_compact"] = options.compact == "always"
    return ffi.new("cp_options *", fields)


_allocators: WeakRegistry[Allocator] = WeakRegistry()


def allocators() -> list[Allocator]:
    """Every pool object that is alive."""
    return _allocators.alive()
