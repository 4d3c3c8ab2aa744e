"""Starting the simulator, steering it, and reading its counters."""

import ctypes
import itertools
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Unpack

from cupool._util.errors import DriverError
from cupool.sim import _library
from cupool.sim._options import Costs, FreshFences, HostChunks, Options, StreamMode, check_device, encode

_starting = threading.Lock()
_loaded: ctypes.CDLL | None = None
_computing = False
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
    address_space: int | str | None = None,
    driver_version: int = 13000,
    costs: Costs | None = None,
    not_ready: bool = False,
    not_peers: Iterable[tuple[int, int]] = (),
    host_capacity: int | str | None = None,
    host_chunks: HostChunks = "work",
    max_mappings: int | None = None,
    context_bytes: int | str = 0,
    host_nodes: Iterable[int | str] = (),
    fresh_fences: FreshFences = "complete",
    kernels: bool = False,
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
        address_space: The most that all reserved ranges may take together.
        driver_version: The CUDA version to report, such as 12020 for 12.2. Newer calls are not supported.
        costs: The profile by which calls cost virtual time, or None for free calls. See `driver_seconds`.
        not_ready: Whether `cuMemMap` and `cuMemSetAccess` answer NOT_READY while work is queued, as they can on WSL.
        not_peers: Pairs of devices that cannot access each other, although the rest can.
        host_capacity: The most that chunks located on the host may take.
        host_chunks: "refused" makes creating such a chunk fail. With "bad_kinds", a copy that names its direction gives
            wrong bytes to and from one. With "bad_seams", so does a copy that runs from the device's chunks into them.
            With "refused_seams", such a copy fails.
        max_mappings: How many mappings can be given access rights. Past that, `cuMemSetAccess` runs out of memory.
        context_bytes: The device memory that each context takes while it is active. `held_bytes` leaves it out.
        host_nodes: The room for chunks on each of the host's NUMA nodes. Device `d` is nearest to node
            `d % len(host_nodes)`. By default the host has no NUMA, and its one node is named 0.
        fresh_fences: With "pending", an event from `cuCtxRecordEvent` is not ready at its first query, even on an idle
            context, unless something has waited for it.
        kernels: Whether CuPy's kernels compute, on the CPU. This needs a C++ compiler. Only the first call can turn it
            on, and it then stays on.
    """
    global _loaded, _computing
    fields = encode(
        Options(
            devices=devices,
            capacity=capacity,
            peers=peers,
            vmm=vmm,
            data=data,
            streams=streams,
            rdma_fails=rdma_fails,
            max_reservation=max_reservation,
            address_space=address_space,
            driver_version=driver_version,
            costs=costs,
            not_ready=not_ready,
            not_peers=not_peers,
            host_capacity=host_capacity,
            host_chunks=host_chunks,
            max_mappings=max_mappings,
            context_bytes=context_bytes,
            host_nodes=host_nodes,
            fresh_fences=fresh_fences,
        )
    )
    with _starting:
        if kernels and _loaded and not _computing:
            raise DriverError("the simulator is already running without kernels: pass kernels=True to the first enable")
        _check_data(data, kernels or _computing)
        compiler = None
        if kernels and not _loaded:
            from cupool.sim import _kernels

            compiler = _kernels.find_compiler()
        library = _loaded or _library.load()
        library.cusim_configure(_library.Options(**fields))
        if _loaded is None:
            from cupool.sim import _cupy

            _cupy.attach(library)
            if compiler:
                _kernels.attach(library, compiler)
            _loaded, _computing = library, bool(kernels)


def enabled() -> bool:
    """Whether `enable` has been called in this process."""
    return _loaded is not None


def configure(**options: Unpack[Options]) -> None:
    """Change some of `enable`'s options, at any time. What is already allocated stays."""
    _check_data(options.get("data", True), _computing)
    current = _library.Options()
    _driver().cusim_get_options(current)
    for name, value in encode(options).items():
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


def driver_seconds() -> float:
    """The virtual time that driver calls have cost since the last reset. It is 0 unless the option `costs` is set."""
    return int(_stats().driver_nanoseconds) / 1e9


def advance(seconds: float) -> None:
    """Move the virtual clock on, for time that the program would spend outside the driver. Nothing sleeps."""
    if not 0 <= seconds < math.inf:
        raise ValueError(f"seconds must be finite, and 0 or more, not {seconds!r}")
    _driver().cusim_advance(round(seconds * 1e9))


def host_bytes(node: int | None = None) -> int:
    """The memory of chunks that `cuMemCreate` located on the host, or on one NUMA node. `held_bytes` leaves it out."""
    if node is None:
        return int(_stats().host)
    if node not in range(_library.MAX_NODES):
        raise ValueError(f"node must be from 0 to {_library.MAX_NODES - 1}, not {node!r}")
    return int(_stats().host_by_node[node])


def held_bytes(device: int = 0) -> int:
    """The physical and managed memory allocated on a device."""
    return int(_stats().held[check_device(device)])


def peak_bytes(device: int = 0) -> int:
    """The most that `held_bytes` has been since the last reset."""
    return int(_stats().peak[check_device(device)])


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


def _check_data(data: bool, kernels: bool) -> None:
    if kernels and not data:
        raise ValueError("kernels that compute need data=True")


def _driver() -> ctypes.CDLL:
    if _loaded is None:
        raise DriverError("the simulator is not running: call cupool.sim.enable() first")
    return _loaded


def _stats() -> _library.Stats:
    stats = _library.Stats()
    _driver().cusim_get_stats(stats)
    return stats
