"""A CUDA caching allocator for CuPy, which holds little more than the arrays that are alive.

Importing it loads neither CuPy nor the driver.
"""

import importlib
from typing import TYPE_CHECKING, Any

from cupool._alloc.base import Stats
from cupool._alloc.capi import include_path, library_path
from cupool._alloc.host import HostPool, PinnedMemoryPool, host_pool
from cupool._alloc.ipc import ipc_memory
from cupool._alloc.pool import DevicePool, MemoryPool
from cupool._cupy.scratch import SharedScratch
from cupool._util.errors import CupoolError, DriverError
from cupool.integrations._install import install, uninstall

if TYPE_CHECKING:
    from cupool.trace import record

__all__ = [
    "CupoolError",
    "DevicePool",
    "DriverError",
    "HostPool",
    "MemoryPool",
    "PinnedMemoryPool",
    "SharedScratch",
    "Stats",
    "host_pool",
    "include_path",
    "install",
    "ipc_memory",
    "library_path",
    "record",
    "uninstall",
]


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext cupool` calls this."""
    importlib.import_module("cupool.integrations._notebook").load(shell)


def unload_ipython_extension(shell: Any) -> None:
    """`%unload_ext cupool` calls this."""
    importlib.import_module("cupool.integrations._notebook").unload(shell)


def __getattr__(name: str) -> Any:
    """The heavier parts load on first use."""
    if name == "record":
        return importlib.import_module("cupool.trace").record
    if name in ("plan", "sim", "trace"):
        return importlib.import_module(f"cupool.{name}")
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("cupool")
    raise AttributeError(f"module 'cupool' has no attribute {name!r}")
