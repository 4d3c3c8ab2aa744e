"""The one reader behind `report`, `bench` and `plan`. It tells the format from the content.

Every function here raises `InputError`, which names the file, the line where there is one, and the cause.
"""

import os

import numpy as np

from cupool.trace import _model
from cupool.trace._model import Lifetimes, Trace
from cupool.trace._readers import _lifetimes, _rmm
from cupool.trace._readers._log import ALLOCATE, EVENT, FAILURE, FREE, FREE_EARLIER, Log
from cupool.trace._readers._source import Progress, Source
from cupool.trace._readers._table import Table
from cupool.trace._readers._torch import TorchLog
from cupool.trace._readers._unpickle import is_pickle


def read(path: str | os.PathLike[str]) -> Trace | Lifetimes:
    """An RMM or cupool log, a PyTorch snapshot or a lifetime file, each plain or gzipped."""
    opened = _open(Source(path))
    return _collect(opened) if isinstance(opened, Log) else _lifetimes.read_lifetimes(opened)


def read_trace(path: str | os.PathLike[str]) -> Trace:
    return _collect(open_log(path))


def open_log(path: str | os.PathLike[str], progress: Progress | None = None) -> Log:
    """A trace to be read in batches, in bounded memory."""
    opened = _open(Source(path, progress))
    if not isinstance(opened, Log):
        cause = "it lists lifetimes, not allocations and frees; `cupool plan` reads such files"
        raise opened.source.error(cause, opened.header_line)
    return opened


def _open(source: Source) -> Log | Table:
    stream = source.open()
    if is_pickle(stream.peek()):
        return TorchLog(source, stream)
    table = Table(source, stream, [_rmm.LAYOUT, *_lifetimes.LAYOUTS])
    return _rmm.RmmLog(table) if table.layout == _rmm.LAYOUT else table


def _collect(log: Log) -> Trace:
    fields = ("kind", "block", "size", "stream", "device")
    parts = {name: [np.empty(0, EVENT[name])] for name in fields}
    count, ends_in_failure = 0, False
    for rows in log.batches():
        events = rows.events
        kept = events["kind"] != FAILURE
        if len(requests := events["kind"][~kept | (events["kind"] == ALLOCATE)]):
            ends_in_failure = bool(requests[-1] == FAILURE)
        count += len(events)
        if count > _model.MAX_EVENTS:
            raise log.source.error(f"there are more events than the limit of {_model.MAX_EVENTS:,}")
        for name in fields:
            parts[name].append(events[name][kept])
    kind, block, size, stream, device = (np.concatenate(parts.pop(name)) for name in fields)
    is_allocation = (kind != FREE) & (kind != FREE_EARLIER)

    earlier = np.flatnonzero(kind == FREE_EARLIER)
    if len(earlier):
        is_allocation = np.concatenate([np.ones(len(earlier), np.bool_), is_allocation])
        block, size, stream, device = (np.concatenate([each[earlier], each]) for each in (block, size, stream, device))
        block = np.argsort(block[is_allocation]).astype(np.int64)[block]
    return Trace(
        name=log.source.name,
        is_allocation=is_allocation,
        block=block,
        size=size,
        stream=stream,
        device=device,
        streams=tuple(hex(handle) for handle in log.streams),
        blocks=int(is_allocation.sum()),
        peak_live_bytes=int(np.cumsum(np.where(is_allocation, size, -size)).max(initial=0)),
        warnings=tuple(log.source.warnings),
        failures=log.failures,
        ends_in_failure=ends_in_failure,
    )
