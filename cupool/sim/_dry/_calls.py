"""What the stand-ins for cuBLAS, cuSOLVER and cuSPARSE share: calls that do nothing, and queries for scratch."""

import contextlib
import ctypes
import re
import threading
from collections.abc import Callable
from typing import Any

import cupy

from cupool.sim import _scratch
from cupool.sim._dry import _launches

Function = Callable[..., Any]

ITEM_BYTES = {"s": 4, "d": 8, "c": 8, "z": 16}
"""By the letter that begins a function's name."""

_thread = threading.local()


def plain(name: str) -> Function:
    """The stand-in for a function that has no result of its own: it manages a handle, or it launches kernels."""
    if re.search("[cC]reate", name) and "Permutation" not in name:
        return lambda *_: 1
    if re.search("[dD]estroy|^[sg]et[A-Z]|[a-z][SG]et[A-Z]", name):
        return lambda *_: 0
    return launch


def launch(*arguments: object) -> None:
    _stop_expecting()
    _launches.launch(*arguments)


def write_to_host(address: int, value: int, size: int) -> None:
    ctypes.memmove(address, value.to_bytes(size, "little", signed=True), size)


def expect_scratch(library: str, size: int) -> int:
    """CuPy is about to allocate `size` bytes, because the library asked for them: mark that block as an estimate."""
    _stop_expecting()
    allocate = cupy.cuda.get_allocator()

    def allocate_and_mark(wanted: int) -> Any:
        if wanted != size:
            return allocate(wanted)
        _stop_expecting()
        return _scratch.take(library, size, allocate)

    if size:
        _thread.expecting = contextlib.ExitStack()
        _thread.expecting.enter_context(cupy.cuda.using_allocator(allocate_and_mark))
    return size


def _stop_expecting() -> None:
    expecting = vars(_thread).pop("expecting", None)
    if expecting:
        expecting.close()


def item_bytes(cuda_type: int) -> int:
    runtime = cupy.cuda.runtime
    return {runtime.CUDA_R_64F: 8, runtime.CUDA_C_32F: 8, runtime.CUDA_C_64F: 16}.get(cuda_type, 4)
