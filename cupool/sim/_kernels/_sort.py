"""Thrust's sorts, by NumPy. All are stable, along the last axis, and put NaN last."""

from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from cupool.sim import _scratch
from cupool.sim._errors import NotSimulatedError
from cupool.sim._kernels._work import Operand, queue


def serve() -> None:
    vars(cupy.cuda.thrust).update(sort=_sort, argsort=_argsort, lexsort=_lexsort)


def _sort(dtype: Any, data: int, _keys: int, shape: tuple[int, ...], descending: bool = False) -> None:
    values = _numbers(data, dtype, shape)
    _held = _scratch.for_sort(dtype, shape)
    queue(lambda: values.write(_flip(np.sort(_flip(values.read(), descending), kind="stable"), descending)))


def _argsort(dtype: Any, out: int, data: int, _keys: int, shape: tuple[int, ...], descending: bool = False) -> None:
    values, indices = _numbers(data, dtype, shape), Operand(out, np.intp, shape)
    _held = _scratch.for_argsort(dtype, shape)
    queue(lambda: indices.write(np.argsort(_flip(values.read(), descending), kind="stable")))


def _lexsort(dtype: Any, out: int, data: int, rows: int, length: int) -> None:
    keys, indices = _numbers(data, dtype, (rows, length)), Operand(out, np.intp, (length,))
    _held = _scratch.for_lexsort(length)
    queue(lambda: indices.write(np.lexsort(keys.read())))


def _flip(values: NDArray[Any], descending: bool) -> NDArray[Any]:
    """Reverses the order of the numbers if asked, without overflow. A second flip restores them."""
    if not descending:
        return values
    return ~values if values.dtype.kind in "biu" else -values


def _numbers(address: int, dtype: Any, shape: tuple[int, ...]) -> Operand:
    if np.dtype(dtype).kind not in "biufc":
        raise NotSimulatedError(f"sorting {dtype}")
    return Operand(address, dtype, tuple(shape))
