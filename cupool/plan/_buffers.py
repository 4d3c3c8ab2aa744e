"""The one notion of a lifetime: a `Buffer`, and a table of them in columns."""

import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cupool.plan._errors import BadBufferError, UnknownBufferError
from cupool.trace import MAX_BUFFERS, MAX_TOTAL_BYTES, Lifetimes

__all__ = ["MAX_BUFFERS"]

Name = str | int
Column = NDArray[np.int64]

POOL_ALIGNMENT = 512
MAX_ALIGNMENT = 2**31


def whole_number(value: Any, what: str, least: int = 0, most: int = MAX_TOTAL_BYTES) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise BadBufferError(f"{what} must be a whole number, not {value!r}")
    number = operator.index(value)
    if not least <= number <= most:
        raise BadBufferError(f"{what} must be from {least} to {most}, not {number}")
    return number


def valid_alignment(value: Any, what: str = "alignment") -> int:
    return whole_number(value, what, 1, MAX_ALIGNMENT)


def valid_name(name: Any) -> Name:
    if isinstance(name, str):
        return name
    if isinstance(name, bool) or not hasattr(name, "__index__"):
        raise BadBufferError(f"a name must be a string or an integer, not {name!r}")
    return operator.index(name)


def check_count(count: int) -> None:
    if count > MAX_BUFFERS:
        raise BadBufferError(f"there are more buffers than the limit of {MAX_BUFFERS:,}")


@dataclass(frozen=True, slots=True)
class Buffer:
    """`size` bytes that are in use from step `lower` until just before step `upper`."""

    name: Name
    lower: int
    upper: int
    size: int
    alignment: int = 1


@dataclass(frozen=True, eq=False)
class Table:
    """Buffers that have been checked. `aliases` gives further names to some of them."""

    names: Sequence[Name]
    lower: Column
    upper: Column
    size: Column
    alignment: Column
    aliases: Mapping[Name, Name] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_count(len(self.names))
        self._refuse(self.upper < self.lower, "ends before it starts")
        self._refuse(self.size < 0, "has a negative size")
        self._refuse(
            (self.alignment < 1) | (self.alignment > MAX_ALIGNMENT), f"needs an alignment from 1 to {MAX_ALIGNMENT}"
        )
        total = np.cumsum(self.size.astype(np.float64) + self.alignment)
        self._refuse(
            total > MAX_TOTAL_BYTES, "has a size that overflows: all sizes together must stay below 2**62 bytes"
        )

    def _refuse(self, faulty: NDArray[np.bool_], cause: str) -> None:
        if faulty.any():
            raise BadBufferError(f"buffer {self.names[int(faulty.argmax())]!r} {cause}")

    @classmethod
    def from_columns(
        cls, names: Sequence[Any], columns: Sequence[Sequence[Any]], aliases: Mapping[Name, Name] | None = None
    ) -> "Table":
        """From unchecked names, and columns for lower, upper, size and alignment."""
        if not set(map(type, names)) <= {str, int}:
            names = [valid_name(name) for name in names]
        aliases = dict(aliases or {})
        distinct = set(names)
        if len(distinct) < len(names) or not distinct.isdisjoint(aliases):
            raise BadBufferError(f"the name {Counter([*names, *aliases]).most_common(1)[0][0]!r} is used twice")
        for alias, target in aliases.items():
            if target not in distinct:
                raise BadBufferError(f"{alias!r} is an alias of {target!r}, which is not a buffer")
        titles = ("lower", "upper", "size", "alignment")
        lower, upper, size, alignment = (to_column(*pair, names) for pair in zip(columns, titles, strict=True))
        return cls(names, lower, upper, size, alignment, aliases)

    @classmethod
    def from_buffers(cls, buffers: Iterable[Buffer | tuple[Any, ...]]) -> "Table":
        if isinstance(buffers, Sized):
            check_count(len(buffers))
        rows: list[Any] = list(islice(buffers, MAX_BUFFERS + 1))
        check_count(len(rows))
        kinds = set(map(type, rows))
        if kinds == {tuple} and set(map(len, rows)) in ({4}, {5}):
            names, *columns = (list(map(operator.itemgetter(at), rows)) for at in range(len(rows[0])))
            return cls.from_columns(names, [*columns, [1] * len(rows)][:4])
        rows = rows if kinds == {Buffer} else [_as_buffer(row) for row in rows]
        names, *columns = (list(map(operator.attrgetter(title), rows)) for title in Buffer.__dataclass_fields__)
        return cls.from_columns(names, columns)

    @classmethod
    def from_lifetimes(cls, read: Lifetimes) -> "Table":
        alignment = np.ones(len(read), np.int64) if read.alignment is None else read.alignment
        return cls(read.ids, read.lower, read.upper, read.size, alignment)

    def aligned(self, alignment: int) -> "Table":
        """With every buffer also aligned to `alignment`."""
        alignment = valid_alignment(alignment)
        return self if alignment == 1 else replace(self, alignment=np.lcm(self.alignment, alignment))

    @cached_property
    def _rows(self) -> dict[Name, int]:
        rows = {name: row for row, name in enumerate(self.names)}
        return rows | {alias: rows[target] for alias, target in self.aliases.items()}

    def row(self, name: Name) -> int:
        if name not in self._rows:
            raise UnknownBufferError(f"the plan has no buffer named {name!r}")
        return self._rows[name]


def _as_buffer(row: Any) -> Buffer:
    if isinstance(row, Buffer):
        return row
    if not isinstance(row, tuple | list | np.ndarray) or len(row) not in (4, 5):
        raise BadBufferError(f"expected a Buffer or (name, lower, upper, size[, alignment]), not {row!r}")
    return Buffer(*row)


def to_column(values: Sequence[Any], title: str, names: Sequence[Name]) -> Column:
    if len(values) != len(names):
        raise BadBufferError(f"there are {len(names)} names but {len(values)} values of {title}")
    if set(map(type, values)) <= {int, np.int64}:
        try:
            return np.array(values, np.int64)
        except OverflowError:
            pass  # the check of each row, below, says which buffer is at fault
    pairs = zip(names, values, strict=True)
    return np.array([whole_number(v, f"{title} of buffer {n!r}", -(2**63), 2**63 - 1) for n, v in pairs], np.int64)
