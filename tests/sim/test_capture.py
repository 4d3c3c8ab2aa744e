"""Capture, graphs and user objects."""

import ctypes

import pytest

GLOBAL, THREAD_LOCAL, RELAXED = MODES = 0, 1, 2
LEGACY, PER_THREAD, PAGE = 1, 2, 2 * 2**20


def begin(cu, mode=RELAXED, blocking=False):
    stream = cu.stream(blocking)
    cu.ok("StreamBeginCapture_v2", stream, mode)
    return stream


def instantiate(cu, stream):
    graph = cu.ask("StreamEndCapture", stream)
    executable = cu.get("GraphInstantiateWithFlags", graph, 0)
    cu.ok("GraphDestroy", graph)
    return executable


def end(cu, stream):
    return cu.StreamEndCapture(stream, None)


@pytest.mark.parametrize("capture_mode", MODES)
@pytest.mark.parametrize("thread_mode", MODES)
@pytest.mark.parametrize("own", [True, False])
def test_the_table_of_unsafe_calls(cu, capture_mode, thread_mode, own):
    def allocate():
        mode = ctypes.c_int(thread_mode)
        cu.ok("ThreadExchangeStreamCaptureMode", ctypes.byref(mode))
        status = cu.MemAlloc_v2(cu.out, 8)
        cu.ok("ThreadExchangeStreamCaptureMode", ctypes.byref(mode))
        assert mode.value == thread_mode
        return status

    stream = begin(cu, capture_mode)
    refused = RELAXED not in (capture_mode, thread_mode) if own else capture_mode == thread_mode == GLOBAL
    assert (allocate() if own else cu.in_thread(allocate), end(cu, stream)) == ((900, 901) if refused else (0, 0))
    assert not refused or cu.caught("cuMemAlloc: unsafe")


@pytest.mark.parametrize(
    "call",
    [
        "MemFree_v2(plain)",
        "MemHostAlloc(cu.out, 8, 0)",
        "MemCreate(cu.out, PAGE, cu.properties(), 0)",
        "MemSetAccess(base, PAGE, cu.access(), 1)",
        "MemUnmap(base, PAGE)",
        "EventQuery(event)",
        "EventSynchronize(event)",
        "StreamQuery(other)",
        "StreamSynchronize(other)",
        "MemcpyDtoHAsync_v2(bytes(8), plain, 8, other)",
    ],
)
def test_what_is_unsafe(cu, call):
    base, other = cu.reserve(PAGE), cu.stream()
    cu.map(base, cu.create())
    names = {"cu": cu, "PAGE": PAGE, "base": base, "other": other, "plain": cu.alloc(), "event": cu.record(other)}
    stream = begin(cu, GLOBAL)
    assert (eval(f"cu.{call}", names), cu.ask("StreamIsCapturing", stream), end(cu, stream)) == (900, 2, 901)
    assert cu.caught("unsafe during this thread's capture")


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("CtxSynchronize()", 900),
        ("StreamSynchronize(stream)", 900),
        ("StreamQuery(stream)", 900),
        ("StreamGetId(stream, cu.out)", 900),
        ("StreamWaitEvent(stream, outside, 0)", 905),
        ("StreamQuery(0)", 906),
        ("EventRecord(outside, 1)", 906),
        ("MemsetD8Async(plain, 0, 1, 0)", 906),
        ("EventQuery(inside)", 907),
        ("EventSynchronize(inside)", 907),
    ],
)
def test_what_no_mode_allows(cu, sim, call, error):
    names = {"cu": cu, "plain": cu.alloc(), "outside": cu.record(cu.stream())}
    stream = begin(cu, blocking=True)
    assert eval(f"cu.{call}", {**names, "stream": stream, "inside": cu.record(stream)}) == error
    assert cu.MemsetD8Async(names["plain"], 0, 1, stream) == end(cu, stream) == 901
    assert len(sim.violations()) == 1


@pytest.mark.parametrize(("blocking", "status"), [(True, 906), (False, 0)])
def test_asking_the_legacy_stream_does_no_harm(cu, blocking, status):
    stream = begin(cu, blocking=blocking)
    assert (cu.StreamIsCapturing(LEGACY, cu.out), end(cu, stream)) == (status, 0)


def test_which_streams_can_capture(cu):
    assert cu.StreamBeginCapture_v2(LEGACY, RELAXED) == 900 and cu.caught("legacy stream cannot capture")
    cu.ok("StreamBeginCapture_v2", PER_THREAD, RELAXED)
    assert cu.StreamBeginCapture_v2(PER_THREAD, RELAXED) == 401 and cu.caught("already capturing")
    assert cu.in_thread(lambda: cu.ask("StreamIsCapturing", PER_THREAD)) == 0
    assert (cu.ask("StreamIsCapturing", PER_THREAD), end(cu, PER_THREAD)) == (1, 0)


def test_a_strict_capture_ends_in_its_own_thread(cu):
    stream = begin(cu, THREAD_LOCAL)
    assert (cu.in_thread(lambda: end(cu, stream)), end(cu, stream)) == (908, 901)
    assert cu.caught("another thread")


def test_fork_and_join(cu, sim):
    def capture_id(stream):
        identity = ctypes.c_uint64()
        cu.ok("StreamGetCaptureInfo_v3", stream, cu.out, ctypes.byref(identity), None, None, None, None)
        return identity.value

    pointer, side, stream = cu.alloc(), cu.stream(), begin(cu)
    cu.fill(pointer, 1, stream, size=2)
    cu.ok("StreamWaitEvent", side, cu.record(stream), 0)
    assert capture_id(side) == capture_id(stream) != 0
    cu.fill(pointer, 2, side)
    cu.ok("StreamWaitEvent", stream, cu.record(side), 0)
    executable = instantiate(cu, stream)
    assert cu.ask("StreamIsCapturing", side) == 0
    sim.drain()
    assert cu.read(pointer, 2) == [0, 0]
    cu.ok("GraphLaunch", executable, side)
    cu.ok("GraphExecDestroy", executable)
    sim.drain()
    assert cu.read(pointer, 2) == [2, 1]


def test_a_fork_that_is_never_joined(cu):
    pointer, side, stream = cu.alloc(), cu.stream(), begin(cu)
    cu.ok("StreamWaitEvent", side, cu.record(stream), 0)
    cu.ok("StreamWaitEvent", stream, cu.record(side), 0)
    cu.fill(pointer, 2, side)
    assert end(cu, stream) == 904
    assert cu.caught("never joined")


def test_two_captures_cannot_merge(cu):
    first, second = begin(cu), begin(cu)
    assert (cu.StreamWaitEvent(first, cu.record(second), 0), end(cu, first), end(cu, second)) == (902, 901, 901)
    assert cu.caught("merge")


def test_a_graph_owns_no_memory(cu, sim):
    pointer, stream = cu.alloc(), begin(cu)
    cu.fill(pointer, 1, stream)
    executable = instantiate(cu, stream)
    cu.ok("MemFree_v2", pointer)
    assert cu.alloc() == pointer
    cu.ok("GraphLaunch", executable, stream)
    cu.ok("GraphExecDestroy", executable)
    sim.drain()
    assert cu.caught("was unmapped or freed")


def attach_user_object(cu, stream, destructor):
    graph = ctypes.c_uint64()
    cu.ok("StreamGetCaptureInfo_v2", stream, cu.out, None, ctypes.byref(graph), None, None)
    user_object = cu.get("UserObjectCreate", 42, destructor, 1, 1)
    cu.ok("GraphRetainUserObject", graph, user_object, 1, 1)
    return user_object


def test_a_user_object_outlives_the_graph_its_executables_and_their_launches(cu, sim):
    released, stream = [], begin(cu)
    destructor = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(released.append)
    user_object = attach_user_object(cu, stream, destructor)
    assert cu.UserObjectRelease(user_object, 1) == 1 and cu.caught("does not own")
    executable = instantiate(cu, stream)
    cu.ok("GraphLaunch", executable, stream)
    cu.ok("GraphExecDestroy", executable)
    assert released == []
    sim.drain()
    assert released == [42]


@pytest.mark.parametrize("ending", ["invalidated", "stream destroyed"])
def test_a_failed_capture_releases_its_user_objects(cu, sim, ending):
    released, stream = [], begin(cu)
    destructor = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(released.append)
    attach_user_object(cu, stream, destructor)
    if ending == "invalidated":
        assert (cu.StreamQuery(stream), cu.StreamEndCapture(stream, cu.out), len(sim.violations())) == (900, 901, 1)
    else:
        cu.ok("StreamDestroy_v2", stream)
    assert released == [42]
