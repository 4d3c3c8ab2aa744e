"""Tables and paragraphs for a terminal."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_WIDTH = 100
_GAP = "  "
MISSING = "-"


class Group(NamedTuple):
    """Columns under one title. `columns` gives each one's cells by its own title."""

    title: str
    columns: dict[str, list[str]]


def paragraph(text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, break_on_hyphens=False)


def number(value: float | None, style: str, unit: float = 1) -> str:
    return MISSING if value is None else format(value / unit, style)


def table(corner: str, names: Sequence[str], groups: Sequence[Group]) -> Iterator[str]:
    """Two lines of titles, and a line for each name."""
    left = ["", corner, *names]
    blocks = [[cell.ljust(max(map(len, left))) for cell in left], *map(_block, groups)]
    for parts in zip(*blocks, strict=True):
        yield (2 * _GAP).join(parts).rstrip()


def _block(group: Group) -> list[str]:
    columns = [[title, *cells] for title, cells in group.columns.items()]
    widths = [max(map(len, column)) for column in columns]
    lines = [group.title, *(_GAP.join(map(str.rjust, row, widths)) for row in zip(*columns, strict=True))]
    return [line.rjust(max(map(len, lines))) for line in lines]
