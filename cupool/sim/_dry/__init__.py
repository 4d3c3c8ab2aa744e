"""What lets a program run to its end at full size, with nothing computed. See docs/dry-run.md.

The CUDA libraries return at once, having taken from the pool what CuPy takes for them. This goes on top of the
simulator, which must be running with `data=False`, and CuPy must be installed.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import cupy

from cupool.sim import _cupy_fft, _cupy_libraries, _scratch
from cupool.sim._dry import _blas, _checks, _launches, _solver, _solver_routines, _sparse


def attach(on_read: Callable[[], None]) -> None:
    """`on_read` is called when a library hands the host a value that only a computation could give."""
    _launches.start()
    _cupy_libraries.serve("cupy_backends.cuda.libs.cublas", _blas.Blas(on_read).function)
    _cupy_libraries.serve("cupy_backends.cuda.libs.cusparse", _sparse.Sparse(on_read).function)
    _cupy_libraries.serve("cupy_backends.cuda.libs.cusolver", _solver.function)
    _cupy_libraries.serve("cupyx.cusolver", _solver_routines.ROUTINES.get)
    _checks.pass_all()
    _cupy_fft.install(_transform)
    vars(cupy.cuda.thrust).update(sort=_sort, argsort=_argsort, lexsort=_lexsort)


def _transform(plan: _cupy_fft.Plan, a: Any, out: Any, direction: int) -> None:
    _launches.launch(a, out, plan.work_area)


def _sort(dtype: Any, data: int, rows: int, shape: Sequence[int], descending: bool = False) -> None:
    if math.prod(shape):
        _launches.launch(data, rows, _scratch.for_sort(dtype, shape))


def _argsort(dtype: Any, indices: int, data: int, rows: int, shape: Sequence[int], descending: bool = False) -> None:
    if math.prod(shape):
        _launches.launch(indices, data, rows, _scratch.for_argsort(dtype, shape))


def _lexsort(dtype: Any, indices: int, keys: int, key_count: int, length: int) -> None:
    for _ in range(key_count):
        _launches.launch(indices, keys, _scratch.for_lexsort(length))
