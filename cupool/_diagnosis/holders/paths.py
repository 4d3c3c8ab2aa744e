"""Turns a chain of references into a name, such as `model.layers[*].weight`."""

import functools
import gc
import itertools
from collections import deque
from types import FunctionType, TracebackType
from typing import Any, NamedTuple

import numpy as np

from cupool._diagnosis.holders import objects
from cupool._diagnosis.holders.model import Cause
from cupool._diagnosis.holders.objects import is_a, read
from cupool._util.text import printable

_ITEM = "[*]"
_AND_SO_ON = ".<...>"
_MOST_STEPS = 10
_MOST_ITEMS_TO_LOOK_THROUGH = 10_000
_CONTAINERS = (dict, list, tuple, deque, set, frozenset, np.ndarray)
_LRU_CACHE = type(functools.cache(len))


class Pattern(NamedTuple):
    """The steps from a root, with items left unnamed. Arrays with the same root and pattern have one holder."""

    steps: tuple[str, ...] = ()
    cause: Cause = Cause.VARIABLE
    closed: bool = False
    """Further steps would tell the user nothing."""

    def then(self, step: str) -> "Pattern":
        if self.closed or not step:
            return self
        if len(self.steps) == _MOST_STEPS:
            return Pattern((*self.steps, _AND_SO_ON), self.cause, closed=True)
        if step != _ITEM and step in self.steps:  # a linked list: state.previous.previous.previous
            return Pattern((*self.steps[: self.steps.index(step) + 1], _AND_SO_ON), self.cause)
        return Pattern((*self.steps, step), self.cause)

    def is_whole(self) -> bool:
        """Whether it has every step of its chain."""
        return not self.closed and _AND_SO_ON not in self.steps

    def text(self) -> str:
        """The container's own name says enough, so `cache[*]` becomes `cache`."""
        steps = list(self.steps)
        while steps and steps[-1] == _ITEM:
            steps.pop()
        return "".join(steps)


class Namer:
    """Names references. It reads each object once."""

    def __init__(self) -> None:
        self._names: dict[int, dict[int, str]] = {}
        self._descriptors: dict[int, list[tuple[str, Any]]] = {}
        self._attribute_dicts: set[int] = set()

    def follow(self, pattern: Pattern, parent: object, child: object) -> Pattern:
        """The pattern of `child`, from that of its parent."""
        if pattern.closed:
            return pattern
        if type(parent) is TracebackType or (is_a(parent, BaseException) and type(child) is TracebackType):
            return Pattern(pattern.steps, Cause.KEPT_EXCEPTION, closed=True)
        if type(parent) is _LRU_CACHE and id(child) not in self._names_in(parent):
            return Pattern(pattern.steps, Cause.FUNCTION_CACHE, closed=True)
        return pattern.then(self._step(parent, child))

    def exact(self, chain: list[object]) -> str:
        """The steps along one chain, with its keys and indexes."""
        steps = []
        for parent, child in itertools.pairwise(chain):
            step = self._step(parent, child)
            steps.append(_subscript(parent, child) if step == _ITEM else step)
        return "".join(steps)

    def _step(self, parent: object, child: object) -> str:
        step = self._names_in(parent).get(id(child))
        if step is not None:
            return step
        return _ITEM if issubclass(type(parent), _CONTAINERS) else ""

    def _names_in(self, parent: object) -> dict[int, str]:
        """The step to each child that has a name, by its id. Plumbing such as a `__dict__` has the empty step."""
        key = id(parent)
        if key not in self._names:
            self._names[key] = self._read_names(parent)
        return self._names[key]

    def _read_names(self, parent: Any) -> dict[int, str]:
        if id(parent) in self._attribute_dicts:
            return _steps(".", objects.named_items(parent))
        frame = objects.frame_of(parent)
        if frame:
            return _steps(".<locals>.", objects.local_variables(frame))
        if type(parent) is FunctionType:
            return self._names_in_function(parent)
        if is_a(parent, type):
            return self._names_in_class(parent)
        return self._attributes(parent)

    def _names_in_function(self, function: FunctionType) -> dict[int, str]:
        names = self._attributes(function)
        names[id(function.__defaults__)] = ".__defaults__"
        names[id(function.__kwdefaults__)] = ".__kwdefaults__"
        if function.__closure__:
            cells = zip(function.__code__.co_freevars, function.__closure__, strict=True)
            names[id(function.__closure__)] = ""
            self._names[id(function.__closure__)] = _steps(".<closure>.", list(cells))
        return names

    def _names_in_class(self, cls: type) -> dict[int, str]:
        (namespace,) = gc.get_referents(read(cls, type, "__dict__"))  # from behind its read-only proxy
        self._attribute_dicts.add(id(namespace))
        return {id(namespace): "", id(read(cls, type, "__mro__")): "", id(read(cls, type, "__bases__")): ""}

    def _attributes(self, thing: object) -> dict[int, str]:
        cls = type(thing)
        if id(cls) not in self._descriptors:
            self._descriptors[id(cls)] = objects.attribute_descriptors(cls)
        names = _fields(thing) if is_a(thing, tuple) and cls is not tuple else {}
        for name, descriptor in self._descriptors[id(cls)]:
            try:
                value = descriptor.__get__(thing)
            except (AttributeError, TypeError):  # an empty slot, or a descriptor borrowed from another class
                continue
            if name == "__dict__" and is_a(value, dict):
                # Python may keep the values in the instance itself, so a child can be the dictionary or a value.
                self._attribute_dicts.add(id(value))
                names |= _steps(".", objects.named_items(value))
                names[id(value)] = ""
            else:
                names[id(value)] = f".{printable(name, 60)}"
        return names


def _steps(prefix: str, items: list[tuple[str, Any]]) -> dict[int, str]:
    """Of two names for one object, the first wins."""
    return {id(value): prefix + printable(name, 60) for name, value in reversed(items)}


def _fields(record: tuple[Any, ...]) -> dict[int, str]:
    """A named tuple's."""
    fields = next((value for name, value in objects.class_members(type(record)) if name == "_fields"), None)
    if type(fields) is not tuple:
        return {}
    pairs = zip(fields, tuple.__iter__(record), strict=False)
    return _steps(".", [(name, value) for name, value in pairs if type(name) is str])


def _subscript(container: Any, item: object) -> str:
    kinds: list[Any] = [dict, list, tuple, deque]
    for kind in kinds:
        if issubclass(type(container), kind) and kind.__len__(container) <= _MOST_ITEMS_TO_LOOK_THROUGH:
            entries = dict.items(container) if kind is dict else enumerate(kind.__iter__(container))
            for key, value in list(entries):
                if value is item:
                    return f"[{objects.key_text(key)}]"
    return "[...]"
