"""Gives CuPy kernels that were compiled for the host, in place of NVRTC's."""

import ctypes
import functools
import re
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from cupool.sim._errors import NotSimulatedError
from cupool.sim._kernels._compiler import Compiler

_GLOBAL_VARIABLE = re.compile(r"__device__\s+(?!const)[\w\s:<>,*]+(\[[^\]]*\]\s*)*[;=]")


def serve(library: ctypes.CDLL, cupy: ModuleType, compiler: Compiler) -> None:
    # Those that CuPy adds to every kernel lead to NVIDIA's headers, which are not for the host.
    usual_options = cupy._core.core.assemble_cupy_compiler_options(())

    @functools.cache
    def load(path: Path, name: str) -> int:
        try:
            kernel = ctypes.c_char.in_dll(ctypes.CDLL(str(path)), "cusim_exported")
        except OSError as error:
            raise NotSimulatedError(f"kernel {name}", reason=str(error)) from None
        return int(library.cusim_function(ctypes.addressof(kernel)))

    class Module(cupy.cuda.function.Module):  # type: ignore[misc, name-defined]
        """Each kernel is compiled apart when it is asked for, since only its name tells which arguments it takes."""

        def __init__(
            self,
            source: str,
            options: Sequence[str] = (),
            *_: object,
            name_expressions: Sequence[str] | None = None,
            **__: object,
        ) -> None:
            super().__init__()
            self.load(b"")
            self._set_mapping({name: name for name in name_expressions or ()})
            self._source = source
            self._options = _host_options([option for option in options if option not in usual_options])
            self._names: set[str] = set()

        def get_function(self, name: str) -> Any:
            if self._names - {name} and _GLOBAL_VARIABLE.search(self._source):
                raise NotSimulatedError("a __device__ variable in a module of several kernels")
            function = cupy.cuda.function.Function(self, name)
            function.ptr = load(compiler.build(self._source, name, self._options), name)
            self._names.add(name)
            return function

    cupy.cuda.compiler._compile_module_with_cache = Module


def _host_options(options: Sequence[str]) -> list[str]:
    """Those of NVRTC's options that change what the source says, as the host's compiler spells them."""
    spellings = {"define-macro": "-D", "undefine-macro": "-U", "include-path": "-I", "pre-include": "-include"}
    text = "\n".join(options)
    for long, short in spellings.items():
        text = re.sub(rf"^--{long}[=\s]", short, text, flags=re.MULTILINE)
    return [flag + value for flag, value in re.findall(r"^(-[DUI]|-include)[=\s]*(.+)", text, flags=re.MULTILINE)]
