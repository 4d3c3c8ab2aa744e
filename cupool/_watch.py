"""Learns when a MemoryHook is entered or a stream capture begins, by wrapping those four methods of CuPy's.

Asking CuPy for hooks on every allocation would cost a quarter of a hit. A capture on a stream that no pool has seen
cannot be found by asking at all, yet waiting for the device would ruin it.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from cupool._native import check, core, lib

before_capture: list[Callable[[], None]] = []
_entered: set[tuple[int, str]] = set()
_captures: dict[tuple[int, int], Callable[[], object]] = {}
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
    return bool(_captures) or (stream.ptr > 1 and stream.is_capturing())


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

    @functools.wraps(begin)
    def announced_begin(stream: Any, *arguments: Any, **options: Any) -> Any:
        name = key(stream)
        if name in _captures or stream.ptr in (0, 1):
            return begin(stream, *arguments, **options)  # CuPy's to refuse
        poll()
        device = stream.device_id if stream.device_id >= 0 else cupy.cuda.runtime.getDevice()
        check(lib.cp_capture_begin(stream.ptr, device))
        # Destroying a stream ends its capture too.
        _captures[name] = weakref.ref(stream, lambda _: close(name))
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
            close(key(stream))

    base.begin_capture, base.end_capture = announced_begin, announced_end
