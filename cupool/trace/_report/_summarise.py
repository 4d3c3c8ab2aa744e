"""Works out a `Summary` in one pass, in memory that grows with the live blocks and not with the trace.

A block whose allocation the trace lacks shows up only at its free. It raises the live bytes at every earlier moment
by the same amount, so the moment of the peak is known without it. Running sums therefore leave such blocks out, and
may be negative; their total is added at the end.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from cupool.trace._readers._log import ALLOCATE, EVENT, FAILURE, FREE, FREE_EARLIER, Events, Log, Rows
from cupool.trace._report._bands import Bands, new_spool
from cupool.trace._report._holdings import Amount, Holdings
from cupool.trace._report._summary import MAX_ROWS, Block, DeviceUse, SizeClass, StackUse, StreamUse, Summary
from cupool.trace._report._timeline import Timeline
from cupool.trace._stacks import Stacks

Integers = NDArray[np.int64]
_RowsByDevice = dict[int, slice | NDArray[np.intp]]
_SIGNS = np.ones(FREE_EARLIER + 1, np.int64)
_SIGNS[[FREE, FREE_EARLIER, FAILURE]] = -1, -1, 0
_LARGEST = 20


def summarise(
    log: Log, device: int | None = None, each_batch: Callable[[Events], None] | None = None, *, bands: bool = False
) -> Summary:
    """`each_batch` lets another consumer share the pass. `bands` also follows the main call sites over time."""
    with new_spool() as spool:
        tally = _Tally(Bands(spool) if bands else None)
        log.only_device = device
        for rows in log.batches():
            tally.add(rows)
            if each_batch:
                each_batch(rows.events)
        if device is not None and not tally.devices:
            raise log.source.error(f"there are no events on device {device}")
        return tally.finish(log)


def _holdings(stacks: Stacks, sizes: Integers, blocks: Integers) -> Holdings:
    order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)].tolist()
    return Holdings(stacks, {stack: Amount(int(sizes[stack]), int(blocks[stack])) for stack in order})


def _largest_stacks(holdings: Holdings) -> list[StackUse]:
    largest = itertools.islice(holdings.by_stack.items(), MAX_ROWS)
    return [StackUse(holdings.stacks.sites[stack], holdings.stacks.frames(stack), *amount) for stack, amount in largest]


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


class _Level:
    """A figure that the trace states after each event, such as the bytes held."""

    def __init__(self) -> None:
        self.now = self.peak = 0

    def follow(self, values: Integers) -> Integers:
        """Returns the change at each event."""
        changes = np.diff(values, prepend=self.now)
        self.now, self.peak = int(values[-1]), max(self.peak, int(values.max()))
        return changes


class _DeviceLevels:
    """Such a figure for each device, and their sum."""

    def __init__(self) -> None:
        self.devices: defaultdict[int, _Level] = defaultdict(_Level)
        self._total = _Level()

    def follow(self, values: Integers | None, rows_by_device: _RowsByDevice, count: int) -> Integers:
        """Returns the sum after each event."""
        changes = np.zeros(count, np.int64)
        if values is None:
            return changes
        for device, rows in rows_by_device.items():
            changes[rows] = self.devices[device].follow(values[rows])
        total = self._total.now + np.cumsum(changes)
        self._total.follow(total)
        return total

    def peak(self, device: int | None = None) -> int | None:
        """None if the trace does not say."""
        if not self.devices:
            return None
        return self._total.peak if device is None else self.devices[device].peak


class _Device:
    def __init__(self) -> None:
        self.live = self.peak = self.earlier = 0


def _rows_by_device(devices: NDArray[np.int16]) -> _RowsByDevice:
    present = np.flatnonzero(np.bincount(devices)).tolist() if devices.any() else [0]
    if len(present) == 1:
        return {present[0]: slice(None)}
    return {device: np.flatnonzero(devices == device) for device in present}


class _Tally:
    def __init__(self, bands: Bands | None) -> None:
        self.bands = bands
        self.events = self.live = 0
        self.held, self.host = _DeviceLevels(), _DeviceLevels()
        self.peak, self.peak_event, self.peak_time = 0, -1, 0.0
        self.blocks_before_peak = 0
        self.largest_freed_since_peak = np.empty(0, EVENT)
        self.stack_bytes, self.stack_blocks, self.size_bytes = _Groups(), _Groups(), _Groups()
        self.size_counts = np.zeros(64, np.int64)
        self.stream_allocations, self.stream_frees = np.zeros(1, np.int64), np.zeros(1, np.int64)
        self.stream_bytes: defaultdict[int, int] = defaultdict(int)
        self.devices: defaultdict[int, _Device] = defaultdict(_Device)
        self.failures: list[tuple[int, float, int, int]] = []
        self.largest_failure: int | None = None
        self.timeline = Timeline()

    def add(self, rows: Rows) -> None:
        events = rows.events
        kind, size, time = (np.ascontiguousarray(events[name]) for name in ("kind", "size", "time"))
        signs = _SIGNS.take(kind)
        changes = signs * size
        live = self.live + np.cumsum(changes)
        earlier = np.flatnonzero(kind == FREE_EARLIER)
        peak = self._follow_peak(events, kind, live)

        stack = events["stack"].astype(np.intp)
        classes = np.maximum(np.frexp(size)[1] - 1, 0).astype(np.intp)
        self.stack_bytes.add(stack, changes, earlier, peak)
        self.stack_blocks.add(stack, signs, earlier, peak)
        self.size_bytes.add(classes, changes, earlier, peak)
        allocated = kind == ALLOCATE
        self.size_counts += np.bincount(classes + 64 * ~allocated, minlength=64)[:64]
        self._count_streams(events["stream"].astype(np.intp), size, allocated, signs < 0)

        for row in np.flatnonzero(kind == FAILURE)[: MAX_ROWS - len(self.failures)].tolist():
            self.failures.append((self.events + row, float(time[row]), int(live[row]), int(size[row])))
        if not signs.all():
            self.largest_failure = max(self.largest_failure or 0, int(size[signs == 0].max()))

        by_device = _rows_by_device(events["device"])
        self._follow_devices(by_device, changes, kind)
        held = self.held.follow(rows.held, by_device, len(events))
        host = self.host.follow(rows.host, by_device, len(events))
        self.timeline.add(time, live, held, host)
        if self.bands:
            self.bands.add(stack, changes)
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

    def _follow_devices(self, rows_by_device: _RowsByDevice, changes: Integers, kind: NDArray[np.int8]) -> None:
        for number, rows in rows_by_device.items():
            device = self.devices[number]
            live = device.live + np.cumsum(changes[rows])
            device.live, device.peak = int(live[-1]), max(device.peak, int(live.max()))
            device.earlier -= int(changes[rows][kind[rows] == FREE_EARLIER].sum())

    def finish(self, log: Log) -> Summary:
        earlier = sum(device.earlier for device in self.devices.values())
        largest_at_peak, largest_at_end = self.largest_freed_since_peak, np.empty(0, EVENT)
        for live in log.live():
            largest_at_end = _largest(largest_at_end, live)
            largest_at_peak = _largest(largest_at_peak, live.compress(live["block"] < self.blocks_before_peak))
        stacks = log.stacks
        at_peak = _holdings(stacks, self.stack_bytes.at_peak(), self.stack_blocks.at_peak())
        at_end = _holdings(stacks, self.stack_bytes.at_end(), self.stack_blocks.at_end())
        sites_at_peak, sites_at_end = at_peak.by_site()[:MAX_ROWS], at_end.by_site()[:MAX_ROWS]

        def blocks(events: Events) -> list[Block]:
            return [Block(int(each["size"]), stacks.sites[int(each["stack"])], int(each["device"])) for each in events]

        timeline = self.timeline
        seconds = float(timeline.time[-1]) if log.timed and self.events else None
        timeline.live += earlier
        if earlier:
            timeline.start_at(earlier)
        bands = {}
        if self.bands and stacks.has_sites():
            # What stays goes at the bottom of the plot, where a leak shows as a steady rise.
            wanted = [use.site for use in (*sites_at_end[:2], *sites_at_peak[:4])]
            bands = self.bands.levels(stacks, wanted, timeline.event, earlier)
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
            peak_held_bytes=self.held.peak(),
            peak_host_bytes=self.host.peak(),
            peak_event=self.peak_event,
            peak_seconds=None if seconds is None else self.peak_time,
            blocks_at_peak=int(self.stack_blocks.at_peak().sum()),
            live_bytes_at_end=self.live + earlier,
            blocks_at_end=int(self.stack_blocks.at_end().sum()),
            has_sites=stacks.has_sites(),
            sites_at_peak=sites_at_peak,
            stacks_at_peak=_largest_stacks(at_peak),
            largest_at_peak=blocks(largest_at_peak),
            sites_at_end=sites_at_end,
            stacks_at_end=_largest_stacks(at_end),
            largest_at_end=blocks(largest_at_end),
            sizes=[
                SizeClass(1 << power, int(count), int(size_bytes[power]))
                for power, count in enumerate(self.size_counts.tolist())
                if count or size_bytes[power]
            ],
            stream_count=len(streams),
            streams=streams[:MAX_ROWS],
            devices=[
                DeviceUse(number, it.peak + it.earlier, self.held.peak(number), it.live + it.earlier)
                for number, it in sorted(self.devices.items())
            ],
            warnings=list(log.source.warnings),
            timeline=timeline,
            failure_points=[(event, time, live + earlier, size) for event, time, live, size in self.failures],
            stacks=stacks,
            at_peak=at_peak,
            at_end=at_end,
            bands=bands,
        )

    def _streams(self, log: Log) -> list[StreamUse]:
        counts = zip(log.streams, self.stream_allocations.tolist(), self.stream_frees.tolist(), strict=False)
        streams = [
            StreamUse(hex(handle), allocations, frees, self.stream_bytes[index])
            for index, (handle, allocations, frees) in enumerate(counts)
            if allocations or frees
        ]
        return sorted(streams, key=lambda stream: -stream.allocated_bytes)
