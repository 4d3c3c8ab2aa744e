"""cuBLAS. It takes no scratch from the pool."""

import functools
import re
import threading

import cupy

from cupool.sim._dry import _calls, _doubts

_VERSION = 120900


class Blas:
    def __init__(self) -> None:
        self._thread = threading.local()  # CuPy has a handle for each thread

    def function(self, name: str) -> _calls.Function:
        if name == "getVersion":
            return lambda *_: _VERSION
        if name == "getPointerMode":
            return self._pointer_mode
        if name == "setPointerMode":
            return lambda handle, mode: setattr(self._thread, "pointer_mode", mode)
        if name.endswith("getrsBatched"):
            return _solve_batch
        if re.fullmatch("i.am(ax|in)", name):
            return functools.partial(self._reduce, 4)
        if re.fullmatch("..?(asum|nrm2|dot[uc]?)", name):
            return functools.partial(self._reduce, _calls.ITEM_BYTES[name[0]])
        return _calls.plain(name)

    def _pointer_mode(self, handle: int) -> int:
        return int(getattr(self._thread, "pointer_mode", cupy.cuda.cublas.CUBLAS_POINTER_MODE_HOST))

    def _reduce(self, result_bytes: int, handle: int, *arguments: int) -> None:
        _calls.launch(*arguments)
        if self._pointer_mode(handle) == cupy.cuda.cublas.CUBLAS_POINTER_MODE_HOST:
            cupy.cuda.get_current_stream().synchronize()
            _calls.write_to_host(arguments[-1], 0, result_bytes)
            _doubts.note("read")


def _solve_batch(*arguments: int) -> None:
    """Its status is on the host, and tells only of bad arguments."""
    _calls.launch(*arguments)
    _calls.write_to_host(arguments[-2], 0, 4)
