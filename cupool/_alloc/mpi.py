"""MPI, UCX and KvikIO hand device memory to the driver in ways that fail, or are very slow, on virtual memory."""

import atexit
import contextlib
import dataclasses
import functools
import os
import sys
import warnings
from pathlib import Path

from cupool._alloc.base import Allocator, allocators
from cupool._alloc.options import Options
from cupool._util.frames import calling_line

_MODULES = {"mpi4py": "mpi4py", "ucp": "UCX", "ucxx": "UCX", "kvikio": "KvikIO"}
# The number of ranks, as set by the launchers of Open MPI, of MPICH and its relatives, and of MVAPICH.
_RANK_COUNTS = "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE"
_warned = False


def choose_backend(options: Options) -> Options:
    """Under MPI, or once one of these libraries is loaded, "auto" means malloc. But `overflow` needs vmm."""
    if options.backend == "auto" and not options.overflow and (_launched_by_mpi() or _loaded()):
        return dataclasses.replace(options, backend="malloc")
    return options


def warn_once() -> None:
    """Warn if one of the libraries meets a vmm backend that nobody asked for by name: now, or as the program ends."""
    _warn_if_met()
    _look_again_at_exit()


def _launched_by_mpi() -> bool:
    """Whether a launcher started this process as one of several ranks, or as a rank of a job whose size is unknown."""
    by_pmix = "PMIX_RANK" in os.environ  # PMIx gives no count, but Slurm, which starts ranks with it, does
    names = (*_RANK_COUNTS, "SLURM_NTASKS") if by_pmix else _RANK_COUNTS
    counts = {os.environ[name] for name in names if os.environ.get(name)}
    return counts != {"1"} if counts else by_pmix


def _loaded() -> str | None:
    for module, library in _MODULES.items():
        if sys.modules.get(module) is not None:
            return library
    with contextlib.suppress(OSError):
        if b"/libucp" in Path("/proc/self/maps").read_bytes():
            return "UCX"
    return None


@functools.cache
def _look_again_at_exit() -> None:
    atexit.register(_warn_if_met)


def _warn_if_met() -> None:
    global _warned
    library = None if _warned else _loaded()
    if library and any(map(_may_choose_vmm, allocators())):
        _warned = True
        warnings.warn_explicit(
            f"cupool chose the vmm backend, and this process has loaded {library}, whose transfers of such memory may "
            "fail or be very slow. To be safe, use backend='malloc' or CUPOOL_BACKEND=malloc. If you send only host "
            "arrays, or arrays made inside `with cupool.ipc_memory():`, use backend='vmm', which gives no warning.",
            RuntimeWarning,
            *calling_line(),
        )


def _may_choose_vmm(allocator: Allocator) -> bool:
    return allocator._options.backend == "auto" and ("vmm" in allocator._backends() or not allocator._handles())
