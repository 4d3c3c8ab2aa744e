"""The one notion of a plan: each buffer has an offset in one of some blobs."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np

from cupool._util.errors import InputError
from cupool._util.files import replacing
from cupool._util.sizes import format_bytes
from cupool.plan import _c
from cupool.plan._buffers import Buffer, Column, Name, Table, to_column, valid_name
from cupool.plan._errors import BadBufferError
from cupool.trace import MAX_TOTAL_BYTES

Kind = Literal["offsets", "blobs"]
_FORMAT, _VERSION = "cupool-plan", 1
_COLUMNS = ("lower", "upper", "size", "alignment")
_PLACE_TITLES = {"offsets": "offset", "blobs": "blob"}


@dataclass(frozen=True, slots=True)
class Blob:
    """One allocation that a plan needs."""

    size: int
    alignment: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Placement(Buffer):
    """A buffer, and where it lies: at `offset` in `plan.blobs[blob]`."""

    blob: int
    offset: int


class Plan(Mapping[Name, Placement]):
    """Where each buffer lies, by name. Made by `plan_offsets`, `plan_blobs` or `Plan.load`.

    An offset plan has one blob, the arena. In a blob plan every offset is 0.
    """

    def __init__(self, table: Table, kind: Kind, place: Column, lower_bound: int | None = None) -> None:
        self._table, self._kind, self._place, self._lower_bound = table, kind, place, lower_bound

    @property
    def kind(self) -> Kind:
        return self._kind

    @cached_property
    def blobs(self) -> tuple[Blob, ...]:
        """The allocations that hold the plan, largest first."""
        table = self._table
        if self._kind == "offsets":
            alignment = math.lcm(*np.unique(table.alignment).tolist())
            return (Blob(int((self._place + table.size).max(initial=0)), alignment),)
        count = int(self._place.max(initial=-1)) + 1
        sizes, alignments = np.zeros(count, np.int64), np.ones(count, object)
        np.maximum.at(sizes, self._place, table.size)
        for alignment in np.unique(table.alignment).tolist():
            used = np.flatnonzero(np.bincount(self._place[table.alignment == alignment]))
            alignments[used] = [math.lcm(earlier, alignment) for earlier in alignments[used]]
        return tuple(map(Blob, sizes.tolist(), alignments))

    @property
    def size(self) -> int:
        """The bytes that the plan needs."""
        return sum(blob.size for blob in self.blobs)

    @property
    def lower_bound(self) -> int:
        """No plan of this kind is smaller. The bound cannot always be reached."""
        if self._lower_bound is None:
            self._lower_bound = _c.lower_bound(self._table, self._kind == "blobs")
        return self._lower_bound

    def __getitem__(self, name: Name) -> Placement:
        table, row = self._table, self._table.row(name)
        blob, offset = (int(self._place[row]), 0) if self._kind == "blobs" else (0, int(self._place[row]))
        return Placement(name, *(int(getattr(table, title)[row]) for title in _COLUMNS), blob=blob, offset=offset)

    def __iter__(self) -> Iterator[Name]:
        return chain(self._table.names, self._table.aliases)

    def __len__(self) -> int:
        return len(self._table.names) + len(self._table.aliases)

    def __repr__(self) -> str:
        size, bound = format_bytes(self.size), format_bytes(self.lower_bound)
        return f"<Plan of {self._kind}: {len(self._table.names):,} buffers in {size}, lower bound {bound}>"

    def check(self) -> None:
        """Raise `BadBufferError` unless all buffers are aligned, and no two that are alive at once share a byte."""
        table, place, title = self._table, self._place, _PLACE_TITLES[self._kind]
        if self._kind == "blobs":
            faulty, size = (place < 0) | (place >= len(place)), np.minimum(table.size, 1)
        else:
            faulty, size = (
                (place < 0) | (place > MAX_TOTAL_BYTES - table.size) | (place % table.alignment != 0),
                table.size,
            )
        if faulty.any():
            row = int(faulty.argmax())
            raise BadBufferError(f"buffer {table.names[row]!r} has the {title} {place[row]}: out of range or unaligned")
        clash = _c.find_clash(table, size, place)
        if clash:
            first, second = (table.names[row] for row in clash)
            raise BadBufferError(f"buffers {first!r} and {second!r} share memory while both are alive")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON. A file that is there is replaced only once the new one is complete."""
        table = self._table
        columns = {title: getattr(table, title).tolist() for title in _COLUMNS}
        document = {
            "format": _FORMAT,
            "version": _VERSION,
            "kind": self._kind,
            "buffers": {"name": list(table.names), **columns, _PLACE_TITLES[self._kind]: self._place.tolist()},
            "aliases": list(table.aliases.items()),
        }
        with replacing(Path(path)) as file:
            file.write(json.dumps(document).encode() + b"\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        """Read what `save` wrote, and check it. A file that is not a valid plan raises `InputError`."""
        try:
            document = json.loads(Path(path).read_bytes())
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from error
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}: not a saved plan, which is JSON: {error}") from error
        if not isinstance(document, dict) or document.get("format") != _FORMAT:
            raise InputError(f'{path}: not a saved plan: its "format" is not "{_FORMAT}"')
        version = document.get("version")
        if version != _VERSION:
            raise InputError(f"{path}: the plan has format version {version!r}, and this cupool reads {_VERSION}")
        try:
            return cls._from_document(document)
        except KeyError as error:
            raise InputError(f"{path}: the plan is damaged: {error} is missing or unknown") from error
        except (TypeError, ValueError) as error:
            raise InputError(f"{path}: the plan is damaged: {error}") from error

    @classmethod
    def _from_document(cls, document: dict[str, Any]) -> "Plan":
        buffers, title = document["buffers"], _PLACE_TITLES[document["kind"]]
        aliases = {valid_name(alias): valid_name(target) for alias, target in document["aliases"]}
        table = Table.from_columns(list(buffers["name"]), [buffers[column] for column in _COLUMNS], aliases)
        plan = cls(table, document["kind"], to_column(buffers[title], title, table.names))
        plan.check()
        return plan


def require_plan(plan: object) -> Plan:
    if not isinstance(plan, Plan):
        raise TypeError(f"expected a Plan, from plan_offsets or plan_blobs, not {type(plan).__name__}")
    return plan
