"""The C interface: where it is, and which pool it lends from."""

from pathlib import Path

from cupool._alloc.pool import MemoryPool
from cupool._native import check, core, ffi, lib

_lent: list[MemoryPool] = []  # kept open for C, which holds no reference to them


def library_path() -> str:
    """The shared object that exports the functions of `cupool.h`."""
    return str(Path(core.__file__).resolve())


def include_path() -> str:
    """The folder that holds `cupool.h`."""
    return str(Path(__file__).resolve().parents[1] / "include")


def lend_from(pool: MemoryPool | None, installed: bool) -> None:
    """Switch the C interface, and drop the earlier pools that it has finished with. The caller locks."""
    if pool is not None and pool not in _lent:
        _lent.append(pool)
    check(lib.cp_capi_switch(ffi.NULL if pool is None else pool._registry, installed))
    _lent[:] = [each for each in _lent if not lib.cp_capi_release(each._registry)]
