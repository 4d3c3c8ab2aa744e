"""Recording. The recorder in csrc/record writes the rows; this opens the file and writes its header."""

import atexit
import contextlib
import errno
import os
import time
import warnings
from collections.abc import Iterator
from typing import Any, BinaryIO

from cupool._alloc.base import allocators
from cupool._alloc.pool import MemoryPool
from cupool._diagnosis import call_sites
from cupool._native import ffi, lib
from cupool._util.text import printable
from cupool.trace import _format
from cupool.trace._peaks import Peaks, read_peaks


class Recording:
    """Runs from its creation until `stop`, or the end of the process. A forked child does not inherit it."""

    def __init__(
        self,
        file: BinaryIO | None = None,
        name: str = "",
        *,
        sites: bool = True,
        peaks: bool = False,
        count_earlier: bool = True,
        usage: int = -1,
        guard: bool = False,
    ) -> None:
        """
        Args:
            file: An unbuffered file for the trace, which `stop` closes. It is gzipped if `name` ends in .gz.
            sites: Whether blocks get stacks.
            peaks: Whether `stop` sets `self.peaks`.
            count_earlier: Whether the peaks count the blocks that are already live.
            usage: A descriptor to append the peaks to at the end, for the summary of `cupool run`.
            guard: Whether SIGTERM waits until the last rows are written.
        """
        self.peaks: Peaks | None = None
        self._wants_peaks = peaks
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
        self._usage = ffi.NULL
        if peaks or usage >= 0:
            self._usage = lib.cp_usage_new(count_earlier)
            if not self._usage:
                raise MemoryError
        options = {
            "trace": self._file.fileno() if self._file else -1,
            "gzip": self._gzip,
            "name": title,
            "usage": self._usage,
            "ledger": usage,
            "sites": sites,
            "flush_on_sigterm": guard,
            "time_of_day": (now + time.localtime(now).tm_gmtoff) % 86400,
        }
        recorder = ffi.new("cp_recorder **")
        code = lib.cp_recorder_start(ffi.new("cp_recorder_options *", options), handles, len(handles), recorder)
        if code:
            lib.cp_usage_delete(self._usage)
            if self._file:
                self._file.close()
            remedy = ": install zlib (libz.so.1), or record to a plain .csv" if code == errno.ELIBACC else ""
            raise OSError(code, f"cannot start recording: {os.strerror(code)}{remedy}")
        self._recorders.append(recorder[0])

    def _begin(self, file: BinaryIO) -> None:
        try:
            # A pipe's header cannot be rewritten at the end, so it says closed from the start.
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

        return gzip.compress(header, compresslevel=0, mtime=0)  # not compressed, so both headers have one length

    def _warn(self, code: int) -> None:
        message = f"the trace {printable(self._name)} is incomplete, as its recording stopped: {os.strerror(code)}"
        warnings.warn(message, RuntimeWarning, stacklevel=5)

    def failures(self) -> int:
        """How many requests have failed so far."""
        return sum(lib.cp_recorder_requests(recorder).failed for recorder in self._recorders)

    def allocations(self) -> int:
        """How many have been served so far."""
        return sum(lib.cp_recorder_requests(recorder).served for recorder in self._recorders)

    def stop(self) -> None:
        try:
            recorder = self._recorders.pop()
        except IndexError:
            return
        rows = ffi.new("uint64_t *")
        code = lib.cp_recorder_stop(recorder, rows)
        self.rows = rows[0]
        if self._pid == os.getpid():
            if self._wants_peaks:
                self.peaks = read_peaks(self._usage)
            lib.cp_usage_delete(self._usage)
        if self._file:
            try:
                with self._file:
                    if not code and self._pid == os.getpid() and self._file.seekable():
                        os.pwrite(self._file.fileno(), self._header(closed=True), 0)
            except OSError as error:
                code = code or error.errno or errno.EIO
        if code:
            self._warn(code)


@contextlib.contextmanager
def record(path: str | os.PathLike[str], *, sites: bool = True) -> Iterator[None]:
    """Within this block, write every allocation and free of cupool's device memory to a trace.

    Args:
        path: The file, which is replaced if it exists. It is gzipped if its name ends in `.gz`.
        sites: Whether to note the Python stack that allocates each block.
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
