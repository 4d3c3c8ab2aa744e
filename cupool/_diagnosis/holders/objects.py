"""Looks into the program's objects without running its code.

`isinstance`, `getattr`, `repr`, `==` and `hash` can all call a method of the program's, on a class as well as on an
instance. So objects are told apart by `id`, and read through the descriptors of built-in types.
"""

import contextlib
import ctypes
import gc
import inspect
import itertools
import sys
from collections.abc import Iterator
from types import (
    AsyncGeneratorType,
    CoroutineType,
    FrameType,
    GeneratorType,
    GetSetDescriptorType,
    MemberDescriptorType,
)
from typing import Any, TypeGuard, TypeVar

T = TypeVar("T")
_MOST_BITS_IN_A_KEY = 64
_LONGEST_KEY = 40
_FRAME_ATTRIBUTES = {id(GeneratorType): "gi_frame", id(CoroutineType): "cr_frame", id(AsyncGeneratorType): "ag_frame"}


@contextlib.contextmanager
def no_collections() -> Iterator[None]:
    """A collection would run the program's finalizers, and spend the search's time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def is_a(thing: object, kind: type[T]) -> TypeGuard[T]:
    """`kind` is a built-in type, and so has no metaclass that could ask the object's class anything."""
    return issubclass(type(thing), kind)


def read(thing: object, kind: type, attribute: str) -> Any:
    """An attribute as the built-in type `kind` defines it, whatever a subclass has put in its place."""
    return vars(kind)[attribute].__get__(thing)


def class_members(kind: type) -> list[tuple[str, Any]]:
    """What a class and its bases define, in the order in which Python looks."""
    bases = read(kind, type, "__mro__") or ()
    members = [member for base in bases for member in list(read(base, type, "__dict__").items())]
    return [(name, value) for name, value in members if type(name) is str]


def attribute_descriptors(kind: type) -> list[tuple[str, Any]]:
    """The descriptors that read an instance's slots and its `__dict__`."""
    return [
        (name, value)
        for name, value in class_members(kind)
        if type(value) is MemberDescriptorType or (name == "__dict__" and type(value) is GetSetDescriptorType)
    ]


def named_items(namespace: dict[Any, Any]) -> list[tuple[str, Any]]:
    entries = dict.items(namespace)
    return [(name, value) for name, value in list(entries) if type(name) is str]


def key_text(key: object) -> str:
    """A dictionary's key as one would type it, or "..." if only its own code could say."""
    if type(key) is str and len(key) <= _LONGEST_KEY:
        return repr(key)
    if type(key) is int and key.bit_length() <= _MOST_BITS_IN_A_KEY:
        return repr(key)
    return "..."


def frame_of(thing: object) -> FrameType | None:
    """The frame that `thing` is, or that a generator or coroutine is suspended in."""
    if type(thing) is FrameType:
        return thing
    attribute = _FRAME_ATTRIBUTES.get(id(type(thing)))
    return getattr(thing, attribute) if attribute else None


def local_variables(frame: FrameType) -> list[tuple[str, Any]]:
    """The variables of a function's frame. A module's frame has none of its own."""
    namespace = frame.f_locals
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return named_items(namespace) if type(namespace) is dict and namespace is not frame.f_globals else []
    if sys.version_info >= (3, 13):
        return named_items(dict(namespace))
    variables = named_items(namespace)
    # The frame, this function and getrefcount's argument. Any more, and a debugger or locals() has the dictionary.
    if sys.getrefcount(namespace) == 3:
        _forget_copy(frame, namespace)
    return variables


def _forget_copy(frame: FrameType, namespace: dict[str, Any]) -> None:
    """Before Python 3.13, `f_locals` leaves a copy of the variables in the frame, which would outlast their `del`.

    A trace function that is running in another thread would write the emptied copy back, and unbind the variables.
    PyFrame_LocalsToFast marks the copy as written back already. One call does both steps, so no thread runs between.
    """
    code = frame.f_code
    names = code.co_varnames + code.co_cellvars + code.co_freevars
    remove = map(namespace.pop, names, itertools.repeat(None))
    mark = map(_locals_to_fast, [frame], [0])
    list(itertools.chain(remove, mark))


if sys.version_info < (3, 13):
    _signature = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_int)
    _locals_to_fast = _signature(("PyFrame_LocalsToFast", ctypes.pythonapi))
