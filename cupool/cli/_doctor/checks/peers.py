"""What the pool assumes when a program uses a second GPU."""

import ctypes
from ctypes import byref, c_uint64

import cupy

from cupool.cli._doctor.checks import data, driver, kernels
from cupool.cli._doctor.checks.check import Checklist
from cupool.cli._doctor.checks.data import PAGE, expect_equal, expect_stored
from cupool.cli._doctor.checks.errors import UnavailableError, expect, first_line
from cupool.cli._doctor.checks.rig import PEEK_BYTES, Rig, new_stream, require_pending
from cupool.cli._doctor.outcome import Feature

CHECKS = Checklist()
runtime = cupy.cuda.runtime


def _second_rig(rig: Rig, *, peer: bool) -> Rig:
    """The same rig on device 1. With `peer`, that device must be able to reach the memory of device 0."""
    if runtime.getDeviceCount() < 2:
        raise UnavailableError("there is no second GPU")
    if peer and not driver.ask("cuDeviceCanAccessPeer", 1, 0):
        raise UnavailableError("the second GPU cannot reach the first one's memory")
    try:
        with cupy.cuda.Device(1):
            kernels.warm_up()
    except (runtime.CUDARuntimeError, MemoryError) as error:
        raise UnavailableError(f"the second GPU is full or taken: {first_line(error)}") from error
    with cupy.cuda.Device(1):
        second = Rig(rig.outcome, rig.stall_seconds, rig.undo)
    rig.undo.callback(cupy.cuda.Device(1).synchronize)
    return second


@CHECKS.add(
    Feature.VMM, "A second GPU can be given access to the pool's memory", "cuDeviceCanAccessPeer", "cuMemSetAccess"
)
def peer_grant(rig: Rig) -> None:
    _second_rig(rig, peer=True)
    kernels.require_results()
    alias, (home,) = rig.chunks.lane(False)
    rig.chunks.grant(alias, PAGE, driver.read_write(driver.Location(driver.LOCATION_DEVICE, 1)))
    words = data.scramble(home, PAGE)
    with cupy.cuda.Device(1):
        kernels.add(alias, PAGE, 1)
        runtime.deviceSynchronize()
    expect_stored(home, words + 1, "what the second GPU's kernel wrote")


@CHECKS.add(
    Feature.SEVERAL_GPUS, "A pointer query reveals whether a second GPU has peer access", "cuPointerGetAttribute"
)
def peer_access_shows(rig: Rig) -> None:
    """The pool waits for another thread's GPU only if that could be reading its memory."""
    second = _second_rig(rig, peer=True)

    def seems_enabled() -> bool:
        address = rig.plain(1)
        with driver.entered(second.context):
            result = driver.attempt("cuPointerGetAttribute", byref(c_uint64()), driver.POINTER_DEVICE_ADDRESS, address)
        return result != driver.INVALID_VALUE

    expect(not seems_enabled(), "access seems to be on while it is off, so cupool would wait for unrelated GPUs")
    with driver.entered(second.context):
        driver.arrange("cuCtxEnablePeerAccess", rig.context, 0)
    try:
        expect(seems_enabled(), "access seems to be off while it is on, so cupool could release memory that is in use")
    finally:
        with driver.entered(second.context):
            driver.arrange("cuCtxDisablePeerAccess", rig.context)


@CHECKS.add(Feature.SEVERAL_GPUS, "A stream can wait for an event of a second GPU", "cuStreamWaitEvent")
def peer_event(rig: Rig) -> None:
    second, waiter, address = _second_rig(rig, peer=False), new_stream(), rig.plain(PEEK_BYTES)
    with cupy.cuda.Device(1):
        busy, event = new_stream(), second.event()
        work = second.late_work(busy)
        driver.call("cuEventRecord", event, busy.ptr)
    require_pending(work)
    driver.call("cuStreamWaitEvent", waiter.ptr, event, 0)
    rig.peek(address, waiter)
    waiter.synchronize()
    expect(work.all(), "the stream went on before the second GPU had finished")


@CHECKS.add(
    Feature.SEVERAL_GPUS,
    "Freeing pinned memory does not harm a second GPU's copy from it",
    *("cuMemHostAlloc", "cuMemFreeHost"),
)
def pinned_free_waits(rig: Rig) -> None:
    """Before it releases pinned memory, the pool does not wait for the GPUs of other threads."""
    second = _second_rig(rig, peer=False)
    with cupy.cuda.Device(1):
        stream, target = new_stream(), second.plain(PEEK_BYTES)
    source = driver.ask("cuMemHostAlloc", PAGE, driver.HOST_ALLOC_PORTABLE)
    ctypes.memset(source, 7, PAGE)
    with cupy.cuda.Device(1):
        work = second.late_work(stream)
        driver.call("cuMemcpyHtoDAsync_v2", target, source, PEEK_BYTES, stream.ptr)
        peek = second.peek(target, stream)
    work_at_the_free = work.copy()
    driver.call("cuMemFreeHost", source)
    require_pending(work_at_the_free)
    rig.pinned(PAGE)[:] = 8
    stream.synchronize()
    expect_equal(peek, 7, "a copy that was queued before the free")
