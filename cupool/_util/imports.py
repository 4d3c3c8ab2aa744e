"""Acts when the program imports a library, and not before.

cupool_startup.py loads this file without the rest of cupool, so it may import only the standard library.
"""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, action: Callable[[], None]) -> None:
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Finder(name, lambda loader: _ActAfter(loader, action)))


def import_ahead_of(name: str, first: str) -> None:
    """Whenever the program imports `name`, the module `first` is imported before it."""
    sys.meta_path.insert(0, _Finder(name, lambda loader: _ImportBefore(loader, first)))


class _Finder:
    def __init__(self, name: str, wrap: Callable[[Any], Any]) -> None:
        self._name, self._wrap = name, wrap
        self._searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            spec.loader = self._wrap(spec.loader)
        return spec


class _Loader:
    """Stands in for the real loader until the module runs."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def _step_aside(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader


class _ActAfter(_Loader):
    def __init__(self, loader: Any, action: Callable[[], None]) -> None:
        super().__init__(loader)
        self._action = action

    def exec_module(self, module: Any) -> None:
        self._step_aside(module)
        self._loader.exec_module(module)
        self._action()


class _ImportBefore(_Loader):
    def __init__(self, loader: Any, first: str) -> None:
        super().__init__(loader)
        self._first = first
        self._finished: ModuleType | None = None

    def create_module(self, spec: ModuleSpec) -> Any:
        importlib.import_module(self._first)
        # That may have imported this module too, which must not run twice.
        self._finished = sys.modules.get(spec.name)
        return self._finished or self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        self._step_aside(module)
        if module is not self._finished:
            self._loader.exec_module(module)
