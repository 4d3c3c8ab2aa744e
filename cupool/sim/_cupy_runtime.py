"""Redirects the CUDA runtime under CuPy to the simulator's, in csrc/sim/runtime.c.

The runtime is linked statically, so the loader cannot swap it. Instead the first instructions of each of its functions
become a jump. That leaves all of CuPy's own code in play, however and whenever a caller bound to it.
"""

import ctypes
import importlib
import itertools
import os
import sys
from pathlib import Path
from types import ModuleType

from cupool._util.errors import DriverError
from cupool.sim import _elf

_Function = tuple[str, int, int]  # name, address, size

_SYMBOLS = b"cuda", b"__cudaPushCall", b"__cudaPopCall", b"__cudaGetKernel"
_BINDINGS = "cuda.bindings._internal.runtime", "cuda.bindings._bindings.cyruntime"


def redirect(library: ctypes.CDLL, cupy: ModuleType) -> None:
    major = cupy.cuda.driver.get_build_version() // 1000
    runtime = _linked_into("cupy_backends.cuda.api.runtime") or _from_bindings()
    if not runtime or major not in (12, 13):
        raise DriverError(
            f"the simulator cannot find the CUDA 12 or 13 runtime in this build of CuPy {cupy.__version__}. "
            "It runs the cupy-cuda12x and cupy-cuda13x wheels."
        )
    # The kernels of cupy.random.Generator are compiled in, with a runtime of their own.
    for name, address, size in runtime + _linked_into("cupy.random._generator_api"):
        stand_in = library.cusim_runtime_function(name.lstrip("_").encode(), major)
        if stand_in:
            jump(library, name, address, size, stand_in)


def jump(library: ctypes.CDLL, name: str, address: int, size: int, stand_in: object) -> None:
    """Send every call of a native function to `stand_in`, which is an address or a ctypes callback."""
    code = library.cusim_redirect(address, size, stand_in)
    if code:
        raise DriverError(f"the simulator cannot redirect CuPy's {name}: {os.strerror(code)}")


def _linked_into(module_name: str) -> list[_Function]:
    """The runtime in one of CuPy's own modules, if it has one."""
    found = functions_in(module_name, _SYMBOLS)
    return found if any(name == "cudaMalloc" for name, _, _ in found) else []


def functions_in(module_name: str, prefixes: tuple[bytes, ...]) -> list[_Function]:
    """The native functions of an extension module whose names start so, by its symbol table."""
    path = str(importlib.import_module(module_name).__file__)
    found = {function.name: function for function in _elf.functions(Path(path), (*prefixes, b"PyInit_"))}
    if not found:
        return []
    # The module's one exported function shows where it was loaded.
    anchor = found[f"PyInit_{module_name.rpartition('.')[2]}"]
    base = (ctypes.cast(ctypes.CDLL(path)[anchor.name], ctypes.c_void_p).value or 0) - anchor.offset
    return [(name, base + offset, size) for name, offset, size in found.values()]


def _from_bindings() -> list[_Function]:
    """From 14.3, CuPy calls the runtime in the cuda-bindings package, which publishes it in Cython capsules."""
    api = ctypes.pythonapi
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))
    address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", api))
    starts = sorted(
        (address_of(capsule, name_of(capsule)), name)
        for module in _BINDINGS
        for name, capsule in getattr(sys.modules.get(module), "__pyx_capi__", {}).items()
    )
    # A function ends no later than the next begins. The last is given the size of the smallest.
    sizes = [following - start for (start, _), (following, _) in itertools.pairwise(starts)]
    return [(name, start, size) for (start, name), size in zip(starts, [*sizes, min(sizes, default=0)], strict=False)]
