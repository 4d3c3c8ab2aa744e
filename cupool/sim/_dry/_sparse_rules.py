"""What each function of `cupyx.scipy.sparse` will return. A rule takes the same arguments as its function."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cupy
import numpy
from cupyx.scipy import sparse

from cupool.sim._dry import _doubts, _patterns
from cupool.sim._dry._doubts import Doubt, host_values
from cupool.sim._dry._patterns import Pattern, derived, of, scipy_sparse


@dataclass
class Expected:
    pattern: Pattern | None = None
    entries: int | None = None
    """None where CuPy comes to the right number by itself."""
    doubt: Doubt | None = None
    arrays: tuple[Any, Any] | None = None
    """The data and indices that the result must have, where the program gave them."""
    is_skipped: bool = False
    """CuPy's code would fail on the zeros that it reads. A passing copy of the matrix stands for its temporaries."""

    @property
    def is_settled(self) -> bool:
        return self.entries is not None or self.doubt is not None


Rule = Callable[..., Expected]


def _counted(pattern: Pattern | None, otherwise: int, doubt: Doubt = "upper_bound") -> Expected:
    """The pattern's own number of entries, if that can be worked out."""
    if pattern is None or pattern.matrix() is None:
        return Expected(None, otherwise, doubt)
    return Expected(pattern, pattern.matrix().nnz, None if pattern.is_exact else "upper_bound")


def _pattern_of(operand: Any) -> Pattern | None:
    """Of anything that a constructor accepts as a matrix."""
    if sparse.issparse(operand):
        return of(operand)
    values = host_values(operand)
    return None if values is None or len(getattr(values, "shape", ())) != 2 else _patterns.from_host(values)


# Constructors


def _matrix(self: Any, arg1: Any, shape: Any = None, *_: object, **__: object) -> Expected:
    if sparse.issparse(arg1):
        return Expected(of(arg1))
    if isinstance(arg1, cupy.ndarray):
        return _counted(_pattern_of(arg1), 0, "unknown_size")
    if not isinstance(arg1, tuple):
        return Expected(_pattern_of(arg1))
    if all(map(numpy.isscalar, arg1)):
        return Expected(Pattern(0, lambda: arg1))
    if shape is None:  # CuPy takes it from the largest indices
        return Expected(doubt="unknown_size")
    if self.format == "dia":
        return _stored_diagonals(arg1[0], arg1[1], shape)
    if len(arg1) == 3:
        return Expected(_from_indices(arg1, shape, self.format), len(arg1[0]), arrays=(arg1[0], arg1[1]))
    pattern = _from_indices((arg1[0], *arg1[1]), shape, "coo")
    if pattern and self.format != "coo":
        return _counted(pattern, len(arg1[0]))
    # Entries at the same place would be added up. CuPy's own functions make none.
    return Expected(pattern, doubt=None if pattern or _doubts.is_in_operation() else "upper_bound")


def _from_indices(arrays: tuple[Any, ...], shape: Any, format: str) -> Pattern | None:
    indices = [host_values(array) for array in arrays[1:]]
    if len(shape) != 2 or any(values is None for values in indices):
        return None
    ones = numpy.ones(len(arrays[0]), bool)
    parts = (ones, tuple(indices)) if format == "coo" else (ones, *indices)
    return _patterns.from_host(getattr(scipy_sparse(), f"{format}_array")(parts, shape=shape))


def _stored_diagonals(data: Any, offsets: Any, shape: Any) -> Expected:
    offsets, values = host_values(offsets), host_values(data)
    if offsets is None:
        return Expected(doubt=None if _doubts.is_in_operation() else "unknown_size")
    width = numpy.shape(data)[-1]
    return Expected(
        _patterns.from_diagonals(offsets, width, shape, None if values is None else numpy.not_equal(values, 0))
    )


def _in_format(pattern: Pattern, format: str | None) -> Expected:
    """A matrix stored by diagonals keeps its zeros, and loses them in any other format."""
    return Expected(pattern) if format in (None, "dia") else _counted(pattern, pattern.most)


def _eye(m: int, n: int | None = None, k: int = 0, dtype: Any = None, format: str | None = None) -> Expected:
    shape = int(m), int(m if n is None else n)
    return _in_format(_patterns.from_diagonals(k, shape[1], shape, nonzero=True), format)


def _diags(
    diagonals: Any, offsets: Any = 0, shape: Any = None, format: str | None = None, dtype: Any = None
) -> Expected:
    offsets = host_values(offsets)
    if offsets is None:
        return Expected(doubt="unknown_size")
    diagonals = [diagonals] if numpy.ndim(offsets) == 0 else list(diagonals)
    offsets = numpy.atleast_1d(offsets).tolist()
    rows, columns = shape or (numpy.size(diagonals[0]) + abs(offsets[0]),) * 2
    values = [host_values(diagonal) for diagonal in diagonals]
    nonzero = None
    if all(each is not None for each in values):
        nonzero = numpy.zeros((len(offsets), columns), bool)
        for row, offset, each in zip(nonzero, offsets, values, strict=True):
            start, length = max(offset, 0), min(rows + offset, columns - offset, rows, columns)
            row[start : start + length] = numpy.atleast_1d(each)[:length] != 0
    return _in_format(_patterns.from_diagonals(offsets, columns, (rows, columns), nonzero), format)


def _kron(A: Any, B: Any, format: str | None = None) -> Expected:
    a, b = _pattern_of(A), _pattern_of(B)
    most = a.most * b.most if a and b else 0
    return Expected(derived(most, lambda a, b: scipy_sparse().kron(a, b, format="coo"), a, b))


def _bmat(blocks: Any, *_: object, **__: object) -> Expected:
    is_present = [[block is not None for block in row] for row in blocks]

    def build(*matrices: Any) -> Any:
        remaining = iter(matrices)
        return scipy_sparse().bmat([[next(remaining) if present else None for present in row] for row in is_present])

    return _joined(build, [block for row in blocks for block in row if block is not None])


def _block_diag(mats: Any, *_: object, **__: object) -> Expected:
    # A dense block keeps its zeros, and an iterator can be gone through only once.
    if not isinstance(mats, list | tuple) or not all(map(sparse.issparse, mats)):
        return Expected()
    return _joined(lambda *matrices: scipy_sparse().block_diag(matrices), list(mats))


def _joined(build: Callable[..., Any], blocks: list[Any]) -> Expected:
    parts = [_pattern_of(block) for block in blocks]
    return Expected(derived(sum(part.most for part in parts if part), build, *parts) if parts else None)


def _without_pattern(*_: object, **__: object) -> Expected:
    return Expected()


# The same entries


def _same(self: Any, *_: object, **__: object) -> Expected:
    return Expected(of(self))


def _same_as_argument(self: Any, matrix: Any) -> Expected:
    return Expected(of(matrix))


def _rearranged(self: Any, build: Callable[[Any], Any]) -> Expected:
    pattern = of(self)
    return Expected(pattern and derived(pattern.most, build, pattern))


def _transpose(self: Any, *_: object, **__: object) -> Expected:
    return _rearranged(self, lambda matrix: matrix.T)


def _reshape(self: Any, *shape: Any, order: str = "C") -> Expected:
    return _rearranged(self, lambda matrix: matrix.reshape(*shape, order=order))


def _converted(self: Any, *_: object, **__: object) -> Expected:
    pattern = of(self)
    if self.format != "dia":
        return Expected(pattern)
    return _counted(pattern, pattern.most if pattern else self.data.size)


def _all_kept(self: Any) -> Expected:
    return Expected(of(self), self.nnz, arrays=(self.data, self.indices))


def _to_dense(self: Any, *_: object, **__: object) -> Expected:
    return Expected(entries=0)


# Fewer entries


def _sum_duplicates(self: Any) -> Expected:
    """Only indices that the program uploaded are known to repeat, and their pattern is built already."""
    pattern = of(self)
    return Expected(pattern, min(pattern.matrix().nnz, self.nnz) if pattern and pattern.is_built else None)


def _eliminate_zeros(self: Any) -> Expected:
    return Expected(derived(self.nnz, lambda matrix: matrix, of(self), is_exact=False), self.nnz, "upper_bound")


def _triangle(name: str) -> Rule:
    def rule(A: Any, k: int = 0, format: str | None = None) -> Expected:
        most = A.nnz if sparse.issparse(A) else A.size
        return _counted(derived(most, lambda matrix: getattr(scipy_sparse(), name)(matrix, k), _pattern_of(A)), most)

    return rule


def _item(self: Any, key: Any) -> Expected:
    given = (*key, ...) if isinstance(key, tuple) else (key, ...)
    keys = [slice(None) if each is Ellipsis else each for each in given[: len(self.shape)]]
    dimensions = {None if isinstance(each, slice) else numpy.ndim(each) for each in keys}
    if dimensions in ({0}, {1}):  # one element, or a list of them
        return _to_dense(self)
    share = math.prod(_share(each, length) for each, length in zip(keys, self.shape, strict=True))
    values = [host_values(each) for each in keys]
    pattern = None
    if all(each is not None for each in values):
        known = tuple(map(_as_range, values))
        pattern = derived(math.ceil(self.nnz * max(share, 1)), lambda matrix: matrix[known], of(self))
    return _counted(pattern, round(self.nnz * share), "unknown_size")


def _share(key: Any, length: int) -> float:
    """How much of an axis an index selects."""
    return (len(range(*key.indices(length))) if isinstance(key, slice) else int(numpy.size(key))) / max(length, 1)


def _as_range(key: Any) -> Any:
    """An integer would drop its axis."""
    if isinstance(key, slice) or numpy.ndim(key):
        return key
    index = operator.index(key)
    return slice(index, index + 1 or None)


def _multiply(self: Any, other: Any) -> Expected:
    if not sparse.issparse(other):
        is_broadcast = numpy.broadcast_shapes(self.shape, numpy.shape(other)) != self.shape
        return Expected(None if is_broadcast else of(self))
    if self.shape != other.shape:
        return Expected(doubt="unknown_size")
    most = min(self.nnz, other.nnz)
    return _counted(derived(most, lambda a, b: a.multiply(b), of(self), of(other)), most)


# More entries


def _sum(a: Any, b: Any, *_: object, **__: object) -> Expected:
    most = min(a.nnz + b.nnz, math.prod(a.shape))
    return _counted(_patterns.union(of(a), of(b), most), most)


def _product(a: Any, b: Any, *_: object, **__: object) -> Expected:
    evenly_spread = min(a.nnz * b.nnz // max(b.shape[0], 1), a.shape[0] * b.shape[1])
    expected = _counted(_patterns.product(of(a), of(b)), evenly_spread, "unknown_size")
    if max(a.indices.itemsize, b.indices.itemsize) > 4:  # CuPy may then multiply by itself, in arrays that it counts
        expected.doubt = "unknown_size"
    return expected


def _setdiag(self: Any, values: Any, k: int = 0) -> Expected:
    width = numpy.size(values) + max(k, 0) if numpy.ndim(values) else self.shape[1]
    diagonal = _patterns.from_diagonals(k, width, self.shape, nonzero=True)
    most = self.nnz + diagonal.most
    return _counted(_patterns.union(of(self), diagonal, most), most)


def _set_item(self: Any, key: Any, value: Any) -> Expected:
    """One element adds an entry at most. A range may fill up."""
    if not (isinstance(key, tuple) and len(key) == 2 and all(isinstance(each, int | numpy.integer) for each in key)):
        return Expected(None, self.nnz, "unknown_size", is_skipped=True)
    row, column = (range(length)[index] for index, length in zip(key, self.shape, strict=True))
    shape = self.shape
    element = Pattern(1, lambda: scipy_sparse().coo_array(([True], ([row], [column])), shape=shape))
    expected = _counted(_patterns.union(of(self), element, self.nnz + 1), self.nnz + 1)
    expected.is_skipped = True
    return expected


FUNCTIONS: dict[str, Rule] = {
    "eye": _eye,
    "diags": _diags,
    "kron": _kron,
    "bmat": _bmat,
    "block_diag": _block_diag,
    "random": _without_pattern,
    "tril": _triangle("tril"),
    "triu": _triangle("triu"),
}
LIBRARY_FUNCTIONS: dict[str, Rule] = {"csrgeam2": _sum, "spgeam": _sum, "spgemm": _product}
"""Of `cupyx.cusparse`."""
METHODS: dict[str, Rule] = {
    **dict.fromkeys(("_with_data", "copy", "__truediv__"), _same),
    **dict.fromkeys(("tocsr", "tocsc", "tocoo"), _converted),
    "_as_csr_type": _same_as_argument,
    "transpose": _transpose,
    "reshape": _reshape,
    "diagonal": _to_dense,
    "multiply": _multiply,
    "__getitem__": _item,
    "getrow": lambda self, i: _item(self, (i, slice(None))),
    "getcol": lambda self, i: _item(self, (slice(None), i)),
}
METHODS_IN_PLACE: dict[str, Rule] = {
    "__init__": _matrix,
    "sum_duplicates": _sum_duplicates,
    "sort_indices": _same,
    "prune": _all_kept,
    "eliminate_zeros": _eliminate_zeros,
    "setdiag": _setdiag,
    "__setitem__": _set_item,
}
