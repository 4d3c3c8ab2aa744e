"""The `id,lower,upper,size` files that static planners exchange."""

import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from cupool._util.text import unguard_formula
from cupool.trace import _model
from cupool.trace._readers._table import Batch, Table

LAYOUT = ("id", "lower", "upper", "size")
LAYOUTS = [LAYOUT]
_OPTIONAL = ("alignment", "offset")


def read_lifetimes(table: Table) -> _model.Lifetimes:
    known = (*LAYOUT, *_OPTIONAL)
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

    numbers = [_numbers(batch, table.names) for batch in batches]
    columns = {
        name: np.concatenate([np.empty(0, np.int64), *(part[name] for part in numbers)])
        for name in known[1:]
        if name in table.names
    }
    ids = _ids(batches)
    if _ends_with_totals(ids, columns):
        table.source.warn("this row sums the others, and is left out", batches[-1].lines[-1])
        ids.pop()
        columns = {name: values[:-1] for name, values in columns.items()}
    too_much = np.cumsum(columns["size"], dtype=np.float64) > _model.MAX_TOTAL_BYTES
    if too_much.any():
        batch, row = next(itertools.islice(_places(batches), int(too_much.argmax()), None))
        raise batch.error("size", row, "overflows: it takes the sum of the sizes past the limit of 2**62")
    offset = columns.get("offset")
    return _model.Lifetimes(
        ids,
        columns["lower"],
        columns["upper"],
        columns["size"],
        columns.get("alignment"),
        # Offsets that are not all there are no plan.
        offset if offset is not None and (offset >= 0).all() else None,
        {table.titles[table.names.index(name)]: _texts(batches, name)[: len(ids)] for name in extra},
        tuple(table.source.warnings),
    )


def _numbers(batch: Batch, names: list[str]) -> dict[str, NDArray[np.int64]]:
    columns = {name: batch.integers(name) for name in LAYOUT[1:]}
    batch.require("size", columns["size"] >= 0, "is negative")
    backwards = columns["upper"] < columns["lower"]
    if backwards.any():
        row = int(backwards.argmax())
        raise batch.error("upper", row, f"is before lower '{columns['lower'][row]}': the buffer ends before it starts")
    if "alignment" in names:
        columns["alignment"] = batch.integers("alignment", empty=1)
        batch.require("alignment", columns["alignment"] >= 1, "is not positive")
    if "offset" in names:
        columns["offset"] = batch.integers("offset", empty=-1)
    return columns


def _ends_with_totals(ids: list[str], columns: dict[str, NDArray[np.int64]]) -> bool:
    if len(ids) < 3 or not any(word in ids[-1].lower() for word in ("total", "sum")):
        return False
    return all(columns[name][-1] == columns[name][:-1].sum() for name in LAYOUT[1:])


def _places(batches: list[Batch]) -> Iterator[tuple[Batch, int]]:
    return ((batch, row) for batch in batches for row in range(len(batch)))


def _texts(batches: list[Batch], name: str) -> list[str]:
    texts = list(itertools.chain.from_iterable(batch.texts(name) for batch in batches))
    return list(map(unguard_formula, texts)) if "'" in "".join(texts) else texts


def _ids(batches: list[Batch]) -> list[str]:
    ids = _texts(batches, "id")
    hashes = np.sort(np.fromiter(map(hash, [*ids, ""]), np.int64))  # several times faster than a set
    if (hashes[1:] == hashes[:-1]).any():
        seen: dict[str, int] = {}
        for name, (batch, row) in zip(ids, _places(batches), strict=True):
            if not name:
                raise batch.error("id", row, "is empty")
            if name in seen:
                raise batch.error("id", row, f"is a duplicate of the one on line {seen[name]}")
            seen[name] = batch.lines[row]
    return ids
