"""Stands in for the CUDA libraries behind CuPy, which carry runtimes of their own and cannot use the simulator.

cuRAND becomes kernels that compute nothing. The others raise an error that says what the program asked for.
"""

import importlib
import itertools
import sys
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from cupool.sim._errors import NotSimulatedError

# What each library is called, and what reaches it with no Python function of CuPy's on the stack.
_BLAS = "cuBLAS", "matmul or dot"
_SOLVER = "cuSOLVER", "linalg"
_SPARSE = "cuSPARSE", "sparse matrices"
_FFT = "cuFFT", "fft"
_THRUST = "Thrust", "sort"
_CUB = "CUB", "reduction"

_constants = itertools.count(1000)


def replace(cupy: ModuleType) -> None:
    for name, library in (("cublas", _BLAS), ("cusolver", _SOLVER), ("cusparse", _SPARSE)):
        _install(_Refusing(f"cupy_backends.cuda.libs.{name}", library), cupy.cuda)
    _install(_Random("cupy_backends.cuda.libs.curand", cupy), cupy.cuda)
    _install(_Refusing("cupyx.cusolver", _SOLVER))
    _install(_Refusing("cupy.cuda.cufft", _FFT))
    for name in ("sort", "argsort", "lexsort"):
        setattr(cupy.cuda.thrust, name, _refusal(_THRUST))
    for name in dir(cupy.cuda.cub):
        if name.startswith(("device_", "cub_")):
            setattr(cupy.cuda.cub, name, _refusal(_CUB))
    # CUB and cuTENSOR are optional: CuPy has kernels of its own for all that it uses them for.
    cupy._core._accelerator.set_routine_accelerators([])
    cupy._core._accelerator.set_reduction_accelerators([])
    cupy._core._accelerator.set_elementwise_accelerators([])


def serve(module_name: str, function_for: Callable[[str], Callable[..., object] | None]) -> None:
    """Have a stand-in take its functions from `function_for`, by name. It goes on refusing those that give None."""
    module = sys.modules[module_name]
    assert isinstance(module, _Refusing)
    module.serve(function_for)


def _install(module: ModuleType, *other_parents: ModuleType) -> None:
    parent, _, name = module.__name__.rpartition(".")
    sys.modules[module.__name__] = module
    for owner in (importlib.import_module(parent), *other_parents):
        setattr(owner, name, module)


def _refusal(library: tuple[str, str]) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        title, use = library
        for frame, _line in traceback.walk_stack(sys._getframe(1)):
            if frame.f_globals.get("__name__", "").partition(".")[0] not in ("cupy", "cupyx"):
                break
            if not frame.f_code.co_qualname.startswith("_"):
                use = frame.f_code.co_qualname
        raise NotSimulatedError(f"{use} ({title})")

    return refuse


class _StandIn(ModuleType):
    """Makes up a library's constants, exceptions and functions as they are asked for, so that importers work."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value: object
        if name.endswith("Error"):
            value = type(name, (RuntimeError,), {})
        elif name.partition("_")[0].isupper():
            value = next(_constants)
        elif name[0].isupper():
            value = type(name, (), {"__init__": self._function(name)})
        else:
            value = self._function(name)
        setattr(self, name, value)
        return value

    def _function(self, name: str) -> Callable[..., object]:
        raise NotImplementedError


class _Refusing(_StandIn):
    def __init__(self, name: str, library: tuple[str, str]) -> None:
        super().__init__(name)
        self._refuse = _refusal(library)
        self._function_for: Callable[[str], Callable[..., object] | None] = lambda name: None

    def serve(self, function_for: Callable[[str], Callable[..., object] | None]) -> None:
        self._function_for = function_for
        for name, value in list(vars(self).items()):
            if value is self._refuse and name != "_refuse":
                delattr(self, name)

    def _function(self, name: str) -> Callable[..., object]:
        return self._function_for(name) or self._refuse


class _Random(_StandIn):
    def __init__(self, name: str, cupy: ModuleType) -> None:
        super().__init__(name)
        self._kernel = cupy.RawKernel("", "generate")

    def _function(self, name: str) -> Callable[..., object]:
        if name.startswith("generate"):
            return lambda generator, output, *_: self._kernel((1,), (1,), (output,))
        return lambda *_: 0
