"""Whole buffers that are allocated and recycled by hand."""

import itertools
import threading
from bisect import bisect_left, insort
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from cupool.plan._buffers import whole_number
from cupool.plan._errors import StateError, UnknownBufferError
from cupool.plan._memory import Array, Block, Shape, Source, allocate_blobs, typed
from cupool.plan._plan import Blob
from cupool.plan._streams import Handover, StreamRef, on_device

_ALIGNMENT = 64
_SMALL_WASTE = 2**20


@dataclass(eq=False)
class _Node:
    """A buffer's memory, which outlasts the handles to it."""

    handover: Handover
    block: Block | None = None  # None once it has been given back
    holder: "PoolBuffer | None" = None
    in_graph: bool = False

    @property
    def size(self) -> int:
        return self.block.size if self.block else 0


class PoolBuffer:
    """A buffer from a `BufferPool`. At the end of a `with` block it is recycled."""

    def __init__(self, pool: "BufferPool", node: _Node) -> None:
        self._pool, self._node = pool, node

    @property
    def size(self) -> int:
        """In bytes. It may be more than was asked for, and is 0 once the memory has been given back."""
        return self._node.size

    def array(self, shape: Shape = None, dtype: DTypeLike = np.uint8) -> Array:
        """A view of the buffer, which is not cleared. With no shape, as many elements as fit."""
        block = self._node.block
        if block is None or not (self._node.holder is self or self._pool._regrow):
            raise StateError("the buffer was recycled, or its pool cleared")
        return typed(block.view(0, block.size), shape, dtype, "the buffer")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._node.holder is self:
            self._pool.recycle(self)


class BufferPool:
    """Keeps recycled buffers whole, for the next request that one of them suits.

    Args:
        stream: Order every buffer for this CuPy stream, as well as for the one that is current.
        regrow: When no free buffer is large enough, grow the largest instead of adding one. A recycled buffer then
            stays usable, and shares memory with those that took its place: a blob plan, made as you go.
        source: None for CuPy's current allocator, a `MemoryPool`, or `cupool.host_pool()` for NumPy arrays.
    """

    def __init__(self, *, stream: Any = None, regrow: bool = False, source: Any = None) -> None:
        if stream is not None and not hasattr(stream, "wait_event"):
            raise TypeError(f"stream must be a CuPy stream, not {stream!r}")
        self._stream, self._regrow = stream, regrow
        self._source = Source(source, None if stream is None or stream.device_id < 0 else stream.device_id)
        self._lock = threading.RLock()
        self._live: set[_Node] = set()
        self._free: list[tuple[int, int, _Node]] = []  # by size, then age
        self._ages = itertools.count()

    @property
    def used_bytes(self) -> int:
        with self._lock:
            return sum(node.size for node in self._live)

    @property
    def free_bytes(self) -> int:
        with self._lock:
            return sum(size for size, _, _ in self._free)

    @property
    def total_bytes(self) -> int:
        with self._lock:
            return self.used_bytes + self.free_bytes

    def allocate(self, size: int, *, separate: bool = False) -> PoolBuffer:
        """The smallest free buffer that fits and is not far too large, or else a new one. `separate` asks for new."""
        size = whole_number(size, "size")
        with self._lock:
            node = None if separate or self._capturing() else self._take_free(size)
            node = node or _Node(Handover(self._source.host))
            if node.block is None:
                node.block = self._new_block(node, size)
            self._begin(node)
            node.holder = PoolBuffer(self, node)
            self._live.add(node)
            return node.holder

    def recycle(self, buffer: PoolBuffer, *, release: bool = False) -> None:
        """Put a buffer on the free list, or with `release` give its memory back to the allocator."""
        with self._lock:
            node = self._held(buffer)
            # A graph keeps using the buffers that it captured, and only the allocator knows for how long.
            release = release or node.in_graph or self._capturing()
            self._end(node)
            self._live.remove(node)
            node.holder = None
            if release or not node.size:
                node.block = None
            else:
                insort(self._free, (node.size, next(self._ages), node))

    def grow(self, buffer: PoolBuffer, size: int, *, keep: bool = False) -> None:
        """Make a buffer at least `size` bytes. Arrays taken from it before do not follow it.

        The old memory goes back first and the contents are lost, unless `keep` is set, which needs room for both. If
        memory runs out, the buffer is left with its old size.
        """
        size = whole_number(size, "size")
        with self._lock:
            node = self._held(buffer)
            if size <= node.size:
                return
            if not keep:
                self._end(node)
                try:
                    self._replace(node, size)
                finally:
                    self._begin(node)
                return
            old = buffer.array()
            self._end(node)
            self._begin(node)
            node.block = self._new_block(node, size)
            self._begin(node)
            with on_device(self._source.device), self._on_stream():
                buffer.array(old.size)[...] = old
            if not self._source.host:  # both streams must wait for the copy, and so must the old block's free
                self._end(node)
                self._begin(node)

    def release_free_list(self) -> None:
        """Give every free buffer back to the allocator."""
        with self._lock:
            while self._free:
                self._free.pop()[2].block = None

    def clear(self) -> None:
        """Give back every buffer, in use or not. Memory that an array refers to goes when the array does."""
        with self._lock:
            self.release_free_list()
            for node in list(self._live):
                assert node.holder is not None
                self.recycle(node.holder, release=True)

    def _held(self, buffer: PoolBuffer) -> _Node:
        if not isinstance(buffer, PoolBuffer) or buffer._pool is not self:
            raise UnknownBufferError("the buffer is not from this pool")
        if buffer._node.holder is not buffer:
            raise StateError("the buffer was already recycled, or its pool cleared")
        return buffer._node

    def _streams(self) -> list[StreamRef]:
        """The pool's stream, if it has one, and then the current one."""
        current = self._source.current_stream()
        if current is None:
            return []
        tied = current if self._stream is None else StreamRef.of(self._stream, self._source.device or 0)
        return [current] if tied == current else [tied, current]

    def _capturing(self) -> bool:
        return any(ref.capturing() for ref in self._streams())

    def _on_stream(self) -> Any:
        return nullcontext() if self._stream is None or self._source.host else self._stream

    def _begin(self, node: _Node) -> None:
        refs = self._streams()
        if refs:
            node.handover.begin(*refs)

    def _end(self, node: _Node) -> None:
        refs = self._streams()
        if refs:
            node.handover.end(refs[-1])

    def _take_free(self, size: int) -> _Node | None:
        at = bisect_left(self._free, (size,))
        if at < len(self._free) and self._free[at][0] <= size + max(size, _SMALL_WASTE):
            return self._free.pop(at)[2]
        if not (self._regrow and at):
            return None
        _, age, node = self._free.pop(at - 1)
        try:
            self._replace(node, size)
        except BaseException:
            if node.block:
                insort(self._free, (node.size, age, node))
            raise
        return node

    def _replace(self, node: _Node, size: int) -> None:
        """The old block goes first, so that the peak is not the sum of the two."""
        old_size, node.block = node.size, None
        try:
            node.block = self._new_block(node, size)
        except MemoryError:
            node.block = self._new_block(node, old_size)
            raise

    def _new_block(self, node: _Node, size: int) -> Block:
        node.in_graph |= self._capturing()
        with on_device(self._source.device), self._on_stream():
            try:
                return allocate_blobs(self._source, [Blob(size, _ALIGNMENT)], node.handover)[0]
            except MemoryError:
                if not self._free:
                    raise
            self.release_free_list()
            return allocate_blobs(self._source, [Blob(size, _ALIGNMENT)], node.handover)[0]
