"""What the pool assumes of streams, events and contexts when it decides who may reuse a free range."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_uint64
from typing import Any

import cupy

from cupool.cli._doctor.checks import driver
from cupool.cli._doctor.checks.check import Checklist
from cupool.cli._doctor.checks.data import expect_equal
from cupool.cli._doctor.checks.errors import expect
from cupool.cli._doctor.checks.rig import PEEK_BYTES, Bytes, Rig, capturing, fill, new_stream, require_pending
from cupool.cli._doctor.outcome import Feature

CHECKS = Checklist()
Stream = cupy.cuda.Stream


def _expect_event_covers(event: int, work: Bytes, what: str) -> None:
    if driver.is_done("cuEventQuery", event):
        expect(work.all(), f"the event was complete before {what}")
    driver.call("cuEventSynchronize", event)
    expect(work.all(), f"a wait for the event ended before {what}")


def _expect_order(rig: Rig, writer: Any, impose: Callable[[], Any], what: str) -> None:
    """`impose` returns a stream that it has ordered after the writer, and that must therefore see its write."""
    address = rig.plain(PEEK_BYTES)
    fill(address, PEEK_BYTES, 1, writer)
    writer.synchronize()
    work = rig.late_work(writer)
    fill(address, PEEK_BYTES, 2, writer)
    require_pending(work)
    reader = impose()
    seen = rig.peek(address, reader)
    reader.synchronize()
    expect_equal(seen, 2, what)


@CHECKS.add(Feature.EVERYTHING, "A stream's id is never given to another stream")
def stream_ids(rig: Rig) -> None:
    count, handles, ids = 20, set(), set()
    for _ in range(count):
        stream, stream_id = new_stream(), c_uint64()
        driver.call("cuStreamGetId", stream.ptr, byref(stream_id))
        handles.add(stream.ptr)
        ids.add(stream_id.value)
        del stream
    rig.note(f"distinct handles among {count} streams", len(handles))
    expect(len(ids) == count, f"{count} streams had {len(ids)} ids")


@CHECKS.add(Feature.EVERYTHING, "An event outlives its stream")
def event_outlives_stream(rig: Rig) -> None:
    stream, event = new_stream(), rig.event()
    work = rig.late_work(stream)
    driver.call("cuEventRecord", event, stream.ptr)
    require_pending(work)
    del stream
    _expect_event_covers(event, work, "the destroyed stream's work")


@CHECKS.add(Feature.EVERYTHING, "A query of the legacy stream sees its work")
def legacy_query(rig: Rig) -> None:
    work = rig.late_work(Stream.null)
    require_pending(work)
    for _ in range(2):
        if driver.is_done("cuStreamQuery", driver.LEGACY_STREAM):
            expect(work.all(), "the stream was said to be idle before its work")
    Stream.null.synchronize()
    apart = new_stream()
    rig.stall(apart)
    rig.note("it also sees a non-blocking stream's", not driver.is_done("cuStreamQuery", driver.LEGACY_STREAM))


@CHECKS.add(Feature.EVERYTHING, "An event on the legacy stream orders a non-blocking stream")
def legacy_event(rig: Rig) -> None:
    event, reader = rig.event(), new_stream()

    def wait_for_legacy() -> Any:
        driver.call("cuEventRecord", event, driver.LEGACY_STREAM)
        driver.call("cuStreamWaitEvent", reader.ptr, event, 0)
        return reader

    _expect_order(rig, Stream.null, wait_for_legacy, "a read after the event")


@CHECKS.add(Feature.EVERYTHING, "An event on an idle blocking stream follows the legacy stream's work")
def blocking_event(rig: Rig) -> None:
    event = rig.event()
    for stream in (Stream(), Stream.ptds):
        stream.synchronize()
        work = rig.late_work(Stream.null)
        require_pending(work)
        driver.call("cuEventRecord", event, stream.ptr)
        _expect_event_covers(event, work, "the legacy stream's work")


@CHECKS.add(Feature.EVERYTHING, "A thread with no context may ask about a stream and a context")
def thread_without_context(rig: Rig) -> None:
    stream = new_stream()

    def ask() -> None:
        rig.note("a new thread has a context", bool(driver.ask("cuCtxGetCurrent")))
        status = c_int(-1)
        driver.call("cuStreamIsCapturing", stream.ptr, byref(status))
        expect(status.value == 0, "an idle stream was said to be capturing")
        driver.call("cuCtxGetId", rig.context, byref(c_uint64()))

    with ThreadPoolExecutor(1) as thread:
        thread.submit(ask).result()


def _late_work_of_every_kind(rig: Rig) -> Iterator[tuple[str, Bytes]]:
    """One kind at a time, so that a wait for one cannot hide that another is left out."""
    streams = {"non-blocking": new_stream(), "blocking": Stream(), "legacy": Stream.null, "per-thread": Stream.ptds}
    for name, stream in streams.items():
        yield f"the work on a {name} stream", rig.late_work(stream)
    yield "the work on a destroyed stream", rig.late_work(new_stream())

    stream = new_stream()
    with capturing(stream) as graphs:
        work = rig.late_work(stream)
    graphs[0].launch(stream)
    yield "a graph's work", work

    with ThreadPoolExecutor(1) as thread:
        thread.submit(driver.call, "cuCtxSetCurrent", rig.context).result()
        yield "the work on another thread's per-thread stream", thread.submit(rig.late_work, Stream.ptds).result()


@CHECKS.add(Feature.EVERYTHING, "cuCtxRecordEvent covers the work of every stream")
def context_event(rig: Rig) -> None:
    event, blocked = rig.event(), False
    for what, work in _late_work_of_every_kind(rig):
        require_pending(work)
        driver.call("cuCtxRecordEvent", rig.context, event)
        blocked |= bool(work.any())
        _expect_event_covers(event, work, what)
    rig.note("it waited for the GPU", blocked)


@CHECKS.add(Feature.EVERYTHING, "A stream can wait for an event from cuCtxRecordEvent")
def stream_waits_for_context(rig: Rig) -> None:
    event, writer, reader = rig.event(), new_stream(), new_stream()

    def wait_for_context() -> Any:
        driver.call("cuCtxRecordEvent", rig.context, event)
        driver.call("cuStreamWaitEvent", reader.ptr, event, 0)
        return reader

    _expect_order(rig, writer, wait_for_context, "a read after the event")


@CHECKS.add(Feature.EVERYTHING, "cuCtxWaitEvent holds back every stream, even one made later")
def context_waits(rig: Rig) -> None:
    event, writer, older = rig.event(), new_stream(), new_stream()

    def hold_back(reader: Any) -> Any:
        driver.call("cuCtxRecordEvent", rig.context, event)
        driver.call("cuCtxWaitEvent", rig.context, event)
        return reader or new_stream()

    _expect_order(rig, writer, lambda: hold_back(older), "a read on a non-blocking stream")
    _expect_order(rig, writer, lambda: hold_back(Stream.null), "a read on the legacy stream")
    _expect_order(rig, writer, lambda: hold_back(None), "a read on a new stream")
