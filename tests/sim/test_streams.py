"""Streams run only the work that they must."""

import ctypes
import threading

import pytest

NOT_READY, LEGACY, PER_THREAD = 600, 1, 2
HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def test_only_a_wait_runs_work(cu, sim):
    pointer, first, second = cu.alloc(), cu.stream(), cu.stream()
    cu.fill(pointer, 1, first)
    cu.fill(pointer, 2, second)
    assert [cu.StreamQuery(first), cu.StreamQuery(first)] == [NOT_READY] * 2
    cu.ok("StreamSynchronize", second)
    sim.drain(first)
    assert sim.waits() == 1
    assert cu.read(pointer) == [1]


def test_an_event_orders_only_the_work_before_it(cu):
    pointer, first, second = cu.alloc(), cu.stream(), cu.stream()
    cu.fill(pointer, 1, first, size=2)
    event = cu.record(first)
    cu.ok("StreamWaitEvent", second, event, 0)
    cu.fill(pointer + 2, 3, first)
    cu.ok("EventRecord", event, first)
    cu.fill(pointer, 2, second)
    cu.ok("StreamSynchronize", second)
    assert (cu.read(pointer, 3), cu.EventQuery(event)) == ([2, 1, 0], NOT_READY)
    cu.ok("EventSynchronize", event)
    assert cu.read(pointer, 3) == [2, 1, 3]


def test_an_unrecorded_event_is_complete(cu):
    assert cu.EventQuery(cu.get("EventCreate", 0)) == 0


@pytest.mark.parametrize("kind", ["blocking", "per thread", "non-blocking"])
@pytest.mark.parametrize("legacy_first", [True, False])
def test_the_legacy_stream_orders_with_blocking_streams(cu, kind, legacy_first):
    pointer, stream = cu.alloc(), PER_THREAD if kind == "per thread" else cu.stream(kind == "blocking")
    first, second = (LEGACY, stream) if legacy_first else (stream, LEGACY)
    cu.fill(pointer, 1, first)
    cu.fill(pointer + 1, 2, second)
    cu.ok("EventSynchronize", cu.record(second))
    assert cu.read(pointer, 2) == [kind != "non-blocking", 2]


def test_an_event_on_the_legacy_stream_is_a_barrier(cu):
    pointer, first, second = cu.alloc(), cu.stream(True), cu.stream(True)
    cu.fill(pointer, 1, first)
    assert cu.StreamQuery(LEGACY) == 0
    cu.fill(pointer + 1, 2, second)
    cu.ok("StreamSynchronize", second)
    assert cu.read(pointer) == [0]
    cu.record(LEGACY)
    cu.fill(pointer + 1, 2, second)
    cu.ok("StreamSynchronize", second)
    assert cu.read(pointer) == [1]


def test_each_thread_has_its_own_default_stream(cu, sim):
    pointer = cu.alloc()
    other = cu.in_thread(lambda: (cu.fill(pointer, 1, PER_THREAD), cu.ask("StreamGetId", PER_THREAD)))[1]
    assert len({other, cu.ask("StreamGetId", PER_THREAD), cu.ask("StreamGetId", LEGACY)}) == 3
    cu.ok("StreamSynchronize", PER_THREAD)
    assert cu.read(pointer) == [0]
    cu.ok("CtxSynchronize")
    assert cu.read(pointer) == [1]


def test_a_destroyed_stream_keeps_its_work_and_loses_its_handle(cu, sim):
    pointer, stream = cu.alloc(), cu.stream()
    identity = cu.ask("StreamGetId", stream)
    cu.fill(pointer, 1, stream)
    cu.ok("StreamDestroy_v2", stream)
    for call in ("StreamQuery", "StreamIsCapturing", "StreamGetId", "StreamDestroy_v2"):
        assert getattr(cu, call)(stream, cu.out) == 400
        assert cu.caught("is destroyed")
    assert cu.stream() == stream
    assert cu.ask("StreamGetId", stream) != identity
    cu.ok("StreamSynchronize", stream)
    assert cu.read(pointer) == [0]
    sim.drain()
    assert cu.read(pointer) == [1]


def test_a_dead_event(cu):
    cu.ok("EventDestroy_v2", event := cu.record(0))
    assert cu.EventQuery(event) == 400
    assert cu.caught("cuEventQuery: event .* is destroyed")


def test_events_are_recorded_in_their_context_and_awaited_anywhere(cu):
    pointer, stream = cu.alloc(), cu.stream()
    cu.fill(pointer, 1, stream)
    event = cu.record(stream)
    cu.ok("CtxSetCurrent", cu.get("DevicePrimaryCtxRetain", cu.device + 1))
    assert cu.EventRecord(event, LEGACY) == 400
    assert cu.caught("different contexts")
    cu.ok("CtxSynchronize")
    assert cu.EventQuery(event) == NOT_READY
    cu.ok("StreamWaitEvent", LEGACY, event, 0)
    cu.ok("CtxSynchronize")
    assert cu.EventQuery(event) == 0


def test_eager_streams(cu, sim):
    pointer, stream = cu.alloc(), cu.stream()
    sim.configure(streams="eager")
    cu.fill(pointer, 1, stream)
    assert (cu.StreamQuery(stream), cu.EventQuery(cu.record(stream)), cu.read(pointer)) == (0, 0, [1])


def test_busy_streams(cu, sim):
    stream = cu.stream()
    sim.drain()
    sim.configure(streams="busy")
    assert cu.StreamQuery(stream) == cu.StreamQuery(LEGACY) == NOT_READY
    for wait in (sim.drain, cu.CtxSynchronize, lambda: cu.StreamSynchronize(stream)):
        event = cu.record(stream)
        assert cu.EventQuery(event) == NOT_READY
        wait()
        assert [cu.EventQuery(event), cu.StreamQuery(stream), cu.StreamQuery(stream)] == [0, 0, NOT_READY]


def test_a_callback_may_not_call_the_driver(cu, sim):
    results = []
    callback = HostFunction(lambda _: results.append(cu.StreamQuery(LEGACY)))
    cu.ok("LaunchHostFunc", LEGACY, callback, 0)
    sim.drain()
    assert results == [800]
    assert cu.caught("cuStreamQuery: called from a host callback")


def test_a_running_callback_holds_up_only_its_own_stream(cu, sim):
    pointer, stream, entered, proceed = cu.alloc(), cu.stream(), threading.Event(), threading.Event()
    callback = HostFunction(lambda _: (entered.set(), proceed.wait(60)))
    cu.ok("LaunchHostFunc", stream, callback, 0)
    cu.fill(pointer, 1, stream)
    waiters = [threading.Thread(target=cu.StreamSynchronize, args=[stream]) for _ in range(2)]
    for waiter in waiters:
        waiter.start()
    assert entered.wait(60)
    assert (cu.read(pointer), cu.StreamQuery(stream)) == ([0], NOT_READY)
    proceed.set()
    for waiter in waiters:
        waiter.join()
    assert cu.read(pointer) == [1]
