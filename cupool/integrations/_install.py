"""Makes one pool the allocator of CuPy, the C interface and the other libraries asked for, and undoes that."""

import importlib
from collections.abc import Iterable
from typing import Any, cast

from cupool._alloc.installation import Adapter, installation
from cupool._alloc.options import BACKENDS, Size, device_options
from cupool._alloc.pool import MemoryPool
from cupool._native import check, lib
from cupool._util.errors import CupoolError

_ADAPTERS = {
    "torch": "cupool.integrations._torch",
    "numba": "cupool.integrations.numba",
    "rmm": "cupool.integrations._rmm",
}
LIBRARIES = ("cupy", *_ADAPTERS)
_KEEP: Any = ...  # the option stays as it is, or at its default


class LibraryMissingError(CupoolError, ImportError):
    """A library that was asked for cannot be imported."""


def install(
    backend: Any = _KEEP,
    limit: Size | None = _KEEP,
    cache_limit: Size | None = _KEEP,
    slack: float = _KEEP,
    *,
    libraries: Iterable[str] = ("cupy",),
    move_budget: float = _KEEP,
    compact: str | None = _KEEP,
    overflow: Size | None = _KEEP,
) -> MemoryPool:
    """Make `libraries` and the C interface share one pool. The other options are those of `MemoryPool`.

    `libraries` names some of "cupy", "torch", "numba" and "rmm". CuPy takes its pinned memory from cupool too.
    PyTorch and Numba must not have used the GPU yet. Arrays that exist stay valid.

    A later call changes the options that it gives, and keeps the other options and the earlier libraries. It returns
    the same pool, unless the backend changes.

    Without `limit`, the limits set on CuPy's pool carry over. A limit also counts the arrays that exist already.
    It warns if it replaces an allocator that someone chose.
    """
    names = library_names(libraries)
    if MemoryPool._is_custom(backend):
        raise ValueError(f"backend must be one of {', '.join(map(repr, BACKENDS))}, not {backend!r}")
    options = {
        "backend": backend,
        "limit": _KEEP if limit is None else limit,
        "cache_limit": cache_limit,
        "slack": slack,
        "move_budget": move_budget,
        "compact": compact,
        "overflow": overflow,
    }
    given = {name: value for name, value in options.items() if value is not _KEEP}
    device_options(**given)  # a bad option is reported even where there is no driver
    check(lib.cp_driver_find())
    adapters = {name: _adapter(name) for name in names if name in _ADAPTERS}
    return installation.install(given, with_cupy="cupy" in names, adapters=adapters)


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
