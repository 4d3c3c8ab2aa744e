"""CSV however it was saved: finds the header, then gives the rows in batches that know their line numbers."""

import bisect
import codecs
import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cupool._util.errors import InputError
from cupool._util.text import printable
from cupool.trace import _format
from cupool.trace._native import lib
from cupool.trace._readers import _cells, _columns, _source
from cupool.trace._readers._columns import Column
from cupool.trace._readers._source import Source

MAX_LINE_BYTES = 128 << 10
MAX_TITLE_LINES = 1000
MAX_BLANK_LINES = 2_000_000  # besides three for each row; a spreadsheet can save a million
MAX_COLUMNS = 1000
_SEPARATORS = ",;\t|"
_RMM_ROW = re.compile(r"\ufeff?[0-9]+,[0-9:.]+,(?:allocate|free|allocate failure),[^,]+,[0-9]+,[^,]+(?:,|$)")
_WINDOWS_TEXT = "cupool.windows-1252"  # how to read bytes that are not UTF-8, wherever in a file they first come

_Split = tuple[dict[str, Column], Sequence[int]]  # the columns by name, and each row's line


def _as_windows_text(error: Any) -> tuple[str, int]:
    if error.encoding != "utf-8":  # UTF-16 that is damaged or cut off
        return "\ufffd", error.end
    return error.object[error.start : error.end].decode("cp1252", "backslashreplace"), error.end


codecs.register_error(_WINDOWS_TEXT, _as_windows_text)


class _NearMiss(NamedTuple):
    """A line that has some of a header's columns."""

    found: int
    line: int
    missing: list[str]


class CellError(InputError):
    """A cell cannot be read."""

    column: str


class Batch:
    """Rows that are not blank. Columns go by their tidied names."""

    def __init__(
        self, table: "Table", columns: dict[str, Column], lines: Sequence[int], restarts: list[int], unended: bool
    ) -> None:
        self._table = table
        self._columns = columns
        self.lines = lines
        self.restarts = restarts
        """The rows above which the header came again, as where two logs were joined."""
        self.unended = unended
        """Whether this is a last row with no line end, which may have been cut short."""

    def __len__(self) -> int:
        return len(self.lines)

    def cell(self, name: str, row: int) -> str:
        return self._columns[name].cells([row])[0].decode()

    def filled_cells(self, name: str) -> list[tuple[int, str]]:
        """Each cell that is not blank, after its row."""
        column = self._columns[name]
        rows = np.flatnonzero(column.filled()).tolist()
        return [(row, cell.decode()) for row, cell in zip(rows, column.cells(rows), strict=True) if cell.strip()]

    def describe(self, name: str, row: int, cause: str) -> str:
        text = self.cell(name, row).strip()
        return f"{name} '{printable(text, 60)}' {cause}" if text else f"{name} {cause}"

    def error(self, name: str, row: int, cause: str) -> CellError:
        error = CellError(*self._table.source.error(self.describe(name, row, cause), self.lines[row]).args)
        error.column = name
        return error

    def require(self, name: str, holds: NDArray[np.bool_], cause: str) -> None:
        if not holds.all():
            raise self.error(name, int(holds.argmin()), cause)

    def texts(self, name: str) -> list[str]:
        column = self._columns[name]
        texts = column.lines().decode().split("\n")[:-1]
        if len(texts) != len(self):  # a cell spans lines, so they cannot all be decoded at once
            texts = [cell.decode() for cell in column.cells()]
        return list(map(str.strip, texts))

    def labels(self, name: str, read: Callable[[str], int]) -> NDArray[np.int64]:
        """For a column of few values: `read` sees each once, in order of first use."""
        column = self._columns[name]
        labels, firsts = column.labels()
        values = np.empty(len(firsts), np.int64)
        for label, cell in enumerate(column.cells(firsts)):
            try:
                values[label] = read(cell.decode())
            except ValueError as error:
                raise self.error(name, firsts[label], str(error)) from None
        return values.take(labels)

    def integers(self, name: str, empty: int | None = None, clamp: NDArray[np.bool_] | None = None) -> NDArray[Any]:
        """An empty cell reads as `empty`. In the rows marked in `clamp`, a number may pass 64 bits."""

        def read(text: str, row: int) -> int:
            if empty is not None and not text.strip():
                return empty
            value = _cells.whole_number(text, self._table.separator)
            if abs(value) > _cells.INT64_MAX and (clamp is None or not clamp[row]):
                raise ValueError("overflows 64 bits")
            return max(-_cells.INT64_MAX, min(value, _cells.INT64_MAX))

        return self._parse(name, lib.parse_decimal, "int64_t", np.int64, read, empty)

    def handles(self, name: str, optional: NDArray[np.bool_]) -> NDArray[Any]:
        def read(text: str, row: int) -> int:
            return 0 if optional[row] and not text.strip() else _cells.handle(text)

        return self._parse(name, lib.parse_hex, "uint64_t", np.uint64, read)

    def moments(self, name: str) -> NDArray[Any]:
        return self._parse(name, lib.parse_time, "double", np.float64, lambda text, _: _cells.moment(text))

    def _parse(
        self, name: str, fast: Any, ctype: str, dtype: Any, read: Callable[[str, int], float], empty: int | None = None
    ) -> NDArray[Any]:
        """`fast` is a C loop for the usual spelling, and `read` takes the cells that it leaves."""
        column = self._columns[name]
        values, is_odd = column.parse(fast, ctype, dtype)
        if empty is not None:
            values[~column.filled()] = empty
            is_odd &= column.filled()
        odd = np.flatnonzero(is_odd).tolist()
        for row, cell in zip(odd, column.cells(odd), strict=True):
            try:
                values[row] = read(cell.decode(), row)
            except ValueError as error:
                raise self.error(name, row, str(error)) from None
        return values


class Table:
    def __init__(self, source: Source, stream: io.BufferedReader, layouts: Sequence[Sequence[str]]) -> None:
        """The header is the first line that has every column of one of `layouts`."""
        self.source = source
        self.separator = ","
        self.titles: list[str] = []
        self.names: list[str] = []
        self.layout: Sequence[str] = ()
        self._repeated_headers: list[int] = []  # their lines, since the last batch's last row
        self._text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek()), errors=_WINDOWS_TEXT)
        self._unread = ""  # a line that was taken from `_text` too early
        self._line = 1  # the number of the next line
        self._find_header(layouts)
        self.header_line = self._line - 1
        source.recognise()

    def _read_line(self) -> str:
        """A line that is too long comes back cut short, but still too long."""
        line, self._unread = self._unread or self._text.readline(MAX_LINE_BYTES + 1), ""
        return line

    def _find_header(self, layouts: Sequence[Sequence[str]]) -> None:
        nearest = _NearMiss(found=1, line=0, missing=[])
        blank = True
        while self._line <= MAX_TITLE_LINES and (line := self._read_line()):
            if len(line.removesuffix("\n")) > MAX_LINE_BYTES:
                raise self.source.wrong_kind("found no header")
            if not nearest.missing and _RMM_ROW.match(line):
                self._assume_header(line, layouts)
                return
            self._line += 1
            blank = blank and not line.strip("\ufeff \t\n")
            for separator, titles, names in _readings(line, layouts):
                for layout in layouts:
                    missing = [name for name in layout if name not in names]
                    if not missing:
                        self.separator, self.titles, self.names, self.layout = separator, titles, names, layout
                        return
                    if len(layout) - len(missing) > nearest.found:
                        nearest = _NearMiss(len(layout) - len(missing), self._line - 1, missing)
        if nearest.missing:
            raise self.source.wrong_kind(f"the header has no column named {' or '.join(nearest.missing)}", nearest.line)
        if blank and self._line <= MAX_TITLE_LINES:
            cause = "the file is cut off before its header" if self.source.cut_off else "the file is empty"
            raise self.source.error(cause)
        raise self.source.wrong_kind("found no header")

    def _assume_header(self, row: str, layouts: Sequence[Sequence[str]]) -> None:
        """For the end of a log, as `tail` gives it."""
        self._unread = row
        width = len(_cells_of(row, ","))
        ours = {len(titles) + 1: titles for titles in (_format.VERSION_1_TITLES, _format.TITLES)}
        self.titles = list(ours.get(width, _format.RMM_TITLES))
        self.titles += [""] * (width - len(self.titles))
        self.names = [title.lower() for title in self.titles]
        self.layout = next(layout for layout in layouts if set(layout) <= set(self.names))
        self.source.warn("the trace starts mid-run with no header, and is read in RMM's column order", self._line)

    def batches(self, wanted: Collection[str], may_be_cut: bool = False) -> Iterator[Batch]:
        """Read those of the `wanted` columns that exist."""
        if len(self.names) > MAX_COLUMNS:
            raise self.source.error(f"there are more columns than the limit of {MAX_COLUMNS:,}", self.header_line)
        for name in wanted:
            if self.names.count(name) > 1:
                raise self.source.error(f"the header has two columns named {printable(name, 60)}", self.header_line)
        places = {name: self.names.index(name) for name in wanted if name in self.names}
        blank_lines = 0
        while chunk := self._read_chunk():
            self._check_line_lengths(chunk)
            unended = not chunk.endswith("\n")
            if unended:
                chunk = chunk.rstrip("\0\x1a")  # a machine that crashes can leave zeros at the end of a file
                if self.source.cut_off or (may_be_cut and self._is_partial(chunk)):
                    self.source.cut_off = True
                    return
            start = self._line
            columns, lines = self._split_regular(chunk, places) or self._split_irregular(chunk, places)
            blank_lines += self._line - start - 4 * len(lines)
            if blank_lines > MAX_BLANK_LINES:
                raise self.source.error(f"there are more blank lines than the limit of {MAX_BLANK_LINES:,}", start)
            if lines:
                restarts = [bisect.bisect(lines, line) for line in self._repeated_headers if line < lines[-1]]
                del self._repeated_headers[: len(restarts)]
                yield Batch(self, columns, lines, restarts, unended)

    def _read_chunk(self) -> str:
        """Many whole lines. A line with no line end, or one that is too long, comes by itself."""
        text = self._read_line() + self._text.read(_source.PIECE_BYTES) + self._read_line()
        lines, line_end, rest = text.rpartition("\n")
        if not line_end:
            return rest
        self._unread = rest
        return lines + line_end

    def _check_line_lengths(self, text: str) -> None:
        start = 0
        while len(text) - start > MAX_LINE_BYTES:
            end = text.rfind("\n", start, start + MAX_LINE_BYTES + 1)
            if end < 0:
                line = self._line + text.count("\n", 0, start)
                raise self.source.error(f"the line is longer than the limit of {MAX_LINE_BYTES >> 10} KiB", line)
            start = end + 1

    def _is_partial(self, line: str) -> bool:
        cells = _cells_of(line, self.separator)
        named = max(place for place, name in enumerate(self.names) if name) + 1
        return any(cells) and (len(cells) < named or line.count('"') % 2 == 1)

    def _split_regular(self, chunk: str, places: dict[str, int]) -> _Split | None:
        """Where every line is a full row or empty. With `csv` alone, reading would be slower than pandas."""
        text = chunk.encode()
        count = int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))  # faster than `text.count`
        found = _columns.split(text, count, self.separator, len(self.names))
        # Every layout has a size, so a row whose size starts with no digit may be blank, or a second header.
        if not found or not found[0][places["size"]].starts_with_digits():
            return None
        columns, rows = found
        lines = (
            range(self._line, self._line + count) if len(rows) == count else (self._line + rows.astype(int)).tolist()
        )
        self._line += count
        return {name: columns[place] for name, place in places.items()}, lines

    def _split_irregular(self, chunk: str, places: dict[str, int]) -> _Split:
        """Copes with blank, short and padded rows, line ends in quotes, and the header again where logs were joined."""
        rows, lines = [], []
        width, size = len(self.names), places["size"]
        start, count = self._line, chunk.count("\n") + (not chunk.endswith("\n"))
        if not chunk.strip(f"\n {self.separator}"):  # a spreadsheet may save a million blank rows
            self._line += count
            return {}, []
        # A cell in quotes may go on past the end of the chunk.
        text = itertools.chain(io.StringIO(chunk), iter(self._read_line, ""))
        reader = csv.reader(text, delimiter=self.separator, skipinitialspace=True)
        try:
            while reader.line_num < count:
                row = next(reader, None)
                if row is None:
                    break
                if start + reader.line_num > self._line + 1 and _is_runaway(row, self.separator, width):
                    raise csv.Error
                if "".join(row).strip(" \t\0"):
                    if "".join(row[width:]).strip():
                        raise self.source.error(f"the row has {len(row)} cells, and the header has {width}", self._line)
                    row += [""] * (width - len(row))
                    if row[size].strip().lower() == self.titles[size].lower():
                        self._repeated_headers.append(self._line)
                    else:
                        rows.append(row)
                        lines.append(self._line)
                self._line = start + reader.line_num
        except csv.Error:
            raise self.source.error("a quote opens here and is not closed", self._line) from None
        columns = {name: Column.of([row[place].encode() for row in rows]) for name, place in places.items()}
        return columns, lines


def _readings(line: str, layouts: Sequence[Sequence[str]]) -> Iterator[tuple[str, list[str], list[str]]]:
    """Each separator, with the titles and tidied names that the line has if it is a header with that separator."""
    text = _cells.tidy(line)
    if sum(name in text for name in set().union(*layouts)) < 2:
        return
    for separator in _SEPARATORS:
        titles = _cells_of(line, separator)
        yield separator, titles, [re.sub(r"[ _]*[(\[]?bytes[)\]]?$", "", _cells.tidy(title)) for title in titles]


def _is_runaway(row: list[str], separator: str, width: int) -> bool:
    """Whether a cell that spans lines holds what looks like a whole row."""
    return any(line.count(separator) >= width - 1 for cell in row for line in cell.split("\n")[1:])


def _cells_of(line: str, separator: str) -> list[str]:
    try:
        cells = next(csv.reader([line.strip("\n\ufeff")], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]
