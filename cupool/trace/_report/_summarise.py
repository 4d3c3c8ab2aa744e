"""Works out a `Summary` in one pass, in memory that grows with the live blocks and not with the trace.

A block whose allocation the trace lacks shows up only at its free. It raises the live bytes at every earlier moment
by the same amount, so the moment of the peak is known without it. Running sums therefore leave such blocks out, and
may be negative; their total is added at the end.
"""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from cupool._util.sites import SiteUse
from cupool.trace._readers._log import ALLOCATE, BEFORE, EVENT, FAILURE, FREE, FREE_EARLIER, Events, Log
from cupool.trace._report._summary import MAX_ROWS, Block, DeviceUse, SizeClass, StreamUse, Summary
from cupool.trace._report._timeline import Timeline

Integers = NDArray[np.int64]
_SIGNS = np.ones(FREE_EARLIER + 1, np.int64)
_SIGNS[[FREE, FREE_EARLIER, FAILURE]] = -1, -1, 0
_LARGEST = 20


def summarise(log: Log, device: int | None = None, each_batch: Callable[[Events], None] | None = None) -> Summary:
    """`each_batch` lets another consumer share the pass."""
    tally = _Tally()
    log.only_device = device
    for events, held in log.batches():
        tally.add(events, held)
        if each_batch:
            each_batch(events)
    if device is not None and not tally.devices:
        raise log.source.error(f"there are no events on device {device}")
    return tally.finish(log)


def _grown(array: Integers, length: int) -> Integers:
    return array if length <= len(array) else np.pad(array, (0, 2 * length - len(array)))


def _added(array: Integers, keys: NDArray[np.intp], amounts: Integers) -> Integers:
    """np.bincount would round large sums, as it adds in floating point."""
    last = int(keys.max(initial=0))
    array = _grown(array, last + 1)
    if last:
        np.add.at(array, keys, amounts)
    else:
        array[0] += amounts.sum()
    return array


def _largest(*groups: Events) -> Events:
    """The largest first, and of equals the oldest."""
    candidates = []
    for events in groups:
        if len(events) > _LARGEST:
            least = np.partition(events["size"], -_LARGEST)[-_LARGEST]
            events = events.compress(events["size"] >= least)
        candidates.append(events)
    events = np.concatenate(candidates)
    return events[np.lexsort((events["block"], -events["size"]))[:_LARGEST]]


class _Groups:
    """A sum for each key: now, at the peak, and over the blocks that were live before the trace."""

    def __init__(self) -> None:
        self.now, self._at_peak, self._earlier = (np.zeros(64, np.int64) for _ in range(3))

    def add(self, keys: NDArray[np.intp], changes: Integers, earlier: NDArray[np.intp], peak: int | None) -> None:
        split = 0 if peak is None else peak + 1
        if peak is not None:
            self.now = _added(self.now, keys[:split], changes[:split])
            self._at_peak = self.now.copy()
        self.now = _added(self.now, keys[split:], changes[split:])
        self._earlier = _added(self._earlier, keys[earlier], -changes[earlier])

    def at_peak(self) -> Integers:
        return self._with_earlier(self._at_peak)

    def at_end(self) -> Integers:
        return self._with_earlier(self.now)

    def _with_earlier(self, sums: Integers) -> Integers:
        length = max(len(self.now), len(self._earlier))
        return np.pad(sums, (0, length - len(sums))) + np.pad(self._earlier, (0, length - len(self._earlier)))


class _Device:
    def __init__(self) -> None:
        self.live = self.peak = self.earlier = self.held = self.peak_held = 0


class _Tally:
    def __init__(self) -> None:
        self.events = self.live = self.held = self.peak_held = 0
        self.peak, self.peak_event, self.peak_time = 0, -1, 0.0
        self.blocks_before_peak = 0
        self.has_held = False
        self.largest_freed_since_peak = np.empty(0, EVENT)
        self.site_bytes, self.site_blocks, self.size_bytes = _Groups(), _Groups(), _Groups()
        self.size_counts = np.zeros(64, np.int64)
        self.stream_allocations, self.stream_frees = np.zeros(1, np.int64), np.zeros(1, np.int64)
        self.stream_bytes: defaultdict[int, int] = defaultdict(int)
        self.devices: defaultdict[int, _Device] = defaultdict(_Device)
        self.failures: list[tuple[int, float, int, int]] = []
        self.largest_failure: int | None = None
        self.timeline = Timeline()

    def add(self, events: Events, held: Integers | None) -> None:
        kind, size, time = (np.ascontiguousarray(events[name]) for name in ("kind", "size", "time"))
        signs = _SIGNS.take(kind)
        changes = signs * size
        live = self.live + np.cumsum(changes)
        earlier = np.flatnonzero(kind == FREE_EARLIER)
        peak = self._follow_peak(events, kind, live)

        site = events["site"].astype(np.intp)
        classes = np.maximum(np.frexp(size)[1] - 1, 0).astype(np.intp)
        self.site_bytes.add(site, changes, earlier, peak)
        self.site_blocks.add(site, signs, earlier, peak)
        self.size_bytes.add(classes, changes, earlier, peak)
        allocated = kind == ALLOCATE
        self.size_counts += np.bincount(classes + 64 * ~allocated, minlength=64)[:64]
        self._count_streams(events["stream"].astype(np.intp), size, allocated, signs < 0)

        for row in np.flatnonzero(kind == FAILURE)[: MAX_ROWS - len(self.failures)].tolist():
            self.failures.append((self.events + row, float(time[row]), int(live[row]), int(size[row])))
        if not signs.all():
            self.largest_failure = max(self.largest_failure or 0, int(size[signs == 0].max()))

        total_held = self._follow_devices(events["device"], changes, kind, held)
        self.timeline.add(time, live, total_held)
        self.events += len(events)
        self.live = int(live[-1])

    def _follow_peak(self, events: Events, kind: NDArray[np.int8], live: Integers) -> int | None:
        """The row of a new peak, if this batch has one."""
        row = int(live.argmax())
        is_new = live[row] > self.peak
        if is_new:
            self.peak, self.peak_event, self.peak_time = int(live[row]), self.events + row, float(events["time"][row])
            self.blocks_before_peak = int(events["block"][row]) + 1
            self.largest_freed_since_peak = np.empty(0, EVENT)
            events, kind = events[row + 1 :], kind[row + 1 :]
        was_live = (kind == FREE_EARLIER) | ((kind == FREE) & (events["block"] < self.blocks_before_peak))
        self.largest_freed_since_peak = _largest(self.largest_freed_since_peak, events.compress(was_live))
        return row if is_new else None

    def _count_streams(
        self, stream: NDArray[np.intp], size: Integers, allocated: NDArray[np.bool_], freed: NDArray[np.bool_]
    ) -> None:
        self.stream_allocations = _added(self.stream_allocations, stream, allocated.astype(np.int64))
        self.stream_frees = _added(self.stream_frees, stream, freed.astype(np.int64))
        # Bytes that came and went may pass 64 bits, so Python keeps the totals, and huge sizes are summed by halves.
        size = size * allocated
        for shift, part in [(0, size)] if size.max() < 2**63 // len(size) else [(32, size >> 32), (0, size % 2**32)]:
            sums = _added(np.zeros(1, np.int64), stream, part)
            for index in np.flatnonzero(sums).tolist():
                self.stream_bytes[index] += int(sums[index]) << shift

    def _follow_devices(
        self, numbers: NDArray[np.int16], changes: Integers, kind: NDArray[np.int8], held: Integers | None
    ) -> Integers:
        """The bytes held on all devices after each event."""
        growth = np.zeros(len(changes), np.int64)
        present = np.flatnonzero(np.bincount(numbers)).tolist() if numbers.any() else [0]
        for number in present:
            device = self.devices[number]
            rows = slice(None) if len(present) == 1 else np.flatnonzero(numbers == number)
            live = device.live + np.cumsum(changes[rows])
            device.live, device.peak = int(live[-1]), max(device.peak, int(live.max()))
            device.earlier -= int(changes[rows][kind[rows] == FREE_EARLIER].sum())
            if held is not None:
                growth[rows] = np.diff(held[rows], prepend=device.held)
                device.held, device.peak_held = int(held[rows][-1]), max(device.peak_held, int(held[rows].max()))
                self.has_held = True
        total = self.held + np.cumsum(growth)
        self.held, self.peak_held = int(total[-1]), max(self.peak_held, int(total.max()))
        return total

    def finish(self, log: Log) -> Summary:
        earlier = sum(device.earlier for device in self.devices.values())
        at_peak, at_end = self.largest_freed_since_peak, np.empty(0, EVENT)
        for live in log.live():
            at_end = _largest(at_end, live)
            at_peak = _largest(at_peak, live.compress(live["block"] < self.blocks_before_peak))
        names = list(log.sites)

        def sites(sizes: Integers, blocks: Integers) -> list[SiteUse]:
            order = np.argsort(-sizes, kind="stable")[:MAX_ROWS].tolist()
            return [SiteUse(names[site], int(sizes[site]), int(blocks[site])) for site in order if sizes[site]]

        def blocks(events: Events) -> list[Block]:
            return [Block(int(event["size"]), names[event["site"]], int(event["device"])) for event in events]

        timeline = self.timeline
        seconds = float(timeline.time[-1]) if log.timed and self.events else None
        timeline.live += earlier
        if earlier:
            timeline.start_at(earlier)
        size_bytes = self.size_bytes.at_peak()
        streams = self._streams(log)
        return Summary(
            file=log.source.name,
            format=log.format,
            events=log.allocations + log.frees + log.failures,
            allocations=log.allocations,
            frees=log.frees,
            failures=log.failures,
            largest_failure_bytes=self.largest_failure,
            seconds=seconds,
            peak_live_bytes=self.peak + earlier,
            peak_held_bytes=self.peak_held if self.has_held else None,
            peak_event=self.peak_event,
            peak_seconds=None if seconds is None else self.peak_time,
            blocks_at_peak=int(self.site_blocks.at_peak().sum()),
            live_bytes_at_end=self.live + earlier,
            blocks_at_end=int(self.site_blocks.at_end().sum()),
            has_sites=len(names) > BEFORE + 1,
            sites_at_peak=sites(self.site_bytes.at_peak(), self.site_blocks.at_peak()),
            largest_at_peak=blocks(at_peak),
            sites_at_end=sites(self.site_bytes.at_end(), self.site_blocks.at_end()),
            largest_at_end=blocks(at_end),
            sizes=[
                SizeClass(1 << power, int(count), int(size_bytes[power]))
                for power, count in enumerate(self.size_counts.tolist())
                if count or size_bytes[power]
            ],
            stream_count=len(streams),
            streams=streams[:MAX_ROWS],
            devices=[
                DeviceUse(number, it.peak + it.earlier, it.peak_held if self.has_held else None, it.live + it.earlier)
                for number, it in sorted(self.devices.items())
            ],
            warnings=list(log.source.warnings),
            timeline=timeline,
            failure_points=[(event, time, live + earlier, size) for event, time, live, size in self.failures],
        )

    def _streams(self, log: Log) -> list[StreamUse]:
        counts = zip(log.streams, self.stream_allocations.tolist(), self.stream_frees.tolist(), strict=False)
        streams = [
            StreamUse(hex(handle), allocations, frees, self.stream_bytes[index])
            for index, (handle, allocations, frees) in enumerate(counts)
            if allocations or frees
        ]
        return sorted(streams, key=lambda stream: -stream.allocated_bytes)
