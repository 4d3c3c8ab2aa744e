"""A plan as a CSV file, and as a picture."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from cupool._util.files import replacing
from cupool._util.sizes import format_bytes
from cupool._util.text import guard_formula, plural, printable
from cupool.plan import _c
from cupool.plan._buffers import Column
from cupool.plan._errors import BadBufferError
from cupool.plan._plan import Plan
from cupool.trace import Lifetimes

PLOT_FORMATS = ("png", "svg", "pdf")
_MOST_DRAWN = 100_000
_ROWS_AT_ONCE = 1 << 14
_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?", re.IGNORECASE)
_SPECIAL = re.compile(r"""['"=+\-@,\s]""")


def end_to_end(plan: Plan, aligned: bool = True) -> tuple[list[int], int]:
    """Where each blob starts if they share one allocation, and its size."""
    starts, end = [], 0
    for blob in plan.blobs:
        starts.append(end + -end % blob.alignment if aligned else end)
        end = starts[-1] + blob.size
    return starts, end


def _flat_offsets(plan: Plan, aligned: bool = True) -> Column:
    if plan.kind == "offsets":
        return plan._place
    starts, end = end_to_end(plan, aligned)
    if end >= 2**63:
        raise BadBufferError("the blobs cannot be laid end to end: with such large alignments, the offsets overflow")
    return np.array(starts, np.int64)[plan._place]


def _cell(text: str) -> str:
    text = text if _NUMBER.fullmatch(text) else guard_formula(text)
    return '"' + text.replace('"', '""') + '"' if re.search(r'[",\r\n]|^\s|\s$', text) else text


def _cells(values: Sequence[str] | Column) -> Sequence[str] | Column:
    if isinstance(values, np.ndarray) or not _SPECIAL.search("".join(values)):
        return values
    return [_cell(text) if _SPECIAL.search(text) else text for text in values]


def write_csv(plan: Plan, rows: Lifetimes, path: Path) -> None:
    """The rows that were read, with an `offset` column, and for a blob plan a `blob` column before it."""
    id_title, lower_title, upper_title = rows.titles
    columns: dict[str, Sequence[str] | Column] = {
        id_title: rows.ids,
        lower_title: rows.lower,
        upper_title: rows.upper - 1 if upper_title == "end" else rows.upper,
        "size": rows.size,
    }
    if rows.alignment is not None:
        columns["alignment"] = rows.alignment
    extra: Mapping[str, Sequence[str]] = rows.extra
    columns |= {title: cells for title, cells in extra.items() if title.strip().lower() != "blob"}
    if plan.kind == "blobs":
        columns["blob"] = plan._place
    columns["offset"] = _flat_offsets(plan)
    with replacing(path) as file:
        file.write((",".join(map(_cell, columns)) + "\n").encode())
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            file.write(_c.csv_rows([_cells(column[start : start + _ROWS_AT_ONCE]) for column in columns.values()]))


def draw(plan: Plan, title: str, path: Path) -> None:
    """Time runs across and memory up. Each buffer is a rectangle."""
    from matplotlib import colormaps
    from matplotlib.collections import PolyCollection
    from matplotlib.figure import Figure

    table = plan._table
    power = min(max(plan.size.bit_length() - 2, 0) // 10, 6)
    unit = 1024.0**power
    left, right = table.lower.astype(float), table.upper.astype(float)
    bottom = _flat_offsets(plan, aligned=False) / unit  # a plan's size counts no padding between its blobs
    top = bottom + table.size / unit
    shown = np.sort(np.argsort((left - right) * table.size, kind="stable")[:_MOST_DRAWN])
    corners = np.stack([left, bottom, right, bottom, right, top, left, top], axis=1)[shown].reshape(-1, 4, 2)

    figure = Figure(figsize=(12, 6.5), layout="constrained")
    axes = figure.add_subplot()
    many = len(shown) > 2000
    colours = colormaps["tab20"](shown * 7 % 20)
    boxes = PolyCollection(list(corners), facecolors=colours, edgecolors="white", linewidths=0 if many else 0.4)
    boxes.set_rasterized(many)
    axes.add_collection(boxes)
    axes.axhline(plan.size / unit, color="black", linewidth=1, label=f"plan: {format_bytes(plan.size)}")
    bound = f"lower bound: {format_bytes(plan.lower_bound)}"
    axes.axhline(plan.lower_bound / unit, color="crimson", linewidth=1, linestyle="--", label=bound)
    axes.margins(x=0)
    axes.autoscale_view()
    axes.set_ylim(0, top.max(initial=0) * 1.03 or 1)
    axes.set_xlabel("time")
    axes.set_ylabel(f"offset ({['B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB', 'EiB'][power]})")
    count = plural(len(left), "buffer") + (f", the largest {len(shown):,} drawn" if len(shown) < len(left) else "")
    axes.set_title(f"{printable(title, 80)}: {count}", loc="left", parse_math=False)
    figure.legend(loc="outside lower right", ncols=2, frameon=False)
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=130)
