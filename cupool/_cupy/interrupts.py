"""Clean-up that does not swallow Ctrl-C.

Python drops an exception that is raised in `__del__` or in a weak reference's callback, a KeyboardInterrupt included.
So all such code in cupool is a `finalizer`, and collections of weak references are a `WeakRegistry`.
"""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar, cast

from cupool._native import core

Function = TypeVar("Function", bound=Callable[..., object])
Value = TypeVar("Value")


def finalizer(function: Function) -> Function:
    """Put off Ctrl-C until `function` is done. If it is interrupted it runs again, so that must be harmless."""
    return cast("Function", core.Finalizer(function))


class WeakRegistry(Generic[Value]):
    """Refers to objects until they die. Unlike in `weakref`'s own collections, no Python code runs when one does."""

    def __init__(self) -> None:
        self._references: dict[Hashable, weakref.ref[Value]] = {}

    def add(self, value: Value) -> None:
        forget = functools.partial(self._references.pop, id(value))
        self._references[id(value)] = weakref.ref(value, forget)

    def alive(self) -> list[Value]:
        """In the order in which they were added."""
        values = [reference() for reference in list(self._references.values())]
        return [value for value in values if value is not None]
