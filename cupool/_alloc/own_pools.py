"""Gives cupool to a program that makes a `cupy.cuda.MemoryPool()` of its own, when its code cannot be changed."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

_new_pool: Callable[[], object] | None = None


def serve(new_pool: Callable[[], object]) -> None:
    """From now on, while cupool is installed, `cupy.cuda.MemoryPool()` returns `new_pool()`."""
    global _new_pool
    _new_pool = new_pool


def attach(cupy: ModuleType) -> None:
    if _new_pool and not isinstance(cupy.cuda.MemoryPool, _StandIn):
        cupy.cuda.MemoryPool = cupy.cuda.memory.MemoryPool = _stand_in_for(cupy.cuda.MemoryPool)


def detach(cupy: ModuleType) -> None:
    if isinstance(cupy.cuda.MemoryPool, _StandIn):
        cupy.cuda.MemoryPool = cupy.cuda.memory.MemoryPool = cupy.cuda.MemoryPool.__base__


class _StandIn(type):
    """The type of the class that takes the place of CuPy's, and of the program's subclasses, which stay ordinary."""

    def _meaning(cls) -> Any:
        return cls.__base__ if vars(cls).get("_is_stand_in") else cls

    def __call__(cls, *arguments: object, **named: object) -> Any:
        has_allocator = any(value is not None for value in (*arguments, *named.values()))
        if _new_pool and cls._meaning() is not cls and not has_allocator:
            return _new_pool()
        return type.__call__(cls._meaning(), *arguments, **named)

    def __instancecheck__(cls, instance: object) -> bool:
        return type.__instancecheck__(cls._meaning(), instance)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return type.__subclasscheck__(cls._meaning(), subclass)


@functools.cache
def _stand_in_for(theirs: type) -> type:
    # As CuPy's compiled modules are imported, they check this class's size and take its table of methods.
    compiled = {name: value for name, value in vars(theirs).items() if name.startswith("__pyx_")}
    members = {"__slots__": (), "__module__": theirs.__module__, "__doc__": theirs.__doc__, "_is_stand_in": True}
    return _StandIn(theirs.__name__, (theirs,), members | compiled)
