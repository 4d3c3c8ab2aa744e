"""What lets a program run to its end at full size, with nothing computed. See docs/simulator.md.

The CUDA libraries return at once, having taken from the pool what CuPy takes for them. This goes on top of the
simulator, which must be running with `data=False`, and CuPy must be installed.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import cupy

from cupool.sim import _control, _cupy_fft, _cupy_libraries, _scratch
from cupool.sim._dry import _blas, _checks, _doubts, _launches, _solver, _solver_routines, _sparse, _sparse_sizes
from cupool.sim._dry._calls import Function
from cupool.sim._dry._doubts import Doubt


def attach(
    on_doubt: Callable[[Doubt], None] = lambda doubt: None, on_gpu_only: Callable[[], None] = lambda: None
) -> None:
    """
    Args:
        on_doubt: Called, on the program's stack, where a value or a size is needed that only a computation could give.
        on_gpu_only: Called for each library call that the simulator could not serve if its kernels computed.
    """

    def serve(module: str, function_for: Callable[[str], Function | None]) -> None:
        def reporting(name: str) -> Function | None:
            function = function_for(name)
            return function if function is None or _can_compute(module, name) else _after(on_gpu_only, function)

        _cupy_libraries.serve(module, reporting)

    _doubts.listen(on_doubt)
    _control.observe_reads(_doubts.on_read)
    _launches.start()
    serve("cupy_backends.cuda.libs.cublas", _blas.Blas().function)
    serve("cupy_backends.cuda.libs.cusparse", _sparse.Sparse().function)
    serve("cupy_backends.cuda.libs.cusolver", _solver.function)
    serve("cupyx.cusolver", _solver_routines.ROUTINES.get)
    _checks.pass_all()
    _sparse_sizes.carry()
    _cupy_fft.install(_transform)
    vars(cupy.cuda.thrust).update(sort=_sort, argsort=_argsort, lexsort=_lexsort)


def _can_compute(module: str, name: str) -> bool:
    """Kernels that compute have all of cuBLAS but its batched solvers and packed matrices."""
    if module.endswith("cublas"):
        return not re.search("(getr.|trsm)Batched|tpttr|trttp", name)
    return bool(re.search("[vV]ersion|availability|_build", name))


def _after(first: Callable[[], None], function: Function) -> Function:
    def call(*arguments: object, **named: object) -> Any:
        first()
        return function(*arguments, **named)

    return call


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
