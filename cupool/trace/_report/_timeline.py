"""Live, held and host bytes over time, thinned to a bounded number of points with every extreme kept."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_POINTS = 40_000
_POINTS_PER_GROUP = 6
_Points = list[NDArray[Any]]  # event, time, live, held, host


class Timeline:
    """Past `MAX_POINTS`, events are taken in groups, and each group keeps the few points that show its outline."""

    def __init__(self) -> None:
        self.event = np.empty(0, np.int64)
        self.time = np.empty(0, np.float64)
        self.live = np.empty(0, np.int64)
        self.held = np.empty(0, np.int64)
        self.host = np.empty(0, np.int64)
        self.group = 1
        self._events = 0

    def add(
        self, time: NDArray[np.float64], live: NDArray[np.int64], held: NDArray[np.int64], host: NDArray[np.int64]
    ) -> None:
        points: _Points = [np.arange(self._events, self._events + len(time)), time, live, held, host]
        self._events += len(time)
        while self._events > MAX_POINTS and self._events * _POINTS_PER_GROUP > self.group * MAX_POINTS:
            self.group *= 2
        if self.group > 1:
            points = _thinned(points, self.group)
        so_far = self.event, self.time, self.live, self.held, self.host
        points = [np.concatenate(pair) for pair in zip(so_far, points, strict=True)]
        if len(points[0]) > MAX_POINTS:
            points = _thinned(points, self.group)
        self.event, self.time, self.live, self.held, self.host = points

    def start_at(self, live: int) -> None:
        """Add the level before the first event."""
        self.event, self.time = np.insert(self.event, 0, -1), np.insert(self.time, 0, 0)
        self.live, self.held = np.insert(self.live, 0, live), np.insert(self.held, 0, self.held[0])
        self.host = np.insert(self.host, 0, self.host[0])


def _thinned(points: _Points, group: int) -> _Points:
    event, time, live, held, host = points
    starts = np.searchsorted(event, np.arange(event[0] - event[0] % group, event[-1] + 1, group))
    starts = starts[np.diff(starts, prepend=-1) > 0]
    keep = np.zeros(len(event) + 1, np.bool_)
    keep[[0, len(event) - 1]] = True
    for values in (live, -live, *filter(np.any, (held, host))):
        keep[_first_maxima(values, starts)] = True
    # Both ends of the longest pause, or a level that lasted an hour could be drawn as one that lasted an instant.
    pauses = _first_maxima(np.diff(time, append=time[-1]), starts)
    keep[pauses] = keep[pauses + 1] = True
    kept = np.flatnonzero(keep[:-1])
    return [column[kept] for column in points]


def _first_maxima(values: NDArray[Any], starts: NDArray[np.intp]) -> NDArray[np.intp]:
    maxima = np.repeat(np.maximum.reduceat(values, starts), np.diff(starts, append=len(values)))
    places = np.flatnonzero(values == maxima)
    return places[np.searchsorted(places, starts)]
