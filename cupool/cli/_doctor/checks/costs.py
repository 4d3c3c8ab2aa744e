"""Times each driver call that the pool makes: on an idle device, and while a kernel runs."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from ctypes import byref, c_int, c_uint64
from typing import Any

from cupool.cli._doctor.checks import driver, kernels
from cupool.cli._doctor.checks.check import Checklist
from cupool.cli._doctor.checks.data import MIB, PAGE
from cupool.cli._doctor.checks.rig import Rig, new_stream
from cupool.cli._doctor.outcome import Cost, Feature

CHECKS = Checklist()

_IDLE_ROUNDS = 9
_MANY_STREAMS = 64
_ALIAS_SIZES = (PAGE, 16 * MIB, 128 * MIB)
PLANNED_ALIAS_MICROSECONDS = 67  # the core's CP_MAP_COST


class _Stopwatch:
    """Makes calls and times them. The times include about a microsecond of ctypes."""

    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self._stream = new_stream()
        self._idle: defaultdict[str, list[float]] = defaultdict(list)
        self.busy = False

    def call(self, detail: str, name: str, *arguments: Any) -> None:
        ready = driver.bind(name, *arguments)
        work = self._rig.late_work(self._stream) if self.busy else None
        start = time.perf_counter()
        result = ready()
        if result == driver.NOT_READY and name in ("cuMemMap", "cuMemSetAccess"):
            driver.call("cuCtxSynchronize")
            result = ready()
        microseconds = (time.perf_counter() - start) * 1e6
        if result not in (0, driver.NOT_READY):
            raise driver.CallError(name, result)
        title = f"{name.removesuffix('_v2')}, {detail}" if detail else name.removesuffix("_v2")
        if work is None:
            self._idle[title].append(microseconds)
            return
        cost = Cost(title, statistics.median(self._idle[title]), microseconds, waited=bool(work.any()))
        self._rig.outcome.costs.append(cost)
        self._stream.synchronize()

    def ask(self, detail: str, name: str, *arguments: Any) -> int:
        answer = c_uint64()
        self.call(detail, name, byref(answer), *arguments)
        return answer.value

    def rounds(self) -> Iterator[int]:
        """Some idle rounds, and then a busy one."""
        for number in range(_IDLE_ROUNDS + 1):
            self.busy = number == _IDLE_ROUNDS
            yield number


def _time_chunks(rig: Rig, size: int, on_host: bool) -> None:
    watch, chunks = _Stopwatch(rig), rig.chunks
    chunks.span(on_host)  # finds out whether there are such chunks
    detail = f"{size // MIB} MiB{' on the host' if on_host else ''}"
    address, properties, access = chunks.reserve(size), chunks.properties(on_host), chunks.access(on_host)
    for _ in watch.rounds():
        handle = watch.ask(detail, "cuMemCreate", size, byref(properties), 0)
        watch.call(detail, "cuMemMap", address, size, 0, handle, 0)
        watch.call(detail, "cuMemSetAccess", address, size, access, len(access))
        watch.call(detail, "cuMemUnmap", address, size)
        watch.call(detail, "cuMemRelease", handle)


@CHECKS.add(Feature.NOTHING, "The calls that make and release GPU memory can be timed", "cuMemCreate", "cuMemRelease")
def time_mappings(rig: Rig) -> None:
    _time_chunks(rig, PAGE, on_host=False)
    _time_chunks(rig, 128 * MIB, on_host=False)
    watch, size = _Stopwatch(rig), 1024 * MIB
    for _ in watch.rounds():
        address = watch.ask("1 GiB", "cuMemAddressReserve", size, PAGE, 0, 0)
        watch.call("1 GiB", "cuMemAddressFree", address, size)


@CHECKS.add(
    Feature.NOTHING, "Mapping memory at a second address can be timed", "cuMemMap", "cuMemSetAccess", "cuMemUnmap"
)
def time_aliases(rig: Rig) -> None:
    """The pool reads no clock. It counts its aliases at a fixed price, which this compares with the real one."""
    chunks, access = rig.chunks, rig.chunks.access(on_host=False)
    prices = []
    for size in _ALIAS_SIZES:
        watch, detail = _Stopwatch(rig), f"{size // MIB} MiB a second time"
        handle, alias = chunks.create(size), chunks.reserve(size)
        chunks.map(chunks.reserve(size), handle)
        for _ in watch.rounds():
            watch.call(detail, "cuMemMap", alias, size, 0, handle, 0)
            watch.call(detail, "cuMemSetAccess", alias, size, access, len(access))
            watch.call(detail, "cuMemUnmap", alias, size)
        mapping, granting, _unmapping = rig.outcome.costs[-3:]
        prices.append(f"{mapping.idle_microseconds + granting.idle_microseconds:,.0f} for {size // MIB} MiB")
    rig.note("microseconds for one mapping", f"{', '.join(prices)}; cupool expects {PLANNED_ALIAS_MICROSECONDS}")


@CHECKS.add(Feature.NOTHING, "The calls for host memory in place of GPU memory can be timed", "cuMemCreate")
def time_host_mappings(rig: Rig) -> None:
    _time_chunks(rig, 16 * MIB, on_host=True)


@CHECKS.add(
    Feature.NOTHING, "The ordinary allocation calls can be timed", "cuMemAlloc", "cuMemHostAlloc", "cuMemFreeHost"
)
def time_allocations(rig: Rig) -> None:
    watch = _Stopwatch(rig)
    for _ in watch.rounds():
        watch.call("2 MiB", "cuMemFree_v2", watch.ask("2 MiB", "cuMemAlloc_v2", PAGE))
        watch.call("2 MiB", "cuMemFreeHost", watch.ask("2 MiB", "cuMemHostAlloc", PAGE, driver.HOST_ALLOC_PORTABLE))
        watch.ask("", "cuMemGetInfo_v2", byref(c_uint64()))


@CHECKS.add(Feature.NOTHING, "The stream and event calls can be timed", "cuEventRecord", "cuEventQuery")
def time_streams(rig: Rig) -> None:
    watch, stream = _Stopwatch(rig), new_stream()
    for _ in watch.rounds():
        event = watch.ask("", "cuEventCreate", driver.EVENT_DISABLE_TIMING)
        watch.call("", "cuEventRecord", event, stream.ptr)
        watch.call("", "cuEventQuery", event)
        watch.call("", "cuStreamWaitEvent", stream.ptr, event, 0)
        watch.call("", "cuEventDestroy_v2", event)
        watch.call("", "cuStreamQuery", stream.ptr)
        watch.call("", "cuStreamIsCapturing", stream.ptr, byref(c_int()))
        watch.call("", "cuStreamGetId", stream.ptr, byref(c_uint64()))
        watch.call("", "cuDevicePrimaryCtxGetState", 0, byref(c_int()), byref(c_int()))
        watch.call("", "cuCtxGetId", rig.context, byref(c_uint64()))
        watch.call("", "cuCtxSynchronize")


@CHECKS.add(Feature.NOTHING, "An event for the whole GPU can be timed", "cuCtxRecordEvent")
def time_fences(rig: Rig) -> None:
    watch, event = _Stopwatch(rig), rig.event()
    for count in (1, _MANY_STREAMS):
        streams = [new_stream() for _ in range(count)]
        detail = "1 stream" if count == 1 else f"{count} streams"
        for _ in watch.rounds():
            for stream in streams:  # the driver may leave out a stream that has had no work since the last time
                kernels.spin(stream, 0)
            watch.call(detail, "cuCtxRecordEvent", rig.context, event)
            driver.call("cuCtxSynchronize")
