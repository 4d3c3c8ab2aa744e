"""Where the entries of a sparse matrix lie. SciPy works that out on the host, and only when a size depends on it."""

import contextlib
import functools
import importlib
import weakref
from collections.abc import Callable
from typing import Any

import numpy

_MOST_ENTRIES = 1 << 28
"""A pattern takes 5 bytes of host memory an entry, and several times that while it is built."""
_RESULTS_KEPT = 4
"""A loop often makes the same sum or product in every step."""

_of_matrix: dict[int, tuple["Pattern", tuple[int, ...]]] = {}


def scipy_sparse() -> Any:
    return importlib.import_module("scipy.sparse")


class Pattern:
    def __init__(self, most: int, build: Callable[..., Any], *parts: "Pattern", is_exact: bool = True) -> None:
        """
        Args:
            most: No fewer than its entries. For a matrix stored by diagonals, exactly its `nnz`.
            build: Makes it as a SciPy matrix, from those of `parts`.
            is_exact: False if it may include places that the true matrix lacks.
        """
        self.most = most
        self.is_exact: bool = is_exact and all(part.is_exact for part in parts)
        self._recipe: tuple[Callable[..., Any], tuple[Pattern, ...]] | None = build, parts
        self._matrix: Any = None

    @property
    def is_built(self) -> bool:
        return self._matrix is not None

    def matrix(self) -> Any:
        """As a CSR array of booleans, or None if it is too large to build."""
        recipe = self._recipe
        if recipe and self.most <= _MOST_ENTRIES:
            build, parts = recipe
            with contextlib.suppress(ImportError, MemoryError, RecursionError):
                operands = [part.matrix() for part in parts]
                if all(operand is not None for operand in operands):
                    self._matrix = scipy_sparse().csr_array(build(*operands), dtype=bool)
        self._recipe = None
        return self._matrix


def derived(most: int, build: Callable[..., Any], *parts: Pattern | None, is_exact: bool = True) -> Pattern | None:
    """None if one of the parts is unknown."""
    known = [part for part in parts if part]
    return Pattern(most, build, *known, is_exact=is_exact) if len(known) == len(parts) else None


def of(matrix: Any) -> Pattern | None:
    pattern, shape = _of_matrix.get(id(matrix), (None, None))
    return pattern if pattern and shape == matrix.shape else None


def remember(matrix: Any, pattern: Pattern | None) -> None:
    """It is kept apart from the matrix, which must stay fit to pickle."""
    if pattern is None or len(matrix.shape) != 2:
        _of_matrix.pop(id(matrix), None)
        return
    if id(matrix) not in _of_matrix:
        weakref.finalize(matrix, _of_matrix.pop, id(matrix), None)
    _of_matrix[id(matrix)] = pattern, matrix.shape


def from_host(matrix: Any) -> Pattern:
    """Of a SciPy matrix or a NumPy array. It is built at once, since the program may change that afterwards."""
    rows = scipy_sparse().csr_array(matrix if scipy_sparse().issparse(matrix) else numpy.atleast_2d(matrix) != 0)
    parts = numpy.ones(rows.nnz, bool), rows.indices.copy(), rows.indptr.copy()
    copy = scipy_sparse().csr_array(parts, shape=rows.shape)
    copy.sum_duplicates()
    pattern = Pattern(getattr(matrix, "nnz", copy.nnz), lambda: copy)
    pattern.matrix()
    return pattern


def from_diagonals(offsets: Any, width: int, shape: tuple[int, int], nonzero: Any = None) -> Pattern:
    """`nonzero` is laid out as the `data` of a `dia_matrix`, which has `width` columns. None if values are unknown."""
    offsets = numpy.array(offsets, numpy.int64, ndmin=1)
    rows, columns = shape
    lengths = numpy.minimum(rows + offsets, min(width, columns)) - numpy.maximum(offsets, 0)

    def build() -> Any:
        data = numpy.broadcast_to(True if nonzero is None else nonzero, (len(offsets), width))
        return scipy_sparse().dia_array((data.copy(), offsets), shape=shape)

    return Pattern(int(lengths.clip(0).sum()), build, is_exact=nonzero is not None)


@functools.lru_cache(_RESULTS_KEPT)
def union(a: Pattern | None, b: Pattern | None, most: int) -> Pattern | None:
    return a if a is b else derived(most, lambda a, b: a + b, a, b)


@functools.lru_cache(_RESULTS_KEPT)
def product(a: Pattern | None, b: Pattern | None) -> Pattern | None:
    if not a or not b or a.matrix() is None or b.matrix() is None:
        return None
    first, second = a.matrix(), b.matrix()
    multiplications = numpy.bincount(first.indices, minlength=first.shape[1]) @ numpy.diff(second.indptr)
    return derived(min(int(multiplications), first.shape[0] * second.shape[1]), lambda a, b: a @ b, a, b)
