"""The times of a log's rows, and the check that the rows are in the order in which they were written.

The figures follow the order of the rows. Threads may stamp their rows a little out of order, and then the order of the
rows is the true one. But a log that was sorted in a spreadsheet would give a wrong peak, so it is refused.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from cupool.trace._readers._log import FREE, Events
from cupool.trace._readers._source import Source

DAY = 86400
HOUR = 3600
_MOST_DELAY_SECONDS = 1.0  # between a thread's reading the clock and its writing the row
_USUAL_DELAY_SECONDS = 0.001
_SET_BACK_SECONDS = 1800  # a longer step back may be the next day's, since a time of day has no date
_DOUBT = "If they were sorted, as in a spreadsheet, these figures are wrong: use the original file"
_REMEDY = "Use the original file, or sort the rows by Time again"


class Clock:
    def __init__(self, period: int) -> None:
        """A time of day starts again from 0 after `period` seconds."""
        self._period = period
        self._start: float | None = None
        self._unit = 1.0
        self._latest = 0.0  # of all rows so far
        self._latest_in_part = 0.0  # of the rows since the last header
        self._earliest = 0.0
        self.delay = 0.0
        """The most that a row's time lies before that of a row above it."""
        self.delayed_line = 0
        self.set_back_line = 0
        """Where the time first goes so far back that the clock itself may have, or 0."""
        self._last = 0.0

    @property
    def span(self) -> float:
        return self._latest - self._earliest

    def seconds(self, moments: NDArray[np.float64], lines: Sequence[int], restarts: list[int]) -> NDArray[np.float64]:
        """From the first event, never going back. At each row in `restarts`, another log begins."""
        if self._start is None:
            self._start = float(moments[0])
            # A time since 1970 is above 1e8 in seconds, so its size tells its unit.
            self._unit = next((unit for unit in (1e-9, 1e-6, 1e-3) if self._start * unit > 1e8), 1.0)
        seconds = (moments - self._start) * self._unit
        steps = np.diff(seconds, prepend=self._latest)
        period = self._period
        if self._start < period and steps.min() < -period / 2:
            # Midnight passed. A row from just before it may be written after one from just past it.
            late = (steps > period - 1) & (steps < period)
            seconds += period * np.cumsum(np.where(steps < -period / 2, np.round(-steps / period), 0) - late)
        self._note_delays(seconds, lines, restarts)
        self._earliest = min(self._earliest, float(seconds.min()))
        seconds = np.maximum.accumulate(np.maximum(seconds, self._latest))
        self._latest = float(seconds[-1])
        return seconds

    def _note_delays(self, seconds: NDArray[np.float64], lines: Sequence[int], restarts: list[int]) -> None:
        far_back = np.flatnonzero(np.diff(seconds, prepend=self._last) < -_SET_BACK_SECONDS)
        set_back = np.setdiff1d(far_back, restarts).tolist() if len(far_back) else []
        self.set_back_line = self.set_back_line or (lines[set_back[0]] if set_back else 0)
        self._last = float(seconds[-1])
        first_row = 0
        for number, part in enumerate(np.split(seconds, sorted(restarts + set_back))):
            if number:
                self._latest_in_part = -np.inf
            if len(part):
                latest = np.maximum.accumulate(np.maximum(part, self._latest_in_part))
                row = int((latest - part).argmax())
                if latest[row] - part[row] > self.delay:
                    self.delay, self.delayed_line = float(latest[row] - part[row]), lines[first_row + row]
                self._latest_in_part = float(latest[-1])
            first_row += len(part)


class SortedColumns:
    """Notes whether a log with frees has its sizes or its pointers in order, which real programs hardly ever do."""

    def __init__(self) -> None:
        self._has_frees = False
        self._last: dict[str, NDArray[np.int64]] = {}
        self._rises = {"size": 0, "pointer": 0}
        self._falls = {"size": 0, "pointer": 0}

    def add(self, events: Events) -> None:
        self._has_frees = self._has_frees or bool((events["kind"] == FREE).any())
        for name in self._candidates():
            values = np.concatenate([self._last.get(name, events[name][:1]), events[name]])
            self._last[name] = values[-1:]
            self._rises[name] += int((values[1:] > values[:-1]).sum())
            self._falls[name] += int((values[1:] < values[:-1]).sum())

    def name(self) -> str:
        """That of the sorted column, or "". Two values are always in some order, so it takes three."""
        names = [name for name in self._candidates() if self._rises[name] + self._falls[name] >= 2]
        return names[0] if names and self._has_frees else ""

    def _candidates(self) -> list[str]:
        return [name for name in self._rises if not (self._rises[name] and self._falls[name])]


def check_order(source: Source, clock: Clock | None, columns: SortedColumns) -> None:
    """`clock` is None for a log whose times are missing or cannot be read."""
    column = columns.name()
    if clock is None:
        if column == "size":
            source.warn(f"its rows are in order of size, and have no times to check that order by. {_DOUBT}")
    elif column and (clock.delay > _USUAL_DELAY_SECONDS or clock.set_back_line):
        line = clock.delayed_line or clock.set_back_line
        raise source.error(f"the rows were sorted by {column}, and are out of time order. {_REMEDY}", line)
    elif clock.delay > min(_MOST_DELAY_SECONDS, clock.span / 2):
        raise source.error(
            f"the rows are out of time order, as after sorting in a spreadsheet: this one is {clock.delay:.6g} s "
            f"earlier than a row above it. {_REMEDY}. If the order is right and the clock was set back, delete the "
            "Time column",
            clock.delayed_line,
        )
    elif clock.set_back_line:
        cause = "the time goes far back here, as it does after an idle night or at the end of summer time"
        source.warn(f"{cause}. The rows are read in their order. {_DOUBT}", clock.set_back_line)
