"""A trace as a stream of batches of paired events, whatever file it came from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cupool._util.text import plural
from cupool.trace._native import ffi, lib
from cupool.trace._readers._source import Source
from cupool.trace._stacks import BEFORE, Stacks

ALLOCATE: int = lib.EVENT_ALLOCATE
FREE: int = lib.EVENT_FREE
FAILURE: int = lib.EVENT_FAILURE
EARLIER: int = lib.EVENT_EARLIER
FREE_EARLIER: int = lib.EVENT_FREE_EARLIER

MAX_DEVICE = 1023

Events = NDArray[Any]
EVENT = np.dtype(
    [
        ("pointer", np.uint64),
        ("size", np.int64),
        ("block", np.int64),
        ("time", np.float64),
        ("stack", np.int32),
        ("stream", np.int32),
        ("row", np.int32),
        ("device", np.int16),
        ("kind", np.int8),
        ("displaced", np.bool_),
    ]
)
"""`trace_event` in C. Time is in seconds from the first event."""

_ODDITIES = {
    lib.ODD_EARLIER: (
        "the trace starts mid-run: it frees {} that it never allocated. These count as live from its start"
    ),
    lib.ODD_REUSED: (
        "an address is allocated again before it was freed. The older block counts as freed there ({} in all)"
    ),
    lib.ODD_FREED_TWICE: "a second free of the same block is ignored ({} in all)",
    lib.ODD_SIZE: "the size freed differs from the size allocated, so the size allocated is used ({} in all)",
}


@dataclass(frozen=True)
class Rows:
    events: Events
    held: NDArray[np.int64] | None = None
    """What the event's device held after it."""
    host: NDArray[np.int64] | None = None
    """The same, in host memory."""
    lines: Sequence[int] | None = None


class Log:
    """Subclasses read a format. The counts, names and warnings are complete once `batches` has ended."""

    format: str

    def __init__(self, source: Source) -> None:
        self.source = source
        self.only_device: int | None = None
        self.timed = True
        self.allocations = self.frees = self.failures = 0
        self.streams: dict[int, int] = {}
        self.stacks = Stacks()
        pairing = lib.pairing_new()
        if not pairing:
            raise MemoryError
        self._pairing = ffi.gc(pairing, lib.pairing_delete)

    def _rows(self) -> Iterator[Rows]:
        """The events as the file has them."""
        raise NotImplementedError

    def _stream(self, handle: int) -> int:
        return self.streams.setdefault(handle, len(self.streams))

    def batches(self) -> Iterator[Rows]:
        """The events, with each free joined to its allocation."""
        first_lines: dict[int, int | None] = {}
        for rows in self._rows():
            events = self._pair(rows)
            for oddity in _ODDITIES:
                if self._pairing.odd_count[oddity] and oddity not in first_lines:
                    first_lines[oddity] = rows.lines[self._pairing.odd_row[oddity]] if rows.lines else None
            if len(events):
                held, host = (None if each is None else each[events["row"]] for each in (rows.held, rows.host))
                yield Rows(events, held, host)
        for oddity, line in first_lines.items():
            self.source.warn(_ODDITIES[oddity].format(plural(self._pairing.odd_count[oddity], "block")), line)

    def _pair(self, rows: Rows) -> Events:
        given = rows.events
        given["row"] = np.arange(len(given))
        if self.only_device is not None:
            given = given[given["device"] == self.only_device]
        counts = np.bincount(given["kind"], minlength=EARLIER + 1).tolist()
        self.allocations += counts[ALLOCATE]
        self.frees += counts[FREE]
        self.failures += counts[FAILURE]
        paired = np.empty(2 * len(given), EVENT)
        count = lib.pairing_feed(
            self._pairing, ffi.from_buffer("trace_event[]", given), len(given), ffi.from_buffer("trace_event[]", paired)
        )
        if count == lib.PAIRING_NO_MEMORY:
            raise self.source.error("there is not enough memory to keep track of its live blocks")
        if count == lib.PAIRING_OVERFLOW:
            largest = given["row"][np.where(given["kind"] == FAILURE, 0, given["size"]).argmax()]
            line = rows.lines[int(largest)] if rows.lines else None
            raise self.source.error("the live sizes add up to more than 64 bits can hold", line)
        paired = paired[:count]
        paired["stack"][paired["kind"] == FREE_EARLIER] = BEFORE
        return paired

    def live(self) -> Iterator[Events]:
        """The allocations that are not yet freed, in no order."""
        count, step = self._pairing.live_count, 1 << 15
        for start in range(0, count, step):
            memory = ffi.buffer(self._pairing.live + start, min(step, count - start) * EVENT.itemsize)
            yield np.frombuffer(bytes(memory), EVENT)
