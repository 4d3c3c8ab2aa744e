"""Installs cupool for a program that does not ask for it: under `cupool run`, or with CUPOOL_INSTALL=1."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import cupool
from cupool._alloc import own_pools
from cupool._alloc.pool import MemoryPool
from cupool._util.errors import CupoolError
from cupool._util.imports import when_imported


class AutomaticInstall:
    """The program may call `cupool.install` too, at any time. Its options win, and a later import keeps them."""

    def __init__(self, defaults: Mapping[str, Any], before_install: Callable[[], None] = lambda: None) -> None:
        self.libraries: list[str] = []
        self.options = dict(defaults)
        """Those of the pool, as `install` was last given them."""
        self.pool: MemoryPool | None = None
        self._before_install = before_install
        self._install = cupool.install

        @functools.wraps(self._install)
        def install(*values: Any, **named: Any) -> MemoryPool:
            given = inspect.signature(self._install).bind(*values, **named).arguments
            return self._install_with({**self.options, **given})

        cupool.install = install
        own_pools.serve(lambda: MemoryPool(**self.options))

    def add(self, library: str) -> None:
        """Call this when the program has imported the library."""
        try:
            self._install_with({**self.options, "libraries": [*self.libraries, library]})
        except (CupoolError, ValueError) as error:
            # The program may do without a GPU, as it would under plain Python.
            print(f"cupool: warning: {library} is not on cupool: {error}", file=sys.stderr)
        else:
            self.libraries.append(library)

    def _install_with(self, arguments: dict[str, Any]) -> MemoryPool:
        self._before_install()
        self.pool = self._install(**arguments)
        self.options = {name: value for name, value in arguments.items() if name != "libraries"}
        return self.pool


_started = False


def start_for_cupy() -> None:
    """What CUPOOL_INSTALL=1 does. A second call does nothing."""
    global _started
    if not _started:
        _started = True
        when_imported("cupy", functools.partial(AutomaticInstall({}).add, "cupy"))
