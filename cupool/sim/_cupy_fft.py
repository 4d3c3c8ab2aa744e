"""Stands in for the plans of `cupy.cuda.cufft`. They hold a work area from the pool, as the real ones do."""

import math
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

from cupool._cupy import binding
from cupool.sim import _scratch
from cupool.sim._errors import NotSimulatedError

_CONSTANTS = {"C2C": 0x29, "R2C": 0x2A, "C2R": 0x2C, "Z2Z": 0x69, "D2Z": 0x6A, "Z2D": 0x6C, "FORWARD": -1, "INVERSE": 1}
# The dtypes that each type of transform takes and gives.
_DTYPES = {0x29: ("F", "F"), 0x2A: ("f", "F"), 0x2C: ("F", "f"), 0x69: ("D", "D"), 0x6A: ("d", "D"), 0x6C: ("D", "d")}
_VERSION = 12000

Transform = Callable[[Any, Any, Any, int], None]
Layout = tuple[Sequence[int] | None, int, int]  # the extents of the stored array, the stride, and the batch's distance

_thread = threading.local()


def install(transform: Transform) -> None:
    """`transform(plan, a, out, direction)` then runs at each `plan.fft`."""
    Plan.transform = staticmethod(transform)
    module = sys.modules["cupy.cuda.cufft"]
    vars(module).update({f"CUFFT_{name}": value for name, value in _CONSTANTS.items()})
    vars(module).update(Plan1d=Plan1d, PlanNd=PlanNd, get_current_plan=get_current_plan, getVersion=lambda: _VERSION)
    # From 14.3, CuPy's plans of several dimensions leave their output to these.
    vars(module).update(_get_output_shape_and_dtype=_output_shape_and_dtype, _check_output_array=_check_output_array)


def get_current_plan() -> "Plan | None":
    return getattr(_thread, "plan", None)


def _output_shape_and_dtype(a: Any, fft_type: int, last_axis: int, last_size: int) -> tuple[tuple[int, ...], Any]:
    """The last axis and its size matter only for a transform to or from real numbers."""
    takes, gives = _DTYPES[fft_type]
    shape = list(a.shape)
    if takes != gives:
        shape[last_axis] = last_size
    return tuple(shape), binding.module().dtype(gives)


def _check_output_array(a: Any, out: Any, fft_type: int, last_axis: int, last_size: int) -> None:
    if out is a:
        return
    shape, dtype = _output_shape_and_dtype(a, fft_type, last_axis, last_size)
    if out.shape != shape or out.dtype != dtype:
        raise ValueError(f"out must have shape {shape} and dtype {dtype}, not {out.shape} and {out.dtype}")
    if not any(a.flags[order] and out.flags[order] for order in ("C_CONTIGUOUS", "F_CONTIGUOUS")):
        raise ValueError("out must be contiguous in the same order as the input")


class Plan:
    """The layouts are those of `cufftPlanMany`, with its defaults filled in."""

    transform: ClassVar[Transform]
    handle = 0
    gpus = None
    last_axis: int
    last_size: int

    def __init__(self, shape: Sequence[int], fft_type: int, batch: int, source: Layout, target: Layout) -> None:
        if fft_type not in _DTYPES:
            raise ValueError(f"{fft_type!r} is not one of cuFFT's types of transform")
        self.shape, self.fft_type, self.batch = tuple(map(int, shape)), fft_type, int(batch)
        self._takes, self._gives = _DTYPES[fft_type]
        self._is_real = self._takes != self._gives
        self.inembed, self.istride, self.idist = self._filled_in(source, self._takes)
        self.onembed, self.ostride, self.odist = self._filled_in(target, self._gives)
        complex_bytes = 8 if self._takes in "fF" else 16
        self.work_area = _scratch.for_fft(self.shape, self.batch, complex_bytes, self._is_real)

    @classmethod
    def _create(cls, *arguments: Any, **options: Any) -> Self:
        """How CuPy makes its own plans, from 14.3."""
        return cls(*arguments, **options)

    def _filled_in(self, layout: Layout, dtype: str) -> tuple[tuple[int, ...], int, int]:
        extents, stride, distance = layout
        if extents is not None:
            return tuple(extents), stride, distance
        halved = self._is_real and dtype.isupper()
        packed = (*self.shape[:-1], self.shape[-1] // 2 + 1) if halved else self.shape
        return packed, 1, math.prod(packed)

    def __enter__(self) -> Self:
        _thread.plan = self
        return self

    def __exit__(self, *exception: object) -> None:
        _thread.plan = None

    def fft(self, a: Any, out: Any, direction: int) -> None:
        Plan.transform(self, a, out, direction)

    def get_output_array(self, a: Any, order: str = "C") -> Any:
        shape, dtype = _output_shape_and_dtype(a, self.fft_type, self.last_axis, self.last_size)
        return binding.module().empty(shape, dtype, order=order)

    def check_output_array(self, a: Any, out: Any) -> None:
        _check_output_array(a, out, self.fft_type, self.last_axis, self.last_size)


class Plan1d(Plan):
    def __init__(self, nx: int, fft_type: int, batch: int, *, devices: Any = None, out: Any = None) -> None:
        if devices is not None:
            raise NotSimulatedError("an FFT over several GPUs (cuFFT)")
        super().__init__((nx,), fft_type, batch, (None, 1, 0), (None, 1, 0))
        self.nx = int(nx)
        self.last_axis, self.last_size = -1, self.odist


class PlanNd(Plan):
    def __init__(
        self,
        shape: Sequence[int],
        inembed: Sequence[int] | None,
        istride: int,
        idist: int,
        onembed: Sequence[int] | None,
        ostride: int,
        odist: int,
        fft_type: int,
        batch: int,
        order: str | None = None,
        last_axis: int = -1,
        last_size: int = 0,
    ) -> None:
        super().__init__(shape, fft_type, batch, (inembed, istride, idist), (onembed, ostride, odist))
        self.order, self.last_axis, self.last_size = order, last_axis, last_size
        self._plan_key = (tuple(shape), inembed, istride, idist, onembed, ostride, odist, fft_type, batch)
