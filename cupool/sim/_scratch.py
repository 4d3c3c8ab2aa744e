"""The scratch memory that CuPy takes from the pool for a CUDA library, where only the library knows the size.

The sizes here are estimates, and tests/gpu/test_scratch.py compares them with a GPU's. Each block gets a call site
such as "job.py:7 (estimated cuFFT scratch)", so summaries, traces and pages all show it apart from the rest.
"""

import functools
import math
import types
from collections.abc import Callable, Sequence
from typing import Any

from cupool._cupy import binding
from cupool._diagnosis import call_sites
from cupool._util.sites import split_site

_INDEX_BYTES = 8
_LARGEST_RADIX = 127
"""cuFFT has kernels for prime factors up to this."""


def take(library: str, size: int, allocate: Callable[[int], Any] | None = None) -> Any:
    """A `MemoryPointer` from `allocate`, or else from CuPy's current allocator."""
    filename, line, _ = split_site(call_sites.current())
    return _frame_at(filename, line, f"estimated {library} scratch")(allocate or binding.module().cuda.alloc, size)


def is_estimate(site: str) -> bool:
    function = split_site(site)[2]
    return function.startswith("estimated ") and function.endswith(" scratch")


@functools.lru_cache(maxsize=1024)
def _frame_at(filename: str, line: int, name: str) -> Callable[[Callable[[int], Any], int], Any]:
    """A function that calls `allocate(size)`, and that a stack shows under this name at this line."""
    template = (lambda allocate, size: allocate(size)).__code__
    return types.FunctionType(
        template.replace(co_filename=filename, co_firstlineno=line, co_name=name, co_qualname=name), {}
    )


def for_sort(dtype: Any, shape: Sequence[int]) -> Any:
    return _for_thrust(math.prod(shape), _key_bytes(dtype, shape))


def for_argsort(dtype: Any, shape: Sequence[int]) -> Any:
    return _for_thrust(math.prod(shape), _key_bytes(dtype, shape) + _INDEX_BYTES)


def for_lexsort(count: int) -> Any:
    return _for_thrust(count, _INDEX_BYTES)


def _key_bytes(dtype: Any, shape: Sequence[int]) -> int:
    """CuPy sorts several rows at once by making each key a pair: the number of the row, and the value."""
    size: int = binding.module().dtype(dtype).itemsize
    if len(shape) == 1:
        return size
    alignment = max(size, _INDEX_BYTES)
    return math.ceil((_INDEX_BYTES + size) / alignment) * alignment


def _for_thrust(count: int, item_bytes: int) -> Any:
    """Radix sort and merge sort both need a second copy of what they move, and a little for their tables."""
    return take("Thrust", count * item_bytes + count // 4)


def for_fft(shape: Sequence[int], batch: int, complex_bytes: int, real: bool) -> Any:
    """One complex copy of the data, or two padded ones where a length needs Bluestein's algorithm."""
    lengths = [*shape[:-1], shape[-1] // 2 + 1] if real else shape
    elements = math.prod(lengths)
    for length in shape:
        if _has_large_factor(length):
            padded = 1 << (2 * length - 2).bit_length()
            elements = max(elements, 2 * padded * math.prod(shape) // length)
    return take("cuFFT", elements * batch * complex_bytes)


def _has_large_factor(length: int) -> bool:
    for factor in range(2, _LARGEST_RADIX + 1):
        while length > 1 and length % factor == 0:
            length //= factor
    return length > 1
