"""CUPOOL_DEBUG=1: new and freed blocks read as NaN, and guard bytes after each block catch an overrun."""

import contextlib
import ctypes
import functools
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from cupool._alloc.base import Allocator
from cupool._cupy import binding, watch
from cupool._cupy.interrupts import finalizer
from cupool._native import core, lib
from cupool._util.frames import calling_line

GUARD_BYTES = 512
_FILL = 0xFF
_GUARD = 0xA5  # not the fill, so that copying too much of a fresh block is caught too


def guarded(pool: Allocator, size: int, device: int, cached_only: bool) -> Any:
    """A block of `size` bytes, whose guard runs from there to its end; or None if none was cached."""
    block = pool._take(min(size + GUARD_BYTES, 2**64 - 1), device, cached_only)
    return _guarded_type()(block, size) if block.ptr else None


@contextlib.contextmanager
def _on(device: int) -> Iterator[Any]:
    """Make the device current, and give its stream."""
    cuda = binding.module().cuda
    with cuda.Device(device):
        yield cuda.get_current_stream()


@functools.cache
def _guarded_type() -> Any:
    runtime = binding.module().cuda.runtime

    class GuardedBlock(binding.wrapper_type()):  # type: ignore[misc]
        def __init__(self, block: Any, asked: int) -> None:
            super().__init__(block)
            self._asked, self._site, self._pid, self._checked = asked, calling_line(), os.getpid(), False
            self.size -= GUARD_BYTES
            with _on(self.device_id) as stream:
                # A fill would become part of the graph, and a graph may outlive the block: captures go unchecked.
                if not watch.capturing(stream):
                    runtime.memsetAsync(self.ptr, _FILL, asked, stream.ptr)
                    runtime.memsetAsync(self.ptr + asked, _GUARD, block.size - asked, stream.ptr)
                    stream.synchronize()  # the block may be used on any stream next
                    self._checked = True

        def free(self) -> None:
            try:
                if self.ptr and self._checked and self._pid == os.getpid() and core.may_call_cuda():
                    self._check()
            finally:
                super().free()

        @finalizer
        def __del__(self, finalizing: Any = sys.is_finalizing) -> None:
            if not finalizing():
                self.free()

        def _check(self) -> None:
            guard = ctypes.create_string_buffer(self._block.size - self._asked)
            with _on(self.device_id) as stream:
                if watch.capturing(stream) or lib.cp_wait_for_devices() != lib.CP_OK:
                    return
                end = self.ptr + self._asked
                runtime.memcpyAsync(ctypes.addressof(guard), end, len(guard), runtime.memcpyDefault, stream.ptr)
                runtime.memsetAsync(self.ptr, _FILL, self._block.size, stream.ptr)
                stream.synchronize()
            if reach := len(guard.raw.rstrip(bytes([_GUARD]))):
                file, line = self._site
                warnings.warn_explicit(
                    f"buffer overrun: the block of {self._asked:,} bytes allocated at {file}:{line} "
                    f"was written up to {reach} bytes past its end",
                    RuntimeWarning,
                    file,
                    line,
                )

    return GuardedBlock
