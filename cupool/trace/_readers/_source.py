"""A file's bytes, unpacked and within the limits."""

import gzip
import io
import os
import stat
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cupool._util.errors import InputError
from cupool._util.sizes import format_bytes
from cupool._util.text import printable

MAX_UNPACKED_BYTES = 64 << 30
# Real traces unpack to 5 to 100 times their size. Far more than that gives away a gzip bomb long before the limit.
MAX_PACKING_RATIO = 250
RATIO_APPLIES_FROM = 512 << 20
PIECE_BYTES = 2 << 20

_GZIP_STEP_BYTES = 64 << 10
_GZIP = b"\x1f\x8b"
_KINDS_READ = (
    "cupool traces, RMM logs (CSV with the columns Action, Pointer and Size), PyTorch memory snapshots "
    "(pickles), and lifetimes for `cupool plan` (CSV with the columns id, lower, upper and size). Any may be gzipped"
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


class _CountedFile(io.BufferedReader):
    """A pipe cannot tell how much of it has been read."""

    count = 0

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self.count += len(data)
        return data


class Source(io.RawIOBase):
    """Also collects what there is to say about the file, so that every message names it in the same way."""

    def __init__(self, path: str | os.PathLike[str], progress: Progress | None = None) -> None:
        self.path = Path(path)
        self.name = printable(os.fspath(path))
        self.warnings: list[str] = []
        self.cut_off = False
        self._recognised = False
        self._progress = progress
        self._file: _CountedFile | None = None
        self._content: io.BufferedIOBase
        self._size = 0
        self._unpacked = 0

    def error(self, cause: str, line: int | None = None) -> InputError:
        return InputError(self._message(cause, line))

    def wrong_kind(self, cause: str, line: int | None = None) -> InputError:
        return self.error(f"{cause}. This is not a kind of file that cupool reads. It reads {_KINDS_READ}", line)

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

    def open(self) -> io.BufferedReader:
        """The file's bytes, unpacked. If it is a gzip file that is cut off, they end there and `cut_off` is set."""
        try:
            self._file = self._content = _CountedFile(io.FileIO(self.path))
            status = os.fstat(self._file.fileno())
            self._size = status.st_size if stat.S_ISREG(status.st_mode) else 0
            if self._file.peek().startswith(_GZIP):
                self._content = gzip.GzipFile(fileobj=self._file)
        except OSError as error:
            raise self._unreadable(error) from None
        stream: io.BufferedReader = io.BufferedReader(self)
        for magic, description in _OTHER_FORMATS.items():
            if stream.peek().startswith(magic):
                raise self.wrong_kind(f"it is {description}")
        return stream

    def readable(self) -> bool:
        return True

    def close(self) -> None:
        if self._file:
            self._file.close()
        super().close()

    def readinto(self, buffer: Any) -> int:
        assert self._file
        data = self._next(len(buffer))
        self._unpacked += len(data)
        if self._recognised:
            self.check_size(self._unpacked, MAX_UNPACKED_BYTES)
        if self._unpacked > max(RATIO_APPLIES_FROM, self._file.count * MAX_PACKING_RATIO):
            raise self.error(
                f"it unpacks to more than the limit of {MAX_PACKING_RATIO} times its size. "
                "If it is a real trace, unpack it first"
            )
        if self._progress:
            self._progress(self._file.count, self._size)
        buffer[: len(data)] = data
        return len(data)

    def _next(self, count: int) -> bytes:
        try:
            if isinstance(self._content, gzip.GzipFile):
                # `read` would drop what it had unpacked, on finding the file cut off.
                return b"" if self.cut_off else self._content.read1(min(count, _GZIP_STEP_BYTES))
            return self._content.read(count)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            # A file that ends after the first byte of a gzip member is reported as having a wrong magic number.
            if not isinstance(error, EOFError) and repr(_GZIP[:1]) not in str(error):
                raise self.error(f"its gzip data is damaged ({error})") from None
            self.cut_off = True
            return b""
        except OSError as error:
            raise self._unreadable(error) from None

    def _unreadable(self, error: OSError) -> InputError:
        return self.error(f"cannot be read: {error.strerror or error}")
