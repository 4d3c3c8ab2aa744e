"""The cells of a CSV file by column, in a form that the reader's C loops take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cupool.trace._native import ffi, lib


@dataclass(frozen=True)
class Column:
    text: bytes
    spans: NDArray[np.int32]
    """Where each cell starts and ends in `text`."""

    @staticmethod
    def of(cells: Sequence[bytes]) -> "Column":
        ends = np.cumsum([0, *map(len, cells)], dtype=np.int32)
        return Column(b"".join(cells), np.stack([ends[:-1], ends[1:]], axis=1))

    def cells(self, rows: Sequence[int] | slice = slice(None)) -> list[bytes]:
        starts, ends = self.spans[rows].T.tolist()
        return [self.text[start:end] for start, end in zip(starts, ends, strict=True)]

    def lines(self) -> bytes:
        """The cells, with a line feed after each."""
        starts, lengths = self.spans[:, 0], self.spans[:, 1] - self.spans[:, 0] + 1
        ends = np.cumsum(lengths, dtype=np.int32)
        places = np.repeat(starts + lengths - ends, lengths) + np.arange(lengths.sum(), dtype=np.int32)
        text = np.frombuffer(self.text + b"\n", np.uint8).take(places)
        text[ends - 1] = ord("\n")
        return text.tobytes()

    def starts_with_digits(self) -> bool:
        """Whether every cell does. An empty cell's start points at the separator after it, which is no digit."""
        return bool((np.frombuffer(self.text, np.uint8).take(self.spans[:, 0]) - np.uint8(ord("0")) <= 9).all())

    def filled(self) -> NDArray[np.bool_]:
        return self.spans[:, 1] > self.spans[:, 0]

    def labels(self) -> tuple[NDArray[np.int32], list[int]]:
        """A number for each cell that equal cells share, and the row in which each number first appears."""
        labels, firsts = np.empty((2, len(self.spans)), np.int32)
        count = self._call(lib.label_cells, ffi.from_buffer("int32_t[]", labels), ffi.from_buffer("int32_t[]", firsts))
        if count < 0:
            raise MemoryError
        return labels, firsts[:count].tolist()

    def parse(self, parser: Any, ctype: str, dtype: Any) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """The values, and which of them `parser` could not read."""
        values, odd = np.empty(len(self.spans), dtype), np.empty(len(self.spans), np.bool_)
        self._call(parser, ffi.from_buffer(f"{ctype}[]", values), ffi.from_buffer("bool[]", odd))
        return values, odd

    def _call(self, function: Any, *outputs: Any) -> Any:
        return function(self.text, ffi.from_buffer("cell[]", self.spans), len(self.spans), *outputs)


def split(text: bytes, lines: int, separator: str, width: int) -> tuple[list[Column], NDArray[np.int32]] | None:
    """The columns and each row's line, counted from 0. None unless each of the `lines` is a plain row or empty."""
    room = min(lines, len(text) // width)
    spans, numbers = np.empty((width, room, 2), np.int32), np.empty(room, np.int32)
    outputs = ffi.from_buffer("cell[]", spans), ffi.from_buffer("int32_t[]", numbers)
    rows = lib.split_rows(text, len(text), separator.encode(), width, room, *outputs)
    return None if rows < 0 else ([Column(text, column[:rows]) for column in spans], numbers[:rows])
