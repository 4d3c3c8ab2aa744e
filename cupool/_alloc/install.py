"""Makes one pool the allocator of CuPy, the C interface and the other libraries asked for, and undoes that."""

import contextlib
import dataclasses
import importlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from cupool._alloc import capi
from cupool._alloc.base import Allocator
from cupool._alloc.host import PinnedMemoryPool
from cupool._alloc.options import DEFAULT_SLACK, Size
from cupool._alloc.pool import MemoryPool, replaced
from cupool._cupy import binding, watch
from cupool._native import active_devices, check, ffi, lib
from cupool._util.errors import CupoolError

# The module to import first, and the adapter, which has `_check()` and `_attach()`. Both may be repeated.
_ADAPTERS = {"torch": ("torch", "cupool.integrations._torch"), "numba": ("numba.cuda", "cupool.integrations.numba")}
LIBRARIES = ("cupy", *_ADAPTERS)


class LibraryMissingError(CupoolError, ImportError):
    """A library that was asked for cannot be imported."""


@dataclasses.dataclass
class _Original:
    """What CuPy had before."""

    pool: Any
    pinned_pool: Any
    allocator: Any


_lock = threading.RLock()
_installed: MemoryPool | None = None
_original: _Original | None = None
_ipc_pool: MemoryPool | None = None
_latest: MemoryPool | None = None  # the installed pool, or the one that is kept after uninstall
_keep_latest = False  # a library uses it that cannot change its allocator again


def install(
    backend: Any = "auto",
    limit: Size | None = None,
    cache_limit: Size | None = None,
    slack: float = DEFAULT_SLACK,
    *,
    libraries: Iterable[str] = ("cupy",),
) -> MemoryPool:
    """Make `libraries` and the C interface share one pool. The other options are those of `MemoryPool`.

    `libraries` names some of "cupy", "torch" and "numba". CuPy takes its pinned memory from cupool too. PyTorch and
    Numba must not have used the GPU yet. Libraries from earlier calls follow, and arrays that exist stay valid.
    Calling it again with the same options returns the same pool.
    """
    global _installed, _latest, _keep_latest
    names = library_names(libraries)
    pool = MemoryPool(backend, limit, cache_limit, slack)
    check(lib.cp_driver_find())
    adapters = [_adapter(name) for name in names if name in _ADAPTERS]
    cupy: Any = binding.module() if "cupy" in names or _original else None
    with _lock:
        for adapter in adapters:
            adapter._check()
        previous = _latest
        if previous is not None and previous._options == pool._options and not _is_lost(previous):
            pool = previous
        trimmed = cupy._default_memory_pool if cupy else None
        if cupy:
            _attach_cupy(cupy, pool)
        capi.lend_from(pool, installed=True)
        _installed = _latest = pool
        for adapter in adapters:
            adapter._attach()
            _keep_latest = True
        if previous is not None and previous not in (pool, trimmed):
            _trim_own(previous)
    return pool


def uninstall() -> None:
    """Give CuPy back the pools it had, and close the C interface to new blocks. Arrays and blocks stay valid.

    PyTorch and Numba cannot change their allocator again, and go on using the pool.
    """
    global _installed, _latest, _original, _ipc_pool
    with _lock:
        if _original is not None:
            _bind(binding.module(), _original.pool, _original.pinned_pool, _original.allocator)
        elif _installed is not None:
            _trim_own(_installed)
        _installed = _original = _ipc_pool = None
        replaced.clear()
        _latest = _latest if _keep_latest else None
        capi.lend_from(_latest, installed=False)


def installed() -> MemoryPool | None:
    return _installed


def shared_pool() -> MemoryPool:
    """The pool of PyTorch and Numba. Numba can choose cupool by itself, so it is installed now if there is none."""
    global _keep_latest
    with _lock:
        _keep_latest = True
        return install(libraries=()) if _latest is None else _latest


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
    return LibraryMissingError(f"{name} cannot be imported ({error}). Install it with: pip install 'cupool[{name}]'")


def _adapter(name: str) -> Any:
    try:
        return [importlib.import_module(module) for module in _ADAPTERS[name]][-1]
    except ImportError as error:
        raise library_missing(name, error) from error


def _is_lost(pool: Allocator) -> bool:
    return any(map(lib.cp_pool_is_lost, pool._handles().values()))


def _attach_cupy(cupy: Any, pool: MemoryPool) -> None:
    global _original
    watch.start(cupy)
    before = _Original(cupy._default_memory_pool, cupy._default_pinned_memory_pool, cupy.cuda.get_allocator())
    keep_pinned = isinstance(before.pinned_pool, PinnedMemoryPool) and not _is_lost(before.pinned_pool)
    _bind(cupy, pool, before.pinned_pool if keep_pinned else PinnedMemoryPool(), pool.malloc)
    _original = _original or before
    replaced[:] = [_original.pool]


def _bind(cupy: Any, pool: Any, pinned_pool: Any, allocator: Any) -> None:
    old, old_pinned = cupy._default_memory_pool, cupy._default_pinned_memory_pool
    cupy.cuda.set_allocator(allocator)  # first, because it refuses inside using_allocator
    cupy.cuda.set_pinned_memory_allocator(pinned_pool.malloc)
    cupy._default_memory_pool, cupy._default_pinned_memory_pool = pool, pinned_pool
    if old is not pool:
        _trim(old)
    if old_pinned is not pinned_pool:
        _trim(old_pinned)


def _trim_own(pool: Allocator) -> None:
    """Return the idle memory of every device, without asking CuPy anything."""
    for handle in pool._handles().values():
        lib.cp_pool_trim(handle, ffi.NULL)  # it fails if the context was reset, having returned what was left
    pool._let_go_of_streams()


def _trim(pool: Any) -> None:
    """Only devices that have a context can hold memory, so this neither starts CUDA nor makes a context."""
    if isinstance(pool, Allocator):
        _trim_own(pool)
    else:
        for device in active_devices():
            binding.trim(pool, device)


@contextlib.contextmanager
def ipc_memory() -> Iterator[MemoryPool]:
    """Within this block, this thread's CuPy arrays get `cuMemAlloc` memory, which legacy IPC can share."""
    global _ipc_pool
    with _lock:
        if _installed is not None and _installed._options.backend == "malloc":
            pool = _installed
        else:
            pool = _ipc_pool = _ipc_pool or MemoryPool("malloc", cache_limit="256MiB")
    with binding.module().cuda.using_allocator(pool.malloc):
        yield pool
