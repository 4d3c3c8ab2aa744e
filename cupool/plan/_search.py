"""From lifetimes, however they are given, to a plan."""

import os
import time
import warnings
from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np

from cupool._util.errors import InputError
from cupool.plan import _c
from cupool.plan._buffers import POOL_ALIGNMENT, Buffer, Column, Table, valid_alignment
from cupool.plan._errors import BadBufferError
from cupool.plan._plan import Kind, Plan
from cupool.plan._timeline import Timeline
from cupool.trace import Lifetimes, Trace

Buffers = Iterable[Buffer | tuple[Any, ...]] | Timeline | Plan | str | os.PathLike[str]


def plan_offsets(
    buffers: Buffers, *, alignment: int | None = None, time_limit: float = 1.0, progress: _c.Progress | None = None
) -> Plan:
    """Give each buffer an offset in one arena, as small as can be found.

    Args:
        buffers: `Buffer`s or tuples of their fields, a `Timeline`, another plan, or the path of a lifetime file or an
            allocation trace.
        alignment: Of every buffer, besides its own. The default is 1, or the pool's 512 for a trace.
        time_limit: Seconds. The search ends sooner if it reaches the lower bound, or shows that nothing is smaller.
        progress: Called ten times a second with the best size so far and the lower bound. If it returns True, the
            search ends with that plan.
    """
    return _plan(buffers, "offsets", alignment, time_limit, progress)


def plan_blobs(
    buffers: Buffers, *, alignment: int | None = None, time_limit: float = 1.0, progress: _c.Progress | None = None
) -> Plan:
    """Give each buffer a whole blob, shared with buffers that live at other times. Arguments as for `plan_offsets`."""
    return _plan(buffers, "blobs", alignment, time_limit, progress)


def valid_seconds(value: float, what: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) >= 0:
        raise ValueError(f"{what} must be a number of seconds, 0 or more, not {value!r}")
    return float(value)


def _plan(buffers: Buffers, kind: Kind, alignment: int | None, limit: float, progress: _c.Progress | None) -> Plan:
    deadline = time.monotonic() + valid_seconds(limit, "time_limit")
    if isinstance(buffers, str | os.PathLike):
        _, table, notes = read_table(buffers, alignment)
        for note in notes:
            warnings.warn(note, stacklevel=3)
    else:
        table = buffers._table if isinstance(buffers, Timeline | Plan) else Table.from_buffers(buffers)
        table = table.aligned(1 if alignment is None else alignment)
    return search(table, kind, deadline - time.monotonic(), progress)


def read_table(path: str | os.PathLike[str], alignment: int | None) -> tuple[Lifetimes, Table, list[str]]:
    """The file's rows, the buffers to plan, and warnings."""
    from cupool.trace import read

    alignment = None if alignment is None else valid_alignment(alignment)
    rows = read(path)
    notes = list(rows.warnings)
    if isinstance(rows, Trace):
        if len(rows.streams) > 1:
            notes.append(
                f"{path} uses {len(rows.streams)} streams; the plan holds only if they run in the order logged"
            )
        if len(np.unique(rows.device)) > 1:
            notes.append(f"{path} uses several devices; the plan puts all their blocks in the same memory")
        rows, alignment = rows.lifetimes(), alignment or POOL_ALIGNMENT
    try:
        return rows, Table.from_lifetimes(rows).aligned(alignment or 1), notes
    except BadBufferError as error:
        raise InputError(f"{path}: {error}") from error


def search(table: Table, kind: Kind, seconds: float, progress: _c.Progress | None = None) -> Plan:
    place, bound = _c.search(table, kind == "blobs", seconds, progress)
    return Plan(table, kind, _largest_first(place, table.size) if kind == "blobs" else place, bound)


def _largest_first(blob: Column, size: Column) -> Column:
    """Number the blobs by falling size. Empty buffers join the first."""
    sizes = np.zeros(int(blob.max(initial=0)) + 1, np.int64)
    np.maximum.at(sizes, blob, size)
    rank = np.argsort(np.argsort(-sizes, kind="stable"))
    return np.where(size > 0, rank[blob], 0).astype(np.int64)
