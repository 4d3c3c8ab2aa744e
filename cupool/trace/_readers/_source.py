"""A file's bytes, unpacked, in pieces of bounded size."""

import os
import stat
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from cupool._util.errors import InputError
from cupool._util.sizes import format_bytes
from cupool._util.text import printable

MAX_UNPACKED_BYTES = 64 << 30
# Real traces unpack to 5 to 100 times their size. Far more than that gives away a gzip bomb long before the limit.
MAX_PACKING_RATIO = 250
RATIO_APPLIES_FROM = 512 << 20
PIECE_BYTES = 2 << 20

_GZIP = b"\x1f\x8b"
_KINDS_READ = (
    "cupool traces, RMM logs (CSV with the columns Action, Pointer and Size), PyTorch memory snapshots "
    "(pickles) and, to plan, lifetimes (CSV with the columns id, lower, upper and size); any of them may be gzipped"
)
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, such as an Excel workbook or a PyTorch checkpoint; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV",
    b"\xfd7zXZ": "packed with xz; unpack it, or use gzip",
    b"\x28\xb5\x2f\xfd": "packed with zstd; unpack it, or use gzip",
    b"BZh91AY": "packed with bzip2; unpack it, or use gzip",
}

Progress = Callable[[int, int], None]
"""Called with the bytes read so far and the size of the file, which is 0 for a pipe."""


class Source:
    """Also collects what there is to say about the file, so that every message names it in the same way."""

    def __init__(self, path: str | os.PathLike[str], progress: Progress | None = None) -> None:
        self.path = Path(path)
        self.name = printable(os.fspath(path))
        self.warnings: list[str] = []
        self.cut_off = False
        self._recognised = False
        self._progress = progress
        self._read = 0
        self._size = 0
        self._unpacked = 0

    def error(self, cause: str, line: int | None = None) -> InputError:
        return InputError(self._message(cause, line))

    def wrong_kind(self, cause: str, line: int | None = None) -> InputError:
        return self.error(f"{cause}. This is not a kind of file that cupool reads. Those are {_KINDS_READ}", line)

    def warn(self, cause: str, line: int | None = None) -> None:
        self.warnings.append(self._message(cause, line))

    def _message(self, cause: str, line: int | None) -> str:
        return f"{self.name}: {cause}" if line is None else f"{self.name}, line {line}: {cause}"

    def check_size(self, unpacked: int, limit: int) -> None:
        if max(unpacked, self._size) > limit:
            raise self.error(f"its unpacked size is past the limit of {format_bytes(limit)}")

    def recognise(self) -> None:
        """The file is of a kind that is read. Only now may it be refused for its size."""
        self._recognised = True
        self.check_size(self._unpacked, MAX_UNPACKED_BYTES)

    def pieces(self) -> Iterator[bytes]:
        try:
            with self.path.open("rb") as file:
                status = os.fstat(file.fileno())
                self._size = status.st_size if stat.S_ISREG(status.st_mode) else 0
                for piece in self._unpack(file):
                    if not self._unpacked:
                        self._refuse_other_formats(piece)
                    self._unpacked += len(piece)
                    if self._recognised:
                        self.check_size(self._unpacked, MAX_UNPACKED_BYTES)
                    if self._unpacked > max(RATIO_APPLIES_FROM, self._read * MAX_PACKING_RATIO):
                        raise self.error(
                            f"it unpacks to more than the limit of {MAX_PACKING_RATIO} times its size; "
                            "if it is a real trace, unpack it first"
                        )
                    yield piece
        except OSError as error:
            raise self.error(f"cannot be read: {error.strerror or error}") from None
        except zlib.error as error:
            raise self.error(f"its gzip data is damaged ({error})") from None

    def _refuse_other_formats(self, start: bytes) -> None:
        for magic, description in _OTHER_FORMATS.items():
            if start.startswith(magic):
                raise self.wrong_kind(f"it is {description}")

    def _next(self, file: BinaryIO, count: int) -> bytes:
        data = file.read(count)
        self._read += len(data)
        if self._progress:
            self._progress(self._read, self._size)
        return data

    def _unpack(self, file: BinaryIO) -> Iterator[bytes]:
        packed_bytes = 1 << 19
        data = self._next(file, packed_bytes)
        if not data.startswith(_GZIP):
            while data:
                yield data
                data = self._next(file, PIECE_BYTES)
            return
        # The gzip module would drop what it had unpacked on finding the file cut off.
        member = None
        piece = bytearray()
        while data:
            if member is None:
                data = data.lstrip(b"\0")
                if not data:
                    data = self._next(file, packed_bytes)
                    continue
                member = zlib.decompressobj(wbits=31)
            piece += member.decompress(data, PIECE_BYTES - len(piece))
            data = member.unused_data if member.eof else member.unconsumed_tail
            if member.eof:
                member = None
            if len(piece) == PIECE_BYTES:
                yield bytes(piece)
                piece.clear()
            data = data or self._next(file, packed_bytes)
        if member is not None:
            piece += member.flush()
            self.cut_off = not member.eof
        if piece:
            yield bytes(piece)
