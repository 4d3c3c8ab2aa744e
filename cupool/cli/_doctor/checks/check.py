"""One check, and how its ending becomes an outcome."""

import contextlib
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import cupy

from cupool import sim
from cupool._util.errors import DriverError
from cupool.cli._doctor.checks import driver
from cupool.cli._doctor.checks.errors import (
    InconclusiveError,
    RefutedError,
    StallEndedError,
    UnavailableError,
    expect,
    first_line,
)
from cupool.cli._doctor.checks.rig import Rig
from cupool.cli._doctor.outcome import Feature, Outcome, Status

Body = Callable[[Rig], None]

_STALL_SECONDS = (0.05, 0.5)  # the second is for another try
_DRIVER_ERRORS = (driver.CallError, DriverError, cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError)
_LIBRARY_ERRORS = ("CuFFTError", "CUBLASError")  # by name, because importing one loads its library


@dataclass(frozen=True)
class Check:
    name: str
    feature: Feature
    claim: str
    calls: tuple[str, ...]
    """The calls of the core whose behaviour the claim is about. The check makes each of them."""
    body: Body
    resets_context: bool = False

    def blank_outcome(self) -> Outcome:
        return Outcome(self.name, self.claim, self.feature, calls=self.calls)

    def run(self) -> Outcome:
        start = time.perf_counter()
        for stall_seconds in _STALL_SECONDS:
            outcome = self.blank_outcome()
            try:
                self._attempt(outcome, stall_seconds)
                outcome.status = Status.PASSED
            except Exception as error:
                outcome.status, outcome.reason = _judge(error)
                if isinstance(error, StallEndedError):
                    continue
            break
        outcome.seconds = time.perf_counter() - start
        return outcome

    def _attempt(self, outcome: Outcome, stall_seconds: float) -> None:
        undo = contextlib.ExitStack()
        try:
            self.body(Rig(outcome, stall_seconds, undo))
        except Exception:
            with contextlib.suppress(Exception):  # the first error is the one that explains the rest
                self._finish(undo)
            raise
        self._finish(undo)

    def _finish(self, undo: contextlib.ExitStack) -> None:
        try:
            if not self.resets_context:  # otherwise, all that was to be undone went with the context
                with undo:
                    driver.call("cuCtxSynchronize")  # a fault in a kernel shows only now
        finally:
            violations = sim.violations() if sim.enabled() else []
        expect(not violations, "; ".join(violations[:1]))


class Checklist(list[Check]):
    def add(self, feature: Feature, claim: str, *calls: str, resets_context: bool = False) -> Callable[[Body], Body]:
        """A decorator. The function gives the check its name."""

        def register(body: Body) -> Body:
            self.append(Check(body.__name__, feature, claim, calls, body, resets_context))
            return body

        return register


def _judge(error: Exception) -> tuple[Status, str]:
    """Only wrong data or a refusal by the driver counts against the machine."""
    if isinstance(error, UnavailableError | sim.NotSimulatedError):
        return Status.SKIPPED, str(error)
    if isinstance(error, InconclusiveError):
        return Status.UNFINISHED, str(error)
    if _is_shortage(error):
        return Status.UNFINISHED, f"there was too little free memory: {first_line(error)}"
    if isinstance(error, RefutedError):
        return Status.FAILED, str(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if Path(frame.filename).parent == Path(__file__).parent]
    place = [frame for frame in own if Path(frame.filename).name != "driver.py"][-1]
    reason = f"{first_line(error)}, at {Path(place.filename).name}:{place.lineno}"
    if isinstance(error, _DRIVER_ERRORS) or type(error).__name__ in _LIBRARY_ERRORS:
        return Status.FAILED, reason
    return Status.UNFINISHED, f"{type(error).__name__}: {reason}"


def _is_shortage(error: Exception) -> bool:
    if isinstance(error, driver.CallError):
        return error.result == driver.OUT_OF_MEMORY
    return isinstance(error, MemoryError)
