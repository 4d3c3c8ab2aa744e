"""cuFFT's transforms, by NumPy. Like cuFFT's, they are not normalised."""

import math
from typing import Any

import numpy as np

from cupool.sim import _cupy_fft
from cupool.sim._kernels._work import Operand, queue

_INVERSE = 1


def serve() -> None:
    _cupy_fft.install(_transform)


def _transform(plan: Any, a: Any, out: Any, direction: int) -> None:
    shape, axes = plan.shape, range(1, len(plan.shape) + 1)
    from_real, to_real = a.dtype.kind == "f", out.dtype.kind == "f"
    half = (*shape[:-1], shape[-1] // 2 + 1)
    source = _signals(a, (plan.batch, *(half if to_real else shape)), plan.inembed, plan.istride, plan.idist)
    target = _signals(out, (plan.batch, *(half if from_real else shape)), plan.onembed, plan.ostride, plan.odist)
    function: Any
    if to_real:
        function, norm = np.fft.irfftn, "forward"
    elif from_real:
        function, norm = np.fft.rfftn, "backward"
    elif direction == _INVERSE:
        function, norm = np.fft.ifftn, "forward"
    else:
        function, norm = np.fft.fftn, "backward"
    queue(lambda: target.write(function(source.read(), shape, axes, norm)))


def _signals(array: Any, shape: tuple[int, ...], embed: tuple[int, ...], stride: int, distance: int) -> Operand:
    """A batch of signals in cuFFT's advanced layout."""
    strides = [stride * math.prod(embed[axis + 1 :]) for axis in range(len(embed))]
    return Operand(array.data.ptr, array.dtype, shape, (distance, *strides))
