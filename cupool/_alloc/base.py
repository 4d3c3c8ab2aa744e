"""What device pools and host pools share: counters, limits, trimming and the way out of a failed allocation."""

import gc
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from cupool._alloc.options import Options, Size
from cupool._cupy import binding, classes, watch
from cupool._cupy.interrupts import WeakRegistry
from cupool._native import check, core, error_for, ffi, lib, text
from cupool._util.sizes import MAX_BYTES, parse_bytes

if TYPE_CHECKING:
    from cupool._alloc.callbacks import Callbacks

    class _CoreAllocator(core.Allocator, Callbacks): ...
else:
    _CoreAllocator = core.Allocator

_BACKENDS = ("auto", "vmm", "malloc", "managed", "pinned", "pageable")  # in the order of cp_backend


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
        watch.end_abandoned_captures()
        try:
            check(lib.cp_pool_trim(self._handle(), ffi.NULL if stream is None else ffi.new("uintptr_t *", stream)))
        finally:
            self._where()[0]._let_go_of_streams()
            core.close_orphans()

    @property
    def backend(self) -> str:
        """The backend in use. `auto` is settled by the first allocation."""
        return _BACKENDS[int(self._counters().backend)]

    def free_all_blocks(self) -> None:
        """Return the idle memory. This waits for the GPU, and does nothing while a stream is capturing."""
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
            stream_ref = binding.keep_stream(stream) if handle > 2 and hasattr(stream, "ptr") else None
            check(
                allocator._record(block, address, device, stream_ref or stream, handle, stream_device, bool(stream_ref))
            )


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
        cache_limit = 2**64 - 1 if options.cache_limit is None else options.cache_limit
        backend = _BACKENDS.index(options.backend)
        limits = options.limit, options.limit_fraction, cache_limit
        always_compact = options.compact == "always"
        registry = self._open(backend, *limits, options.slack, options.move_budget, options.overflow, always_compact)
        self._registry = ffi.cast("cp_registry *", registry)
        self._options = options
        self._limits: dict[int, int] = {}  # by device, as the user gave them. The core's may be lower.
        _allocators.add(self)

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

    def _locate(self, array_or_pointer: Any) -> tuple[object, int, int]:
        """The core's block if it is at hand, the address, and the id of its pool."""
        raise NotImplementedError

    def _default_stream_device(self, device: int) -> int:
        return device

    def _out_of_memory(self, size: int, device: int, *, restoring: bool = False) -> Exception:
        raise NotImplementedError

    def _last_resort(self, size: int, device: int, attempt: int, reason: str) -> bool:
        """As `_failed`, once making room has not helped. `reason` is the core's."""
        raise self._out_of_memory(size, device)

    def _warn(self, device: int) -> None:
        """Only a device pool has anything to warn of."""

    def _make_room(self, device: int) -> None:
        gc.collect()
        watch.end_abandoned_captures()

    def _set_limit(self, pool: Any, device: int, limit: int) -> None:
        lib.cp_pool_set_limit(pool, limit)

    def _end_abandoned_captures(self) -> None:
        watch.end_abandoned_captures()

    def _failed(self, status: int, message: bytes, size: int, device: int, attempt: int) -> bool:
        self._let_go_of_streams()
        pool = lib.cp_registry_find(self._registry, device)
        reason = message.decode(errors="replace")
        overflow_refused = status == lib.CP_UNSUPPORTED and attempt < 0
        if not pool or (status != lib.CP_NO_MEMORY and not overflow_refused):
            raise error_for(status, reason)
        counters, survey = ffi.new("cp_counters *"), ffi.new("cp_survey *")
        lib.cp_pool_counters(pool, counters)
        lib.cp_pool_survey(pool, survey)
        most = MAX_BYTES >> 8 if counters.backend == lib.CP_MANAGED else survey.device_total_bytes or MAX_BYTES
        limit = self._limits.get(device, counters.limit)
        if attempt or size > min(most, limit or most) + self._options.overflow:
            return self._last_resort(size, device, attempt, reason)
        self._make_room(device)
        return False


_allocators: WeakRegistry[Allocator] = WeakRegistry()


def allocators() -> list[Allocator]:
    """Every pool object that is alive."""
    return _allocators.alive()


def checked_size(size: Any) -> int:
    """Accept what CuPy's `size_t` arguments accept: any real number, whose fraction is dropped."""
    if not hasattr(size, "__index__") and not hasattr(size, "__int__"):
        raise TypeError(f"a size must be a number of bytes, not {size!r}")
    count = int(size)
    if not 0 <= count < 2**64:
        raise OverflowError(f"a size must be from 0 to 2**64 - 1 bytes, not {count}")
    return count


def pointer_of(array_or_pointer: Any) -> Any:
    """A CuPy array's MemoryPointer; anything else as it is. NumPy's `data` is a buffer, which some types refuse."""
    if hasattr(type(array_or_pointer), "__array_interface__"):
        return array_or_pointer
    return getattr(array_or_pointer, "data", array_or_pointer)


def stream_handle(stream: Any) -> int:
    if hasattr(stream, "ptr") and hasattr(stream, "wait_event"):  # an event's or a pointer's would crash the driver
        stream = stream.ptr
    elif hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    if isinstance(stream, bool) or not isinstance(stream, int) or not 0 <= stream < 2**64:
        raise TypeError(f"a stream must be a CuPy stream, have __cuda_stream__, or be a handle, not {stream!r}")
    return stream


def _poll_all() -> None:
    """A capture can take only idle memory, and once it has begun its stream can no longer be asked."""
    for allocator in allocators():
        for pool in allocator._handles().values():
            lib.cp_pool_poll(pool)


watch.before_capture.append(_poll_all)
