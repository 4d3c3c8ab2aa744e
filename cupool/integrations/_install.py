"""Makes one pool the allocator of CuPy, the C interface and the other libraries asked for, and undoes that."""

import importlib
from collections.abc import Iterable
from typing import Any, cast

from cupool._alloc.installation import Adapter, installation
from cupool._alloc.options import BACKENDS, DEFAULT_MOVE_BUDGET, DEFAULT_SLACK, Size
from cupool._alloc.pool import MemoryPool
from cupool._native import check, lib
from cupool._util.errors import CupoolError

_ADAPTERS = {
    "torch": "cupool.integrations._torch",
    "numba": "cupool.integrations.numba",
    "rmm": "cupool.integrations._rmm",
}
LIBRARIES = ("cupy", *_ADAPTERS)


class LibraryMissingError(CupoolError, ImportError):
    """A library that was asked for cannot be imported."""


def install(
    backend: Any = "auto",
    limit: Size | None = None,
    cache_limit: Size | None = None,
    slack: float = DEFAULT_SLACK,
    *,
    libraries: Iterable[str] = ("cupy",),
    move_budget: float = DEFAULT_MOVE_BUDGET,
    compact: str | None = None,
    overflow: Size | None = None,
) -> MemoryPool:
    """Make `libraries` and the C interface share one pool. The other options are those of `MemoryPool`.

    `libraries` names some of "cupy", "torch", "numba" and "rmm". CuPy takes its pinned memory from cupool too.
    PyTorch and Numba must not have used the GPU yet. Libraries from earlier calls follow, and arrays that exist stay
    valid. Calling it again with the same options returns the same pool.

    Without `limit`, the limits set on CuPy's pool carry over. A limit also counts the arrays that exist already.
    It warns if it replaces an allocator that someone chose, or drops an earlier call's limit or backend.
    """
    names = library_names(libraries)
    if MemoryPool._is_custom(backend):
        raise ValueError(f"backend must be one of {', '.join(map(repr, BACKENDS))}, not {backend!r}")
    pool = MemoryPool(backend, limit, cache_limit, slack, move_budget=move_budget, compact=compact, overflow=overflow)
    check(lib.cp_driver_find())
    adapters = {name: _adapter(name) for name in names if name in _ADAPTERS}
    return installation.install(pool, with_cupy="cupy" in names, adapters=adapters, limit_given=limit is not None)


def uninstall() -> None:
    """Give CuPy and RMM back what they had, and close the C interface to new blocks. Arrays and blocks stay valid.

    An allocator that someone has set since `install` stays. PyTorch and Numba cannot change theirs again, and go on
    using the pool.
    """
    installation.uninstall()


def library_names(libraries: Iterable[str]) -> tuple[str, ...]:
    """Check the names, which may also come as one string with commas."""
    if isinstance(libraries, str):
        libraries = [name.strip() for name in libraries.split(",")]
    names = tuple(libraries) if isinstance(libraries, Iterable) else (libraries,)
    for name in names:
        if name not in LIBRARIES:
            raise ValueError(f"libraries must list some of {', '.join(map(repr, LIBRARIES))}, not {name!r}")
    return names


def library_missing(name: str, error: ImportError) -> LibraryMissingError:
    remedy = "pip install rmm-cu12, or rmm-cu13" if name == "rmm" else f"pip install 'cupool[{name}]'"
    return LibraryMissingError(f"{name} cannot be imported ({error}). Install it with: {remedy}")


def _adapter(name: str) -> Adapter:
    try:
        return cast("Adapter", importlib.import_module(_ADAPTERS[name]))
    except ImportError as error:
        raise library_missing(name, error) from error
