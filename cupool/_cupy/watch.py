"""Learns of CuPy's MemoryHooks, captures and streams, by wrapping the calls that begin and end them.

Asking CuPy for hooks on every allocation would cost a quarter of a hit. A capture on a stream that no pool has seen
cannot be found by asking at all, yet waiting for the device would ruin it. And a pool may use a stream's handle only
if it will hear of that stream's end.
"""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from cupool._cupy import scratch
from cupool._cupy.interrupts import finalizer
from cupool._cupy.patches import Patches
from cupool._native import check, core, lib


class _Token:
    """Something to refer to weakly."""


after_captures: list[Callable[[], None]] = []
"""Each is called once, when the last capture ends."""
_entered: set[tuple[int, str]] = set()
_captures: dict[int, object] = {}  # those begun through CuPy, by the core's key for the stream
_thread = threading.local()
_started = False
_starting = threading.RLock()
_patches = Patches()


def start(cupy: ModuleType) -> None:
    """Calls nothing in CUDA, and does nothing the second time."""
    global _started
    with _starting:
        if not _started:
            _watch_hooks(cupy.cuda.MemoryHook)
            _watch_streams(cupy.cuda)
            _started = True


def stop_unless(any_pool_exists: Callable[[], bool]) -> None:
    """Give CuPy its functions back. A pool relies on them for as long as it exists, and so does an open capture."""
    global _started
    with _starting:
        if not any_pool_exists() and not lib.cp_capture_is_open():
            _started = False
            _patches.undo()
            _entered.clear()


def hooks() -> list[Any]:
    """This thread's MemoryHooks."""
    return list(sys.modules["cupy.cuda.memory_hook"].get_memory_hooks().values()) if _entered else []


def capturing(stream: Any) -> bool:
    """Whether this stream, or any that is known of, is capturing."""
    return lib.cp_capture_is_open() or (stream.ptr > 1 and stream.is_capturing())


def stream_lasts(stream: object) -> bool:
    """Whether the object owns its stream, and will announce that stream's end."""
    owns = _started and isinstance(stream, sys.modules["cupy.cuda.stream"].Stream)
    return owns and getattr(stream, "_foreign_stream_ref", None) is None


def end_capture(key: int, may_trim: bool = True) -> None:
    """Tell the pools that the capture on the stream with this key is over."""
    lib.cp_announce_capture_end(key, may_trim)
    if may_trim and not lib.cp_capture_is_open():
        for _ in range(len(after_captures)):  # one may put itself off again
            after_captures.pop(0)()


def _watch_hooks(base: Any) -> None:
    enter, leave = base.__enter__, base.__exit__

    @functools.wraps(enter)
    def counted_enter(hook: Any) -> Any:
        result = enter(hook)
        _entered.add((threading.get_ident(), hook.name))
        core.count_hooks(len(_entered))
        return result

    @functools.wraps(leave)
    def counted_exit(hook: Any, *details: object) -> Any:
        _entered.discard((threading.get_ident(), hook.name))
        core.count_hooks(len(_entered))
        return leave(hook, *details)

    _patches.set(base, "__enter__", counted_enter)
    _patches.set(base, "__exit__", counted_exit)
    _entered.update((threading.get_ident(), name) for name in sys.modules["cupy.cuda.memory_hook"].get_memory_hooks())
    core.count_hooks(len(_entered))


@contextlib.contextmanager
def _beginning(runtime: ModuleType, handle: int, device: int, lasting: bool) -> Iterator[None]:
    device = device if device >= 0 else runtime.getDevice()
    key = lib.cp_announced_stream_key(handle, device)
    if key in _captures or handle in (0, runtime.streamLegacy):
        yield  # CUDA's to refuse
        return
    _captures[key] = None
    try:
        if handle == runtime.streamPerThread:  # which goes with its thread
            token = vars(_thread).setdefault("token", _Token())
            _captures[key] = weakref.ref(token, finalizer(lambda _: _close(key, may_trim=False)))
        check(lib.cp_announce_capture(handle, device, lasting, scratch.current_group()))
        yield
    except BaseException:
        _close(key)
        raise
    lib.cp_announce_capture_begun(handle, device)


@contextlib.contextmanager
def _ending(runtime: ModuleType, handle: int) -> Iterator[None]:
    key = lib.cp_announced_stream_key(handle, runtime.getDevice())
    try:
        yield
    finally:
        if key in _captures and not _goes_on(runtime, handle):
            _close(key)


def _goes_on(runtime: ModuleType, handle: int) -> bool:
    """A capture survives an attempt to end it from the wrong thread, if only as a spoiled one."""
    try:
        return bool(runtime.streamIsCapturing(handle))
    except RuntimeError as error:  # a plain one is CuPy's answer for a spoiled capture
        return not isinstance(error, runtime.CUDARuntimeError)


def _close(key: int, may_trim: bool = True) -> None:
    end_capture(key, may_trim)
    _captures.pop(key, None)


def _announce_end(handle: int, captures: dict[int, object] = _captures) -> None:
    core.may_call_cuda()  # which settles that for this thread
    lib.cp_announce_stream_end(handle)
    captures.pop(handle, None)


def _before_finalizer(stream: Any, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
    if not finalizing() and stream_lasts(stream):
        _announce_end(getattr(stream, "ptr", 0))


def _watch_streams(cuda: ModuleType) -> None:
    runtime, base = cuda.runtime, sys.modules["cupy.cuda.stream"]._BaseStream
    begin_method, end_method = base.begin_capture, base.end_capture
    begin, end, destroy = runtime.streamBeginCapture, runtime.streamEndCapture, runtime.streamDestroy

    @functools.wraps(begin_method)
    def begin_capture(stream: Any, *arguments: Any, **options: Any) -> Any:
        with _beginning(runtime, stream.ptr, stream.device_id, stream_lasts(stream)):
            return begin_method(stream, *arguments, **options)

    @functools.wraps(end_method)
    def end_capture(stream: Any, *arguments: Any, **options: Any) -> Any:
        with _ending(runtime, stream.ptr):
            return end_method(stream, *arguments, **options)

    @functools.wraps(begin)
    def streamBeginCapture(stream: int, *arguments: Any, **options: Any) -> Any:
        with _beginning(runtime, int(stream), -1, False):
            return begin(stream, *arguments, **options)

    @functools.wraps(end)
    def streamEndCapture(stream: int) -> Any:
        with _ending(runtime, int(stream)):
            return end(stream)

    @functools.wraps(destroy)
    def streamDestroy(stream: int) -> Any:
        _announce_end(int(stream))
        return destroy(stream)

    _patches.set(base, "begin_capture", begin_capture)
    _patches.set(base, "end_capture", end_capture)
    _patches.set(cuda.Stream, "__del__", core.Finalizer(_before_finalizer, cuda.Stream.__del__))
    for replacement in (streamBeginCapture, streamEndCapture, streamDestroy):
        _patches.set_in_runtime(replacement)
