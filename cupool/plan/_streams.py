"""Handing memory from one stream to the next, so that the new user's work follows the old user's."""

import functools
import threading
import weakref
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from cupool._alloc.base import stream_handle
from cupool._native import active_devices
from cupool.plan._errors import StateError

PER_THREAD = 2
"""The handle that means a different stream in each thread. Lower ones are the legacy stream, which cannot capture."""


_STAY = nullcontext()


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
    weakref.finalize(holder, id, held).atexit = False


class Use(NamedTuple):
    """A stream, told apart from all others. It is held, so that its handle is not given to a new one."""

    stream: Any
    device: int
    thread: object  # the only one that can reach the stream, or None for any

    @classmethod
    def of(cls, stream: Any, device: int) -> "Use":
        owner = getattr(stream, "device_id", -1)
        thread = threading.current_thread() if stream.ptr == PER_THREAD else None
        return cls(stream, device if owner < 0 else owner, thread)

    @classmethod
    def current(cls, device: int | None = None) -> "Use":
        device = cuda().runtime.getDevice() if device is None else device
        return cls.of(cuda().get_current_stream(device), device)

    @classmethod
    def named(cls, stream: Any, device: int) -> "set[Use]":
        """What `record_stream` can mean for memory on `device`. Each device has its own default streams."""
        handle, devices = stream_handle(stream), {device, cuda().runtime.getDevice()}
        if isinstance(stream, (cuda().Stream, cuda().ExternalStream)):
            return {cls.of(stream, one) for one in (devices if handle <= PER_THREAD else [device])}
        return {cls(handle, one, "none") for one in devices}

    @classmethod
    def at_free(cls, device: int) -> "set[Use]":
        """The current streams of `device` and of the current device, unless that is device 0 and has no context."""
        here = cuda().runtime.getDevice()
        started = here == device or cuda().driver.ctxGetCurrent() or 0 in active_devices()
        return {cls.current(one) for one in {device, here if started else device}}

    def lapsed(self) -> "Use":
        """As seen long after. Holding a wrapped handle does not keep it valid, so it must no longer be used."""
        return self._replace(thread="none") if isinstance(self.stream, cuda().ExternalStream) else self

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
    use: Use
    event: Any  # None for a stream that could not be reached, so the whole device must be waited for

    def wait_on_host(self) -> None:
        if self.event is None:
            cuda().Device(self.use.device).synchronize()
        elif not self.event.done:
            self.event.synchronize()


class Handover:
    """The streams that may still be using some memory. `begin` and `end` are for one thread at a time.

    A capture runs nothing, so it leaves no fence. Launches of the graph are the caller's to order.
    """

    def __init__(self, host: bool = False) -> None:
        self._host = host
        self._owner: Use | None = None  # may have work that no fence covers
        self._owner_worked = False  # outside a capture
        self._fences: deque[_Fence] = deque()
        self._guests: deque[Use] = deque()
        self._spare: _Fence | None = None
        self.last: Use | None = None

    def begin(self, use: Use, guest: Use | None = None) -> None:
        """Order the coming work of a stream, and of its guest, after all earlier uses. On the host, wait for them."""
        owner, capturing = self._owner, use.capturing()
        if owner is not None and owner != use:
            self._take_from(owner if capturing else owner.lapsed(), use, capturing)
            self._fence_guests()
        for earlier in list(self._guests):  # named since the last end, so they stay guests until the next
            if not earlier.capturing():
                self.also(earlier)
        on_host = self._host or capturing or (guest is not None and guest.capturing())
        while self._fences:
            fence = self._fences[0]
            if on_host or fence.event is None:
                fence.wait_on_host()
            elif guest is not None or fence.use != use:
                for waiter in (use, guest):
                    if waiter is not None and waiter != fence.use:
                        with on_device(waiter.device):
                            waiter.stream.wait_event(fence.event)
            self._spare = self._fences.popleft()
        self._owner_worked = not capturing or (owner == use and self._owner_worked)
        self._owner = self.last = use
        if guest is not None:
            self.invite(guest)

    def _take_from(self, owner: Use, use: Use, capturing: bool) -> None:
        if not owner.capturing():
            self.also(owner)
        elif not capturing and self._owner_worked:
            raise StateError(f"the memory was last used on {owner.stream}, which cannot be waited for during a capture")
        elif capturing and min(owner.stream.ptr, use.stream.ptr) >= PER_THREAD:
            use.stream.wait_event(owner.stream.record())

    def end(self, also: Use | None = None) -> None:
        """The stream has been given all its work on the memory. So has `also`, if that is another."""
        owner = self._owner
        if also is not None and also != owner:
            self.invite(also)
        self._fence_guests()
        if owner is not None and not owner.capturing():
            spare, self._spare = self._spare, None
            self.also(owner, spare.event if spare and spare.use.device == owner.device else None)
            self._owner = None

    def invite(self, use: Use) -> None:
        """This stream uses the memory too, until the owner is done."""
        if use not in list(self._guests):
            self._guests.append(use)

    def _fence_guests(self) -> None:
        while self._guests:
            if not (guest := self._guests.popleft()).capturing():
                self.also(guest)

    def also(self, use: Use, event: Any = None) -> None:
        """Make the next user wait for the work that this stream has now. Any thread may call it."""
        if not use.reachable():
            self._fences.append(_Fence(use, None))
            return
        with on_device(use.device):
            self._fences.append(_Fence(use, use.stream.record(event or cuda().Event(disable_timing=True))))

    def drain(self, home: Use | None) -> None:
        """Wait for every stream but `home`, the only one that the allocator knows of."""
        for use in (self._owner, *self._guests):
            if use is not None and use != home and not use.lapsed().capturing():
                self.also(use.lapsed())
        for fence in list(self._fences):
            if fence.use != home:
                fence.wait_on_host()
