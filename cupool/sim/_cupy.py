"""Puts an unmodified CuPy on the simulated driver."""

import ctypes
import os
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from cupool._errors import DriverError
from cupool.sim import _elf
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
    _redirect_runtime(library, cupy)
    _skip_compilation(cupy)
    for error_type in (cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError):
        _name_unsupported_calls(library, error_type)
    # CUB and cuTENSOR are optional, and CuPy has kernels of its own for all that they do.
    cupy._core._accelerator.set_routine_accelerators([])
    cupy._core._accelerator.set_reduction_accelerators([])
    cupy._core._accelerator.set_elementwise_accelerators([])


def _redirect_runtime(library: ctypes.CDLL, cupy: ModuleType) -> None:
    """Redirect the CUDA runtime that CuPy links statically.

    Doing this below CuPy's own wrappers leaves all of its code in play, however and whenever a caller bound to it.
    """
    from cupy_backends.cuda.api import runtime

    path = Path(runtime.__file__)
    found = {function.name: function for function in _elf.functions(path, (b"cuda", b"PyInit_runtime"))}
    major = cupy.cuda.driver.get_build_version() // 1000
    if "cudaMalloc" not in found or major not in (12, 13):
        raise DriverError(
            f"the simulator cannot run this build of CuPy {cupy.__version__}: it needs one with the CUDA 12 or 13 "
            "runtime linked in and its symbols kept, such as the cupy-cuda12x and cupy-cuda13x wheels"
        )
    anchor = ctypes.cast(ctypes.CDLL(str(path)).PyInit_runtime, ctypes.c_void_p).value or 0
    base = anchor - found["PyInit_runtime"].offset
    for name, offset, size in found.values():
        stand_in = library.cusim_runtime_function(name.encode(), major)
        if stand_in and (code := library.cusim_redirect(base + offset, size, stand_in)):
            raise DriverError(f"the simulator cannot redirect CuPy's {name}: {os.strerror(code)}")


def _skip_compilation(cupy: ModuleType) -> None:
    """Kernels compute nothing, so none is compiled: NVRTC is not needed, and the kernel cache is left alone."""

    def load_empty_module(*_: object, name_expressions: list[str] | None = None, **__: object) -> Any:
        module = cupy.cuda.function.Module()
        module.load(b"")
        module._set_mapping({name: name for name in name_expressions or ()})
        return module

    cupy.cuda.compiler._compile_module_with_cache = load_empty_module
    # CuPy looks for the CUDA headers once, before its first compilation, and remembers the answer.
    if cupy.__version__.startswith("13."):
        headers_found = mock.patch("cupy_backends.cuda.libs.nvrtc.getVersion", return_value=(12, 0))
    else:
        headers_found = mock.patch("cuda.pathfinder.find_nvidia_header_directory", return_value=os.devnull)
    with headers_found:
        cupy._core.core.assemble_cupy_compiler_options(())


def _name_unsupported_calls(library: ctypes.CDLL, error_type: Any) -> None:
    original = error_type.__init__

    def initialise(self: Exception, status: int) -> None:
        if status == _NOT_SUPPORTED and (call := library.cusim_take_unsupported()):
            raise NotSimulatedError(call.decode())
        original(self, status)

    error_type.__init__ = initialise
