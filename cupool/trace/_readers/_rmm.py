"""RMM's CSV log, and cupool's own, which adds columns to it."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from cupool.trace import _format
from cupool.trace._readers import _cells, _clock, _stack_columns
from cupool.trace._readers._log import ALLOCATE, EARLIER, EVENT, FAILURE, FREE, MAX_DEVICE, Events, Log, Rows
from cupool.trace._readers._table import Batch, CellError, Table

LAYOUT = ("action", "pointer", "size")
_ACTIONS = {"allocate": ALLOCATE, "free": FREE, "allocate failure": FAILURE}
_VERSION_2_COLUMNS = {"host", "stack", "frames"}


class RmmLog(Log):
    format = "rmm"

    def __init__(self, table: Table) -> None:
        super().__init__(table.source)
        self.timed = "time" in table.names
        self._table = table
        self._marker = ""
        self._closed = True
        self._clock = _clock.Clock(_clock.DAY) if self.timed else None
        self._sorted_columns = _clock.SortedColumns()
        self._columns = {title.lower() for title in _format.VERSION_1_TITLES} & set(table.names) - {"thread"}
        self._stack_columns = _stack_columns.StackColumns(self.stacks)
        version = 0
        for match in filter(None, map(_format.MARKER.fullmatch, table.names)):
            version = int(match[1])
            if version > _format.VERSION:
                cause = f"it has format version {version}, which is too new for this cupool. Upgrade cupool to read it"
                raise self.source.error(cause, table.header_line)
            self.format, self._marker, self._closed = "cupool", match[0], match[2] != "open"
        # Someone else's log may have a Host or Stack column that means something else.
        if version >= 2 or _VERSION_2_COLUMNS.issubset(table.names):
            self._columns |= _VERSION_2_COLUMNS & set(table.names)
        if "stream" not in table.names:
            self.source.warn("there is no stream column, so all events count as on stream 0", table.header_line)

    def _rows(self) -> Iterator[Rows]:
        line = self._table.header_line
        batches = self._table.batches([*sorted(self._columns), *filter(None, [self._marker])], may_be_cut=True)
        for batch in batches:
            try:
                yield self._convert(batch)
            except CellError as error:
                last_cell = batch.unended and error.column == self._table.names[-1]
                if not last_cell or batch.cell(error.column, 0).strip().lower() not in ("", "0x"):
                    raise
                self.source.cut_off = True
            else:
                line = batch.lines[-1]
        _clock.check_order(self.source, self._clock, self._sorted_columns)
        if self.source.cut_off:
            self.source.warn("the file is cut off after this line, and is read as far as it goes", line)
        elif not self._closed:
            self.source.warn("the recording was cut off after this line, or is still being written", line)

    def _convert(self, batch: Batch) -> Rows:
        names = self._columns
        events = np.zeros(len(batch), EVENT)
        kind = batch.labels("action", _action)
        size = batch.integers("size", clamp=kind == FAILURE)
        batch.require("size", size >= 0, "is negative")
        pointer = batch.handles("pointer", optional=(kind == FAILURE) | (size == 0))
        # An allocator that reports failure by a null pointer.
        kind[(kind == ALLOCATE) & (pointer == 0) & (size > 0)] = FAILURE
        if self._marker:
            marked = batch.labels(self._marker, lambda text: _cells.tidy(text) == _format.EARLIER_MARK)
            kind[(marked == 1) & (kind == ALLOCATE)] = EARLIER
        events["kind"], events["size"], events["pointer"] = kind, size, pointer
        if "stream" in names:
            events["stream"] = batch.labels("stream", lambda text: self._stream(_cells.handle(text)))
        else:
            self._stream(0)
        if "device" in names:
            events["device"] = batch.labels("device", _device)
        if {"site", "stack", "frames"} <= names:
            events["stack"] = self._stack_columns.read(batch)
        elif "site" in names:
            events["stack"] = _stack_columns.from_sites(self.stacks, batch)
        held = _byte_counts(batch, "held") if "held" in names else None
        host = _byte_counts(batch, "host") if "host" in names else None
        self._sorted_columns.add(events)
        self._read_times(batch, events)
        return Rows(events, held, host, batch.lines)

    def _read_times(self, batch: Batch, events: Events) -> None:
        """The figures need only the order of the rows, so times that cannot be read are no error."""
        if self.timed and self._clock:
            try:
                events["time"] = self._clock.seconds(batch.moments("time"), batch.lines, batch.restarts)
            except CellError as error:
                self.source.warnings.append(f"{error}. The report shows events by their order, with no times")
                self.timed, self._clock = False, _clock.Clock(_clock.HOUR)
        if self._clock and not self.timed:
            try:  # a spreadsheet leaves minutes and tenths of seconds, which still tell whether it sorted the rows
                self._clock.seconds(batch.labels("time", _cells.tenths_of_seconds) / 10, batch.lines, batch.restarts)
            except CellError:
                self._clock = None


def _byte_counts(batch: Batch, name: str) -> NDArray[np.int64]:
    counts = batch.integers(name)
    batch.require(name, (counts >= 0) & (counts < 1 << 52), "is not a possible number of bytes")
    return counts


def _action(text: str) -> int:
    try:
        return _ACTIONS[" ".join(_cells.tidy(text).replace("_", " ").split())]
    except KeyError:
        raise ValueError("is not 'allocate', 'free' or 'allocate failure'" if text.strip() else "is empty") from None


def _device(text: str) -> int:
    device = _cells.whole_number(text, ",")
    if not 0 <= device <= MAX_DEVICE:
        raise ValueError(f"is not between 0 and {MAX_DEVICE}")
    return device
