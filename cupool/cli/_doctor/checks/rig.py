"""What a check works with: streams that are held back, events, memory and pools. All are undone when it ends."""

import contextlib
import ctypes
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import cupy
import numpy
from numpy.typing import NDArray

from cupool._alloc.pool import MemoryPool
from cupool.cli._doctor.checks import data, driver, kernels
from cupool.cli._doctor.checks.chunks import Chunks, require_vmm
from cupool.cli._doctor.checks.data import expect_equal
from cupool.cli._doctor.checks.errors import StallEndedError, expect
from cupool.cli._doctor.outcome import Outcome

Bytes = NDArray[numpy.uint8]
PEEK_BYTES = 256
_PEEKS = 256


class Rig:
    def __init__(self, outcome: Outcome, stall_seconds: float, undo: contextlib.ExitStack) -> None:
        self.outcome = outcome
        self.stall_seconds = stall_seconds
        self.undo = undo
        self.context = driver.ask("cuCtxGetCurrent")
        # Allocating can wait for the device, so what is needed during a stall is allocated now.
        self._peeks = iter(self.pinned(_PEEKS * PEEK_BYTES).reshape(_PEEKS, PEEK_BYTES))
        self._ones = self.plain(PEEK_BYTES)
        driver.arrange("cuMemsetD8_v2", self._ones, 1, PEEK_BYTES)
        driver.call("cuCtxSynchronize")

    def note(self, name: str, value: object) -> None:
        self.outcome.facts[name] = {True: "yes", False: "no"}[value] if isinstance(value, bool) else str(value)

    @functools.cached_property
    def chunks(self) -> Chunks:
        chunks = Chunks()
        self.undo.callback(chunks.close)
        return chunks

    def plain(self, size: int) -> int:
        address = driver.ask("cuMemAlloc_v2", size)
        self.undo.callback(driver.call, "cuMemFree_v2", address)
        return address

    def managed(self, size: int) -> int:
        address = driver.ask("cuMemAllocManaged", size, driver.ATTACH_GLOBAL)
        self.undo.callback(driver.call, "cuMemFree_v2", address)
        return address

    def pinned(self, size: int) -> Bytes:
        address = driver.ask("cuMemHostAlloc", size, driver.HOST_ALLOC_PORTABLE)
        self.undo.callback(driver.call, "cuMemFreeHost", address)
        array: Bytes = numpy.ctypeslib.as_array((ctypes.c_ubyte * size).from_address(address))
        array[:] = 0
        return array

    def pool(self, backend: str, **options: Any) -> MemoryPool:
        if backend == "vmm":
            require_vmm()
        pool = MemoryPool(backend, **options)
        self.undo.callback(pool.free_all_blocks)
        return pool

    def event(self) -> int:
        event = driver.ask("cuEventCreate", driver.EVENT_DISABLE_TIMING)
        self.undo.callback(driver.call, "cuEventDestroy_v2", event)
        return event

    def stall(self, stream: Any) -> None:
        kernels.spin(stream, self.stall_seconds)

    def peek(self, address: int, stream: Any) -> Bytes:
        """Queue a read of a few bytes. The result holds zeros until the stream gets there."""
        result: Bytes = next(self._peeks)
        driver.call("cuMemcpyDtoHAsync_v2", result.ctypes.data, address, PEEK_BYTES, stream.ptr)
        return result

    def late_work(self, stream: Any) -> Bytes:
        """Stall the stream. The result turns to ones afterwards, which the host sees without asking the driver."""
        self.stall(stream)
        return self.peek(self._ones, stream)

    def running_work(self, stream: Any, address: int, size: int) -> Bytes:
        """As `late_work`, but the kernel has begun, and is using that memory."""
        kernels.stir(stream, self.stall_seconds, address, size)
        work = self.peek(self._ones, stream)
        driver.is_done("cuStreamQuery", stream.ptr)  # WSL keeps launches back until it is asked
        time.sleep(self.stall_seconds / 10)
        return work


def new_stream() -> Any:
    """A stream that nothing orders with any other."""
    return cupy.cuda.Stream(non_blocking=True)


def fill(address: int, size: int, value: int, stream: Any) -> None:
    driver.call("cuMemsetD8Async", address, value, size, stream.ptr)


def filled_block(pool: MemoryPool, size: int, value: int) -> Any:
    block = pool.malloc(size)
    fill(block.ptr, size, value, cupy.cuda.get_current_stream())
    return block


def expect_filled(block: Any, value: int, what: str) -> None:
    expect_equal(data.load(block.ptr, block.mem.size), value * 0x01010101, what)


def require_pending(work: Bytes) -> None:
    """A check of ordering shows nothing once the work that it holds back has run."""
    if work.any():
        raise StallEndedError("the GPU finished its work before the check could act")


def expect_event_covers(event: int, work: Bytes, what: str) -> None:
    """Nothing is expected of how soon a query finds the event complete, until it has been waited for."""
    if driver.is_done("cuEventQuery", event):
        expect(work.all(), f"the event was complete before {what}")
    driver.call("cuEventSynchronize", event)
    expect(work.all(), f"a wait for the event ended before {what}")
    expect(driver.is_done("cuEventQuery", event), "the event was not complete after a wait for it")


def eventually(condition: Callable[[], object], seconds: float = 3.0) -> bool:
    """The driver tells of a graph's end from a thread of its own, some time after the graph is destroyed."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


@contextlib.contextmanager
def capturing(stream: Any, mode: int | None = None) -> Iterator[list[Any]]:
    """Capture on the stream, made current. The list gets the graph. An error never leaves the capture open."""
    graphs: list[Any] = []
    with stream:
        stream.begin_capture(mode)
        try:
            yield graphs
        except BaseException:
            with contextlib.suppress(cupy.cuda.runtime.CUDARuntimeError):
                stream.end_capture()
            raise
        graphs.append(stream.end_capture())
