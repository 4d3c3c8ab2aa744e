"""Launches the kernels of kernels.cu."""

import functools
from importlib import resources
from typing import Any

import cupy
import numpy

from cupool import sim
from cupool.cli._doctor.checks.errors import UnavailableError

SOURCE = resources.files(__package__).joinpath("kernels.cu").read_text(encoding="utf-8")


@functools.cache
def _module() -> Any:
    return cupy.RawModule(code="#define SIMULATED\n" + SOURCE if sim.enabled() else SOURCE)


@functools.cache
def kernel(name: str) -> Any:
    return _module().get_function(name)


def spin(stream: Any, seconds: float) -> None:
    with stream:
        kernel("spin")((1,), (1,), (numpy.uint64(seconds * 1e9),))


def stir(stream: Any, seconds: float, address: int, size: int) -> None:
    with stream:
        kernel("stir")((1,), (256,), (numpy.uint64(address), numpy.uint64(size // 4), numpy.uint64(seconds * 1e9)))


def add(address: int, size: int, amount: int) -> None:
    """Add to each 32-bit word, on the current stream."""
    kernel("add")((64,), (256,), (numpy.uint64(address), numpy.uint64(size // 4), numpy.uint32(amount)))


def warm_up() -> bool:
    """Load the kernels now, since loading can wait for the device. Returns whether they compute."""
    word = cupy.asarray(numpy.zeros(1, "u4"))
    spin(cupy.cuda.get_current_stream(), 0)
    stir(cupy.cuda.get_current_stream(), 0, word.data.ptr, word.nbytes)
    add(word.data.ptr, word.nbytes, 1)
    return bool(word.get()[0] == 1)


def require_results() -> None:
    """Call this before any stall. On the simulator, kernels may take their turn and compute nothing."""
    if sim.enabled() and not warm_up():
        raise UnavailableError("without a C++ compiler, the simulator's kernels compute nothing")
