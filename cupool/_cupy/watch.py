"""Learns when a MemoryHook is entered or a stream capture begins, by wrapping those four methods of CuPy's.

Asking CuPy for hooks on every allocation would cost a quarter of a hit. A capture on a stream that no pool has seen
cannot be found by asking at all, yet waiting for the device would ruin it.
"""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from cupool._cupy import scratch
from cupool._cupy.interrupts import WeakRegistry, finalizer
from cupool._native import check, core, lib


class StreamRef:
    """A pool's hold on a stream, which can be told from the program's own references."""

    __slots__ = ("__weakref__", "stream")

    def __init__(self, stream: object) -> None:
        self.stream = stream
        _stream_refs.add(self)


class _Token:
    """Something to refer to weakly."""


class _Capture(NamedTuple):
    owner: Callable[[], object]  # a weak reference to what the capture cannot outlive
    thread: int | None  # the only one that may end it


before_capture: list[Callable[[], None]] = []
_entered: set[tuple[int, str]] = set()
# The core keeps the one list of open captures. This only says how each of CuPy's can come to an end.
_captures: dict[tuple[int, int], _Capture] = {}
_stream_refs: WeakRegistry[StreamRef] = WeakRegistry()
_thread = threading.local()
_started = False


def start(cupy: ModuleType) -> None:
    """Calls nothing in CUDA, and does nothing the second time."""
    global _started
    if not _started:
        _started = True
        _watch_hooks(cupy.cuda.MemoryHook)
        _watch_captures(cupy, sys.modules["cupy.cuda.stream"]._BaseStream)


def hooks() -> list[Any]:
    """This thread's MemoryHooks."""
    return list(sys.modules["cupy.cuda.memory_hook"].get_memory_hooks().values()) if _entered else []


def capturing(stream: Any) -> bool:
    """Whether this stream, or any that is known of, is capturing."""
    return lib.cp_capture_is_open() or (stream.ptr > 1 and stream.is_capturing())


def end_abandoned_captures() -> None:
    """Dropping a stream ends its capture, as after an exception. The pools' own hold on it must not prevent that."""
    for name in list(_captures):
        capture = _captures.get(name)
        # The thread comes first, since even a look at the stream is a reference that its own thread could count.
        if capture is None or capture.thread not in (None, threading.get_ident()):
            continue
        if _only_pools_hold(id(capture.owner())) and _captures.pop(name, None) is not None:
            runtime = sys.modules["cupy.cuda"].runtime
            with contextlib.suppress(runtime.CUDARuntimeError):  # a spoiled capture ends with an error and no graph
                runtime.graphDestroy(runtime.streamEndCapture(name[0]))
            lib.cp_capture_end(name[0])


def _only_pools_hold(stream_id: int) -> bool:
    refs = [ref for ref in _stream_refs.alive() if id(ref.stream) == stream_id]
    alone = StreamRef(object())  # what else the count includes depends on the version of Python
    return bool(refs) and sys.getrefcount(refs[0].stream) - len(refs) == sys.getrefcount(alone.stream) - 1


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

    base.__enter__, base.__exit__ = counted_enter, counted_exit
    _entered.update((threading.get_ident(), name) for name in sys.modules["cupy.cuda.memory_hook"].get_memory_hooks())
    core.count_hooks(len(_entered))


def _watch_captures(cupy: ModuleType, base: Any) -> None:
    begin, end = base.begin_capture, base.end_capture

    def key(stream: Any) -> tuple[int, int]:
        return stream.ptr, threading.get_ident() if stream.ptr == cupy.cuda.runtime.streamPerThread else 0

    def poll() -> None:
        for prepare in before_capture:
            prepare()

    def close(name: tuple[int, int]) -> None:
        if _captures.pop(name, None):
            lib.cp_capture_end(name[0])

    def goes_on(stream: Any) -> bool:
        """A capture survives an attempt to end it from the wrong thread, if only as a spoiled one."""
        try:
            return key(stream) in _captures and bool(stream.is_capturing())
        except RuntimeError as error:  # a plain one is CuPy's answer for a spoiled capture
            return not isinstance(error, cupy.cuda.runtime.CUDARuntimeError)

    @functools.wraps(begin)
    def announced_begin(stream: Any, *arguments: Any, **options: Any) -> Any:
        name = key(stream)
        if name in _captures or stream.ptr in (0, 1):
            return begin(stream, *arguments, **options)  # CuPy's to refuse
        end_abandoned_captures()
        poll()
        device = stream.device_id if stream.device_id >= 0 else cupy.cuda.runtime.getDevice()
        check(lib.cp_capture_begin(stream.ptr, device))
        lib.cp_capture_share(stream.ptr, scratch.current_group())
        # Destroying a stream ends its capture too, and the per-thread stream goes with its thread.
        owner = vars(_thread).setdefault("token", _Token()) if name[1] else stream
        relaxed = (*arguments, options.get("mode"))[0] in (None, cupy.cuda.runtime.streamCaptureModeRelaxed)
        _captures[name] = _Capture(
            weakref.ref(owner, finalizer(lambda _: close(name))), None if relaxed else threading.get_ident()
        )
        try:
            result = begin(stream, *arguments, **options)
        except BaseException:
            close(name)
            raise
        if name[1]:  # no other thread can ask about this thread's stream, so the pools must learn of its capture now
            poll()
        return result

    @functools.wraps(end)
    def announced_end(stream: Any, *arguments: Any, **options: Any) -> Any:
        try:
            return end(stream, *arguments, **options)
        finally:
            if not goes_on(stream):
                close(key(stream))

    base.begin_capture, base.end_capture = announced_begin, announced_end
