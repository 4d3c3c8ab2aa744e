"""Live bytes by call site over time, for the coloured bands of the page's timeline.

Which sites deserve a band is known only at the end of the trace, so until then each event's change waits in a file.
"""

import tempfile
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np
from numpy.typing import NDArray

from cupool._util.errors import CupoolError
from cupool.trace._stacks import BEFORE, Stacks

MAX_BANDS = 8
_CHANGE = np.dtype([("stack", np.int32), ("bytes", np.int64)])
_EVENTS_AT_ONCE = 1 << 18

Integers = NDArray[np.int64]


def new_spool() -> IO[bytes]:
    return tempfile.SpooledTemporaryFile(32 << 20)


class Bands:
    def __init__(self, spool: IO[bytes]) -> None:
        self._spool = spool

    def add(self, stacks: NDArray[np.intp], changes: Integers) -> None:
        rows = np.empty(len(changes), _CHANGE)
        rows["stack"], rows["bytes"] = stacks, changes
        try:
            self._spool.write(rows.tobytes())
        except OSError as error:
            raise CupoolError(f"cannot write a temporary file for the page: {error.strerror}; set TMPDIR") from None

    def levels(self, stacks: Stacks, wanted: Sequence[str], events: Integers, earlier: int) -> dict[str, Integers]:
        """The live bytes of up to `MAX_BANDS` sites after each of `events`, which ascend from -1 or more.

        The `wanted` sites come first, then those whose own peak is highest. `earlier` is the bytes of the blocks that
        the trace frees but never allocates.
        """
        names = list(dict.fromkeys(stacks.sites.values()))
        numbers = {name: number for number, name in enumerate(names)}
        site_of_stack = np.zeros(max(stacks.sites) + 1, np.int32)
        site_of_stack[list(stacks.sites)] = [numbers[name] for name in stacks.sites.values()]
        start = np.zeros(len(names), np.int64)
        start[site_of_stack[BEFORE]] = earlier

        peaks = self._own_peaks(site_of_stack, start)
        highest = [names[site] for site in np.argsort(-peaks, kind="stable")[:MAX_BANDS] if peaks[site]]
        chosen = list(dict.fromkeys([*wanted, *highest]))[:MAX_BANDS]

        live = {name: start[numbers[name]] for name in chosen}
        levels = {name: np.full(len(events), live[name]) for name in chosen}
        done = 0
        for sites, changes in self._changes(site_of_stack):
            points = slice(*np.searchsorted(events, [done, done + len(changes)]))
            for name in chosen:
                after = live[name] + np.cumsum(changes * (sites == numbers[name]))
                levels[name][points] = after[events[points] - done]
                live[name] = after[-1]
            done += len(changes)
        return levels

    def _changes(self, site_of_stack: NDArray[np.int32]) -> Iterator[tuple[NDArray[np.int32], Integers]]:
        self._spool.seek(0)
        for data in iter(lambda: self._spool.read(_EVENTS_AT_ONCE * _CHANGE.itemsize), b""):
            rows = np.frombuffer(data, _CHANGE)
            yield site_of_stack[rows["stack"]], np.ascontiguousarray(rows["bytes"])

    def _own_peaks(self, site_of_stack: NDArray[np.int32], start: Integers) -> Integers:
        live, peaks = start.copy(), start.copy()
        for sites, changes in self._changes(site_of_stack):
            # Sorted by site, one running sum serves them all, less its value where each site begins.
            order = np.argsort(sites, kind="stable")
            sites, changes = sites[order], changes[order]
            firsts = np.flatnonzero(np.diff(sites, prepend=-1))
            sums = np.cumsum(changes)
            rises = np.maximum.reduceat(sums, firsts) - (sums - changes)[firsts]
            present = sites[firsts]
            peaks[present] = np.maximum(peaks[present], live[present] + rises)
            live[present] += np.add.reduceat(changes, firsts)
        return peaks
