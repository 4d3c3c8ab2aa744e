"""Events for a whole context, contexts that are not primary or are dead, and older drivers."""

import pytest

MiB = 2**20
OUT_OF_MEMORY, DESTROYED = 2, 709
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


@pytest.mark.parametrize("ending", ["destroyed", "released"])
@pytest.mark.parametrize(
    "call",
    [
        "CtxGetId(dead, cu.out)",
        "CtxGetDevice_v2(cu.out, dead)",
        "CtxSetCurrent(dead)",
        "CtxPushCurrent_v2(dead)",
        "CtxSynchronize_v2(dead)",
        "CtxRecordEvent(dead, event)",
        "CtxWaitEvent(dead, event)",
        "CtxEnablePeerAccess(dead, 0)",
        "MemcpyPeer(block, live, block + 1, dead, 1)",
        "MemcpyPeerAsync(block, dead, block + 1, live, 1, 0)",
    ],
)
def test_a_call_on_a_context_that_has_ended_is_a_violation(cu, ending, call):
    names = {"cu": cu, "live": cu.get("CtxGetCurrent"), "block": cu.alloc(), "event": cu.get("EventCreate", 2)}
    if ending == "destroyed":
        dead = cu.get("CtxCreate_v2", 0, cu.device)
        cu.ok("CtxDestroy_v2", dead)
    else:
        dead = cu.get("DevicePrimaryCtxRetain", cu.device - 1)
        cu.ok("DevicePrimaryCtxRelease_v2", cu.device - 1)
    assert eval(f"cu.{call}", {**names, "dead": dead}) == DESTROYED
    assert cu.caught(f"context {dead:#x} was destroyed")
    assert cu.get("CtxGetCurrent") == names["live"]


def test_a_thread_may_ask_about_its_own_context_after_another_has_destroyed_it(cu):
    created = cu.get("CtxCreate_v2", 0, cu.device)
    cu.in_thread(lambda: cu.ok("CtxDestroy_v2", created))
    assert cu.CtxGetId(0, cu.out) == cu.CtxGetId(created, cu.out) == cu.CtxGetDevice(cu.out) == DESTROYED
    assert cu.get("CtxPopCurrent_v2") == created


def test_a_reset_context_stays_dead_until_it_is_retained_again(cu, sim):
    device = cu.device + 1
    context = cu.get("DevicePrimaryCtxRetain", device)
    cu.ok("DevicePrimaryCtxReset_v2", device)
    assert cu.CtxSetCurrent(context) == cu.CtxPushCurrent_v2(context) == cu.CtxGetId(context, cu.out) == DESTROYED
    assert device not in sim.active_contexts() and sim.violations() == []
    assert cu.get("DevicePrimaryCtxRetain", device) == context
    cu.ok("CtxSetCurrent", context)
    cu.alloc()


def test_the_runtime_retains_a_reset_context_by_itself(cu, sim, cupy):
    cu.ok("DevicePrimaryCtxReset_v2", cu.device)
    assert cupy.cuda.runtime.getDevice() == cu.device and cu.device not in sim.active_contexts()
    cupy.cuda.runtime.malloc(8)
    assert cu.held() == 2 * MiB


def test_each_context_takes_device_memory_when_asked_to(cu, sim):
    sim.configure(capacity="100MiB", context_bytes="30MiB")
    assert (cu.get("MemGetInfo_v2", cu.out), cu.held()) == (70 * MiB, 0)
    created = cu.get("CtxCreate_v2", 0, cu.device)
    assert cu.MemCreate(cu.out, 42 * MiB, cu.properties(), 0) == cu.MemAlloc_v2(cu.out, 42 * MiB) == OUT_OF_MEMORY
    cu.ok("CtxDestroy_v2", created)
    cu.create(42 * MiB)
    assert cu.CtxCreate_v2(cu.out, 0, cu.device) == OUT_OF_MEMORY
    cu.create(72 * MiB, device=cu.device + 1)
    assert cu.DevicePrimaryCtxRetain(cu.out, cu.device + 1) == OUT_OF_MEMORY
    assert cu.device + 1 not in sim.active_contexts()


@pytest.mark.parametrize("streams", ["lazy", "eager"])
def test_a_fresh_context_event_can_be_pending_on_an_idle_context(cu, sim, streams):
    sim.configure(fresh_fences="pending", streams=streams)
    cu.ok("CtxSynchronize")
    event = record_context(cu)
    assert [cu.EventQuery(event), cu.EventQuery(event)] == [NOT_READY, 0]


@pytest.mark.parametrize("wait", ["event", "context", "stream"])
def test_a_fresh_context_event_is_complete_after_a_wait_for_it(cu, sim, wait):
    sim.configure(fresh_fences="pending")
    event = record_context(cu)
    if wait == "event":
        cu.ok("EventSynchronize", event)
    elif wait == "context":
        cu.ok("CtxSynchronize")
    else:
        cu.ok("StreamWaitEvent", 0, event, 0)
        cu.ok("StreamSynchronize", 0)
    assert cu.EventQuery(event) == 0
