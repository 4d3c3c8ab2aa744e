"""The Site, Stack and Frames columns of a cupool trace. docs/traces.md describes them."""

import itertools
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from cupool._util.sites import UNKNOWN_SITE
from cupool._util.text import unguard_formula
from cupool.trace._readers._table import Batch
from cupool.trace._stacks import CUT_SHORT, ROOT, UNKNOWN, Stacks, call_site, is_generated


def from_sites(stacks: Stacks, batch: Batch) -> NDArray[np.int64]:
    """Each row's stack, in a trace that has only call sites."""
    return batch.labels("site", lambda text: stacks.of_site(_site(text)))


def _site(cell: str) -> str:
    return unguard_formula(cell.strip())


class StackColumns:
    def __init__(self, stacks: Stacks) -> None:
        self._stacks = stacks
        self._defined: dict[int, int] = {}  # a number in the file -> a stack

    def read(self, batch: Batch) -> NDArray[np.int64]:
        """Each row's stack."""
        numbers = batch.integers("stack", empty=0)
        stacks = np.empty(len(batch), np.int64)
        start = 0
        for row, cell in batch.filled_cells("frames"):
            # Where traces were joined, a number gets a new meaning, which the rows above must not have.
            if int(numbers[row]) in self._defined:
                stacks[start:row] = self._look_up(batch, numbers, start, row)
                start = row
            self._define(batch, row, int(numbers[row]), cell)
        stacks[start:] = self._look_up(batch, numbers, start, len(batch))
        return stacks

    def _define(self, batch: Batch, row: int, last_number: int, cell: str) -> None:
        caller, *frames = cell.strip().split("|")
        if not caller.isdecimal() or len(caller) > 18 or not 0 < len(frames) <= last_number:
            raise batch.error("frames", row, "does not list the frames of the row's stack")
        stack = self._defined.get(int(caller), CUT_SHORT) if int(caller) else ROOT
        for number, frame in zip(itertools.count(last_number - len(frames) + 1), frames):
            escaped_name, _, code = frame.partition("#")
            name = unquote(escaped_name)
            stack = self._stacks.add(stack, name)
            self._defined[number] = stack
            if code:
                self._stacks.code[name] = unquote(code)

    def _look_up(self, batch: Batch, numbers: NDArray[np.int64], start: int, end: int) -> NDArray[np.int64]:
        rows = start + np.flatnonzero(numbers[start:end])
        distinct, firsts, places = np.unique(numbers[rows], return_index=True, return_inverse=True)
        found = [self._stack(batch, *each) for each in zip(distinct.tolist(), rows[firsts].tolist(), strict=True)]
        stacks = np.full(end - start, UNKNOWN, np.int64)
        stacks[rows - start] = np.array(found, np.int64)[places]
        return stacks

    def _stack(self, batch: Batch, number: int, row: int) -> int:
        stack = self._defined.get(number)
        if stack is None:  # its row is gone, as after `tail`
            return self._stacks.of_site(_site(batch.cell("site", row)), CUT_SHORT)
        if stack not in self._stacks.sites:
            site = _site(batch.cell("site", row)) or UNKNOWN_SITE
            self._stacks.sites[stack] = call_site(self._stacks.frames(stack)) if is_generated(site) else site
        return stack
