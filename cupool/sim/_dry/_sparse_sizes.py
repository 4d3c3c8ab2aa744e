"""Gives sparse matrices their true number of entries.

CuPy counts entries on the GPU, so in a dry run it would find none. Its own code still runs and allocates. Afterwards a
result of the wrong size gets new arrays, of the size that `_sparse_rules` expects.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import cupy
from cupyx.scipy import sparse

from cupool.sim._dry import _doubts, _patterns, _sparse_rules
from cupool.sim._dry._sparse_rules import Expected, Rule


def carry() -> None:
    for name, rule in _sparse_rules.FUNCTIONS.items():
        if function := getattr(sparse, name, None):  # CuPy 13 lacks some
            followed = _following(function, rule)
            setattr(sparse, name, followed)
            setattr(sys.modules[function.__module__], name, followed)
    cusparse = importlib.import_module("cupyx.cusparse")  # only now does the simulator stand in for the library
    _follow(cusparse, _sparse_rules.LIBRARY_FUNCTIONS)
    if expand := vars(cusparse).get("_indptr_to_coo"):
        vars(cusparse)["_indptr_to_coo"] = functools.partial(_row_of_each_entry, expand)
    formats = sparse.csr_matrix, sparse.csc_matrix, sparse.coo_matrix, sparse.dia_matrix
    for owner in {base for each in formats for base in each.__mro__[:-1]}:
        _follow(owner, _sparse_rules.METHODS)
        # The base classes' constructors take no matrix.
        has_constructor = hasattr(owner, "sum_duplicates") or getattr(owner, "format", None) == "dia"
        rules = {
            name: rule for name, rule in _sparse_rules.METHODS_IN_PLACE.items() if has_constructor or name != "__init__"
        }
        _follow(owner, rules, in_place=True)
    _count_diagonals()


def _follow(owner: object, rules: dict[str, Rule], in_place: bool = False) -> None:
    for name in rules.keys() & vars(owner).keys():
        setattr(owner, name, _following(vars(owner)[name], rules[name], in_place))


def _following(function: Callable[..., Any], rule: Rule, in_place: bool = False) -> Callable[..., Any]:
    @functools.wraps(function)
    def follow(*arguments: Any, **named: Any) -> Any:
        try:
            expected = rule(*arguments, **named)
        except (AttributeError, ImportError, IndexError, NotImplementedError, TypeError, ValueError):
            expected = Expected(doubt="unknown_size")  # if the arguments are wrong, CuPy's error says why
        if expected.doubt:
            _doubts.note(expected.doubt)
        with _doubts.operation(expected.entries, expected.is_settled):
            result = _copy_and_drop(arguments[0]) if expected.is_skipped else function(*arguments, **named)
        matrix = arguments[0] if in_place else result
        if sparse.issparse(matrix):
            _patterns.remember(matrix, expected.pattern)
            if matrix.format != "dia" and expected.entries not in (None, matrix.data.size):
                _resize(matrix, expected)
        return result

    return follow


def _copy_and_drop(matrix: Any) -> Any:
    matrix.copy()


def _resize(matrix: Any, expected: Expected) -> None:
    names = ("data", "row", "col") if matrix.format == "coo" else ("data", "indices")
    dtypes = {name: vars(matrix).pop(name).dtype for name in names}  # all are freed before any is allocated
    for number, (name, dtype) in enumerate(dtypes.items()):
        given = expected.arrays[number] if expected.arrays else None
        setattr(matrix, name, cupy.empty(expected.entries, dtype) if given is None else given.astype(dtype, copy=False))


def _row_of_each_entry(expand: Callable[..., Any], *arguments: Any, nnz: int | None = None, **named: Any) -> Any:
    """With 64-bit indices, CuPy does this with a `repeat`, whose size it reads from the GPU."""
    with _doubts.operation(None, is_settled=nnz is not None):
        rows = expand(*arguments, nnz=nnz, **named)
    return rows if nnz in (None, rows.size) else cupy.empty(nnz, rows.dtype)


def _count_diagonals() -> None:
    """The `nnz` of a matrix stored by diagonals is the result of a kernel."""
    name = "_getnnz" if hasattr(sparse.dia_matrix, "_getnnz") else "getnnz"
    owner = next(base for base in sparse.dia_matrix.__mro__ if name in vars(base))
    count_on_gpu = getattr(owner, name)

    @functools.wraps(count_on_gpu)
    def count(matrix: Any, axis: int | None = None) -> Any:
        pattern = _patterns.of(matrix)
        return pattern.most if pattern and axis is None else count_on_gpu(matrix, axis)

    setattr(owner, name, count)
