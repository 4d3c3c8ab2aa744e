"""What the pool assumes while a stream is captured, and of the graphs that come of it."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_uint64

import cupy

from cupool.cli._doctor.checks import data, driver
from cupool.cli._doctor.checks.check import Checklist
from cupool.cli._doctor.checks.chunks import Chunks
from cupool.cli._doctor.checks.data import PAGE, expect_equal
from cupool.cli._doctor.checks.errors import expect
from cupool.cli._doctor.checks.rig import Rig, capturing, eventually, expect_event_covers, fill, new_stream
from cupool.cli._doctor.outcome import Feature

CHECKS = Checklist()
runtime = cupy.cuda.runtime

_semaphores: list[object] = []  # never dropped, since the driver may post one long after its check has failed


@CHECKS.add(
    Feature.GRAPHS,
    "Memory can be allocated and released while a graph is being captured",
    "cuThreadExchangeStreamCaptureMode",
)
def miss_during_capture(rig: Rig) -> None:
    """The capture is global, the strictest kind. The calls come from the capturing thread, and from another."""
    capturer, other = new_stream(), new_stream()
    has_vmm = driver.attribute(driver.ATTRIBUTE_VMM)
    kept, released = (rig.chunks, Chunks()) if has_vmm else (None, None)

    def miss() -> int:
        with driver.entered(rig.context):
            event = rig.event()
            driver.call("cuEventRecord", event, other.ptr)
            driver.call("cuStreamWaitEvent", other.ptr, event, 0)
            driver.is_done("cuEventQuery", event)
            driver.is_done("cuStreamQuery", other.ptr)
            driver.call("cuEventSynchronize", event)
            driver.call("cuEventDestroy_v2", driver.ask("cuEventCreate", driver.EVENT_DISABLE_TIMING))
            driver.memory_info()
            rig.pinned(PAGE)
            if driver.attribute(driver.ATTRIBUTE_MANAGED_MEMORY):
                rig.managed(PAGE)
            driver.call("cuMemFree_v2", driver.ask("cuMemAlloc_v2", PAGE))
            if released:
                released.lane(False)
                released.close()
            return kept.lane(False)[0] if kept else rig.plain(PAGE)

    with ThreadPoolExecutor(1) as thread, capturing(capturer, runtime.streamCaptureModeGlobal) as graphs:
        addresses = miss(), thread.submit(miss).result()
        for address in addresses:
            fill(address, PAGE, 3, capturer)
    for address in addresses:
        data.scramble(address, PAGE)
    graphs[0].launch(capturer)
    capturer.synchronize()
    for address in addresses:
        expect_equal(data.load(address, PAGE), 0x03030303, "what the graph wrote")


def _ask_during_capture(rig: Rig, whole_context: bool) -> None:
    capturer, event, address = new_stream(), rig.event(), rig.plain(PAGE)
    data.scramble(address, PAGE)
    work = rig.late_work(capturer)
    if whole_context:
        driver.call("cuCtxRecordEvent", rig.context, event)
    else:
        driver.call("cuEventRecord", event, capturer.ptr)
    with capturing(capturer, runtime.streamCaptureModeGlobal) as graphs:
        fill(address, PAGE, 4, capturer)
        with driver.entered(rig.context):
            expect_event_covers(event, work, "the work from before the capture")
    graphs[0].launch(capturer)
    capturer.synchronize()
    expect_equal(data.load(address, PAGE), 0x04040404, "what the graph wrote")


@CHECKS.add(Feature.GRAPHS, "A stream's earlier event can be queried and awaited during a capture", "cuEventQuery")
def event_during_capture(rig: Rig) -> None:
    _ask_during_capture(rig, whole_context=False)


@CHECKS.add(
    Feature.GRAPHS,
    "An earlier event for the whole GPU can be queried and awaited during a capture",
    *("cuCtxRecordEvent", "cuEventQuery", "cuEventSynchronize"),
)
def fence_during_capture(rig: Rig) -> None:
    _ask_during_capture(rig, whole_context=True)


def _capture_info(stream: int) -> tuple[int, int]:
    """The id of the stream's capture, and its graph."""
    status, capture_id, graph = c_int(), c_uint64(), c_uint64()
    answers = byref(status), byref(capture_id), byref(graph)
    if driver.has("cuStreamGetCaptureInfo_v3"):
        driver.call("cuStreamGetCaptureInfo_v3", stream, *answers, None, None, None)
    else:
        driver.call("cuStreamGetCaptureInfo_v2", stream, *answers, None, None)
    expect(status.value == driver.CAPTURE_ACTIVE, "the driver knows of no capture on the capturing stream")
    return capture_id.value, graph.value


def _seems_to_capture(stream: int) -> bool:
    """As in the core, a refusal to answer counts as yes."""
    status = c_int()
    return bool(driver.attempt("cuStreamIsCapturing", stream, byref(status)) or status.value)


@CHECKS.add(
    Feature.GRAPHS, "A capture can be noticed without disturbing it", "cuStreamIsCapturing", "cuStreamGetCaptureInfo"
)
def capture_shows(rig: Rig) -> None:
    capturer, ids = cupy.cuda.Stream(), set()
    for _ in range(2):
        with capturing(capturer):
            rig.stall(capturer)
            expect(_seems_to_capture(capturer.ptr), "the capturing stream does not say so")
            expect(_seems_to_capture(driver.LEGACY_STREAM), "the default stream hides a blocking stream's capture")
            ids.add(_capture_info(capturer.ptr)[0])
        expect(not any(map(_seems_to_capture, (capturer.ptr, driver.LEGACY_STREAM))), "a capture shows after its end")
    expect(len(ids) == 2, "two captures had the same id")


class _UserObject:
    """Its destructor is sem_post, because the driver's thread must not wait for the GIL."""

    def __init__(self) -> None:
        self._libc, self._semaphore = ctypes.CDLL(None), (c_uint64 * 8)()
        _semaphores.append(self._semaphore)
        self._libc.sem_init(self._semaphore, 0, 0)
        destructor = self._libc.sem_post
        self.handle = driver.ask("cuUserObjectCreate", self._semaphore, destructor, 1, driver.USER_OBJECT_NO_SYNC)

    def has_ended(self) -> bool:
        value = c_int()
        self._libc.sem_getvalue(self._semaphore, byref(value))
        return value.value > 0


@CHECKS.add(
    Feature.GRAPHS,
    "The driver reports a graph's end, and only after its last launch has finished",
    *("cuUserObjectCreate", "cuUserObjectRelease", "cuGraphRetainUserObject"),
)
def user_object(rig: Rig) -> None:
    unattached = _UserObject()
    driver.call("cuUserObjectRelease", unattached.handle, 1)
    expect(eventually(unattached.has_ended), "the driver did not report the end of an object that no graph held")

    stream, graph, executable = new_stream(), c_uint64(), c_uint64()
    driver.arrange("cuStreamBeginCapture_v2", stream.ptr, runtime.streamCaptureModeRelaxed)
    try:
        work, attached = rig.late_work(stream), _UserObject()
        driver.call(
            "cuGraphRetainUserObject", _capture_info(stream.ptr)[1], attached.handle, 1, driver.USER_OBJECT_MOVE
        )
    finally:
        driver.call("cuStreamEndCapture", stream.ptr, byref(graph))
    driver.arrange("cuGraphInstantiateWithFlags", byref(executable), graph, 0)
    driver.arrange("cuGraphDestroy", graph)
    expect(not eventually(attached.has_ended, rig.stall_seconds), "it was reported while the graph could still run")
    driver.arrange("cuGraphLaunch", executable, stream.ptr)
    driver.arrange("cuGraphExecDestroy", executable)
    if eventually(attached.has_ended, rig.stall_seconds / 2):
        expect(work.all(), "it was reported while the graph was running")
    driver.call("cuCtxSynchronize")
    expect(eventually(attached.has_ended), "it was never reported, so a graph's memory would not come back")
