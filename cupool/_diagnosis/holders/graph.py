"""Follows references from the roots, and notes which objects lead to which arrays."""

import gc
import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from cupool._diagnosis.holders.deadline import Deadline
from cupool._diagnosis.holders.memory import Blocks
from cupool._diagnosis.holders.objects import read
from cupool._diagnosis.holders.roots import Root

_HAS_REFERENCES = 1 << 14  # Py_TPFLAGS_HAVE_GC
_flags_of = vars(type)["__flags__"].__get__
_SECONDS_FOR_OTHER_HOLDERS = 0.1  # once every block has one
_TURN = 256  # how many of a container's items are looked at before the others get a turn


class Graph:
    """Objects are known by their ids, which stay valid because `objects` holds each one until the search ends."""

    def __init__(self, blocks: Blocks, barriers: set[int]) -> None:
        self.objects: dict[int, Any] = {}
        self.roots: list[Root] = []
        self.addresses: dict[int, int] = {}
        """The block under each array or pointer that has been reached."""
        self.missing = set(blocks.sizes)
        """The blocks that have yet to be reached."""
        self._blocks = blocks
        self._barriers = barriers
        self._first_parent: dict[int, int] = {}
        self._other_parents: dict[int, list[int]] = defaultdict(list)
        self._leaf_types: set[int] = set()
        self._queue: deque[tuple[int, Iterator[Any]]] = deque()

    def explore(self, roots: Iterable[Root], deadline: Deadline) -> bool:
        """Returns whether it finished in time.

        It goes breadth first, and takes a large container in turns, so that a list of millions cannot hide the rest.
        """
        for root in roots:
            if deadline.passed():
                break
            if self._reach(root.value):
                self.roots.append(root)
        while self._queue and not deadline.passed():
            self._take_turn(*self._queue.popleft())
            if not self.missing:
                deadline.allow_last(_SECONDS_FOR_OTHER_HOLDERS)
        self._queue.clear()
        return not deadline.missed

    def _take_turn(self, parent: int, children: Iterator[Any]) -> None:
        turn = list(itertools.islice(children, _TURN))
        if len(turn) == _TURN:
            self._queue.append((parent, children))
            if self._leaf_types.issuperset(map(id, map(type, turn))):
                return
        # An instance refers to its class, but is not the reason why the class's attributes are alive.
        own_class = type(self.objects[parent])
        for child in turn:
            if id(type(child)) in self._leaf_types or child is own_class:
                continue
            if id(child) in self.objects:
                self._other_parents[id(child)].append(parent)
            elif self._reach(child):
                self._first_parent[id(child)] = parent

    def _reach(self, thing: Any) -> bool:
        """Returns whether the object could lead to a block."""
        key, kind = id(thing), type(thing)
        if key in self.objects:
            return True
        if key in self._barriers or id(kind) in self._leaf_types:
            return False
        address = self._blocks.address_under(thing) if issubclass(kind, self._blocks.types) else None
        if address is not None:
            self.addresses[key] = address
            self.missing.discard(address)
        elif issubclass(kind, np.ndarray):  # it does not show its objects to the garbage collector
            if read(thing, np.ndarray, "dtype").kind != "O":
                return False
            self._queue.append((key, read(thing, np.ndarray, "flat")))
        elif self._is_leaf(kind):
            self._leaf_types.add(id(kind))
            return False
        else:
            self._queue.append((key, iter(gc.get_referents(thing))))
        self.objects[key] = thing
        return True

    def _is_leaf(self, kind: type) -> bool:
        """Whether no instance can lead to a block. A module's variables are roots already."""
        if _flags_of(kind) & _HAS_REFERENCES:
            return issubclass(kind, ModuleType)
        return not issubclass(kind, self._blocks.types)

    def paths_to_blocks(self) -> dict[int, list[int]]:
        """The children of each object that leads to a block, but only those children that lead to one too."""
        children: dict[int, list[int]] = {key: [] for key in self.addresses}
        queue = deque(children)
        while queue:
            key = queue.popleft()
            parents = self._other_parents.get(key, [])
            if key in self._first_parent:
                parents = [self._first_parent[key], *parents]
            for parent in parents:
                if parent not in children:
                    children[parent] = []
                    queue.append(parent)
                children[parent].append(key)
        return children
