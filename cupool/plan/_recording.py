"""Recording the allocations of one call. The memory itself comes from the pool. Importing this imports CuPy."""

from collections.abc import Callable
from dataclasses import dataclass
from sys import is_finalizing
from threading import get_ident
from typing import Any

from cupy import cuda

from cupool._cupy.interrupts import finalizer
from cupool.plan._buffers import MAX_BUFFERS
from cupool.plan._memory import Piece
from cupool.plan._streams import PER_THREAD, StreamRef


class Interposer:
    """Stands in for CuPy's allocator in one thread, for one call."""

    def __init__(self) -> None:
        self.pool_malloc = cuda.get_allocator()
        self._outer_allocator = cuda.memory._get_thread_local_allocator()
        self.thread: int | None = get_ident()  # None once the call is over

    def malloc(self, size: int) -> Any:
        raise NotImplementedError

    def finish(self) -> None:
        """It may be called twice."""
        self.thread = None

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # As `using_allocator` does. But a Ctrl-C at the start or the end of that would leave this allocator in place.
        try:
            cuda.memory._set_thread_local_allocator(self.malloc)
            return function(*args, **kwargs)
        finally:
            self._leave()

    @finalizer
    def _leave(self) -> None:
        cuda.memory._set_thread_local_allocator(self._outer_allocator)
        self.finish()


def interposed() -> bool:
    return isinstance(getattr(cuda.get_allocator(), "__self__", None), Interposer)


def captures(stream: Any) -> bool:
    """Whether an allocation made or freed on this stream now would belong to a graph."""
    try:
        return bool(stream.ptr >= PER_THREAD and stream.is_capturing())
    except RuntimeError:
        return True


@dataclass(slots=True)
class Allocation:
    ref: StreamRef
    size: int
    lower: int
    upper: int | None = None  # None if it outlived the call
    confined: bool = True  # to its own stream and thread, outside any capture

    @property
    def temporary(self) -> bool:
        return self.upper is not None and self.confined


class Recording(Interposer):
    def __init__(self) -> None:
        super().__init__()
        self.allocations: list[Allocation] = []
        self.step = 0

    def malloc(self, size: int) -> Any:
        pointer = self.pool_malloc(size)
        if not size or self.thread != get_ident() or len(self.allocations) == MAX_BUFFERS:
            return pointer
        if captures(cuda.get_current_stream()):
            return pointer
        recorded = _Recorded(pointer.ptr, size, pointer, pointer.device_id)
        recorded.pointer = pointer
        recorded.allocation = Allocation(StreamRef.current(), size, self.step)
        recorded.recording = self
        self.step += 1
        self.allocations.append(recorded.allocation)
        return cuda.MemoryPointer(recorded, 0)


class _Recorded(Piece, cuda.UnownedMemory):  # type: ignore[misc]
    __slots__ = ("allocation", "pointer", "recording")
    pointer: Any
    allocation: Allocation
    recording: Recording

    def _whole(self) -> Any:
        return self.pointer

    def _record_stream(self, pool: Any, stream: Any) -> None:
        pool.record_stream(self.pointer, stream)
        self.allocation.confined &= StreamRef.named(stream, self.device_id) == {self.allocation.ref}

    @finalizer
    def __del__(self, finalizing: Callable[[], bool] = is_finalizing) -> None:
        recording = getattr(self, "recording", None)  # a Ctrl-C may have come before it was set
        if finalizing() or recording is None or recording.thread is None:
            return
        allocation = self.allocation
        allocation.upper = recording.step
        recording.step += 1
        # Any other thread may be a host callback's, so only the call's own goes on to ask CUDA.
        same = recording.thread == get_ident() and StreamRef.at_free(allocation.ref.device) == {allocation.ref}
        allocation.confined &= same and not captures(cuda.get_current_stream())
