"""Starting the simulator, steering it, and reading its counters."""

import ctypes
import itertools
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any, Literal, TypedDict, Unpack, get_args

from cupool._util.errors import DriverError
from cupool._util.sizes import parse_bytes
from cupool.sim import _library

StreamMode = Literal["lazy", "eager", "busy"]


class _Options(TypedDict, total=False):
    devices: int
    capacity: int | str
    peers: bool
    vmm: bool
    data: bool
    streams: StreamMode
    rdma_fails: bool
    max_reservation: int | str | None


_starting = threading.Lock()
_loaded: ctypes.CDLL | None = None
_observers: list[object] = []  # never dropped, since another thread may be about to call one


def enable(
    devices: int = 1,
    capacity: int | str = "80GiB",
    peers: bool = True,
    vmm: bool = True,
    data: bool = True,
    streams: StreamMode = "lazy",
    *,
    rdma_fails: bool = False,
    max_reservation: int | str | None = None,
) -> None:
    """Make the simulator this process's CUDA driver, for good. A later call sets every option again.

    Args:
        devices: How many devices there are, up to 16.
        capacity: The memory of each.
        peers: Whether they can access each other.
        vmm: Whether they support virtual memory management.
        data: Whether device memory keeps its bytes. If not, it is only counted and reads as zeros.
        streams: "lazy" runs work only when something waits for it, and "eager" at once. "busy" is lazy, and streams
            and events also look unfinished when nothing was queued.
        rdma_fails: Whether `cuMemSetAccess` fails on memory created with the RDMA flag, as it can on WSL.
        max_reservation: The largest address range that can be reserved.
    """
    global _loaded
    fields = _encode(
        _Options(
            devices=devices,
            capacity=capacity,
            peers=peers,
            vmm=vmm,
            data=data,
            streams=streams,
            rdma_fails=rdma_fails,
            max_reservation=max_reservation,
        )
    )
    with _starting:
        library = _loaded or _library.load()
        library.cusim_configure(_library.Options(**fields))
        if _loaded is None:
            from cupool.sim import _cupy

            _cupy.attach(library)
            _loaded = library


def enabled() -> bool:
    """Whether `enable` has been called in this process."""
    return _loaded is not None


def configure(**options: Unpack[_Options]) -> None:
    """Change some of `enable`'s options, at any time. What is already allocated stays."""
    current = _library.Options()
    _driver().cusim_get_options(current)
    for name, value in _encode(options).items():
        setattr(current, name, value)
    _driver().cusim_configure(current)


def reset() -> None:
    """Run all queued work, then clear the counters, peaks, violations and injected faults."""
    _driver().cusim_reset()


def drain(stream: Any = None) -> None:
    """Run the work queued on a CuPy stream or a raw handle, or on all streams. This is not counted as a wait."""
    if stream is None:
        _driver().cusim_drain()
    elif _driver().cusim_drain_stream(getattr(stream, "ptr", stream)):
        raise ValueError(f"{stream!r} is not a live stream")


def calls() -> Counter[str]:
    """The driver calls made since the last reset, by unversioned name such as "cuMemAlloc"."""
    library = _driver()
    names = itertools.takewhile(bool, map(library.cusim_call_name, itertools.count()))
    return +Counter({name.decode(): library.cusim_call_count(number) for number, name in enumerate(names)})


def waits() -> int:
    """How many calls since the last reset would have blocked the host until the GPU caught up."""
    return int(_stats().waits)


def held_bytes(device: int = 0) -> int:
    """The physical and managed memory allocated on a device."""
    return int(_stats().held[_device(device)])


def peak_bytes(device: int = 0) -> int:
    """The most that `held_bytes` has been since the last reset."""
    return int(_stats().peak[_device(device)])


def reset_peak() -> None:
    """Lower every device's peak to what it holds now."""
    _driver().cusim_reset_peak()


def pinned_bytes() -> int:
    """The host memory that is pinned."""
    return int(_stats().pinned)


def reserved_address_bytes() -> int:
    """The size of all address ranges from `cuMemAddressReserve`."""
    return int(_stats().reserved)


def active_contexts() -> set[int]:
    """The devices that have a context."""
    bits = _stats().active_contexts
    return {device for device in range(_library.MAX_DEVICES) if bits >> device & 1}


def live_objects() -> dict[str, int]:
    """How many streams, events, handles, mappings, allocations, reservations, graphs and user_objects exist."""
    stats = _stats()
    return {name: getattr(stats, name) for name in _library.OBJECTS}


def fail(name: str | None, nth: int = 1, forever: bool = False, error: int | None = None) -> None:
    """Make the `nth` call of that name from now fail, and with `forever` all that follow. None means any name.

    `error` is a `CUresult`. The default is out of memory for a call that allocates, and 999 for the rest.
    """
    if nth < 1:
        raise ValueError(f"nth must be 1 or more, not {nth!r}")
    if _driver().cusim_fail(None if name is None else name.encode(), nth, forever, error or 0):
        raise ValueError(f"{name!r} is not a simulated driver call; use its unversioned name, such as 'cuMemAlloc'")


def violations() -> list[str]:
    """Take the breaches of the driver's rules recorded so far, oldest first. The first 1,000 are kept."""
    message = ctypes.create_string_buffer(256)
    found = []
    while _driver().cusim_take_violation(message, len(message)):
        found.append(message.value.decode())
    return found


def observe_reads(observer: Callable[[int], None] | None) -> None:
    """Call `observer(bytes)` whenever the host asks for device memory whose true contents the simulator lacks.

    That is any copy to the host once a kernel has been launched, or while data is not kept. The observer runs inside
    the call that issued the copy, so its stack shows the reading line. None removes it.
    """
    _observers.append(_library.ReadObserver(observer) if observer else _library.ReadObserver())
    _driver().cusim_observe_reads(_observers[-1])


def _driver() -> ctypes.CDLL:
    if _loaded is None:
        raise DriverError("the simulator is not running: call cupool.sim.enable() first")
    return _loaded


def _stats() -> _library.Stats:
    stats = _library.Stats()
    _driver().cusim_get_stats(stats)
    return stats


def _device(device: int) -> int:
    if device not in range(_library.MAX_DEVICES):
        raise ValueError(f"device must be from 0 to {_library.MAX_DEVICES - 1}, not {device!r}")
    return device


def _encode(options: _Options) -> dict[str, int]:
    """Check the options, and give them the values of `struct cusim_options`."""
    fields = {}
    value: Any
    for name, value in options.items():
        if name in ("peers", "vmm", "data", "rdma_fails"):
            fields[name] = int(bool(value))
        elif name == "max_reservation" and value is None:
            fields[name] = 0
        elif name in ("capacity", "max_reservation"):
            fields[name] = parse_bytes(value, name)
        elif name == "devices":
            if not isinstance(value, int) or not 0 <= value <= _library.MAX_DEVICES:
                raise ValueError(f"devices must be from 0 to {_library.MAX_DEVICES}, not {value!r}")
            fields[name] = value
        elif name == "streams":
            if value not in get_args(StreamMode):
                raise ValueError(f"streams must be 'lazy', 'eager' or 'busy', not {value!r}")
            fields[name] = get_args(StreamMode).index(value)
        else:
            raise TypeError(f"{name!r} is not an option; the options are {', '.join(_Options.__annotations__)}")
    return fields
