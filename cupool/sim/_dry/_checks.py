"""Lets the checks pass that CuPy makes on the GPU before it calls cuSPARSE or an LU factorisation.

A zero would mean that all of a sparse matrix's entries are duplicates, so it would shrink to one entry, and the peak
with it. For a dense one it would mean that the values are not finite. A check counts as a read, unless a
sparse function makes it on the way.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import cupy
from cupyx.scipy import sparse

from cupool._util.imports import when_imported

_LU = "cupyx.scipy.linalg._decomp_lu"
_SPARSE_CHECKS = ("_has_canonical_format_kern", "_has_sorted_indices_kern", "_sum_duplicates_diff")


class _AllTrue(cupy.ndarray):  # type: ignore[misc]
    def all(self) -> bool:
        self.view(cupy.ndarray).all().get()
        return True


class _CupyWhereAllIsFinite:
    def isfinite(self, array: Any) -> Any:
        return _passing(cupy.isfinite, array)

    def __getattr__(self, name: str) -> Any:
        return getattr(cupy, name)


def pass_all() -> None:
    when_imported(_LU, lambda: vars(sys.modules[_LU]).update(cupy=_CupyWhereAllIsFinite()))
    for owner in {*sparse.csr_matrix.__mro__, *sparse.coo_matrix.__mro__}:
        for name in _SPARSE_CHECKS:
            if name in vars(owner):
                setattr(owner, name, staticmethod(functools.partial(_passing, getattr(owner, name))))


def _passing(kernel: Callable[..., Any], *arguments: object, **options: object) -> Any:
    return kernel(*arguments, **options).view(_AllTrue)
