"""Puts an unmodified CuPy on the simulated driver."""

import ctypes
import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any

from cupool.sim import _cupy_libraries, _cupy_runtime
from cupool.sim._errors import NotSimulatedError

_NOT_SUPPORTED = 801


def attach(library: ctypes.CDLL) -> None:
    """Does nothing where CuPy is not installed."""
    try:
        import cupy
    except ModuleNotFoundError as error:
        if error.name == "cupy":
            return
        raise
    _cupy_runtime.redirect(library, cupy)
    _skip_compilation(cupy)
    for error_type in (cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError):
        _name_unsupported_calls(library, error_type)
    _cupy_libraries.replace(cupy)


def _skip_compilation(cupy: ModuleType) -> None:
    """Kernels compute nothing, so none is compiled: NVRTC is not needed, and the kernel cache is left alone."""

    def load_empty_module(*_: object, name_expressions: list[str] | None = None, **__: object) -> Any:
        module = cupy.cuda.function.Module()
        module.load(b"")
        module._set_mapping({name: name for name in name_expressions or ()})
        return module

    cupy.cuda.compiler._compile_module_with_cache = load_empty_module
    # CuPy looks for NVRTC's version or the CUDA headers before its first compilation, and remembers the answer.
    with ExitStack() as patches:
        if cupy.__version__.startswith("13."):
            patches.enter_context(_replaced(ctypes, "CDLL", _nvrtc_or_stand_in(ctypes.CDLL)))
            patches.enter_context(_replaced(cupy._environment, "_get_include_dir_from_conda_or_wheel", lambda *_: [""]))
        else:
            pathfinder = importlib.import_module("cuda.pathfinder")
            patches.enter_context(_replaced(pathfinder, "find_nvidia_header_directory", lambda *_: os.devnull))
        cupy._core.core.assemble_cupy_compiler_options(())


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _nvrtc_or_stand_in(load: Callable[..., object]) -> Callable[..., object]:
    def version(major: Any, minor: Any) -> int:
        major[0], minor[0] = 12, 9
        return 0

    def load_or_stand_in(name: str, *arguments: object, **options: object) -> object:
        try:
            return load(name, *arguments, **options)
        except OSError:
            if not name.startswith("libnvrtc"):
                raise
        signature = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.POINTER(ctypes.c_int)] * 2)
        return SimpleNamespace(nvrtcVersion=signature(version))

    return load_or_stand_in


def _name_unsupported_calls(library: ctypes.CDLL, error_type: Any) -> None:
    original = error_type.__init__

    def initialise(self: Exception, status: int) -> None:
        if status == _NOT_SUPPORTED and (call := library.cusim_take_unsupported()):
            raise NotSimulatedError(call.decode())
        original(self, status)

    error_type.__init__ = initialise
