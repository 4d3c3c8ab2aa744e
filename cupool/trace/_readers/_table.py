"""CSV however it was saved: finds the header, then gives the rows in batches that know their line numbers."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cupool._util.errors import InputError
from cupool._util.text import plural, printable
from cupool.trace import _format
from cupool.trace._native import lib
from cupool.trace._readers import _cells, _columns, _encoding
from cupool.trace._readers._columns import Column
from cupool.trace._readers._source import Source

MAX_LINE_BYTES = 128 << 10
MAX_TITLE_LINES = 1000
MAX_BLANK_LINES = 2_000_000  # besides three for each row; a spreadsheet can save a million
MAX_COLUMNS = 1000
_LEAST_CHUNK_BYTES = 64 << 10
_SEPARATORS = ",;\t|"
_RMM_ROW = re.compile(rb"(?:\xef\xbb\xbf)?[0-9]+,[0-9:.]+,(?:allocate|free|allocate failure),[^,]+,[0-9]+,[^,]+(?:,|$)")

_Split = tuple[dict[str, Column], Sequence[int]]  # the columns by name, and each row's line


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

    def __init__(self, table: "Table", columns: dict[str, Column], lines: Sequence[int], unended: bool) -> None:
        self._table = table
        self._columns = columns
        self.lines = lines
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
    def __init__(self, source: Source, pieces: Iterator[bytes], layouts: Sequence[Sequence[str]]) -> None:
        """The header is the first line that has every column of one of `layouts`."""
        self.source = source
        self.separator = ","
        self.titles: list[str] = []
        self.names: list[str] = []
        self.layout: Sequence[str] = ()
        self._line = 1
        self._blank_lines = 0
        self._chunks = _whole_lines(_line_feeds(_encoding.as_utf8(source, pieces)))
        self._find_header(layouts)
        self.header_line = self._line - 1
        source.recognise()

    def _check_line_lengths(self, text: bytes) -> None:
        start = 0
        while len(text) - start > MAX_LINE_BYTES:
            end = text.rfind(b"\n", start, start + MAX_LINE_BYTES + 1)
            if end < 0:
                line = self._line + text.count(b"\n", 0, start)
                raise self.source.error(f"the line is longer than the limit of {MAX_LINE_BYTES >> 10} KiB", line)
            start = end + 1

    def _find_header(self, layouts: Sequence[Sequence[str]]) -> None:
        nearest = _NearMiss(found=1, line=0, missing=[])
        blank = True
        for line, rest in self._first_lines():
            if not nearest.missing and _RMM_ROW.match(line):
                self._assume_header(line, layouts)
                self._chunks = itertools.chain([line + rest.read()], self._chunks)
                return
            self._line += 1
            blank = blank and not line.decode().strip("\ufeff \t\n")
            for separator, titles, names in _readings(line, layouts):
                for layout in layouts:
                    missing = [name for name in layout if name not in names]
                    if not missing:
                        self.separator, self.titles, self.names, self.layout = separator, titles, names, layout
                        self._chunks = itertools.chain([rest.read()], self._chunks)
                        return
                    if len(layout) - len(missing) > nearest.found:
                        nearest = _NearMiss(len(layout) - len(missing), self._line - 1, missing)
        if nearest.missing:
            raise self.source.wrong_kind(f"the header has no column named {' or '.join(nearest.missing)}", nearest.line)
        if blank and self._line <= MAX_TITLE_LINES:
            cause = "the file is cut off before its header" if self.source.cut_off else "the file is empty"
            raise self.source.error(cause)
        raise self.source.wrong_kind("found no header")

    def _first_lines(self) -> Iterator[tuple[bytes, io.BytesIO]]:
        """The lines that could be the header, each with the rest of its chunk."""
        for chunk in self._chunks:
            rest = io.BytesIO(chunk)
            for line in rest:
                if len(line) > MAX_LINE_BYTES + 1:
                    raise self.source.wrong_kind("found no header")
                yield line, rest
                if self._line > MAX_TITLE_LINES:
                    return

    def _assume_header(self, row: bytes, layouts: Sequence[Sequence[str]]) -> None:
        """For the end of a log, as `tail` gives it."""
        width = len(_header_cells(row, ","))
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
        for chunk in filter(None, self._chunks):
            self._check_line_lengths(chunk)
            unended = not chunk.endswith(b"\n")
            if unended and (self.source.cut_off or (may_be_cut and self._is_partial(chunk))):
                self.source.cut_off = True
                return
            count = _count(chunk, b"\n") + unended
            columns, lines = self._split_regular(chunk, count, places) or self._split_irregular(chunk, places)
            self._blank_lines += count - 4 * len(lines)
            if self._blank_lines > MAX_BLANK_LINES:
                raise self.source.error(f"there are more blank lines than the limit of {MAX_BLANK_LINES:,}", self._line)
            self._line += count
            if lines:
                yield Batch(self, columns, lines, unended)

    def _is_partial(self, line: bytes) -> bool:
        cells = _header_cells(line, self.separator)
        named = max(place for place, name in enumerate(self.names) if name) + 1
        return any(cells) and (len(cells) < named or line.count(b'"') % 2 == 1)

    def _split_regular(self, chunk: bytes, count: int, places: dict[str, int]) -> _Split | None:
        """The fast way, where every line is a full row or empty. None for any other chunk."""
        found = _columns.split(chunk, count, self.separator, len(self.names))
        if not found:
            return None
        columns, lines = found
        # Every layout has a size, so a row whose size starts with no digit may be blank, or a second header.
        if not columns[places["size"]].starts_with_digits():
            return None
        numbers = (
            range(self._line, self._line + count) if len(lines) == count else [self._line + at for at in lines.tolist()]
        )
        return {name: columns[place] for name, place in places.items()}, numbers

    def _split_irregular(self, chunk: bytes, places: dict[str, int]) -> _Split:
        """Copes with blank, short and padded rows, line ends in quotes, and the header again where logs were joined."""
        rows, lines = [], []
        width, size = len(self.names), places["size"]
        reader = csv.reader(
            io.StringIO(chunk.decode() if chunk.strip(f"\n {self.separator}".encode()) else ""),
            delimiter=self.separator,
            skipinitialspace=True,
        )
        line = self._line
        try:
            for row in reader:
                if reader.line_num > line - self._line + 1 and _is_runaway(row, self.separator, width):
                    raise self.source.error("a quote opens here and is not closed", line)
                if "".join(row).strip(" \t\0"):
                    if "".join(row[width:]).strip():
                        raise self.source.error(f"{plural(len(row), 'cell')} under a header of {width}", line)
                    row += [""] * (width - len(row))
                    if row[size].strip().lower() != self.titles[size].lower():
                        rows.append(row)
                        lines.append(line)
                line = self._line + reader.line_num
        except csv.Error:
            raise self.source.error("a quote opens here and is not closed", line) from None
        columns = {name: Column.of([row[place].encode() for row in rows]) for name, place in places.items()}
        return columns, lines


def _whole_lines(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Chunks that end where a row does. A last line with no line end, or one that is too long, is the last chunk."""
    rest = b""
    for piece in itertools.chain(pieces, [None]):
        text = rest + (piece or b"")
        end = _last_row_end(text) if piece is None or len(text) >= _LEAST_CHUNK_BYTES else 0
        chunk, rest = text[:end], text[end:]
        if chunk:
            yield chunk
        if len(rest) > MAX_LINE_BYTES + 1:
            yield rest
            return
    # A machine that crashes can leave zeros where the end of a file should be.
    rest = rest.rstrip(b"\0\x1a")
    if rest:
        yield rest


def _readings(line: bytes, layouts: Sequence[Sequence[str]]) -> Iterator[tuple[str, list[str], list[str]]]:
    """Each separator, with the titles and tidied names that the line has if it is a header with that separator."""
    text = _cells.tidy(line.decode())
    if sum(name in text for layout in layouts for name in layout) < 2:
        return
    for separator in _SEPARATORS:
        titles = _header_cells(line, separator)
        yield separator, titles, [re.sub(r"[ _]*[(\[]?bytes[)\]]?$", "", _cells.tidy(title)) for title in titles]


def _count(text: bytes, character: bytes) -> int:
    """Several times faster than `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == character[0]))


def _is_runaway(row: list[str], separator: str, width: int) -> bool:
    """Whether a cell that spans lines holds what looks like a whole row."""
    return any(line.count(separator) >= width - 1 for cell in row for line in cell.split("\n")[1:])


def _header_cells(line: bytes, separator: str) -> list[str]:
    text = line.decode().strip("\n\ufeff")
    try:
        return [cell.strip() for cell in next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])]
    except csv.Error:
        return []


def _last_row_end(text: bytes) -> int:
    """The offset after the last line end that is outside quotes.

    If the last 100 line ends are all inside quotes, a stray quote is to blame, and the very last one is used.
    """
    last = end = text.rfind(b"\n") + 1
    quotes = text.count(b'"', 0, end) if b'"' in text else 0
    for _ in range(100):
        if quotes % 2 == 0:
            return end if end and len(text) - end < MAX_LINE_BYTES and end >= _LEAST_CHUNK_BYTES else last
        previous = text.rfind(b"\n", 0, end - 1) + 1
        quotes -= text.count(b'"', previous, end)
        end = previous
    return last


def _line_feeds(pieces: Iterator[bytes]) -> Iterator[bytes]:
    after_return = False
    for piece in pieces:
        text = piece.removeprefix(b"\n") if after_return else piece
        after_return = piece.endswith(b"\r")
        if b"\r" in text:
            text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        yield text
