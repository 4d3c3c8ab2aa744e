"""Changes to CuPy that can be undone. docs/reference.md lists every patch, and why it is needed."""

import sys
from collections.abc import Callable
from typing import Any

_ABSENT = object()


class Patches:
    def __init__(self) -> None:
        self._made: dict[tuple[object, str], tuple[object, object]] = {}

    def set(self, owner: object, name: str, replacement: object) -> None:
        """Replace an attribute of a class or a module, unless an earlier replacement could not be undone."""
        if (owner, name) not in self._made:
            self._made[owner, name] = vars(owner).get(name, _ABSENT), replacement
            setattr(owner, name, replacement)

    def set_in_runtime(self, replacement: Callable[..., Any]) -> None:
        """Replace the function of that name, under both the names that CuPy's runtime module has."""
        for module in (sys.modules["cupy.cuda"].runtime, sys.modules["cupy_backends.cuda.api.runtime"]):
            self.set(module, replacement.__name__, replacement)

    def undo(self) -> None:
        """A replacement that another library has wrapped since has to stay."""
        for (owner, name), (original, replacement) in list(self._made.items()):
            if vars(owner).get(name) is replacement:
                delattr(owner, name) if original is _ABSENT else setattr(owner, name, original)
                del self._made[owner, name]
