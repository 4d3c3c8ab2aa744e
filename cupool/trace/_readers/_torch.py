"""PyTorch's memory snapshots: the allocator's state at one moment, and the latest events that led to it."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from cupool._util.text import plural
from cupool.trace._readers import _torch_frames, _unpickle
from cupool.trace._readers._log import ALLOCATE, EARLIER, EVENT, FAILURE, FREE, MAX_DEVICE, Log, Rows
from cupool.trace._readers._source import Source
from cupool.trace._stacks import BEFORE, ROOT, UNKNOWN

# A block stops being live when it is dropped, not when its streams are done with it (`free_completed`).
_KINDS = {"alloc": ALLOCATE, "free_requested": FREE, "free": FREE, "oom": FAILURE}
_HELD_SIGNS = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
_MAX_FRAMES = 10_000


class _Row(NamedTuple):
    kind: int
    pointer: int
    size: int
    stream: int
    stack: int
    microseconds: int = 0
    held: int = 0


class TorchLog(Log):
    format = "pytorch"

    def __init__(self, source: Source, stream: BinaryIO) -> None:
        super().__init__(source)
        self._snapshot = _unpickle.load(source, stream)
        self._place = "the snapshot"
        self._known_stacks: dict[tuple[int, ...], int] = {}

    def _rows(self) -> Iterator[Rows]:
        try:
            devices = self._devices()
        except KeyError as error:
            raise self.source.error(f"{self._place} has no {error}") from None
        except (TypeError, AttributeError):
            raise self.source.error(f"{self._place} is not laid out as in a PyTorch memory snapshot") from None
        self._snapshot = None
        self._known_stacks.clear()
        rows = [(device, *row) for device, its_rows in devices.items() for row in its_rows]
        if not rows:
            return
        device, kind, pointer, size, stream, stack, stamp, held = zip(*rows, strict=True)
        events = np.zeros(len(rows), EVENT)
        events["device"], events["kind"], events["size"], events["stack"] = device, kind, size, stack
        events["pointer"], events["stream"] = np.array(pointer, np.uint64), stream
        stamps = np.array(stamp, np.int64)
        recorded = events["kind"] != EARLIER
        self.timed = bool(recorded.any() and (stamps[recorded] >= 0).all())
        if self.timed:
            events["time"] = np.where(recorded, stamps - stamps[recorded].min(), 0) / 1e6
        order = np.lexsort((events["time"], recorded))
        yield Rows(events[order], None if self.source.cut_off else np.array(held, np.int64)[order])

    def _devices(self) -> dict[int, list[_Row]]:
        snapshot = self._snapshot
        if self.source.cut_off:
            entries = [entry for entry in snapshot if "action" in entry]
            if not entries:
                raise self.source.error("the pickle is cut off before its first event")
            self.source.warn(
                f"the snapshot is cut off after {plural(len(entries), 'record')}, and is read as far as it goes. "
                "A block is missing unless one of those records mentions it, and all devices count as one"
            )
            snapshot = {"segments": [], "device_traces": [entries]}
        elif isinstance(snapshot, list) and snapshot and isinstance(snapshot[0], dict) and "blocks" in snapshot[0]:
            # As from torch.cuda.memory_snapshot().
            snapshot = {"segments": snapshot}
        if not isinstance(snapshot, dict) or not ("segments" in snapshot or "device_traces" in snapshot):
            raise self.source.wrong_kind(_unpickle.NOT_A_SNAPSHOT)
        traces = dict(enumerate(snapshot.get("device_traces") or []))
        segments: dict[int, list[Any]] = {}
        for number, segment in enumerate(snapshot.get("segments", [])):
            self._place = f"segment {number}"
            segments.setdefault(self._number(segment, "device", 0), []).append(segment)
        if max([*traces, *segments], default=0) > MAX_DEVICE:
            raise self.source.error(f"it has a device number above {MAX_DEVICE}")
        devices = {
            device: self._device(device, traces.get(device, []), segments.get(device, []))
            for device in sorted({*traces, *segments})
        }
        earlier = sum(row.kind == EARLIER for rows in devices.values() for row in rows)
        if earlier:
            self.source.warn(
                f"the snapshot starts mid-run, with {plural(earlier, 'block')} older than its recording. "
                "These count as live from its start"
            )
        return devices

    def _device(self, device: int, entries: list[Any], segments: list[Any]) -> list[_Row]:
        rows, growth = self._events(device, entries)
        earlier: list[_Row] = []
        last_rows: dict[int, int] = {}
        for index, row in enumerate(rows):
            if row.kind == FREE and row.pointer not in last_rows:
                earlier.append(_Row(EARLIER, row.pointer, row.size, row.stream, BEFORE))
            last_rows[row.pointer] = index

        self._place = f"a segment of device {device}"
        for block in self._live_blocks(segments):
            if block.pointer not in last_rows:
                earlier.append(block._replace(stack=block.stack or BEFORE))
            elif rows[last_rows[block.pointer]].stack == UNKNOWN:  # PyTorch 2.0 gives events no frames by default
                index = last_rows[block.pointer]
                rows[index] = rows[index]._replace(stack=block.stack)

        start = max(0, sum(self._number(segment, "total_size") for segment in segments) - growth)
        if max([start, *(abs(row.held) for row in rows)]) >= 1 << 52:
            raise self.source.error(f"the segments of device {device} add up to an impossible size")
        return [row._replace(held=start + row.held) for row in earlier + rows]

    def _events(self, device: int, entries: list[Any]) -> tuple[list[_Row], int]:
        """The rows and the bytes held after them all. Bytes held count from 0 before the first."""
        rows = []
        held, stamp = 0, -1
        for number, entry in enumerate(entries):
            self._place = f"event {number} of device {device}"
            action = entry["action"]
            if action in _HELD_SIGNS:
                held += _HELD_SIGNS[action] * self._number(entry, "size")
            if action not in _KINDS:
                continue
            kind = _KINDS[action]
            pointer = 0 if kind == FAILURE else self._number(entry, "addr")
            size, stream = self._number(entry, "size"), self._stream(self._number(entry, "stream", 0))
            if entry.get("time_us") is not None:
                stamp = max(stamp, self._number(entry, "time_us"))
            stack = UNKNOWN if kind == FREE else self._stack(entry.get("frames"))
            rows.append(_Row(kind, pointer, size, stream, stack, stamp, held))
        return rows, held

    def _live_blocks(self, segments: list[Any]) -> Iterator[_Row]:
        for segment in segments:
            address = self._number(segment, "address")
            for block in segment["blocks"]:
                address = self._number(block, "address", address)
                if block["state"] == "active_allocated":
                    # Up to PyTorch 2.0, a block lists the allocations that have used its memory, the newest first.
                    newest = next(iter(block.get("history") or [{}]))
                    size = self._number(newest, "real_size", self._number(block, "size"))
                    size = self._number(block, "requested_size", size)
                    stream = self._stream(self._number(segment, "stream", 0))
                    stack = self._stack(block.get("frames") or newest.get("frames"))
                    yield _Row(EARLIER, address, size, stream, stack)
                address += self._number(block, "size")

    def _number(self, record: Any, key: str, default: int | None = None) -> int:
        value = record[key] if default is None else record.get(key, default)
        if not isinstance(value, int) or not 0 <= value < 2**63:
            raise self.source.error(f"'{key}' in {self._place} is not a whole number from 0 to 2**63 - 1")
        return value

    def _stack(self, frames: Any) -> int:
        frames = list(itertools.islice(frames or [], _MAX_FRAMES))
        # Equal frames are one object in PyTorch's pickles, so a stack that was seen before is found by identity.
        key = tuple(map(id, frames))
        if key not in self._known_stacks:
            self._known_stacks[key] = self._new_stack(frames)
        return self._known_stacks[key]

    def _new_stack(self, frames: list[Any]) -> int:
        names, site = _torch_frames.read_frames(frames)
        if not names:
            return UNKNOWN
        stack = functools.reduce(self.stacks.add, names, ROOT)
        self.stacks.sites.setdefault(stack, site)
        return stack
