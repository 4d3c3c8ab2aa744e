"""cuSPARSE. CuPy asks it how much scratch a routine needs, and how many entries a result has.

`_sparse_rules` has usually worked out that number before the call. If not, the size of the result is unknown.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import cupy

from cupool.sim._dry import _calls, _doubts

_VERSION = 12500
_INDEX_BYTES = 4


@dataclasses.dataclass
class _Descriptor:
    """Of a matrix or a vector. CuPy only hands it back, so it need not be a number."""

    addresses: tuple[int, ...]
    rows: int = 0
    columns: int = 0
    entries: int = 0
    item_bytes: int = 0


def _sparse(rows: int, columns: int, entries: int, *rest: int) -> _Descriptor:
    return _Descriptor(rest[:3], rows, columns, entries, _calls.item_bytes(rest[-1]))


def _dense(rows: int, columns: int, leading: int, address: int, dtype: int, order: int) -> _Descriptor:
    return _Descriptor((address,), rows, columns, rows * columns, _calls.item_bytes(dtype))


def _matrices(arguments: tuple[Any, ...]) -> list[_Descriptor]:
    return [argument for argument in arguments if isinstance(argument, _Descriptor)]


def _launch(*arguments: Any) -> None:
    _calls.launch(*arguments, *(address for matrix in _matrices(arguments) for address in matrix.addresses))


def _products(a: _Descriptor, b: _Descriptor) -> int:
    return a.entries * b.entries // max(b.rows, 1)


def _copy_bytes(matrix: _Descriptor) -> int:
    return matrix.entries * (matrix.item_bytes + _INDEX_BYTES) + matrix.rows * _INDEX_BYTES


# The bytes of scratch that a routine needs: from its descriptors, or for the older ones from their plain arguments.
_BY_MATRICES: dict[str, Callable[..., int]] = {
    "spMV_bufferSize": lambda a, *_: a.entries // 32,
    "spMM_bufferSize": lambda a, *_: a.entries // 32,
    "spSM_bufferSize": lambda a, b, c: _copy_bytes(a) + b.entries * b.item_bytes,
    "denseToSparse_bufferSize": lambda dense, _: max(dense.rows, dense.columns) * _INDEX_BYTES,
    "sparseToDense_bufferSize": lambda *_: 0,
    "spGEMM_workEstimation": lambda a, b, c: a.entries * _INDEX_BYTES,
    "spGEMM_compute": lambda a, b, c: _products(a, b) * (a.item_bytes + 2 * _INDEX_BYTES),
}
_BY_ARGUMENTS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(
        (f"x{layout}sort_bufferSizeExt" for layout in ("csr", "csc", "coo")),
        lambda handle, m, n, entries, *_: 4 * entries * _INDEX_BYTES,
    ),
    "csr2cscEx2_bufferSize": lambda handle, m, n, entries, *_: (3 * entries + n) * _INDEX_BYTES,
    **{f"{letter}csrgeam2_bufferSizeExt": lambda handle, m, *_: m * _INDEX_BYTES for letter in "sdcz"},
    **{
        f"{letter}csrilu02_bufferSize": lambda handle, m, entries, *_: (m + entries) * _INDEX_BYTES for letter in "sdcz"
    },
}


class Sparse:
    def __init__(self) -> None:
        self._functions: dict[str, _calls.Function] = {
            "getVersion": lambda *_: _VERSION,
            "get_build_version": lambda: _VERSION,
            "is_cuda_python_build": lambda: False,
            **dict.fromkeys(("createCsr", "createCsc", "createCoo"), _sparse),
            "createDnMat": _dense,
            "createDnVec": lambda size, address, dtype: _Descriptor((address,)),
            "createSpVec": lambda size, entries, indices, values, *_: _Descriptor((indices, values)),
            "csrSetPointers": lambda matrix, *addresses: setattr(matrix, "addresses", addresses),
            "spMatGetSize": self._give_size,
            "xcsrgeam2Nnz": self._count_sum,
            **{f"{letter}nnz_compress": self._count_nonzeros for letter in "sdcz"},
        }

    def function(self, name: str) -> _calls.Function | None:
        if name in self._functions:
            return self._functions[name]
        if name in _BY_MATRICES or name in _BY_ARGUMENTS:
            return functools.partial(_query, name)
        if "_bufferSize" in name or name.lower().endswith("nnz"):
            return None
        plain = _calls.plain(name)
        return _launch if plain is _calls.launch else plain

    def _read(self) -> None:
        cupy.cuda.get_current_stream().synchronize()
        _doubts.note("unknown_size")

    def _give_size(self, matrix: _Descriptor, *addresses: int) -> None:
        entries = _doubts.expected_entries(otherwise=0)
        for address, value in zip(addresses, (matrix.rows, matrix.columns, entries), strict=True):
            _calls.write_to_host(address, value, 8)
        self._read()

    def _count_sum(self, handle: int, rows: int, columns: int, *rest: int) -> None:
        _launch(*rest)
        _calls.write_to_host(rest[-2], min(_doubts.expected_entries(otherwise=0), 2**31 - 1), _INDEX_BYTES)
        self._read()

    def _count_nonzeros(self, *arguments: Any) -> int:
        _launch(*arguments)
        self._read()
        return _doubts.expected_entries(otherwise=0)


def _query(name: str, *arguments: Any) -> int:
    matrices = _matrices(arguments)
    size = _BY_MATRICES[name](*matrices) if name in _BY_MATRICES else _BY_ARGUMENTS[name](*arguments)
    # Each step of a product is called twice: with no buffer, which is a query, and then with one.
    if name.startswith("spGEMM") and arguments[-1]:
        _launch(*arguments)
        return size
    return _calls.expect_scratch("cuSPARSE", size)
