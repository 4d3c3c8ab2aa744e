"""How the pool learns that its memory is gone."""

import os
import warnings
from ctypes import byref, c_uint64

from cupool.cli._doctor.checks import driver
from cupool.cli._doctor.checks.check import Checklist
from cupool.cli._doctor.checks.errors import expect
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


@CHECKS.add(Feature.RESET, "A reset keeps the context's handle, and changes its id", resets_context=True)
def reset(rig: Rig) -> None:
    before, after = c_uint64(), c_uint64()
    driver.call("cuCtxGetId", rig.context, byref(before))
    driver.call("cuDevicePrimaryCtxReset_v2", 0)
    result = driver.attempt("cuCtxGetId", rig.context, byref(after))
    rig.note("cuCtxGetId then answers", result)
    if result not in (0, _INVALID_CONTEXT, _CONTEXT_IS_DESTROYED):
        raise driver.CallError("cuCtxGetId", result)
    expect(result or after.value != before.value, "the context has its old id after the reset")
    expect(driver.ask("cuDevicePrimaryCtxRetain", 0) == rig.context, "the new context has another handle")
    driver.call("cuCtxGetId", rig.context, byref(after))
    expect(after.value != before.value, "the new context has the old one's id")
