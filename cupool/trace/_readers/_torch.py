"""PyTorch's memory snapshots: the allocator's state at one moment, and the latest events that led to it."""

import sysconfig
from collections.abc import Iterator
from typing import Any

import numpy as np

from cupool._util.sites import site_name
from cupool._util.text import plural
from cupool.trace._readers import _unpickle
from cupool.trace._readers._log import ALLOCATE, BEFORE, EARLIER, EVENT, FAILURE, FREE, MAX_DEVICE, UNKNOWN, Log, Rows
from cupool.trace._readers._source import Source

# A block stops being live when it is dropped, not when its streams are done with it (`free_completed`).
_KINDS = {"alloc": ALLOCATE, "free_requested": FREE, "free": FREE, "oom": FAILURE}
_HELD_SIGNS = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
_LIBRARIES = ("site-packages", "dist-packages", "/lib/python3", sysconfig.get_path("stdlib"))
_MAX_FRAMES = 500

# kind, pointer, size, stream, site, microseconds, bytes held
_Row = tuple[int, int, int, int, int, int, int]


class TorchLog(Log):
    format = "pytorch"

    def __init__(self, source: Source, pieces: Iterator[bytes]) -> None:
        super().__init__(source)
        self._snapshot = _unpickle.load(source, pieces)
        self._place = "the snapshot"

    def _rows(self) -> Iterator[Rows]:
        try:
            devices = self._devices()
        except KeyError as error:
            raise self.source.error(f"{self._place} has no {error}") from None
        except (TypeError, AttributeError):
            raise self.source.error(f"{self._place} is not laid out as in a PyTorch memory snapshot") from None
        self._snapshot = None
        rows = [(device, *row) for device, its_rows in devices.items() for row in its_rows]
        if not rows:
            return
        device, kind, pointer, size, stream, site, stamp, held = zip(*rows, strict=True)
        events = np.zeros(len(rows), EVENT)
        events["device"], events["kind"], events["size"], events["site"] = device, kind, size, site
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
                f"the snapshot is cut off after {plural(len(entries), 'record')}, and is read as far as it goes; "
                "blocks that it neither allocates nor frees are missing, and all devices count as one"
            )
            snapshot = {"segments": [], "device_traces": [entries]}
        elif isinstance(snapshot, list) and snapshot:  # as from torch.cuda.memory_snapshot()
            snapshot = {"segments": snapshot}
        if not isinstance(snapshot, dict) or not ("segments" in snapshot or "device_traces" in snapshot):
            raise self.source.error("the pickle is not a PyTorch memory snapshot: it has no 'segments'")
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
        if earlier := sum(row[0] == EARLIER for rows in devices.values() for row in rows):
            self.source.warn(
                f"the snapshot starts mid-run, with {plural(earlier, 'block')} older than its recording, "
                "counted as live from its start"
            )
        return devices

    def _device(self, device: int, entries: list[Any], segments: list[Any]) -> list[_Row]:
        rows: list[_Row] = []
        earlier: list[tuple[int, int, int, int]] = []
        seen: set[int] = set()
        growth, stamp = 0, -1
        for number, entry in enumerate(entries):
            self._place = f"event {number} of device {device}"
            action = entry["action"]
            growth += _HELD_SIGNS[action] * self._number(entry, "size") if action in _HELD_SIGNS else 0
            if (kind := _KINDS.get(action)) is None:
                continue
            pointer = 0 if kind == FAILURE else self._number(entry, "addr")
            size, stream = self._number(entry, "size"), self._stream(self._number(entry, "stream", 0))
            if kind == FREE and pointer not in seen:
                earlier.append((pointer, size, stream, BEFORE))
            seen.add(pointer)
            if entry.get("time_us") is not None:
                stamp = max(stamp, self._number(entry, "time_us"))
            rows.append((kind, pointer, size, stream, UNKNOWN if kind == FREE else self._caller(entry), stamp, growth))

        self._place = f"a segment of device {device}"
        for segment in segments:
            address = self._number(segment, "address")
            for block in segment["blocks"]:
                address = self._number(block, "address", address)
                if block["state"] == "active_allocated" and address not in seen:
                    size = self._number(block, "requested_size", self._number(block, "size"))
                    stream = self._stream(self._number(segment, "stream", 0))
                    earlier.append((address, size, stream, self._caller(block) or BEFORE))
                address += self._number(block, "size")
        start = max(0, sum(self._number(segment, "total_size") for segment in segments) - growth)
        if max([start, *(abs(row[6]) for row in rows)]) >= 1 << 52:
            raise self.source.error(f"the segments of device {device} add up to an impossible size")
        return [(EARLIER, *block, 0, start) for block in earlier] + [(*row[:6], start + row[6]) for row in rows]

    def _number(self, record: Any, key: str, default: int | None = None) -> int:
        value = record[key] if default is None else record.get(key, default)
        if not isinstance(value, int) or not 0 <= value < 2**63:
            raise self.source.error(f"'{key}' in {self._place} is not a whole number from 0 to 2**63 - 1")
        return value

    def _caller(self, record: Any) -> int:
        """The innermost frame of the user's own Python, or failing that of any Python, or failing that any."""
        best, best_rank = None, -1
        for frame in (record.get("frames") or [])[:_MAX_FRAMES]:
            filename = frame["filename"]
            is_python = filename.endswith(".py") or filename.startswith("<")
            rank = is_python + (is_python and not any(part in filename for part in _LIBRARIES))
            if rank > best_rank:
                best, best_rank = frame, rank
            if rank == 2:
                break
        if best is None:
            return UNKNOWN
        line = best["line"] if isinstance(best["line"], int) else 0
        return self._site(site_name(best["filename"], line, "" + best["name"]))
