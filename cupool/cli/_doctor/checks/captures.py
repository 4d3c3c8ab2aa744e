"""What the pool assumes while a stream is captured, and of the graphs that come of it."""

import contextlib
import ctypes
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_uint64

import cupy

from cupool.cli._doctor.checks import data, driver
from cupool.cli._doctor.checks.check import Checklist
from cupool.cli._doctor.checks.data import PAGE, expect_equal
from cupool.cli._doctor.checks.errors import expect
from cupool.cli._doctor.checks.rig import Rig, capturing, eventually, fill, new_stream
from cupool.cli._doctor.outcome import Feature

CHECKS = Checklist()
runtime = cupy.cuda.runtime

_CAPTURE_IMPLICIT = 906
_semaphores: list[object] = []  # never dropped, since the driver may post one long after its check has failed


@contextlib.contextmanager
def _as_in_a_miss(context: int) -> Iterator[None]:
    mode = c_int(runtime.streamCaptureModeRelaxed)
    driver.call("cuThreadExchangeStreamCaptureMode", byref(mode))
    driver.call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        driver.ask("cuCtxPopCurrent_v2")
        driver.call("cuThreadExchangeStreamCaptureMode", byref(mode))


@CHECKS.add(Feature.GRAPHS, "Relaxed mode allows the calls of a miss during a global capture")
def miss_during_capture(rig: Rig) -> None:
    capturer, other = new_stream(), new_stream()
    chunks = rig.chunks if driver.attribute(driver.ATTRIBUTE_VMM) else None

    def miss() -> int:
        with _as_in_a_miss(rig.context):
            event = rig.event()
            driver.call("cuEventRecord", event, other.ptr)
            driver.is_done("cuEventQuery", event)
            driver.is_done("cuStreamQuery", other.ptr)
            driver.call("cuEventSynchronize", event)
            driver.call("cuEventDestroy_v2", driver.ask("cuEventCreate", driver.EVENT_DISABLE_TIMING))
            driver.memory_info()
            rig.pinned(PAGE)
            managed = driver.ask("cuMemAllocManaged", PAGE, driver.ATTACH_GLOBAL)
            rig.undo.callback(driver.call, "cuMemFree_v2", managed)
            plain = rig.plain(PAGE)
            return chunks.span(False) if chunks else plain

    with ThreadPoolExecutor(1) as thread, capturing(capturer, runtime.streamCaptureModeGlobal) as graphs:
        addresses = miss(), thread.submit(miss).result()
        for address in addresses:
            fill(address, PAGE, 3, capturer)
    for address in addresses:
        data.scramble(address, PAGE)
    graphs[0].launch(capturer)
    capturer.synchronize()
    for address in addresses:
        expect_equal(data.load(address, PAGE), 0x03030303, "a replay on memory from during the capture")


@CHECKS.add(Feature.GRAPHS, "An event from before a capture can be asked during it")
def event_before_capture(rig: Rig) -> None:
    capturer, event = new_stream(), rig.event()
    work = rig.late_work(capturer)
    driver.call("cuEventRecord", event, capturer.ptr)
    with capturing(capturer):
        rig.stall(capturer)
        driver.is_done("cuEventQuery", event)
        driver.call("cuEventSynchronize", event)
        expect(work.all(), "a wait for the event ended before the stream's work")


@CHECKS.add(Feature.GRAPHS, "Asking the legacy stream reveals a blocking stream's capture, and spares it")
def legacy_reveals_capture(rig: Rig) -> None:
    capturer = cupy.cuda.Stream()
    with capturing(capturer):
        rig.stall(capturer)
        result = driver.attempt("cuStreamIsCapturing", driver.LEGACY_STREAM, byref(c_int()))
    expect(result == _CAPTURE_IMPLICIT, f"cuStreamIsCapturing answered {result}")


def _graph_in_capture(stream: int) -> int:
    status, capture_id, graph = c_int(), c_uint64(), c_uint64()
    answers = byref(status), byref(capture_id), byref(graph)
    if driver.has("cuStreamGetCaptureInfo_v3"):
        driver.call("cuStreamGetCaptureInfo_v3", stream, *answers, None, None, None)
    else:
        driver.call("cuStreamGetCaptureInfo_v2", stream, *answers, None, None)
    return graph.value


@CHECKS.add(Feature.GRAPHS, "A graph's user object lasts until the last launch of its executable has ended")
def user_object(rig: Rig) -> None:
    """The object's destructor is sem_post, because the driver's thread must not wait for the GIL."""
    libc, semaphore = ctypes.CDLL(None), (c_uint64 * 8)()
    _semaphores.append(semaphore)
    libc.sem_init(semaphore, 0, 0)

    def released() -> bool:
        value = c_int()
        libc.sem_getvalue(semaphore, byref(value))
        return value.value > 0

    stream, graph = new_stream(), c_uint64()
    driver.call("cuStreamBeginCapture_v2", stream.ptr, runtime.streamCaptureModeRelaxed)
    try:
        work = rig.late_work(stream)
        no_destructor_sync, move = 1, 1
        handle = driver.ask("cuUserObjectCreate", semaphore, libc.sem_post, 1, no_destructor_sync)
        driver.call("cuGraphRetainUserObject", _graph_in_capture(stream.ptr), handle, 1, move)
    finally:
        driver.call("cuStreamEndCapture", stream.ptr, byref(graph))
    executable = driver.ask("cuGraphInstantiateWithFlags", graph, 0)
    driver.call("cuGraphDestroy", graph)
    expect(not eventually(released, rig.stall_seconds), "it ended with the graph, though the executable was alive")
    driver.call("cuGraphLaunch", executable, stream.ptr)
    driver.call("cuGraphExecDestroy", executable)
    if eventually(released, rig.stall_seconds / 2):
        expect(work.all(), "it ended while a launch was running")
    driver.call("cuCtxSynchronize")
    expect(eventually(released), "it never ended, so a graph's memory would not come back")
