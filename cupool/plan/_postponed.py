"""Clean-up that a finalizer could not do at once, most often because it ran in a host callback.

CUDA may not be called there. The work is done when a plan next allocates, or after the next garbage collection in one
of the program's own threads. Every pool, CuPy's included, collects garbage before it reports that memory has run out.
"""

import gc
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from cupool._cupy.interrupts import finalizer
from cupool._native import core, lib

_jobs: deque[Callable[[], object]] = deque()


def postpone(job: Callable[[], object]) -> None:
    """Keep `job`, and all that it refers to, until it can be called. This takes no lock."""
    _jobs.append(job)
    if _after_collection not in gc.callbacks:
        gc.callbacks.append(_after_collection)


def catch_up() -> None:
    """For a thread that may call CUDA. It does nothing during a capture, which a job's waits could spoil."""
    while _jobs and not lib.cp_capture_is_open():
        _run_oldest()


def _run_oldest() -> None:
    job = None
    try:
        with suppress(IndexError):  # another thread took the last one
            job = _jobs.popleft()
        if job:
            job()
    except KeyboardInterrupt:
        if job:
            _jobs.appendleft(job)
        raise


@finalizer
def _after_collection(phase: str, details: dict[str, int]) -> None:
    if _jobs and phase == "stop" and core.may_call_cuda():
        catch_up()
