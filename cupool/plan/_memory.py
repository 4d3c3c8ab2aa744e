"""Blocks of device or host memory, and arrays over parts of them.

Every array holds its block, so a pool that drops a block never leaves an array pointing at unmapped memory.
"""

import functools
import math
import operator
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cupool._cupy import binding
from cupool._cupy.interrupts import finalizer
from cupool._native import core
from cupool.plan._buffers import POOL_ALIGNMENT, Name
from cupool.plan._errors import BadBufferError, OutgrownError
from cupool.plan._plan import Blob
from cupool.plan._postponed import catch_up, postpone
from cupool.plan._streams import Handover, StreamRef, cuda, on_device

Array = Any  # CuPy's or NumPy's
Shape = int | Iterable[int] | None


class Source:
    """Where a pool's memory comes from: CuPy's current allocator, a device pool, or the host pool."""

    def __init__(self, pool: Any, device: int | None = None) -> None:
        self.pool = pool
        self.host = hasattr(pool, "empty")
        if not (pool is None or self.host or hasattr(pool, "malloc")):
            raise TypeError(f"source must be None, a MemoryPool or cupool.host_pool(), not {pool!r}")
        self.device = None if self.host else StreamRef.current(device).device

    def current_stream(self) -> StreamRef | None:
        """The current stream. None for memory that no stream can be using, such as pageable memory."""
        if self.host and not (getattr(self.pool, "pinned", False) and "cupy" in sys.modules):
            return None
        return StreamRef.current()

    def begin(self, handover: Handover) -> None:
        ref = self.current_stream()
        if ref:
            handover.begin(ref)

    def end(self, handover: Handover) -> None:
        ref = self.current_stream()
        if ref:
            handover.end(ref)

    def allocate(self, size: int) -> tuple[Any, int]:
        """Something that owns `size` bytes, and their address."""
        if self.host:
            array = self.pool.empty(size, np.uint8)
            return array, array.ctypes.data
        with on_device(self.device):
            pointer = cuda().alloc(size) if self.pool is None else self.pool.malloc(size)
        return pointer, pointer.ptr


class Block:
    """One aligned allocation. Its free first waits for the streams in `handovers`, which the allocator never saw."""

    _allocated_on: StreamRef | None = None
    finalized = False

    def __init__(self, source: Source, size: int, alignment: int, handovers: Sequence[Handover]) -> None:
        self.size, self.device, self.handovers = size, source.device, handovers
        self._process = os.getpid()
        padding = 0 if POOL_ALIGNMENT % alignment == 0 or not size else alignment - 1
        self.owner, address = source.allocate(size + padding)
        if address % alignment and size and not padding:
            self.owner = None
            self.owner, address = source.allocate(size + alignment - 1)
        self.address = address + -address % alignment
        self._allocated_on = source.current_stream() if source.host else StreamRef.current(source.device)

    @finalizer
    def __del__(self, finalizing: Any = sys.is_finalizing) -> None:
        if not finalizing():
            self.finalized = True
            self.drain()

    def drain(self) -> None:
        """Wait for the other streams. Where that cannot be done, keep the memory until it can."""
        if not self._allocated_on or os.getpid() != self._process:
            return
        # The host writes to its memory at once, so there even the stream of the allocation must be waited for.
        ordered = self._allocated_on if self.device is not None else None
        others = {ref for handover in self.handovers for ref in handover.users() if ref != ordered}
        if not others:
            return
        if core.may_call_cuda() and not any(ref.is_being_collected() for ref in others):
            self._wait_for_all_but(ordered)
        else:
            postpone(functools.partial(self._wait_for_all_but, ordered))

    def _wait_for_all_but(self, ordered: StreamRef | None) -> None:
        if os.getpid() == self._process:
            for handover in self.handovers:
                handover.drain(ordered)

    def view(self, offset: int, size: int, holder: object = None) -> Array:
        """Bytes of the block as an array, which keeps both the block and `holder` alive."""
        if self.device is None:
            return np.asarray(_HostBytes(self.address + offset, size, (self, holder)))
        piece = _block_piece_type()(self.address + offset, size, holder, self.device)
        piece.block = self
        return binding.module().ndarray((size,), np.uint8, cuda().MemoryPointer(piece, 0))


class Piece:
    """Device memory that is part of another allocation. A subclass also derives from CuPy's `UnownedMemory`.

    `MemoryPool.record_stream` calls its `_record_stream`, since it is the piece that is reused, not the allocation.
    """

    __slots__ = ()

    def _whole(self) -> Any:
        """The allocation's `MemoryPointer`."""
        raise NotImplementedError

    @property
    def identity(self) -> str:
        """CuPy reads this to tell whether the host can reach the memory."""
        return str(getattr(self._whole().mem, "identity", "UnownedMemory"))


@functools.cache
def _block_piece_type() -> Any:
    """Made on first use, because plans on the host do without CuPy."""

    class BlockPiece(Piece, cuda().UnownedMemory):  # type: ignore[misc]
        __slots__ = ("block",)
        block: Block

        def _whole(self) -> Any:
            return self.block.owner

        def _record_stream(self, pool: object, stream: Any) -> None:
            for ref in StreamRef.named(stream, self.device_id):
                for handover in self.block.handovers:
                    handover.add_stream(ref)

    return BlockPiece


def allocate_blobs(source: Source, blobs: Iterable[Blob], *handovers: Handover) -> list[Block]:
    """All of them or none."""
    if source.current_stream():
        catch_up()
    blocks: list[Block] = []
    try:
        for blob in blobs:
            blocks.append(Block(source, blob.size, blob.alignment, handovers))
    except BaseException:
        blocks.clear()  # or the traceback would hold them
        raise
    if not blocks or source.host:
        return blocks
    # Earlier work on these bytes may still be running on the stream that they were allocated on.
    allocated_on = StreamRef.current(source.device)
    if not allocated_on.capturing():
        for handover in handovers:
            handover.fence(allocated_on)
    return blocks


class _HostBytes:
    def __init__(self, address: int, size: int, owner: object) -> None:
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address or 1, False)}
        self._owner = owner


def typed(raw: Array, shape: Shape, dtype: DTypeLike, what: str) -> Array:
    """The first bytes of `raw` as a C-contiguous array. With no shape, as many elements as fit."""
    dtype = np.dtype(dtype)
    if dtype.hasobject or not dtype.itemsize:
        raise BadBufferError(f"{what} cannot hold the dtype {dtype}")
    if shape is None:
        shape = raw.size // dtype.itemsize
    lengths = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    if min(lengths, default=0) < 0:
        raise BadBufferError(f"the shape {lengths} has a negative length")
    size = math.prod(lengths) * dtype.itemsize
    if size > raw.size:
        raise OutgrownError(f"{dtype}{list(lengths)} needs {size:,} bytes, and {what} has {raw.size:,}")
    host = isinstance(raw, np.ndarray)
    # A GPU reads complex numbers whole, and faults on an address that is not a multiple of their size.
    needed = dtype.alignment if host or dtype.kind != "c" else dtype.itemsize
    if size and address_of(raw) % needed:
        raise BadBufferError(f"{what} is not aligned for {dtype}: give it an alignment of {needed} or more")
    return np.ndarray(lengths, dtype, raw) if host else type(raw)(lengths, dtype, raw.data)


def address_of(array: Array) -> int:
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr)


class NamedMemory(Mapping[Name, Array]):
    """Buffers by name. Indexing gives a buffer's bytes, and `array` gives them a shape and a type."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def _names(self) -> Mapping[Name, object]:
        raise NotImplementedError

    def array(self, name: Name, shape: Shape = None, dtype: DTypeLike = np.uint8) -> Array:
        """A view of the buffer, which is not cleared. With no shape, as many elements as fit."""
        return typed(self[name], shape, dtype, f"buffer {name!r}")

    def __contains__(self, name: object) -> bool:
        return name in self._names()

    def __iter__(self) -> Iterator[Name]:
        return iter(self._names())

    def __len__(self) -> int:
        return len(self._names())
