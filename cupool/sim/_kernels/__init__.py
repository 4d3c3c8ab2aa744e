"""Kernels that compute. The host's compiler builds CuPy's kernels, and NumPy stands in for CUDA's libraries.

Whatever is not served here goes on raising NotSimulatedError. The driver's side is in csrc/sim/compute.h.
"""

import ctypes
import os
from pathlib import Path

import cupy

from cupool._util.errors import DriverError
from cupool.sim._kernels import _blas, _fft, _modules, _random, _sort, _work
from cupool.sim._kernels._compiler import Compiler


def find_compiler() -> Compiler:
    return Compiler(Path(cupy.__file__).parent / "_core/include", cupy.__version__)


def attach(library: ctypes.CDLL, compiler: Compiler) -> None:
    """For a CuPy that is on the simulator, and has not used it yet."""
    code = library.cusim_start_computing(_work.server)
    if code:
        raise DriverError(f"kernels that compute need 32 TiB of addresses (see ulimit -v): {os.strerror(code)}")
    _work.start(library)
    _modules.serve(library, cupy, compiler)
    _blas.serve()
    _fft.serve()
    _random.serve(library)
    _sort.serve()
