"""The part of cuBLAS that is dense BLAS, by NumPy. Matrices are column-major, and parameters have cuBLAS's names."""

import ctypes
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from cupool.sim._errors import NotSimulatedError
from cupool.sim._kernels._work import Operand, queue

_Array = NDArray[Any]
_Reader = Callable[[], _Array]

_ENUMS = {
    "OP": ("N", "T", "C"),
    "FILL_MODE": ("LOWER", "UPPER"),
    "SIDE": ("LEFT", "RIGHT"),
    "DIAG": ("NON_UNIT", "UNIT"),
    "POINTER_MODE": ("HOST", "DEVICE"),
}
_CONJUGATE = 2
_PREFIXES = {"s": "f4", "d": "f8", "c": "c8", "z": "c16"}
_CUDA_TYPES = {0: "f4", 1: "f8", 2: "f2", 4: "c8", 5: "c16"}

_handles = itertools.count(1)
_scalars_on_device: dict[int, int] = {}  # by handle


def serve() -> None:
    served: dict[str, Any] = {
        "create": lambda: next(_handles),
        "destroy": lambda handle: None,
        "setMathMode": lambda handle, mode: None,
        "setPointerMode": _scalars_on_device.__setitem__,
        "getPointerMode": lambda handle: _scalars_on_device.get(handle, 0),
        "gemmEx": _gemm_ex,
        "sgemmEx": _gemm_ex,
        "gemmStridedBatchedEx": _gemm_strided,
    }
    for enum, names in _ENUMS.items():
        served |= {f"CUBLAS_{enum}_{name}": value for value, name in enumerate(names)}
    for prefix, dtype in _PREFIXES.items():
        served |= {name: partial(function, dtype) for name, function in _typed_functions(prefix).items()}
    vars(cupy.cuda.cublas).update(served)


def _typed_functions(prefix: str) -> dict[str, Callable[..., None]]:
    real_prefix = {"c": "sc", "z": "dz"}.get(prefix, prefix)
    plain = "u" if prefix in "cz" else ""
    return {
        f"i{prefix}amax": partial(_reduce, lambda x: np.int32(_taxicab(x).argmax() + 1 if x.size else 0)),
        f"i{prefix}amin": partial(_reduce, lambda x: np.int32(_taxicab(x).argmin() + 1 if x.size else 0)),
        f"{real_prefix}asum": partial(_reduce, lambda x: _taxicab(x).sum()),
        f"{real_prefix}nrm2": partial(_reduce, lambda x: np.hypot.reduce(abs(x), initial=0)),
        f"{prefix}dot{plain}": partial(_dot, np.dot),
        f"{prefix}dotc": partial(_dot, np.vdot),
        f"{prefix}axpy": _axpy,
        f"{prefix}scal": _scal,
        f"{prefix}gemv": _gemv,
        f"{prefix}sbmv": _sbmv,
        f"{prefix}ger{plain}": partial(_ger, 0),
        f"{prefix}gerc": partial(_ger, _CONJUGATE),
        f"{prefix}gemm": _gemm,
        f"{prefix}gemmBatched": _gemm_batched,
        f"{prefix}geam": _geam,
        f"{prefix}dgmm": _dgmm,
        f"{prefix}syrk": _syrk,
        f"{prefix}trsm": _trsm,
    }


def _taxicab(x: _Array) -> Any:
    return abs(x.real) + abs(x.imag)


def _vector(address: int, dtype: str, n: int, step: int) -> Operand:
    """With a negative step, the first element is the one at the highest address."""
    return Operand(address + max(0, (1 - n) * step) * np.dtype(dtype).itemsize, dtype, (n,), (step,))


def _matrix(address: int, dtype: str, rows: int, columns: int, lead: int, op: int = 0) -> Operand:
    return Operand(address, dtype, (rows, columns), (lead, 1) if op else (1, lead))


def _read(operand: Operand, op: int = 0) -> _Array:
    """Halves are widened, as cuBLAS computes with floats."""
    values = operand.read().astype(np.promote_types(operand.dtype, "f4"), copy=False)
    return values.conj() if op == _CONJUGATE else values


def _scalar(handle: int, address: int, dtype: Any) -> _Reader:
    """One on the host is read now, and one on the device when the work runs."""
    wide = np.promote_types(dtype, "f4")
    if _scalars_on_device.get(handle):
        return Operand(address, wide, ()).read
    value = np.frombuffer(ctypes.string_at(address, wide.itemsize), wide).reshape(())
    return lambda: value


def _update(out: Operand, alpha: _Reader, product: _Reader, beta: _Reader) -> None:
    """out = alpha * product + beta * out. With a beta of 0, what `out` held does not matter, even if it is NaN."""
    result = product()
    if alpha() != 1:
        result = alpha() * result
    out.write(result + beta() * out.read() if beta() else result)


def _queue_update(handle: int, out: Operand, alpha: int, product: _Reader, beta: int | None) -> None:
    """A beta of None stands for 1."""
    scale = partial(np.ones, (), out.dtype) if beta is None else _scalar(handle, beta, out.dtype)
    queue(partial(_update, out, _scalar(handle, alpha, out.dtype), product, scale))


def _answer(handle: int, address: int, compute: Callable[[], Any]) -> None:
    """An answer for the host is waited for."""
    on_device = _scalars_on_device.get(handle)

    def job() -> None:
        value = compute()
        if on_device:
            Operand(address, value.dtype, ()).write(value)
        else:
            ctypes.memmove(address, value.tobytes(), value.nbytes)

    if not on_device and cupy.cuda.get_current_stream().is_capturing():
        raise NotSimulatedError("capturing a cuBLAS call whose result goes to the host")
    queue(job)
    if not on_device:
        cupy.cuda.get_current_stream().synchronize()


# Every parameter below but the functions and `dtype` is an int.
# mypy: disable-error-code="no-untyped-def, no-untyped-call"


def _reduce(function, dtype, handle, n, x, incx, result) -> None:
    _answer(handle, result, lambda: function(_vector(x, dtype, n, incx).read()))


def _dot(function, dtype, handle, n, x, incx, y, incy, result) -> None:
    _answer(handle, result, lambda: function(_vector(x, dtype, n, incx).read(), _vector(y, dtype, n, incy).read()))


def _axpy(dtype, handle, n, alpha, x, incx, y, incy) -> None:
    _queue_update(handle, _vector(y, dtype, n, incy), alpha, _vector(x, dtype, n, incx).read, None)


def _scal(dtype, handle, n, alpha, x, incx) -> None:
    vector, factor = _vector(x, dtype, n, incx), _scalar(handle, alpha, dtype)
    queue(lambda: vector.write(factor() * vector.read()))


def _gemv(dtype, handle, op, m, n, alpha, a, lda, x, incx, beta, y, incy) -> None:
    rows, columns = (n, m) if op else (m, n)
    matrix, vector = _matrix(a, dtype, rows, columns, lda, op), _vector(x, dtype, columns, incx)
    _queue_update(handle, _vector(y, dtype, rows, incy), alpha, lambda: _read(matrix, op) @ vector.read(), beta)


def _sbmv(dtype, handle, upper, n, k, alpha, a, lda, x, incx, beta, y, incy) -> None:
    def product() -> _Array:
        bands, vector = _matrix(a, dtype, k + 1, n, lda).read(), _vector(x, dtype, n, incx).read()
        result: _Array = bands[k if upper else 0] * vector
        for offset in range(1, min(k + 1, n)):
            band = bands[k - offset, offset:] if upper else bands[offset, :-offset]
            result[offset:] += band * vector[:-offset]
            result[:-offset] += band * vector[offset:]
        return result

    _queue_update(handle, _vector(y, dtype, n, incy), alpha, product, beta)


def _ger(op, dtype, handle, m, n, alpha, x, incx, y, incy, a, lda) -> None:
    column, row = _vector(x, dtype, m, incx), _vector(y, dtype, n, incy)
    _queue_update(handle, _matrix(a, dtype, m, n, lda), alpha, lambda: np.outer(column.read(), _read(row, op)), None)


def _gemm(dtype, handle, op_a, op_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc) -> None:
    code = next(code for code, name in _CUDA_TYPES.items() if name == dtype)
    _gemm_ex(handle, op_a, op_b, m, n, k, alpha, a, code, lda, b, code, ldb, beta, c, code, ldc)


def _gemm_ex(handle, op_a, op_b, m, n, k, alpha, a, ta, lda, b, tb, ldb, beta, c, tc, ldc, *_) -> None:
    _gemm_strided(handle, op_a, op_b, m, n, k, alpha, a, ta, lda, 0, b, tb, ldb, 0, beta, c, tc, ldc, 0, 1)


def _gemm_strided(
    handle, op_a, op_b, m, n, k, alpha, a, ta, lda, step_a, b, tb, ldb, step_b, beta, c, tc, ldc, step_c, count, *_
) -> None:
    def batch(address, code, rows, columns, lead, step, op=0) -> Operand:
        if code not in _CUDA_TYPES:
            raise NotSimulatedError(f"a matrix product of CUDA data type {code}")
        return Operand(address, _CUDA_TYPES[code], (count, rows, columns), (step, lead, 1) if op else (step, 1, lead))

    left, right = batch(a, ta, m, k, lda, step_a, op_a), batch(b, tb, k, n, ldb, step_b, op_b)
    _queue_update(handle, batch(c, tc, m, n, ldc, step_c), alpha, lambda: _read(left, op_a) @ _read(right, op_b), beta)


def _gemm_batched(dtype, handle, op_a, op_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc, count) -> None:
    alpha, beta = _scalar(handle, alpha, dtype), _scalar(handle, beta, dtype)

    def job() -> None:
        tables = [Operand(table, np.uintp, (count,)).read().tolist() for table in (a, b, c)]
        for left, right, out in zip(*tables, strict=True):
            factors = (
                _read(_matrix(left, dtype, m, k, lda, op_a), op_a),
                _read(_matrix(right, dtype, k, n, ldb, op_b), op_b),
            )
            _update(_matrix(out, dtype, m, n, ldc), alpha, partial(np.matmul, *factors), beta)

    queue(job)


def _geam(dtype, handle, op_a, op_b, m, n, alpha, a, lda, beta, b, ldb, c, ldc) -> None:
    terms = [
        (_scalar(handle, alpha, dtype), _matrix(a, dtype, m, n, lda, op_a), op_a),
        (_scalar(handle, beta, dtype), _matrix(b, dtype, m, n, ldb, op_b), op_b),
    ]
    out = _matrix(c, dtype, m, n, ldc)
    queue(lambda: out.write(sum(factor() * _read(matrix, op) for factor, matrix, op in terms if factor())))


def _dgmm(dtype, handle, right, m, n, a, lda, x, incx, c, ldc) -> None:
    matrix, diagonal = _matrix(a, dtype, m, n, lda), _vector(x, dtype, n if right else m, incx)
    out = _matrix(c, dtype, m, n, ldc)
    queue(lambda: out.write(matrix.read() * diagonal.read().reshape((1, n) if right else (m, 1))))


def _syrk(dtype, handle, upper, op, n, k, alpha, a, lda, beta, c, ldc) -> None:
    alpha, beta = _scalar(handle, alpha, dtype), _scalar(handle, beta, dtype)
    matrix, out = _matrix(a, dtype, n, k, lda, op), _matrix(c, dtype, n, n, ldc)

    def job() -> None:
        factor, old, lower = matrix.read(), out.read(), np.tri(n, dtype=bool)
        new = alpha() * (factor @ factor.T) + (beta() * old if beta() else 0)
        out.write(np.where(lower.T if upper else lower, new, old))

    queue(job)


def _trsm(dtype, handle, right, upper, op, unit, m, n, alpha, a, lda, b, ldb) -> None:
    size, alpha = n if right else m, _scalar(handle, alpha, dtype)
    matrix, out = _matrix(a, dtype, size, size, lda, op), _matrix(b, dtype, m, n, ldb)

    def job() -> None:
        triangle = (np.triu if bool(upper) != bool(op) else np.tril)(_read(matrix, op))
        if unit:
            np.fill_diagonal(triangle, 1)
        given = alpha() * out.read()
        out.write(np.linalg.solve(triangle.T, given.T).T if right else np.linalg.solve(triangle, given))

    queue(job)
