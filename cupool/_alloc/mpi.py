"""Warns when virtual memory meets a library that shares memory by legacy IPC."""

import contextlib
import dataclasses
import sys
import warnings
from pathlib import Path

from cupool._alloc.options import Options

_MODULES = {"mpi4py": "mpi4py", "ucp": "UCX", "ucxx": "UCX"}
_warned = False


def choose_backend(options: Options) -> Options:
    if options.backend == "auto" and _loaded():
        return dataclasses.replace(options, backend="malloc")
    return options


def warn_once() -> None:
    global _warned
    if not _warned and (library := _loaded()):
        _warned = True
        warnings.warn(
            f"cupool is using virtual memory (VMM) in a process that has loaded {library}. Legacy CUDA IPC cannot "
            "share such memory, so transfers may fail or become very slow. Use backend='malloc' or "
            "CUPOOL_BACKEND=malloc, or allocate the buffers you send inside `with cupool.ipc_memory():`.",
            RuntimeWarning,
            stacklevel=3,
        )


def _loaded() -> str | None:
    for module, library in _MODULES.items():
        if module in sys.modules:
            return library
    with contextlib.suppress(OSError):
        if b"/libucp" in Path("/proc/self/maps").read_bytes():
            return "UCX"
    return None
