"""What a dry run tells its owner as the program runs: where it lacked a value, and what it did instead."""

import contextlib
import dis
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import cupy

Doubt = Literal["read", "unknown_size", "upper_bound"]
"""
read: the program was given zeros in place of a computed value.
unknown_size: an array's size depends on computed values, so it is probably too small.
upper_bound: an array's size depends on computed values, and it was given the most that it could need.
"""

_LARGEST_COUNT_BYTES = 8
_LARGEST_KEPT_UPLOAD = 1 << 20


@dataclass
class _Operation:
    """A call of a sparse function that is under way."""

    entries: int | None
    is_settled: bool
    """The size of its result is decided already, whatever CuPy computes on the way."""
    has_read: bool = False


class _Thread(threading.local):
    def __init__(self) -> None:
        self.operations: list[_Operation] = []
        self.has_just_counted = False


_thread = _Thread()
_listeners: list[Callable[[Doubt], None]] = []


def listen(listener: Callable[[Doubt], None]) -> None:
    _listeners.append(listener)


def note(doubt: Doubt) -> None:
    operations = _thread.operations
    if operations:
        operations[-1].has_read = True
    # What a sparse function reads, other than a size, is one of CuPy's checks of its arguments.
    if (operations and doubt == "read") or any(operation.is_settled for operation in operations):
        return
    for listener in _listeners:
        listener(doubt)


def on_kernel(name: str, arguments: Any) -> None:
    """CuPy counts what a mask selects by a running sum of integers, and then reads the last of them."""
    _thread.has_just_counted = name.startswith("cupy_scan") and any(
        isinstance(argument, cupy.ndarray) and argument.dtype.kind in "iu" for argument in arguments
    )


def on_read(size: int) -> None:
    is_count = _thread.has_just_counted and size <= _LARGEST_COUNT_BYTES
    _thread.has_just_counted = False
    caller = sys._getframe(1)
    # `x[mask] = 0` counts too, but makes no array of that size.
    is_assignment = dis.opname[caller.f_code.co_code[caller.f_lasti]] == "STORE_SUBSCR"
    note("unknown_size" if is_count and not is_assignment else "read")


@contextlib.contextmanager
def operation(entries: int | None, is_settled: bool) -> Iterator[_Operation]:
    _thread.operations.append(_Operation(entries, is_settled))
    try:
        yield _thread.operations[-1]
    finally:
        _thread.operations.pop()


def is_in_operation() -> bool:
    return bool(_thread.operations)


def expected_entries(otherwise: int) -> int:
    """How many entries the result of the sparse function under way will have."""
    entries = _thread.operations[-1].entries if _thread.operations else None
    return otherwise if entries is None else entries


def host_values(value: Any) -> Any:
    """The value as the host can use it, or None if it is a CuPy array whose contents the simulator lacks."""
    if not isinstance(value, cupy.ndarray):
        return value
    if value.nbytes > _LARGEST_KEPT_UPLOAD or not value.flags.forc:
        return None
    with operation(None, is_settled=True) as attempt:
        values = value.get(order="A")
    return None if attempt.has_read else values
