"""The C interface: where it is, and which pool it allocates from."""

import ctypes
from pathlib import Path

from cupool._alloc import shortage
from cupool._alloc.pool import MemoryPool
from cupool._cupy.interrupts import finalizer
from cupool._native import check, core, ffi, lib

_pools: list[MemoryPool] = []  # kept open for C, which holds no reference to them. The newest is last.


def library_path() -> str:
    """The shared object that exports the functions of `cupool.h`."""
    return str(Path(core.__file__).resolve())


def include_path() -> str:
    """The folder that holds `cupool.h`."""
    return str(Path(__file__).resolve().parents[1] / "include")


def allocate_from(pool: MemoryPool | None, installed: bool) -> None:
    """Switch the C interface, and drop the earlier pools that it has finished with. The caller locks."""
    if pool is not None:
        _pools[:] = [*(each for each in _pools if each is not pool), pool]
    check(lib.cp_capi_switch(ffi.NULL if pool is None else pool._registry, installed))
    _pools[:] = [each for each in _pools if not lib.cp_capi_release(each._registry)]


def ask_python_when_short() -> None:
    """From now on, a caller in C that runs short takes the GIL, to get back memory that only Python knows of.

    Call it once there is such memory: an idle arena, or a pool that was replaced.
    """
    lib.cp_capi_on_shortage(ffi.cast("void (*)(int)", ctypes.cast(_make_room_from_c, ctypes.c_void_p).value))


@finalizer
def _make_room(device: int) -> None:
    """It collects no garbage, since a convolution in PyTorch may run short several times as a matter of course."""
    shortage.release_reserves(device)
    for pool in _pools[-1:]:
        pool._trim_predecessors(device)


_make_room_from_c = ctypes.CFUNCTYPE(None, ctypes.c_int)(_make_room)
