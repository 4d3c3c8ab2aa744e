"""What the pool assumes of devices and contexts, and how it learns that one is no longer the one that it knew."""

import ctypes
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_char_p, c_int, c_uint64

from cupool._util.sizes import format_bytes
from cupool.cli._doctor.checks import data, driver
from cupool.cli._doctor.checks.check import Checklist
from cupool.cli._doctor.checks.data import PAGE
from cupool.cli._doctor.checks.errors import InconclusiveError, UnavailableError, expect
from cupool.cli._doctor.checks.rig import Rig
from cupool.cli._doctor.outcome import Feature

CHECKS = Checklist()
LAST_CHECKS = Checklist()


def _context_id(context: int) -> int:
    """The context must be alive, or the call is undefined."""
    context_id = c_uint64()
    driver.call("cuCtxGetId", context, byref(context_id))
    return context_id.value


def _is_active() -> bool:
    active = c_int()
    driver.call("cuDevicePrimaryCtxGetState", 0, byref(c_int()), byref(active))
    return bool(active.value)


@CHECKS.add(
    Feature.EVERYTHING,
    "The driver describes itself and the GPU",
    *("cuDriverGetVersion", "cuGetErrorName", "cuDeviceGetCount", "cuDeviceGetName", "cuDeviceGetAttribute"),
    *("cuDeviceTotalMem", "cuMemGetInfo"),
)
def description(rig: Rig) -> None:
    name = ctypes.create_string_buffer(128)
    driver.ask("cuDriverGetVersion")
    driver.call("cuGetErrorName", driver.OUT_OF_MEMORY, byref(c_char_p()))
    driver.call("cuDeviceGetName", name, len(name), 0)
    driver.attribute(driver.ATTRIBUTE_VMM)
    expect(driver.ask("cuDeviceGetCount"), "the driver counts no GPU, although one is in use")
    size, free = driver.ask("cuDeviceTotalMem_v2", 0), driver.memory_info()[0]
    expect(free <= size, f"the GPU is said to have {format_bytes(size)}, but {format_bytes(free)} free")


@CHECKS.add(
    Feature.EVERYTHING,
    "A new thread can enter the GPU's context and leave it again",
    *("cuDevicePrimaryCtxRetain", "cuDevicePrimaryCtxGetState", "cuCtxGetId", "cuCtxGetCurrent", "cuCtxGetDevice"),
    *("cuCtxPushCurrent", "cuCtxPopCurrent", "cuCtxSetCurrent"),
)
def new_thread(rig: Rig) -> None:
    """Allocations and frees come from any thread, and must leave its context as it was."""
    context_id = _context_id(rig.context)

    def visit() -> None:
        before = driver.ask("cuCtxGetCurrent")
        expect(_is_active(), "the GPU is said to have no context, although one is in use")
        primary = driver.ask("cuDevicePrimaryCtxRetain", 0)
        driver.arrange("cuDevicePrimaryCtxRelease_v2", 0)
        expect(primary == rig.context, "CuPy does not use the GPU's primary context")
        expect(_context_id(primary) == context_id, "the context has another id in another thread")
        with driver.entered(primary):
            expect(driver.ask("cuCtxGetCurrent") == primary, "the context did not become current")
            expect(driver.ask("cuCtxGetDevice") == 0, "the context is said to be on another GPU")
        expect(driver.ask("cuCtxGetCurrent") == before, "the thread did not get its earlier context back")
        driver.call("cuCtxSetCurrent", primary)
        expect(driver.ask("cuCtxGetCurrent") == primary, "the context did not stay current")

    with ThreadPoolExecutor(1) as thread:
        thread.submit(visit).result()


@LAST_CHECKS.add(Feature.NOTHING, "A forked process is told that it cannot use CUDA", "cuInit")
def fork(rig: Rig) -> None:
    driver.call("cuInit", 0)
    with warnings.catch_warnings(action="ignore"):  # Python warns of a fork in a process with threads
        child = os.fork()
    if not child:
        os._exit(min(driver.attempt("cuInit", 0), 255))
    result = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    expect(result == driver.NOT_INITIALIZED, f"cuInit answered {result} there")


@LAST_CHECKS.add(Feature.CONTEXTS, "A second context has an id of its own, and can use the pool's memory", "cuCtxGetId")
def other_context(rig: Rig) -> None:
    address = rig.chunks.span(False) if driver.attribute(driver.ATTRIBUTE_VMM) else rig.plain(PAGE)
    context = c_uint64()
    try:
        driver.arrange("cuCtxCreate_v2", byref(context), 0, 0)
    except InconclusiveError as error:
        raise UnavailableError("this GPU allows no second context") from error
    try:
        context_id = _context_id(context.value)  # to the core, 0 means the primary context
        expect(context_id not in (0, _context_id(rig.context)), "it cannot be told from the first by its id")
        words = data.scramble(address, PAGE)
    finally:
        driver.arrange("cuCtxDestroy_v2", context)
        driver.call("cuCtxSetCurrent", rig.context)
    data.expect_stored(address, words, "what the second context wrote")


@LAST_CHECKS.add(
    Feature.RESET,
    "A reset of the GPU can be noticed, and the pool's memory can be released after it",
    *("cuDevicePrimaryCtxGetState", "cuDevicePrimaryCtxRetain", "cuCtxGetId"),
    resets_context=True,
)
def reset(rig: Rig) -> None:
    """From the reset until the context is retained again, no call names it and no thread has it current."""
    before = _context_id(rig.context)
    chunks = rig.chunks if driver.attribute(driver.ATTRIBUTE_VMM) else None
    if chunks:
        chunks.lane(False)
    driver.call("cuCtxSetCurrent", None)
    driver.arrange("cuDevicePrimaryCtxReset_v2", 0)
    expect(not _is_active(), "the context is still said to be active")
    if chunks:
        chunks.close()
    context = driver.ask("cuDevicePrimaryCtxRetain", 0)
    expect(context == rig.context, "the new context has another handle than the old one")
    expect(_context_id(context) != before, "the new context has the old one's id")
