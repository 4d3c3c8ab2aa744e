"""What the programs in this folder have in common."""

import contextlib
import ctypes
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import cupy
import cupyx
import pytest
from blocks import stream
from cupy.cuda import runtime
from proof.program import DRIVER

PATIENCE = 30  # seconds, after which a thread is taken to hang
# A deadlock in C never returns to the interpreter, where a signal's handler would run.
may_deadlock = pytest.mark.timeout(4 * PATIENCE, method="thread")
ANNOUNCED_KINDS = ("non_blocking", "blocking", "per_thread", "external")  # whose end the pool hears of
STREAM_KINDS = (*ANNOUNCED_KINDS, "library")


def empty(size):
    return cupy.empty(size, "uint8")


def pinned(size):
    return cupyx.empty_pinned(size, "uint8")


def filled(size, value):
    """The write is queued on the current stream."""
    array = empty(size)
    array.data.memset_async(value, size)
    return array


def values(array):
    """The distinct bytes of a sample that no overlap of a page or more can slip through."""
    sample = array.get() if isinstance(array, cupy.ndarray) else array
    return {*sample[::4096].tolist(), int(sample[-1])}


def copy(target, source, on=None):
    target.data.copy_from_device_async(source.data, source.nbytes, on)


def in_a_thread(function, *arguments):
    """The thread has ended by the time that this returns."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


def external(handle):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return cupy.cuda.ExternalStream(handle)


@contextlib.contextmanager
def temporary_stream(kind):
    """It is current in the block, and destroyed after. A "library" destroys its stream without a word to CuPy."""
    if kind in ("external", "library"):
        handle = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
        try:
            with external(handle) as made:
                yield made
        finally:
            runtime.streamDestroy(handle) if kind == "external" else DRIVER.cuStreamDestroy_v2(ctypes.c_void_p(handle))
    else:
        with (
            cupy.cuda.Stream.ptds if kind == "per_thread" else cupy.cuda.Stream(non_blocking=kind != "blocking") as made
        ):
            yield made


class Receive:
    """A stream that is blocked for ever. The simulator runs its work only for a wait, which on a GPU would hang."""

    def __init__(self):
        self.stream, self._runs = stream(), []
        self.stream.launch_host_func(self._runs.append, None)

    @property
    def was_awaited(self):
        return bool(self._runs)


@contextlib.contextmanager
def thread_blocked_in(call):
    """Throughout the block, another thread is inside `call`, whose wait for the GPU ends only after the block."""
    entered, matched, in_time, receive = threading.Event(), threading.Event(), [], stream()

    def wait_for_the_send(_):
        entered.set()
        in_time.append(matched.wait(PATIENCE))

    receive.launch_host_func(wait_for_the_send, None)
    with ThreadPoolExecutor(1) as thread:
        outcome = thread.submit(call)
        try:
            assert entered.wait(PATIENCE), "the call did not wait for the GPU"
            yield
        finally:
            matched.set()
        outcome.result()
    assert in_time == [True], "the block waited for the blocked thread"
