"""Calls into the C planner, which runs without the GIL."""

import _thread
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cupool.plan._buffers import Column, Table
from cupool.plan._native import ffi, lib

Progress = Callable[[int, int], object]
_REPORT_EVERY = 0.1


class _Input:
    """A `plan_input`, and the arrays that it points into."""

    def __init__(self, table: Table, size: Column | None = None) -> None:
        columns = (table.lower, table.upper, table.size if size is None else size, table.alignment)
        self._columns = [_pointer(column) for column in columns]
        self.struct = ffi.new("plan_input *", [len(table.names), *self._columns])


def _pointer(column: Column) -> Any:
    return ffi.from_buffer("int64_t[]", np.ascontiguousarray(column, np.int64))


def _check(status: int) -> None:
    if status != lib.PLAN_OK:
        raise MemoryError("the planner ran out of host memory")


def search(table: Table, blobs: bool, seconds: float, progress: Progress | None) -> tuple[Column, int]:
    """An offset or a blob number for each buffer, and the lower bound."""
    request, shared, result = _Input(table), ffi.new("plan_progress *"), np.zeros(len(table.names), np.int64)
    status = []
    running = _thread.allocate_lock()
    running.acquire()

    def run() -> None:
        try:
            status.append((lib.plan_blobs if blobs else lib.plan_offsets)(request.struct, seconds, shared, output))
        finally:
            running.release()

    # The search has a thread of its own, so that this one can report progress and take signals. It avoids
    # `threading`, whose own Python code can lose a Ctrl-C or be left with a lock held.
    output = _pointer(result)
    try:
        try:
            _thread.start_new_thread(run, ())
        except RuntimeError:  # no thread can be had, as when the interpreter is exiting
            run()
        while not running.acquire(timeout=_REPORT_EVERY):
            answer = progress(shared.best, shared.bound) if progress and shared.best and not shared.stop else None
            if answer is True or answer is np.True_:  # a callback that only prints may return a count
                shared.stop = 1
    finally:
        shared.stop = 1
    _check(status[0])
    return result, shared.bound


def lower_bound(table: Table, blobs: bool) -> int:
    request, bound = _Input(table), ffi.new("int64_t *")
    _check(lib.plan_bounds(request.struct, ffi.NULL if blobs else bound, bound if blobs else ffi.NULL))
    return int(bound[0])


def find_clash(table: Table, size: Column, offset: Column) -> tuple[int, int] | None:
    """The rows of two buffers that share a byte while both are alive."""
    request, pair = _Input(table, size), ffi.new("int32_t[2]")
    _check(lib.plan_find_clash(request.struct, _pointer(offset), pair))
    return None if pair[0] < 0 else (pair[0], pair[1])


def csv_rows(columns: Sequence[Column | Sequence[str]]) -> bytes:
    """From columns of equal length, each of numbers or of cells that are already quoted."""
    rows = len(columns[0])
    data = [_pointer(c) if isinstance(c, np.ndarray) else "\n".join([*c, ""]).encode() for c in columns]
    fields = [{"text": ffi.from_buffer(d)} if isinstance(d, bytes) else {"numbers": d} for d in data]
    out = np.empty(sum(len(d) if isinstance(d, bytes) else rows * lib.PLAN_NUMBER_WIDTH for d in data), np.uint8)
    length = lib.plan_write_rows(ffi.new("plan_column[]", fields), len(fields), rows, ffi.from_buffer(out))
    return out[:length].tobytes()
