"""What the pool assumes of streams and events when it decides who may reuse a freed block."""

import ctypes
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_uint64, c_void_p
from typing import Any

import cupy

from cupool._cupy import binding
from cupool._native import core
from cupool.cli._doctor.checks import driver
from cupool.cli._doctor.checks.check import Checklist
from cupool.cli._doctor.checks.data import expect_equal
from cupool.cli._doctor.checks.errors import InconclusiveError, expect
from cupool.cli._doctor.checks.rig import (
    PEEK_BYTES,
    Bytes,
    Rig,
    capturing,
    eventually,
    expect_event_covers,
    fill,
    new_stream,
    require_pending,
)
from cupool.cli._doctor.outcome import Feature

CHECKS = Checklist()
Stream = cupy.cuda.Stream
FENCE_QUERIES = 200  # the core's QUERIES

_callbacks: list[object] = []  # never dropped, since the driver may call one long after its check has failed


def _stream_of_each_kind() -> dict[str, Any]:
    return {"non-blocking": new_stream(), "blocking": Stream(), "default": Stream.null, "per-thread": Stream.ptds}


def _stream_id(stream: Any) -> int:
    stream_id = c_uint64()
    driver.call("cuStreamGetId", stream.ptr, byref(stream_id))
    return stream_id.value


def _expect_order(rig: Rig, writer: Any, reader: Any, what: str, impose: Callable[[], None] = lambda: None) -> None:
    """After `impose`, the reader must see a write that the writer has yet to make."""
    address = rig.plain(PEEK_BYTES)
    fill(address, PEEK_BYTES, 1, writer)
    writer.synchronize()
    work = rig.late_work(writer)
    fill(address, PEEK_BYTES, 2, writer)
    require_pending(work)
    impose()
    seen = rig.peek(address, reader)
    reader.synchronize()
    expect_equal(seen, 2, what)


@CHECKS.add(
    Feature.EVERYTHING, "A new stream can be told from a destroyed one that had the same handle", "cuStreamGetId"
)
def stream_ids(rig: Rig) -> None:
    count, handles, ids = 20, set(), set()
    for _ in range(count):
        stream = new_stream()
        stream_id = _stream_id(stream)
        expect(stream_id, "a stream has the id 0, which cupool takes for no answer")
        expect(_stream_id(stream) == stream_id, "a stream's id changed")
        handles.add(stream.ptr)
        ids.add(stream_id)
        del stream
    rig.note("the driver reuses handles", len(handles) < count)
    expect(len(ids) == count, f"{count} streams had only {len(ids)} different ids")


@CHECKS.add(Feature.EVERYTHING, "A stream is not reported idle while it has work", "cuStreamQuery")
def stream_query(rig: Rig) -> None:
    for kind, stream in _stream_of_each_kind().items():
        work = rig.late_work(stream)
        require_pending(work)
        if driver.is_done("cuStreamQuery", stream.ptr):
            expect(work.all(), f"a {kind} stream was reported idle too early")
        stream.synchronize()


@CHECKS.add(Feature.EVERYTHING, "The default stream and blocking streams wait for each other", "cuStreamGetFlags")
def implicit_order(rig: Rig) -> None:
    """The pool records no event between such streams."""
    blocking = Stream()
    for stream, wanted in ((blocking, 0), (new_stream(), driver.STREAM_NON_BLOCKING)):
        flags = c_int()
        driver.call("cuStreamGetFlags", stream.ptr, byref(flags))
        expect(flags.value & driver.STREAM_NON_BLOCKING == wanted, "the driver is wrong about which streams block")
    for stream in (blocking, Stream.ptds):
        _expect_order(rig, Stream.null, stream, "a read after the default stream's write")
        _expect_order(rig, stream, Stream.null, "the default stream's read after a write")


@CHECKS.add(
    Feature.EVERYTHING,
    "An event makes one stream wait for another, even if the event is then reused",
    *("cuEventCreate", "cuEventRecord", "cuStreamWaitEvent", "cuEventDestroy"),
)
def event_order(rig: Rig) -> None:
    reader, idle = new_stream(), new_stream()
    for kind, writer in _stream_of_each_kind().items():

        def wait_for_writer(writer: Any = writer) -> None:
            event = driver.ask("cuEventCreate", driver.EVENT_DISABLE_TIMING)
            driver.call("cuEventRecord", event, writer.ptr)
            driver.call("cuStreamWaitEvent", reader.ptr, event, 0)
            driver.call("cuEventRecord", event, idle.ptr)
            driver.call("cuEventDestroy_v2", event)

        _expect_order(rig, writer, reader, f"a read that waited for a {kind} stream", wait_for_writer)


@CHECKS.add(
    Feature.EVERYTHING, "An event still works after its stream is destroyed", "cuEventQuery", "cuEventSynchronize"
)
def event_outlives_stream(rig: Rig) -> None:
    stream, event = new_stream(), rig.event()
    work = rig.late_work(stream)
    driver.call("cuEventRecord", event, stream.ptr)
    require_pending(work)
    del stream
    expect_event_covers(event, work, "the destroyed stream's work")


@CHECKS.add(Feature.EVERYTHING, "An event on a blocking stream also waits for the default stream", "cuEventRecord")
def blocking_event(rig: Rig) -> None:
    event = rig.event()
    for stream in (Stream(), Stream.ptds):
        stream.synchronize()
        work = rig.late_work(Stream.null)
        require_pending(work)
        driver.call("cuEventRecord", event, stream.ptr)
        expect_event_covers(event, work, "the default stream's work")


def _late_work_of_every_kind(rig: Rig) -> Iterator[tuple[str, Bytes]]:
    """One kind at a time, so that a wait for one cannot hide that another is left out."""
    for kind, stream in _stream_of_each_kind().items():
        yield f"the work on a {kind} stream", rig.late_work(stream)
    yield "the work on a destroyed stream", rig.late_work(new_stream())

    stream = new_stream()
    with capturing(stream) as graphs:
        work = rig.late_work(stream)
    graphs[0].launch(stream)
    yield "a graph's work", work

    with ThreadPoolExecutor(1) as thread:
        thread.submit(driver.call, "cuCtxSetCurrent", rig.context).result()
        yield "the work on another thread's per-thread stream", thread.submit(rig.late_work, Stream.ptds).result()


@CHECKS.add(Feature.EVERYTHING, "Waiting for the GPU waits for every stream", "cuCtxSynchronize")
def device_wait(rig: Rig) -> None:
    for what, work in _late_work_of_every_kind(rig):
        require_pending(work)
        driver.call("cuCtxSynchronize")
        expect(work.all(), f"the wait ended before {what}")


@CHECKS.add(
    Feature.EVERYTHING, "An event for the whole GPU completes only after every stream's work", "cuCtxRecordEvent"
)
def fence(rig: Rig) -> None:
    """A fence that is slow to complete only makes the pool hold more memory, so that is noted and no failure."""
    event, blocked = rig.event(), False
    for what, work in _late_work_of_every_kind(rig):
        require_pending(work)
        driver.call("cuCtxRecordEvent", rig.context, event)
        blocked |= bool(work.any())
        expect_event_covers(event, work, what)
    rig.note("recording it makes the CPU wait", blocked)
    driver.call("cuCtxSynchronize")
    driver.call("cuCtxRecordEvent", rig.context, event)
    answers = (count for count in range(1, FENCE_QUERIES + 1) if driver.is_done("cuEventQuery", event))
    rig.note("queries until it is complete on an idle GPU", next(answers, f"more than {FENCE_QUERIES}"))


@CHECKS.add(Feature.CALLBACKS, "Stream callbacks run on the driver's own thread, where cupool avoids CUDA calls")
def callback_thread(rig: Rig) -> None:
    """A callback may free a block, and must not call CUDA. The core knows that only by the thread that it is on."""
    binding.route()  # which gives the core its way to ask Python about a thread
    answers: list[bool] = []

    def ask_the_core(*arguments: object) -> None:
        answers.append(core.may_call_cuda())

    function = ctypes.CFUNCTYPE(None, c_void_p)(ask_the_core)
    callback = ctypes.CFUNCTYPE(None, c_void_p, c_int, c_void_p)(ask_the_core)
    _callbacks.extend((function, callback))
    stream = new_stream()
    for busy in (False, True):  # a driver might call it at once, or in the thread that waits
        if busy:
            rig.stall(stream)
        driver.arrange("cuLaunchHostFunc", stream.ptr, function, None)
        driver.arrange("cuStreamAddCallback", stream.ptr, callback, None, 0)
        stream.synchronize()
    if not eventually(lambda: len(answers) == 4):
        raise InconclusiveError("the driver did not run the callbacks")
    expect(not any(answers), "a callback ran on one of the program's own threads")
