"""Recording to a file. The core's recorder writes the rows; this opens the file and writes its header."""

import atexit
import contextlib
import errno
import os
import time
import warnings
from collections.abc import Iterator
from typing import Any, BinaryIO

from cupool._alloc import call_sites
from cupool._alloc.base import allocators
from cupool._alloc.pool import MemoryPool
from cupool._native import ffi, lib
from cupool._util.text import printable
from cupool.trace import _format


class Recording:
    """Runs from its creation until `stop`, or the end of the process. A forked child does not inherit it."""

    def __init__(
        self, file: BinaryIO | None, name: str = "", *, sites: bool = True, usage: int = -1, guard: bool = False
    ) -> None:
        """It closes `file`, which is unbuffered, and packs it if `name` ends in .gz.

        `usage` is a descriptor to append the peaks to at the end. With `guard`, SIGTERM waits for a last flush.
        """
        self.rows = 0
        self._file, self._name, self._pid = file, name, os.getpid()
        self._gzip = name.lower().endswith(".gz")
        self._recorders: list[Any] = []
        if file:
            self._begin(file)
        if sites:
            call_sites.prepare()
        pools = [pool for pool in allocators() if isinstance(pool, MemoryPool)]
        handles = [handle for pool in pools for handle in pool._handles().values()]
        title = ffi.new("char[]", os.fsencode(printable(name)))
        now = time.time()
        options = {
            "trace": self._file.fileno() if self._file else -1,
            "gzip": self._gzip,
            "name": title,
            "usage": usage,
            "sites": sites,
            "flush_on_sigterm": guard,
            "time_of_day": (now + time.localtime(now).tm_gmtoff) % 86400,
        }
        recorder = ffi.new("cp_recorder **")
        if code := lib.cp_recorder_start(ffi.new("cp_recorder_options *", options), handles, len(handles), recorder):
            if self._file:
                self._file.close()
            remedy = ": install zlib (libz.so.1), or record to a plain .csv" if code == errno.ELIBACC else ""
            raise OSError(code, f"cannot start recording: {os.strerror(code)}{remedy}")
        self._recorders.append(recorder[0])

    def _begin(self, file: BinaryIO) -> None:
        try:
            # A pipe cannot be marked as closed afterwards.
            file.write(self._header(closed=not file.seekable()))
        except OSError as error:
            file.close()
            self._file = None
            self._warn(error.errno or errno.EIO)

    def _header(self, closed: bool) -> bytes:
        header = _format.header(closed)
        if not self._gzip:
            return header
        import gzip

        return gzip.compress(header, compresslevel=0, mtime=0)  # stored, so that both states have one length

    def _warn(self, code: int) -> None:
        message = f"the trace {printable(self._name)} is incomplete, as its recording stopped: {os.strerror(code)}"
        warnings.warn(message, RuntimeWarning, stacklevel=5)

    def failures(self) -> int:
        """How many requests have failed so far."""
        return sum(lib.cp_recorder_failures(recorder) for recorder in self._recorders)

    def stop(self) -> None:
        try:
            recorder = self._recorders.pop()
        except IndexError:
            return
        rows = ffi.new("uint64_t *")
        code = lib.cp_recorder_stop(recorder, rows)
        self.rows = rows[0]
        if self._file:
            try:
                with self._file:
                    if not code and self._pid == os.getpid() and self._file.seekable():
                        os.pwrite(self._file.fileno(), self._header(closed=True), 0)
            except OSError as error:
                code = code or error.errno
        if code:
            self._warn(code)


@contextlib.contextmanager
def record(path: str | os.PathLike[str], *, sites: bool = True) -> Iterator[None]:
    """Within this block, write every allocation and free of cupool's device memory to a trace.

    Args:
        path: The file, which is replaced if it exists. It is gzipped if its name ends in `.gz`.
        sites: Whether to note the line of Python that allocates each block.
    """
    name = os.fsdecode(path)
    recording = Recording(open(name, "wb", buffering=0), name, sites=sites)  # noqa: SIM115, PTH123
    atexit.register(recording.stop)
    try:
        yield
    finally:
        atexit.unregister(recording.stop)
        recording.stop()
    if not recording.rows and not any(isinstance(pool, MemoryPool) for pool in allocators()):
        warnings.warn("nothing was recorded, as cupool is not in use: call cupool.install()", RuntimeWarning, 3)
