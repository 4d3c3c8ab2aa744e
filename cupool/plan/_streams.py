"""Handing memory from one stream to the next, so that the work of the second follows that of the first."""

import functools
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from cupool._alloc.arguments import stream_handle
from cupool._cupy import binding, watch
from cupool._cupy.interrupts import finalizer
from cupool._native import active_devices, core
from cupool.plan._errors import StateError
from cupool.plan._postponed import postpone

Result = TypeVar("Result")

PER_THREAD = 2
"""The handle that means a different stream in each thread. Lower ones are the legacy stream, which cannot capture."""
_UNREACHABLE = "unreachable"  # in place of a thread: none may touch the stream, so the whole device is waited for
_STAY = nullcontext()
_kept_alive: dict[object, object] = {}


@functools.cache
def cuda() -> Any:
    """`cupy.cuda`, which plans on the host do without."""
    import cupy

    return cupy.cuda


def on_device(device: int | None) -> AbstractContextManager[object]:
    return _STAY if device is None or cuda().runtime.getDevice() == device else cuda().Device(device)


class _Event:
    """A CUDA event that may be dropped anywhere, and that any finalizer may still use."""

    def __init__(self) -> None:
        self.event = cuda().Event(disable_timing=True)
        # The objects of a cycle are finalized in any order. A reference from outside keeps the event out of it.
        key = object()
        forget = functools.partial(_kept_alive.pop, key)  # no Python code, which would swallow a Ctrl-C
        _kept_alive[key] = weakref.ref(self, forget), self.event

    @finalizer
    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing() and not core.may_call_cuda():
            postpone(lambda: self)  # destroying the event is a CUDA call


class _Life:
    """One stream that CuPy owns. It is held weakly, since an array that is stored on it would otherwise never die."""

    def __init__(self, stream: Any) -> None:
        self.stream: Callable[[], object] = weakref.ref(stream)
        self.lock = threading.RLock()  # a weak reference still answers while another thread runs the finalizer
        self.process = os.getpid()
        self.last_event: _Event | None = None  # after all its work, which goes on once the stream is destroyed


_lives: dict[int, _Life] = {}  # by handle, until the stream is destroyed


def _foreign_stream(stream: Any) -> object:
    """Another library's stream, if this one only wraps it."""
    return getattr(stream, "_foreign_stream_ref", None)


def _life_of(stream: Any) -> _Life | None:
    """None for a default stream, and for one that CuPy does not own."""
    if stream.ptr <= PER_THREAD:
        return None
    life = _lives.get(stream.ptr)
    if life and life.stream() is not None:
        return life
    if not isinstance(stream, cuda().Stream) or _foreign_stream(stream) is not None:
        return None
    watch.start(binding.module())
    watch.before_stream_ends.add(_end_life)
    life = _lives[stream.ptr] = _Life(stream)
    return life


def _end_life(stream: Any) -> None:
    """A weak reference's callback would come too late: the handle is gone by then."""
    life = _lives.pop(getattr(stream, "ptr", 0), None)
    if life is None or life.process != os.getpid():
        return
    with life.lock, suppress(RuntimeError):  # with no last event, the whole device is waited for
        life.stream = lambda: None
        ref = StreamRef(stream.ptr, stream.device_id)
        if core.may_call_cuda() and not ref.capturing():
            life.last_event = ref.record()


@dataclass(frozen=True, slots=True)
class StreamRef:
    """A stream, told apart from all others, even from a later one that is given its handle."""

    handle: int
    device: int
    thread: object = None  # the only one that can reach the stream, or None for any
    life: _Life | None = None
    foreign: object = field(default=None, compare=False)  # holding it keeps the handle valid

    @classmethod
    def of(cls, stream: Any, device: int) -> "StreamRef":
        owner = getattr(stream, "device_id", -1)
        thread = threading.current_thread() if stream.ptr == PER_THREAD else None
        return cls(stream.ptr, device if owner < 0 else owner, thread, _life_of(stream), _foreign_stream(stream))

    @classmethod
    def current(cls, device: int | None = None) -> "StreamRef":
        device = cuda().runtime.getDevice() if device is None else device
        return cls.of(cuda().get_current_stream(device), device)

    @classmethod
    def named(cls, stream: Any, device: int) -> "set[StreamRef]":
        """What `record_stream` can mean for memory on `device`. Each device has its own default streams."""
        handle = stream_handle(stream)
        devices = {device, cuda().runtime.getDevice()}
        if isinstance(stream, (cuda().Stream, cuda().ExternalStream)):
            return {cls.of(stream, one) for one in (devices if handle <= PER_THREAD else [device])}
        return {cls(handle, one, _UNREACHABLE) for one in devices}

    @classmethod
    def at_free(cls, device: int) -> "set[StreamRef]":
        """The current streams of `device` and of the current device, unless that is device 0 and has no context."""
        here = cuda().runtime.getDevice()
        started = here == device or cuda().driver.ctxGetCurrent() or 0 in active_devices()
        return {cls.current(one) for one in {device, here if started else device}}

    def detached(self) -> "StreamRef":
        """For use after the call. An ExternalStream may be destroyed by then, so it is made unreachable."""
        is_borrowed = self.handle > PER_THREAD and self.life is None and self.foreign is None
        return replace(self, thread=_UNREACHABLE) if is_borrowed else self

    def is_being_collected(self) -> bool:
        """The collector clears weak references first, so for a while the stream has neither one nor a last event."""
        return self.life is not None and self.life.stream() is None and _lives.get(self.handle) is self.life

    def _if_reachable(self, use: Callable[[], Result]) -> Result | None:
        """Call `use` on the stream's device, while the handle is valid. None if this thread cannot use the handle."""
        if self.thread is not None and self.thread is not threading.current_thread():
            return None
        with self.life.lock if self.life else _STAY, on_device(self.device):
            held = self.life.stream() if self.life else self
            return None if held is None else use()

    def capturing(self) -> bool:
        """True also of the legacy stream while a blocking stream captures, when it must not be touched."""
        try:
            return bool(self._if_reachable(lambda: cuda().runtime.streamIsCapturing(self.handle)))
        except RuntimeError:
            return True

    def record(self, spare: _Event | None = None) -> _Event | None:
        """An event after the work that the stream has now, or None if the stream cannot be reached."""

        def record() -> _Event:
            event = spare or _Event()
            cuda().runtime.eventRecord(event.event.ptr, self.handle)
            return event

        return self._if_reachable(record)

    def follow(self, event: _Event) -> None:
        """Make the stream, which the caller holds, wait for the event."""
        with on_device(self.device):
            cuda().runtime.streamWaitEvent(self.handle, event.event.ptr)


class _Fence(NamedTuple):
    ref: StreamRef
    recorded: _Event | None  # None if the stream could not be reached

    @property
    def event(self) -> _Event | None:
        """None if the whole device must be waited for."""
        return self.recorded or (self.ref.life.last_event if self.ref.life else None)

    def wait_on_host(self) -> None:
        event = self.event
        if event is None:
            cuda().Device(self.ref.device).synchronize()
        elif not event.event.done:
            event.event.synchronize()


class Handover:
    """The streams that may still be using some memory. `begin` and `end` are for one thread at a time.

    The *owner* is the stream of the last `begin`. *Extra streams* use the memory beside it, as after `record_stream`.
    A *fence* is an event after a stream's last use, which the next owner waits for.

    A capture runs nothing, so it leaves no fence. Launches of the graph are the caller's to order.
    """

    def __init__(self, host: bool = False) -> None:
        self._host = host
        self._owner: StreamRef | None = None  # may have work that no fence covers
        self._owner_has_work = False  # outside a capture
        self._fences: deque[_Fence] = deque()
        self._extra_streams: deque[StreamRef] = deque()
        self._spare: _Fence | None = None
        self.last: StreamRef | None = None

    def begin(self, ref: StreamRef, extra: StreamRef | None = None) -> None:
        """Order the coming work of a stream, and of `extra`, after all earlier uses. For host memory, wait for them."""
        owner = self._owner
        capturing = ref.capturing()
        if owner is not None and owner != ref:
            self._take_from(owner if capturing else owner.detached(), ref, capturing)
            self._fence_extra_streams()
        for earlier in list(self._extra_streams):  # added since the last `end`, so they stay until the next
            if not earlier.capturing():
                self.fence(earlier)
        on_host = self._host or capturing or (extra is not None and extra.capturing())
        while self._fences:
            fence = self._fences[0]
            event = fence.event
            if on_host or event is None:
                fence.wait_on_host()
            elif extra is not None or fence.ref != ref:
                for waiter in (ref, extra):
                    if waiter is not None and waiter != fence.ref:
                        waiter.follow(event)
            self._spare = self._fences.popleft()
        self._owner_has_work = not capturing or (owner == ref and self._owner_has_work)
        self._owner = self.last = ref
        if extra is not None:
            self.add_stream(extra)

    def _take_from(self, owner: StreamRef, ref: StreamRef, capturing: bool) -> None:
        if not owner.capturing():
            self.fence(owner)
        elif not capturing and self._owner_has_work:
            raise StateError(
                f"the memory was last used on stream {owner.handle:#x}, which cannot be waited for during a capture"
            )
        elif capturing and min(owner.handle, ref.handle) >= PER_THREAD and (event := owner.record()):
            ref.follow(event)

    def end(self, extra: StreamRef | None = None) -> None:
        """The stream has been given all its work on the memory. So has `extra`, if that is another."""
        owner = self._owner
        if extra is not None and extra != owner:
            self.add_stream(extra)
        self._fence_extra_streams()
        if owner is not None and not owner.capturing():
            spare, self._spare = self._spare, None
            self.fence(owner, spare.recorded if spare and spare.ref.device == owner.device else None)
            self._owner = None

    def add_stream(self, ref: StreamRef) -> None:
        """This stream uses the memory too, until the owner is done. This makes no CUDA call."""
        if ref not in list(self._extra_streams):
            self._extra_streams.append(ref)

    def _fence_extra_streams(self) -> None:
        while self._extra_streams:
            extra = self._extra_streams[0]
            try:
                self._extra_streams.popleft()
                if not extra.capturing():
                    self.fence(extra)
            except KeyboardInterrupt:
                self._extra_streams.append(extra)
                raise

    def fence(self, ref: StreamRef, spare: _Event | None = None) -> None:
        """Make the next owner wait for the work that this stream has now. Any of the program's threads may call it."""
        self._fences.append(_Fence(ref, ref.record(spare)))

    def users(self) -> set[StreamRef]:
        """The streams that may not have finished with the memory. This makes no CUDA call."""
        unfenced = [self._owner, *self._extra_streams]
        return {ref for ref in unfenced if ref} | {fence.ref for fence in list(self._fences)}

    def drain(self, allocated_on: StreamRef | None) -> None:
        """Wait for every stream but `allocated_on`, the only one that the allocator knows of."""
        for ref in (self._owner, *self._extra_streams):
            if ref is not None and ref != allocated_on and not ref.detached().capturing():
                self.fence(ref.detached())
        for fence in list(self._fences):
            if fence.ref != allocated_on:
                fence.wait_on_host()
