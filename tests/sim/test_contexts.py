"""Events for a whole context, contexts that are not primary, and older drivers."""

import ctypes

import pytest

NOT_READY, NOT_SUPPORTED, CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED = 600, 801, 900, 901


def record_context(cu):
    event = cu.get("EventCreate", 2)
    cu.ok("CtxRecordEvent", cu.get("CtxGetCurrent"), event)
    return event


def test_a_context_event_covers_earlier_work_on_every_stream_and_no_later_work(cu):
    block, streams = cu.alloc(), [cu.stream(), cu.stream(blocking=True), 2]
    for index, stream in enumerate(streams):
        cu.fill(block + index, 1, stream)
    cu.ok("StreamDestroy_v2", streams[1])
    first = record_context(cu)
    cu.fill(block + 3, 2, streams[0])
    second = record_context(cu)
    assert cu.EventQuery(first) == NOT_READY
    cu.ok("EventSynchronize", first)
    assert cu.read(block, 4) == [1, 1, 1, 0]
    assert cu.EventQuery(second) == NOT_READY
    cu.ok("EventSynchronize", second)
    assert cu.read(block, 4) == [1, 1, 1, 2]


def test_a_context_event_is_done_once_each_stream_has_passed_it(cu):
    block, a, b = cu.alloc(), cu.stream(), cu.stream()
    assert cu.EventQuery(record_context(cu)) == 0
    cu.fill(block, 1, a)
    cu.fill(block + 1, 1, b)
    passed = cu.record(b)
    event = record_context(cu)
    cu.fill(block + 1, 2, b)
    cu.ok("StreamSynchronize", a)
    assert cu.EventQuery(event) == NOT_READY
    cu.ok("EventSynchronize", passed)
    assert (cu.EventQuery(event), cu.StreamQuery(b)) == (0, NOT_READY)


def test_a_stream_can_wait_for_a_context_event(cu):
    block, waiter = cu.alloc(), cu.stream()
    cu.fill(block, 1, cu.stream())
    cu.ok("StreamWaitEvent", waiter, record_context(cu), 0)
    cu.ok("StreamSynchronize", waiter)
    assert cu.read(block) == [1]


def test_a_context_wait_orders_later_work_on_any_stream_and_no_earlier_work(cu):
    block, producer, earlier = cu.alloc(), cu.stream(), cu.stream()
    cu.fill(block, 1, producer)
    cu.fill(block + 1, 1, earlier)
    cu.ok("CtxWaitEvent", cu.get("CtxGetCurrent"), cu.record(producer))
    cu.ok("StreamSynchronize", earlier)
    assert cu.StreamQuery(producer) == NOT_READY
    assert cu.read(block) == [1]


@pytest.mark.parametrize("call", ["CtxRecordEvent", "CtxWaitEvent"])
def test_context_events_spoil_every_capture(cu, call):
    event, streams = cu.get("EventCreate", 2), [cu.stream(), cu.stream()]
    for stream in streams:
        cu.ok("StreamBeginCapture_v2", stream, 2)
    assert getattr(cu, call)(cu.get("CtxGetCurrent"), event) == CAPTURE_UNSUPPORTED
    assert cu.caught("is capturing")
    assert [cu.StreamEndCapture(stream, cu.out) for stream in streams] == [CAPTURE_INVALIDATED] * 2


def test_an_older_driver_lacks_the_newer_calls(cu, sim):
    event, context = cu.get("EventCreate", 2), cu.get("CtxGetCurrent")
    sim.configure(driver_version=12020)
    assert cu.get("DriverGetVersion") == 12020
    assert cu.CtxRecordEvent(context, event) == cu.CtxWaitEvent(context, event) == NOT_SUPPORTED
    assert (cu.CtxSynchronize_v2(context), cu.CtxSynchronize()) == (NOT_SUPPORTED, 0)
    sim.configure(driver_version=12050)
    cu.ok("CtxRecordEvent", context, event)


def test_a_created_context_has_its_own_work_and_memory(cu):
    primary, shared = cu.get("CtxGetCurrent"), cu.alloc()
    created = cu.get("CtxCreate_v2", 0, cu.device)
    assert cu.get("CtxGetCurrent") == created != primary
    assert cu.get("CtxGetDevice") == cu.device
    own = cu.alloc(4 << 20)
    assert cu.get("PointerGetAttribute", 1, own) == created
    cu.fill(shared, 7)
    cu.ok("CtxSynchronize_v2", primary)
    assert cu.StreamQuery(0) == NOT_READY
    assert cu.CtxRecordEvent(primary, cu.get("EventCreate", 2)) == 400
    assert cu.caught("another context")
    cu.ok("CtxDestroy_v2", created)
    assert cu.get("CtxGetCurrent") == primary
    assert (cu.read(shared), cu.held()) == ([7], 2 << 20)
    assert cu.CtxGetId(created, ctypes.byref(ctypes.c_uint64())) == 709
