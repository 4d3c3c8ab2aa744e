"""What cupool assumes of the driver without a document that promises it. The simulator assumes the same.

Observations that the code does not depend on are recorded for the report, and not asserted.
"""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_uint64

import cupy
import numpy
import pytest
from blocks import M, stream
from gpu.rig import NOT_READY, add, as_array, ask, assert_computed, attempt, call, create, grant, map_chunk, stall
from support import run_python

import cupool
from cupool import sim

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]
runtime = cupy.cuda.runtime
SIZE = 8 * M
LEGACY = 1
CAPTURE_IMPLICIT = 906
SEMAPHORE = (c_uint64 * 8)()  # a driver thread may still post it after its test has failed


@pytest.fixture
def addresses(vmm):
    """Room for two chunks, which the test must leave unmapped."""
    start = ask("cuMemAddressReserve", 2 * SIZE, 2 * M, 0, 0)
    yield start, start + SIZE
    call("cuMemAddressFree", start, 2 * SIZE)


@pytest.fixture
def event():
    handle = ask("cuEventCreate", 2)
    yield handle
    call("cuEventDestroy_v2", handle)


def unmap(*starts):
    runtime.deviceSynchronize()
    for start in starts:
        call("cuMemUnmap", start, SIZE)


def holds(address, value):
    return (as_array(address, SIZE, "u1").get() == value).all()


def test_two_addresses_of_a_chunk_agree_in_stream_order(addresses):
    (old, new), handle, busy = addresses, create(SIZE), stream()
    map_chunk(old, SIZE, handle)
    try:
        with busy:
            stall(busy)
            runtime.memsetAsync(old, 1, SIZE, busy.ptr)
            map_chunk(new, SIZE, handle)  # while the work at the old address is still queued
            assert holds(new, 1)
            for address in [old, new] * 50:
                add(address, SIZE, 1)
            assert_computed(as_array(old, SIZE, "u4"), numpy.full(SIZE // 4, 0x01010101 + 100, "u4"), rtol=0)
    finally:
        unmap(old, new)
        call("cuMemRelease", handle)


def test_a_chunk_outlives_its_old_mapping_and_its_handle(addresses):
    (old, new), handle = addresses, create(SIZE)
    map_chunk(old, SIZE, handle)
    runtime.memset(old, 6, SIZE)
    map_chunk(new, SIZE, handle)
    unmap(old)
    call("cuMemRelease", handle)
    assert holds(new, 6)
    unmap(new)


def test_one_copy_may_span_two_chunks(addresses):
    host = numpy.random.default_rng(0).integers(256, size=2 * SIZE, dtype="u1")
    for start in addresses:
        map_chunk(start, SIZE, handle := create(SIZE))
        call("cuMemRelease", handle)
    both = as_array(addresses[0], 2 * SIZE, "u1")
    both.set(host)
    assert (both.get() == host).all()
    unmap(*addresses)


def test_auto_chooses_vmm_where_the_devices_allow_it(vmm, record_property):
    count, pool = runtime.getDeviceCount(), cupool.MemoryPool()
    peers = all(runtime.deviceCanAccessPeer(a, b) for a in range(count) for b in range(count) if a != b)
    pool.malloc(SIZE)
    record_property("devices are all peers", peers)
    record_property("RDMA flag offered", bool(ask("cuDeviceGetAttribute", 110, 0)))
    assert pool.backend == ("vmm" if peers else "malloc")


def test_plain_allocations_are_aligned(record_property):
    blocks = [cupy.cuda.Memory(size) for size in (1, 1, 256, 513, 4097, M + 1)]
    alignment = min(block.ptr & -block.ptr for block in blocks)
    record_property("least alignment of cuMemAlloc", alignment)
    assert alignment >= 256


def test_a_stream_id_is_never_reused(record_property):
    handles, ids = set(), set()
    for _ in range(20):
        handle, id = runtime.streamCreateWithFlags(1), c_uint64()
        call("cuStreamGetId", handle, byref(id))
        handles.add(handle)
        ids.add(id.value)
        runtime.streamDestroy(handle)
    record_property("distinct handles among 20 streams", len(handles))
    assert len(ids) == 20


def test_an_event_outlives_its_stream(event):
    doomed, block = stream(), cupy.cuda.Memory(SIZE)
    runtime.memsetAsync(block.ptr, 0, SIZE, doomed.ptr)
    stall(doomed)
    runtime.memsetAsync(block.ptr, 8, SIZE, doomed.ptr)
    call("cuEventRecord", event, doomed.ptr)
    del doomed
    assert attempt("cuEventQuery", event) in (0, NOT_READY)
    call("cuEventSynchronize", event)
    assert holds(block.ptr, 8)


def test_a_query_of_the_legacy_stream_sees_its_work_and_no_non_blocking_streams():
    apart = stream()
    stall(cupy.cuda.Stream.null)
    assert [attempt("cuStreamQuery", LEGACY) for _ in range(2)] == [NOT_READY, NOT_READY]
    cupy.cuda.Stream.null.synchronize()
    stall(apart)
    assert (attempt("cuStreamQuery", LEGACY), apart.done) == (0, False)


def test_an_event_on_the_legacy_stream_orders_a_non_blocking_one(event):
    waiter, block = stream(), cupy.cuda.Memory(SIZE)
    stall(cupy.cuda.Stream.null)
    runtime.memsetAsync(block.ptr, 1, SIZE, LEGACY)
    call("cuEventRecord", event, LEGACY)
    call("cuStreamWaitEvent", waiter.ptr, event, 0)
    runtime.memsetAsync(block.ptr, 2, SIZE, waiter.ptr)
    waiter.synchronize()
    assert holds(block.ptr, 2)


def test_a_new_thread_has_no_context_yet_may_ask_about_a_stream():
    own, context = stream(), ask("cuCtxGetCurrent")

    def questions():
        status, id, current = c_int(-1), c_uint64(), ask("cuCtxGetCurrent")
        results = attempt("cuStreamIsCapturing", own.ptr, byref(status)), attempt("cuCtxGetId", context, byref(id))
        return current, results, status.value

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(questions).result() == (0, (0, 0), 0)


@pytest.mark.parametrize("thread", ["same", "other"])
def test_relaxed_mode_allows_a_miss_during_a_global_capture(addresses, event, thread):
    capturer, other, context = stream(), stream(), ask("cuCtxGetCurrent")
    call("cuEventRecord", event, other.ptr)

    def miss():
        mode = c_int(runtime.streamCaptureModeRelaxed)
        call("cuThreadExchangeStreamCaptureMode", byref(mode))
        call("cuCtxPushCurrent_v2", context)
        try:
            assert {attempt("cuEventQuery", event), attempt("cuStreamQuery", other.ptr)} <= {0, NOT_READY}
            call("cuEventRecord", mark := ask("cuEventCreate", 2), other.ptr)
            call("cuEventSynchronize", mark)
            call("cuEventDestroy_v2", mark)
            ask("cuMemGetInfo_v2", byref(c_uint64()))
            map_chunk(addresses[0], SIZE, handle := create(SIZE))
            return [
                ("cuMemRelease", handle),
                ("cuMemAddressFree", ask("cuMemAddressReserve", SIZE, 2 * M, 0, 0), SIZE),
                ("cuMemFree_v2", ask("cuMemAlloc_v2", SIZE)),
                ("cuMemFree_v2", ask("cuMemAllocManaged", SIZE, 1)),
                ("cuMemFreeHost", ask("cuMemHostAlloc", SIZE, 1)),
            ]
        finally:
            ask("cuCtxPopCurrent_v2")
            call("cuThreadExchangeStreamCaptureMode", byref(mode))

    capturer.begin_capture(runtime.streamCaptureModeGlobal)
    try:
        with ThreadPoolExecutor(1) as worker:
            undoing = miss() if thread == "same" else worker.submit(miss).result()
        runtime.memsetAsync(addresses[0], 3, SIZE, capturer.ptr)
    finally:
        graph = capturer.end_capture()
    graph.launch(capturer)
    capturer.synchronize()
    assert holds(addresses[0], 3)
    unmap(addresses[0])
    for undo in undoing:
        call(*undo)


def test_an_event_from_before_a_capture_can_be_asked_during_it(event):
    capturer = stream()
    stall(capturer)
    call("cuEventRecord", event, capturer.ptr)
    capturer.begin_capture()
    try:
        stall(capturer, 0)
        assert attempt("cuEventQuery", event) in (0, NOT_READY)
        call("cuEventSynchronize", event)
    finally:
        capturer.end_capture()


def test_asking_the_legacy_stream_reveals_a_blocking_capture_and_spares_it():
    capturer = cupy.cuda.Stream()
    capturer.begin_capture()
    try:
        stall(capturer, 0)
        assert attempt("cuStreamIsCapturing", LEGACY, byref(c_int())) == CAPTURE_IMPLICIT
    finally:
        capturer.end_capture()


def test_a_user_object_lasts_until_the_last_launch_of_the_last_executable():
    libc = ctypes.CDLL(None)
    assert libc.sem_init(SEMAPHORE, 0, 0) == 0

    def released(within):
        deadline = time.monotonic() + within
        while (waiting := libc.sem_trywait(SEMAPHORE)) and time.monotonic() < deadline:
            time.sleep(0.005)
        return not waiting

    capturer, status, id, graph = stream(), c_int(), c_uint64(), c_uint64()
    call("cuStreamBeginCapture_v2", capturer.ptr, runtime.streamCaptureModeRelaxed)
    try:
        stall(capturer, 1)
        call("cuStreamGetCaptureInfo_v2", capturer.ptr, byref(status), byref(id), byref(graph), None, None)
        call("cuGraphRetainUserObject", graph, ask("cuUserObjectCreate", SEMAPHORE, libc.sem_post, 1, 1), 1, 1)
    finally:
        call("cuStreamEndCapture", capturer.ptr, byref(graph))
    executable = ask("cuGraphInstantiateWithFlags", graph, 0)
    call("cuGraphDestroy", graph)
    assert not released(0.1), "the executable did not inherit the reference"
    call("cuGraphLaunch", executable, capturer.ptr)
    call("cuGraphExecDestroy", executable)
    early = released(0.1)
    assert not early or capturer.done, "the reference ended while a launch was running"
    runtime.deviceSynchronize()
    assert early or released(5)


def test_a_reset_changes_the_context_id_and_a_forked_child_cannot_start(record_property):
    code = """
        import os, sys
        from ctypes import CDLL, byref, c_uint64
        import cupool.sim
        if sys.argv[1] == "True":
            cupool.sim.enable()
        driver, context, before, after = CDLL("libcuda.so.1"), c_uint64(), c_uint64(), c_uint64()
        assert not (driver.cuInit(0) or driver.cuDevicePrimaryCtxRetain(byref(context), 0))
        assert not driver.cuCtxGetId(context, byref(before))
        if not (child := os.fork()):
            os._exit(driver.cuInit(0))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
        assert not driver.cuDevicePrimaryCtxReset_v2(0)
        result = driver.cuCtxGetId(context, byref(after))
        print(result)
        assert result in (201, 709) or (result == 0 and after.value != before.value)
        assert not driver.cuDevicePrimaryCtxRetain(byref(after), 0)
        assert after.value == context.value
        assert not driver.cuCtxGetId(context, byref(after)) and after.value != before.value
    """
    record_property("cuCtxGetId after a reset", run_python(code, args=[sim.enabled()], timeout=40).stdout.strip())


def test_the_cost_of_memory_calls_when_idle_and_under_a_one_second_kernel(addresses, record_property):
    start, busy, made, blocks = addresses[0], stream(), {}, []
    pool = cupool.MemoryPool("vmm")
    steps = {
        "cuMemCreate": lambda: made.update(handle=create(SIZE)),
        "cuMemMap": lambda: call("cuMemMap", start, SIZE, 0, made["handle"], 0),
        "cuMemSetAccess": lambda: grant(start, SIZE),
        "cuMemUnmap": lambda: call("cuMemUnmap", start, SIZE),
        "cuMemRelease": lambda: call("cuMemRelease", made["handle"]),
        "cuMemAlloc": lambda: made.update(plain=ask("cuMemAlloc_v2", SIZE)),
        "cuMemFree": lambda: call("cuMemFree_v2", made["plain"]),
        "a miss in cupool": lambda: blocks.append(pool.malloc(SIZE)),
    }

    def microseconds(step):
        before = time.perf_counter()
        step()
        return (time.perf_counter() - before) * 1e6

    idle = numpy.median([[microseconds(step) for step in steps.values()] for _ in range(15)], axis=0)
    for (name, step), usual in zip(steps.items(), idle, strict=True):
        stall(busy, 1)
        assert not busy.done
        cost = microseconds(step)
        outcome = "waited for it" if busy.done else "did not wait"
        record_property(f"{name}, 8 MiB", f"{usual:,.0f} µs idle; {cost:,.0f} µs under the kernel, and {outcome}")
        busy.synchronize()


@pytest.mark.parametrize("kind", ["blocking", "per_thread"])
def test_an_event_on_a_blocking_stream_completes_after_the_legacy_streams_earlier_work(event, kind):
    blocking = cupy.cuda.Stream() if kind == "blocking" else cupy.cuda.Stream.ptds
    blocking.synchronize()
    stall(cupy.cuda.Stream.null)
    call("cuEventRecord", event, blocking.ptr)  # with no work of its own before it
    assert attempt("cuEventQuery", event) == NOT_READY
    call("cuEventSynchronize", event)
    assert attempt("cuStreamQuery", LEGACY) == 0
