"""Queues a library's work as one launch on a stream. It reads and writes device memory only when its turn comes."""

import ctypes
import functools
import gc
import itertools
import math
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cupy
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from cupool.sim import _library

_DONE, _FAILED = 1, 2  # enum cusim_outcome

_driver: ctypes.CDLL
_jobs: dict[int, Callable[[], object]] = {}
_keys = itertools.count()


class _OutOfReachError(Exception):
    """The simulator refused a copy, and has recorded why."""


def start(library: ctypes.CDLL) -> None:
    global _driver
    _driver = library


def queue(job: Callable[[], object]) -> None:
    """Launch `job` on the current stream. It holds addresses and no CuPy array: a GPU's work keeps no memory alive."""
    key = next(_keys)
    _jobs[key] = job
    _launcher()((1,), (1,), (np.uint64(key),))


@functools.cache
def _launcher() -> Any:
    module = cupy.cuda.function.Module()
    module.load(b"")
    function = module.get_function("library")
    function.ptr = _driver.cusim_function(None)
    return function


def _run_job(key: int, replayed: int, outcome: Any) -> None:
    # This runs inside a driver call, where the finalisers of streams and arrays must not.
    collecting = gc.isenabled()
    gc.disable()
    try:
        job = _jobs[key] if replayed else _jobs.pop(key)
        with np.errstate(all="ignore"):
            job()
        outcome[0] = _DONE
    except Exception as error:
        outcome[0] = _FAILED
        if not isinstance(error, _OutOfReachError):
            traceback.print_exc()
    finally:
        if collecting:
            gc.enable()


server = _library.LibraryServer(_run_job)


@dataclass(frozen=True)
class Operand:
    """An array in device memory. Its strides count elements, and are in C order if left out."""

    address: int
    dtype: DTypeLike
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None

    def read(self) -> NDArray[Any]:
        start, span, array = self._mirror()
        _copy(start, span, to_device=False)
        return array

    def write(self, values: ArrayLike) -> None:
        start, span, array = self._mirror()
        if span.size != array.size:  # what lies between the elements must stay
            _copy(start, span, to_device=False)
        array[...] = values
        _copy(start, span, to_device=True)

    def _mirror(self) -> tuple[int, NDArray[Any], NDArray[Any]]:
        """The lowest address, a host buffer for all from there to the highest, and the array within that buffer."""
        if self.strides is None or not math.prod(self.shape):
            array = np.empty(self.shape, self.dtype)
            return self.address, array, array
        reaches = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        span = np.empty(1 + sum(map(abs, reaches)), self.dtype)
        offset = -sum(reach for reach in reaches if reach < 0) * span.itemsize
        strides = [stride * span.itemsize for stride in self.strides]
        return self.address - offset, span, np.ndarray(self.shape, self.dtype, span, offset, strides)


def _copy(address: int, buffer: NDArray[Any], to_device: bool) -> None:
    if buffer.size and not _driver.cusim_library_copy(address, buffer.ctypes.data, buffer.nbytes, to_device):
        raise _OutOfReachError
