"""Pools of host memory, pinned or pageable, on the same heap as the device pools."""

import functools
import math
import operator
import os
import sys
import threading
from typing import TYPE_CHECKING, Any

from cupool._alloc.arguments import checked_size
from cupool._alloc.base import Allocator
from cupool._alloc.options import Size, host_options
from cupool._cupy import binding, watch
from cupool._native import lib

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

_IDLE_BYTES = 512 * 2**20


class _HostMemory(Allocator):
    def _where(self) -> tuple[Allocator, int]:
        return self, 0

    def _block(self, size: int) -> Any:
        if self._options.backend == "pinned" and binding.loaded():
            binding.route()
        return self._take(size, 0)

    def _block_attribute(self, block: Any, name: str) -> Any:
        if name == "__class__":
            return type(block)
        raise AttributeError(f"a block of host memory has no {name}")

    def _tell_hooks(self, method: str, device: int, size: int, address: int, name: int) -> None:
        """MemoryHooks hear only of device memory, as with CuPy's pools."""

    def _locate(self, array_or_pointer: Any) -> tuple[object, int, int]:
        owner = array_or_pointer
        if isinstance(owner, int):
            return None, owner, 0
        if hasattr(owner, "__array_interface__"):
            address = owner.__array_interface__["data"][0] if owner.size else 0
        elif hasattr(owner, "ptr"):
            address = owner.ptr
        else:
            raise TypeError(f"expected a NumPy array, a PinnedMemoryPointer or an address, not {type(owner)}")
        while getattr(owner, "base", None) is not None:
            owner = owner.base
        return getattr(owner, "mem", owner), address, 0

    def _default_stream_device(self, device: int) -> int:
        return binding.current_device() if binding.loaded() else -1

    def _out_of_memory(self, size: int, device: int, reason: str = "", *, restoring: bool = False) -> Exception:
        held, limit = self.total_bytes(), self.get_limit()
        message = f"Out of {self._options.backend} host memory allocating {size:,} bytes (held so far: {held:,} bytes"
        message += f", limit: {limit:,} bytes)." if limit else ")."
        return _host_error(message) if binding.loaded() else MemoryError(message)


def _host_error(message: str) -> Exception:
    error: Exception = _host_error_type()(message)
    return error


@functools.cache
def _host_error_type() -> Any:
    cuda = binding.module().cuda

    class OutOfHostMemoryError(cuda.memory.OutOfMemoryError, cuda.runtime.CUDARuntimeError):  # type: ignore[misc, name-defined]
        """CuPy copies without a staging buffer if it gets this CUDARuntimeError, as it would from its own pool."""

        status = 2  # cudaErrorMemoryAllocation

        def __init__(self, message: str) -> None:
            self.args = (message,)

        def __reduce__(self) -> Any:
            return _host_error, self.args

    return OutOfHostMemoryError


class PinnedMemoryPool(_HostMemory):
    """A drop-in for `cupy.cuda.PinnedMemoryPool` that splits and merges, counts bytes and takes a limit.

    Args:
        allocator: As for CuPy's pool. With a function of your own, you get CuPy's pool and a warning.
        limit: The most bytes pinned: `2**30`, "8GiB", or "25%" of the machine's memory.
        cache_limit: The most idle bytes kept, enforced on a miss or a trim. None for no cap.
    """

    _cupy_class = "cupy.cuda.pinned_memory", "PinnedMemoryPool"

    def __init__(
        self, allocator: Any = None, *, limit: Size | None = None, cache_limit: Size | None = _IDLE_BYTES
    ) -> None:
        if allocator is not None and (self._is_custom(allocator) or not callable(allocator)):
            raise TypeError(f"allocator must be None or CuPy's own, not {allocator!r}. Give a limit as limit=")
        super().__init__(host_options("pinned", limit, cache_limit))

    def _malloc(self, size: Any) -> Any:
        size = checked_size(size)
        cuda = binding.module().cuda
        if not size:
            return cuda.PinnedMemoryPointer(cuda.PinnedMemory(0), 0)
        block = self._block(size)
        # CuPy keeps the staging buffer of `asarray` until its copy is done, so that one need not wait again.
        caller = sys._getframe().f_back
        if caller and caller.f_globals.get("__name__") == "cupy._creation.from_data":
            block._trust_holder()
        return cuda.PinnedMemoryPointer(block, 0)

    def _trim(self, stream: int | None = None) -> None:
        """CuPy lets go of finished staging buffers only when it is next asked for pinned memory."""
        if binding.loaded() and self.used_bytes() and not watch.capturing(binding.module().cuda.get_current_stream()):
            binding.module().cuda.alloc_pinned_memory(0)
        super()._trim(stream)


class HostPool(_HostMemory):
    """Hands out NumPy arrays, whose memory comes back when their last view dies. See `host_pool`."""

    def __init__(self, pinned: bool) -> None:
        super().__init__(host_options("pinned" if pinned else "pageable", None, _IDLE_BYTES))
        self.pinned = pinned
        self.name = "pinned" if pinned else "pageable"

    def __repr__(self) -> str:
        return f"<cupool.HostPool {self.name}>"

    def _malloc(self, size: Any) -> "NDArray[Any]":
        return self.empty(checked_size(size), "uint8")

    def empty(self, shape: Any, dtype: "DTypeLike" = float, order: str = "C") -> "NDArray[Any]":
        """As `numpy.empty`."""
        import numpy

        kind = numpy.dtype(dtype)
        lengths = tuple(map(operator.index, shape if numpy.iterable(shape) else [shape]))
        if any(length < 0 for length in lengths):
            raise ValueError(f"a shape cannot have a negative length: {shape!r}")
        if kind.hasobject:
            raise TypeError("pooled memory cannot hold Python objects")
        size = checked_size(math.prod(lengths) * kind.itemsize)
        return numpy.ndarray(lengths, kind, self._block(size) if size else None, order=order)  # type: ignore[arg-type]

    def zeros(self, shape: Any, dtype: "DTypeLike" = float, order: str = "C") -> "NDArray[Any]":
        """As `numpy.zeros`."""
        array = self.empty(shape, dtype, order)
        array.reshape(-1, order="A").view("uint8").fill(0)
        return array


_process_pool: HostPool | None = None
_making = threading.RLock()


def host_pool() -> HostPool:
    """The process's pool of host memory: pinned if a GPU is usable at the first call, and pageable otherwise."""
    global _process_pool
    with _making:
        if _process_pool is None:
            _process_pool = HostPool(pinned=lib.cp_driver_start() == lib.CP_OK)
        return _process_pool


def _forget_after_fork() -> None:
    global _process_pool, _making
    _process_pool, _making = None, threading.RLock()


os.register_at_fork(after_in_child=_forget_after_fork)
