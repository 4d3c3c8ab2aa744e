"""`cupyx.cusolver`, which is compiled against cuSOLVER and so cannot be loaded. These allocate what it does."""

import math
from typing import Any

import cupy

from cupool.sim import _scratch
from cupool.sim._dry import _calls, _solver


def _solve(elements: int, matrices: Any, *others: Any) -> None:
    """`matrices` is the copy that the routine works in. Each has a status."""
    scratch = _scratch.take("cuSOLVER", elements * matrices.itemsize)
    statuses = cupy.empty(math.prod(matrices.shape[:-2]), "i")
    _calls.launch(scratch, statuses, matrices, *others)


def _copy(a: Any, dtype: Any = None) -> Any:
    """Each matrix in Fortran's order."""
    return a.swapaxes(-2, -1).astype(dtype or a.dtype, order="C").swapaxes(-2, -1)


def _empty(a: Any, rows: int, columns: int) -> Any:
    """A matrix in Fortran's order for each of `a`'s."""
    return cupy.empty((*a.shape[:-2], columns, rows), a.dtype).swapaxes(-2, -1)


def _values(a: Any) -> Any:
    return cupy.empty((*a.shape[:-2], min(a.shape[-2:])), a.dtype.char.lower())


def _jacobi_svd(a: Any, full_matrices: bool = True, compute_uv: bool = True, overwrite_a: bool = False) -> Any:
    """It makes the vectors whether or not they are wanted, and for a batch it makes them whole."""
    m, n = a.shape[-2:]
    a = a if overwrite_a else _copy(a)
    whole = a.ndim > 2 or (full_matrices and compute_uv)
    s = _values(a)
    u = _empty(a, m, m if whole else min(m, n))
    v = _empty(a, n, n if whole else min(m, n))
    _solve(math.prod(a.shape[:-2]) * _solver.svd(m, n), a, s, u, v)
    if not full_matrices:
        u, v = u[..., : min(m, n)], v[..., : min(m, n)]
    return (u, s, v) if compute_uv else s


def _approximate_svd(a: Any, compute_uv: bool = True) -> Any:
    m, n = a.shape[-2:]
    a = _copy(a)
    s, u, v = _values(a), _empty(a, m, n), _empty(a, n, n)
    _solve(math.prod(a.shape[:-2]) * _solver.svd(m, n), a, s, u, v)
    return (u, s, v) if compute_uv else s


def _looped_svd(a: Any, dtype: str, full_matrices: bool, compute_uv: bool, overwrite_a: bool) -> Any:
    """It works on the tall form of each matrix, and one set of vectors overwrites that."""
    is_wide = a.shape[-2] <= a.shape[-1]
    tall = _copy(a.swapaxes(-2, -1) if is_wide else a, dtype)
    m, n = tall.shape[-2:]
    if not compute_uv:
        long = short = None
    elif full_matrices:
        long, short = _empty(tall, m, m), tall[..., :n, :]
    else:
        long, short = tall, _empty(tall, n, n)
    s = _values(tall)
    _solve(_solver.svd(m, n), tall, s, long, short)
    if long is None or short is None:
        return s
    return (short, s, long.conj()) if is_wide else (long, s, short.conj())


def _jacobi_eigenvalues(a: Any, UPLO: str = "L", with_eigen_vector: bool = True) -> Any:
    dtype, result_dtype = cupy.linalg._util.linalg_common_type(a, reject_float16=False)
    v = _copy(a, dtype)
    w = _values(v)
    _solve(v.size, v, w)
    w = w.astype(result_dtype.char.lower(), copy=False)
    return (w, v.astype(result_dtype, copy=False)) if with_eigen_vector else w


def _refined_solve(a: Any, b: Any) -> Any:
    """Iterative refinement keeps a second copy of the system."""
    a, b = a.copy("F"), b.copy("F")
    x = cupy.empty_like(b)
    _solve(a.size + b.size + _solver.panels(*a.shape), a, b, x)
    return x[: a.shape[1]]


def _sparse_solve(A: Any, b: Any, tol: float = 0, reorder: int = 1) -> Any:
    b = cupy.ascontiguousarray(b)
    x = cupy.empty_like(b)
    _calls.launch(A.data, A.indices, A.indptr, b, x)
    return x


def _looped_qr(a: Any, mode: str) -> Any:
    dtype, result_dtype = cupy.linalg._util.linalg_common_type(a)
    m, n = a.shape[-2:]
    factors = _copy(a, dtype)
    tau = cupy.empty((len(a), min(m, n)), dtype)
    _solve(_solver.panels(m, n), factors, tau)
    if mode == "raw":
        return factors.swapaxes(-2, -1).astype(result_dtype, copy=False), tau.astype(result_dtype, copy=False)
    columns = m if mode == "complete" else min(m, n)
    r = factors[..., :columns, :]
    if mode == "r":
        return r.astype(result_dtype, copy=False)
    q = _empty(factors, m, max(columns, n))
    _solve(_solver.panels(m, columns), q, tau)
    return q[..., :columns].astype(result_dtype, copy=False), r.astype(result_dtype, copy=False)


ROUTINES: dict[str, _calls.Function] = {
    "check_availability": lambda name: True,
    "gesvdj": _jacobi_svd,
    "_gesvdj_batched": _jacobi_svd,
    "gesvda": _approximate_svd,
    "_gesvd_batched": _looped_svd,
    "syevj": _jacobi_eigenvalues,
    "gesv": _refined_solve,
    "gels": _refined_solve,
    "csrlsvqr": _sparse_solve,
    "_geqrf_orgqr_batched": _looped_qr,
}
