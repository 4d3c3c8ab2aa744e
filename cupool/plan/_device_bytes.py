"""CuPy memory that is a piece of another allocation. Importing this imports CuPy."""

from typing import TYPE_CHECKING, Any

import cupy

from cupool.plan._streams import StreamRef

if TYPE_CHECKING:
    from cupool.plan._memory import Block


class Piece(cupy.cuda.UnownedMemory):  # type: ignore[misc]
    """`MemoryPool.record_stream` calls `_record_stream`, since it is the piece that is reused, not the allocation."""

    __slots__ = ()

    def _whole(self) -> Any:
        raise NotImplementedError

    @property
    def identity(self) -> str:
        """CuPy reads this to tell whether the host can reach the memory."""
        return str(getattr(self._whole().mem, "identity", "UnownedMemory"))


class _Named(Piece):
    __slots__ = ("block",)
    block: "Block"

    def _whole(self) -> Any:
        return self.block.owner

    def _record_stream(self, pool: object, stream: Any) -> None:
        for ref in StreamRef.named(stream, self.device_id):
            for handover in self.block.handovers:
                handover.add_stream(ref)


def device_bytes(block: "Block", offset: int, size: int, holder: object) -> Any:
    piece = _Named(block.address + offset, size, holder, block.device)
    piece.block = block
    return cupy.ndarray((size,), cupy.uint8, cupy.cuda.MemoryPointer(piece, 0))
