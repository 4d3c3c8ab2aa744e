"""Test data, and the plainest way to get it into device memory and out again."""

import itertools
from typing import Any

import cupy
import numpy
from numpy.typing import NDArray

from cupool.cli._doctor.checks import driver
from cupool.cli._doctor.checks.errors import RefutedError

MIB = 2**20
PAGE = 2 * MIB
Words = NDArray[numpy.uint32]

_seeds = itertools.count()


def pattern(size: int) -> Words:
    """Random words, different each time, so that what an earlier check left behind never passes."""
    return numpy.random.default_rng(next(_seeds)).integers(2**32, size=size // 4, dtype=numpy.uint32)


def _pages(address: int, size: int) -> list[tuple[int, int]]:
    """The offset and size of each piece of a range, cut where one chunk could end and the next begin."""
    cuts = [0, *range(PAGE - address % PAGE, size, PAGE), size]
    return [(start, end - start) for start, end in itertools.pairwise(cuts)]


def store(address: int, values: NDArray[Any]) -> None:
    """Write page by page on the legacy stream, and wait for that stream alone."""
    for offset, size in _pages(address, values.nbytes):
        driver.call("cuMemcpy", address + offset, values.ctypes.data + offset, size)
    driver.call("cuStreamSynchronize", driver.LEGACY_STREAM)


def load(address: int, size: int) -> Words:
    """Read page by page on the legacy stream."""
    words = numpy.zeros(size // 4, numpy.uint32)
    for offset, length in _pages(address, size):
        driver.call("cuMemcpy", words.ctypes.data + offset, address + offset, length)
    return words


def scramble(address: int, size: int) -> Words:
    """Store a new pattern, and return it."""
    words = pattern(size)
    store(address, words)
    return words


def as_array(address: int, shape: tuple[int, ...], dtype: str) -> Any:
    size = int(numpy.prod(shape)) * numpy.dtype(dtype).itemsize
    memory = cupy.cuda.UnownedMemory(address, size, None, 0)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))


def expect_equal(found: NDArray[Any], wanted: Any, what: str) -> None:
    wrong = numpy.flatnonzero(found != wanted)
    if wrong.size:
        first = int(wrong[0]) * found.itemsize
        raise RefutedError(f"{what}: {wrong.size:,} of {found.size:,} values are wrong, the first at byte {first:,}")


def expect_stored(address: int, wanted: Words, what: str) -> None:
    expect_equal(load(address, wanted.nbytes), wanted.ravel(), what)
