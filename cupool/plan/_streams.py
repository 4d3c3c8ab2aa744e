"""Handing memory from one stream to the next, so that the work of the second follows that of the first."""

import functools
import threading
import weakref
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from cupool._alloc.arguments import stream_handle
from cupool._native import active_devices
from cupool.plan._errors import StateError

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


def keep_alive(holder: object, held: object) -> None:
    """Let the finalizer of `holder` rely on the streams and events in `held`.

    The garbage collector finalizes the objects of a cycle in any order. A reference from outside keeps these out of it.
    """
    key = object()
    forget = functools.partial(_kept_alive.pop, key)  # no Python code, which would swallow a Ctrl-C
    _kept_alive[key] = weakref.ref(holder, forget), held


class StreamRef(NamedTuple):
    """A stream, told apart from all others. It is held, so that its handle is not given to a new one."""

    stream: Any
    device: int
    thread: object  # the only one that can reach the stream, or None for any

    @classmethod
    def of(cls, stream: Any, device: int) -> "StreamRef":
        owner = getattr(stream, "device_id", -1)
        thread = threading.current_thread() if stream.ptr == PER_THREAD else None
        return cls(stream, device if owner < 0 else owner, thread)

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
        return self._replace(thread=_UNREACHABLE) if isinstance(self.stream, cuda().ExternalStream) else self

    def reachable(self) -> bool:
        return self.thread is None or self.thread is threading.current_thread()

    def capturing(self) -> bool:
        """True also of the legacy stream while a blocking stream captures, when it must not be touched."""
        if not self.reachable():
            return False
        try:
            with on_device(self.device):
                return bool(self.stream.is_capturing())
        except RuntimeError:
            return True


class _Fence(NamedTuple):
    ref: StreamRef
    event: Any  # None for a stream that could not be reached, so the whole device must be waited for

    def wait_on_host(self) -> None:
        if self.event is None:
            cuda().Device(self.ref.device).synchronize()
        elif not self.event.done:
            self.event.synchronize()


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
            if on_host or fence.event is None:
                fence.wait_on_host()
            elif extra is not None or fence.ref != ref:
                for waiter in (ref, extra):
                    if waiter is not None and waiter != fence.ref:
                        with on_device(waiter.device):
                            waiter.stream.wait_event(fence.event)
            self._spare = self._fences.popleft()
        self._owner_has_work = not capturing or (owner == ref and self._owner_has_work)
        self._owner = self.last = ref
        if extra is not None:
            self.add_stream(extra)

    def _take_from(self, owner: StreamRef, ref: StreamRef, capturing: bool) -> None:
        if not owner.capturing():
            self.fence(owner)
        elif not capturing and self._owner_has_work:
            raise StateError(f"the memory was last used on {owner.stream}, which cannot be waited for during a capture")
        elif capturing and min(owner.stream.ptr, ref.stream.ptr) >= PER_THREAD:
            ref.stream.wait_event(owner.stream.record())

    def end(self, extra: StreamRef | None = None) -> None:
        """The stream has been given all its work on the memory. So has `extra`, if that is another."""
        owner = self._owner
        if extra is not None and extra != owner:
            self.add_stream(extra)
        self._fence_extra_streams()
        if owner is not None and not owner.capturing():
            spare, self._spare = self._spare, None
            self.fence(owner, spare.event if spare and spare.ref.device == owner.device else None)
            self._owner = None

    def add_stream(self, ref: StreamRef) -> None:
        """This stream uses the memory too, until the owner is done."""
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

    def fence(self, ref: StreamRef, event: Any = None) -> None:
        """Make the next owner wait for the work that this stream has now. Any thread may call it."""
        if not ref.reachable():
            self._fences.append(_Fence(ref, None))
            return
        with on_device(ref.device):
            self._fences.append(_Fence(ref, ref.stream.record(event or cuda().Event(disable_timing=True))))

    def drain(self, allocated_on: StreamRef | None) -> None:
        """Wait for every stream but `allocated_on`, the only one that the allocator knows of."""
        for ref in (self._owner, *self._extra_streams):
            if ref is not None and ref != allocated_on and not ref.detached().capturing():
                self.fence(ref.detached())
        for fence in list(self._fences):
            if fence.ref != allocated_on:
                fence.wait_on_host()
