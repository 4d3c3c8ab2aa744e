"""The `id,lower,upper,size` files that static planners exchange."""

import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from cupool._util.text import unguard_formula
from cupool.trace import _model
from cupool.trace._readers._cells import INT64_MAX
from cupool.trace._readers._table import Batch, Table

# The names that minimalloc takes for each column, the usual one first. `end` is a buffer's last step, so upper - 1.
_NAMES = ("id", "buffer", "buffer_id"), ("lower", "begin", "start"), ("upper", "end"), ("size",)
LAYOUTS = list(itertools.product(*_NAMES))
_OPTIONAL = ("alignment", "offset")


def read_lifetimes(table: Table) -> _model.Lifetimes:
    _refuse_synonyms(table)
    id_name, lower_name, upper_name, _ = table.layout
    known = (*table.layout, *_OPTIONAL)
    extra = [name for name in table.names if name and name not in known and table.names.count(name) == 1]
    # Count before converting, so that too long a file is refused quickly.
    batches, count = [], 0
    for batch in table.batches([*known, *extra]):
        if count + len(batch) > _model.MAX_BUFFERS:
            line = batch.lines[_model.MAX_BUFFERS - count]
            raise table.source.error(f"there are more buffers than the limit of {_model.MAX_BUFFERS:,}", line)
        batches.append(batch)
        count += len(batch)
    if table.source.cut_off:
        raise table.source.error("the file is cut off, so buffers are missing", batches[-1].lines[-1] if batches else 1)

    numbers = [_numbers(batch, table) for batch in batches]
    columns = {
        name: np.concatenate([np.empty(0, np.int64), *(part[name] for part in numbers)])
        for name in known[1:]
        if name in table.names
    }
    ids = _ids(batches, id_name)
    if _ends_with_totals(ids, [columns[name] for name in table.layout[1:]]):
        table.source.warn("this row sums the others, and is left out", batches[-1].lines[-1])
        ids.pop()
        columns = {name: values[:-1] for name, values in columns.items()}
    too_much = np.cumsum(columns["size"], dtype=np.float64) > _model.MAX_TOTAL_BYTES
    if too_much.any():
        batch, row = next(itertools.islice(_places(batches), int(too_much.argmax()), None))
        raise batch.error("size", row, "overflows: it takes the sum of all sizes past the limit of 2**62 bytes")
    offset = columns.get("offset")
    return _model.Lifetimes(
        ids,
        columns[lower_name],
        columns[upper_name] + (upper_name == "end"),
        columns["size"],
        columns.get("alignment"),
        # Offsets that are not all there are no plan.
        offset if offset is not None and (offset >= 0).all() else None,
        {table.titles[table.names.index(name)]: _texts(batches, name)[: len(ids)] for name in extra},
        tuple(table.source.warnings),
        (id_name, lower_name, upper_name),
    )


def _refuse_synonyms(table: Table) -> None:
    """Beside a column with the usual name, one with another of its names is just an extra column."""
    for usual, *others in _NAMES:
        present = [name for name in others if name in table.names]
        if usual not in table.names and len(present) > 1:
            cause = f"the columns {' and '.join(present)} mean the same. Rename the right one to {usual}"
            raise table.source.error(cause, table.header_line)


def _numbers(batch: Batch, table: Table) -> dict[str, NDArray[np.int64]]:
    _, lower, upper, _ = table.layout
    columns = {name: batch.integers(name) for name in table.layout[1:]}
    batch.require("size", columns["size"] >= 0, "is negative")
    if upper == "end":
        batch.require(upper, columns[upper] < INT64_MAX, "overflows 64 bits")
    backwards = columns[upper] + (upper == "end") < columns[lower]
    if backwards.any():
        row = int(backwards.argmax())
        raise batch.error(upper, row, f"is before {lower} '{columns[lower][row]}': the buffer ends before it starts")
    if "alignment" in table.names:
        columns["alignment"] = batch.integers("alignment", empty=1)
        batch.require("alignment", columns["alignment"] >= 1, "is not positive")
    if "offset" in table.names:
        columns["offset"] = batch.integers("offset", empty=-1)
    return columns


def _ends_with_totals(ids: list[str], columns: list[NDArray[np.int64]]) -> bool:
    if len(ids) < 3 or not any(word in ids[-1].lower() for word in ("total", "sum")):
        return False
    return all(column[-1] == column[:-1].sum() for column in columns)


def _places(batches: list[Batch]) -> Iterator[tuple[Batch, int]]:
    return ((batch, row) for batch in batches for row in range(len(batch)))


def _texts(batches: list[Batch], name: str) -> list[str]:
    texts = list(itertools.chain.from_iterable(batch.texts(name) for batch in batches))
    return list(map(unguard_formula, texts)) if "'" in "".join(texts) else texts


def _ids(batches: list[Batch], column: str) -> list[str]:
    ids = _texts(batches, column)
    hashes = np.sort(np.fromiter(map(hash, [*ids, ""]), np.int64))  # several times faster than a set
    if (hashes[1:] == hashes[:-1]).any():
        seen: dict[str, int] = {}
        for name, (batch, row) in zip(ids, _places(batches), strict=True):
            if not name:
                raise batch.error(column, row, "is empty")
            if name in seen:
                raise batch.error(column, row, f"is a duplicate of the one on line {seen[name]}")
            seen[name] = batch.lines[row]
    return ids
