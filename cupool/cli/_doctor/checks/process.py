"""How the pool learns that a context, or its whole process, is no longer the one that it knew."""

import os
import warnings
from ctypes import byref, c_uint64

from cupool.cli._doctor.checks import data, driver
from cupool.cli._doctor.checks.check import Checklist
from cupool.cli._doctor.checks.data import PAGE
from cupool.cli._doctor.checks.errors import UnavailableError, expect
from cupool.cli._doctor.checks.rig import Rig
from cupool.cli._doctor.outcome import Feature

CHECKS = Checklist()

_NOT_INITIALIZED = 3
_INVALID_CONTEXT = 201
_CONTEXT_IS_DESTROYED = 709


@CHECKS.add(Feature.NOTHING, "A forked child is told that it cannot use CUDA")
def fork(rig: Rig) -> None:
    """Only the wording of an error rests on this."""
    with warnings.catch_warnings(action="ignore"):  # Python warns of a fork in a process with threads
        child = os.fork()
    if not child:
        os._exit(min(driver.attempt("cuInit", 0), 255))
    result = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    expect(result == _NOT_INITIALIZED, f"cuInit answered {result}")


def _context_id(context: int) -> int | None:
    """None if the context is said to be destroyed. It must be retained, or the call is undefined."""
    context_id = c_uint64()
    result = driver.attempt("cuCtxGetId", context, byref(context_id))
    if result in (_INVALID_CONTEXT, _CONTEXT_IS_DESTROYED):
        return None
    if result:
        raise driver.CallError("cuCtxGetId", result)
    return context_id.value


@CHECKS.add(Feature.CONTEXTS, "A context that is not primary can use the pool's memory")
def other_context(rig: Rig) -> None:
    address = rig.chunks.span(False) if driver.attribute(driver.ATTRIBUTE_VMM) else rig.plain(PAGE)
    try:
        context = driver.ask("cuCtxCreate_v2", 0, 0)
    except driver.CallError as error:
        raise UnavailableError(f"the device allows no second context: {error}") from error
    try:
        words = data.scramble(address, PAGE)
    finally:
        driver.call("cuCtxDestroy_v2", context)
        driver.call("cuCtxSetCurrent", rig.context)
    data.expect_stored(address, words, "what the other context wrote")


@CHECKS.add(Feature.RESET, "A reset keeps the context's handle, and changes its id", resets_context=True)
def reset(rig: Rig) -> None:
    before = _context_id(rig.context)
    driver.call("cuDevicePrimaryCtxReset_v2", 0)
    expect(_context_id(rig.context) != before, "the context has its old id after the reset")
    expect(driver.ask("cuDevicePrimaryCtxRetain", 0) == rig.context, "the new context has another handle")
    expect(_context_id(rig.context) not in (before, None), "the new context has no id of its own")
