"""Noting the allocations of one call. The memory itself comes from the pool. Importing this imports CuPy."""

from collections.abc import Callable
from dataclasses import dataclass
from sys import is_finalizing
from threading import get_ident
from typing import Any

from cupy import cuda

from cupool.plan._buffers import MAX_BUFFERS
from cupool.plan._device_bytes import Piece
from cupool.plan._streams import PER_THREAD, Use


class Interposer:
    """Stands in for CuPy's allocator in one thread, for one call."""

    def __init__(self) -> None:
        self.pool_malloc = cuda.get_allocator()
        self.thread: int | None = get_ident()  # None once the call is over

    def malloc(self, size: int) -> Any:
        raise NotImplementedError

    def finish(self) -> None:
        self.thread = None

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            with cuda.using_allocator(self.malloc):
                return function(*args, **kwargs)
        finally:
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
class Note:
    use: Use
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
        self.notes: list[Note] = []
        self.step = 0

    def malloc(self, size: int) -> Any:
        pointer = self.pool_malloc(size)
        if not size or self.thread != get_ident() or len(self.notes) == MAX_BUFFERS:
            return pointer
        use = Use.current()
        if captures(use.stream):
            return pointer
        noted = _Noted(pointer.ptr, size, pointer, pointer.device_id)
        noted.recording, noted.note = self, Note(use, size, self.step)
        self.notes.append(noted.note)
        self.step += 1
        return cuda.MemoryPointer(noted, 0)


class _Noted(Piece):
    __slots__ = ("note", "recording")
    note: Note
    recording: Recording

    def _whole(self) -> Any:
        return self._owner

    def _record_stream(self, pool: Any, stream: Any) -> None:
        pool.record_stream(self._owner, stream)
        self.note.confined &= Use.named(stream, self.device_id) == {self.note.use}

    def __del__(self, finalizing: Callable[[], bool] = is_finalizing) -> None:
        if finalizing() or (recording := self.recording).thread is None:
            return
        note = self.note
        note.upper = recording.step
        recording.step += 1
        same = recording.thread == get_ident() and Use.at_free(note.use.device) == {note.use}
        note.confined &= same and not captures(note.use.stream)
