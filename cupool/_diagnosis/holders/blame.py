"""Chooses one holder for each block, of all the roots that lead to it, and adds the blocks up by holder."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from cupool._diagnosis.holders.deadline import Deadline
from cupool._diagnosis.holders.graph import Graph
from cupool._diagnosis.holders.memory import Blocks, Layout
from cupool._diagnosis.holders.model import Cause, Holder, title
from cupool._diagnosis.holders.objects import frame_of, local_variables
from cupool._diagnosis.holders.paths import Namer, Pattern
from cupool._diagnosis.holders.roots import Rank, Root, frame_place
from cupool._util.text import printable

_LONG_PATH = 5  # references
_MOST_OTHERS = 3
_FEWEST_HOLDERS = 20  # described even when the time is up


class _Reach:
    """The blocks that one root leads to, and the shortest path to each of their arrays."""

    def __init__(self, root: Root, graph: Graph, children: dict[int, list[int]], blocks: Blocks) -> None:
        self.root = root
        self.parents: dict[int, int | None] = {id(root.value): None}
        self.arrays: dict[int, list[int]] = defaultdict(list)
        """By address, the nearest first."""
        self.distances: dict[int, int] = {}
        queue = deque([(id(root.value), 0)])
        while queue:
            key, distance = queue.popleft()
            if key in graph.addresses:
                self.arrays[graph.addresses[key]].append(key)
                self.distances.setdefault(graph.addresses[key], distance)
            for child in children[key]:
                if child not in self.parents:
                    self.parents[child] = key
                    queue.append((child, distance + 1))
        self.bytes = sum(blocks.sizes[address] for address in self.arrays)
        self.patterns = {id(root.value): Pattern(cause=root.cause, closed=root.cause != Cause.VARIABLE)}

    def chain(self, key: int) -> list[int]:
        """From the root to that object."""
        keys = []
        step: int | None = key
        while step is not None:
            keys.append(step)
            step = self.parents[step]
        return keys[::-1]


@dataclass
class _Group:
    """Blocks with one holder."""

    root: Root
    pattern: Pattern
    reaches: dict[int, _Reach] = field(default_factory=dict)
    """By address. They differ only where several roots have one name, as in a recursive function."""
    bytes: int = 0


def blame(graph: Graph, blocks: Blocks, deadline: Deadline) -> tuple[Holder, ...]:
    return _Blame(graph, blocks, deadline).holders()


def unnamed_holder(name: str, cause: Cause, sizes: Mapping[int, int], arrays: Mapping[int, list[Layout]]) -> Holder:
    """For blocks whose holder is gone. `arrays` has what is known of the arrays in each."""
    viewed = sum(_viewed_bytes(size, arrays.get(address) or [None]) for address, size in sizes.items())
    holder = Holder(name, "", cause, sum(sizes.values()), tuple(sizes), viewed)
    return _with_arrays(holder, [layout for address in sizes for layout in arrays.get(address, ())])


def _viewed_bytes(size: int, layouts: Iterable[Layout | None]) -> int:
    """How much of a block its arrays cover. A bare pointer, which has no layout, covers it all."""
    return min(size, sum(layout.bytes if layout and layout.is_view else size for layout in layouts))


def _with_arrays(holder: Holder, layouts: list[Layout]) -> Holder:
    if not layouts:
        return holder
    largest = max(layouts, key=lambda layout: layout.bytes)
    alike = len({(layout.shape, layout.dtype) for layout in layouts}) == 1
    return replace(holder, arrays=len(layouts), shape=largest.shape, dtype=str(largest.dtype), alike=alike)


class _Blame:
    def __init__(self, graph: Graph, blocks: Blocks, deadline: Deadline) -> None:
        self._graph = graph
        self._blocks = blocks
        self._deadline = deadline
        self._namer = Namer()
        self._layouts: dict[int, Layout | None] = {}
        self._candidates: dict[int, list[_Reach]] = defaultdict(list)

    def holders(self) -> tuple[Holder, ...]:
        self._find_candidates()
        groups = sorted(self._groups(), key=lambda group: -group.bytes)
        found: list[Holder] = []
        for group in groups:
            if len(found) >= _FEWEST_HOLDERS and self._deadline.passed():
                break
            found.append(self._holder(group))
        return tuple(found)

    def _find_candidates(self) -> None:
        children = self._graph.paths_to_blocks()
        for root in self._graph.roots:
            if id(root.value) not in children:
                continue
            if self._candidates and self._deadline.passed_now():
                return
            reach = _Reach(root, self._graph, children, self._blocks)
            for address in reach.arrays:
                self._candidates[address].append(reach)

    def _best(self, address: int) -> _Reach:
        """The variable that holds most, so a list rather than the loop variable that has its last item.

        But not by a long path, or an object that leads to everything would be blamed for everything. And a whole
        array rather than a view of it, as copying the view would free nothing.
        """

        def order(reach: _Reach) -> tuple[int, ...]:
            distance = reach.distances[address]
            return reach.root.rank, distance >= _LONG_PATH, -reach.bytes, -self._viewed(reach, address), distance

        candidates = self._candidates[address]
        return candidates[0] if len(candidates) == 1 or self._deadline.passed() else min(candidates, key=order)

    def _viewed(self, reach: _Reach, address: int) -> int:
        return _viewed_bytes(self._blocks.sizes[address], map(self._layout, reach.arrays[address]))

    def _layout(self, key: int) -> Layout | None:
        if key not in self._layouts:
            self._layouts[key] = self._blocks.layout(self._graph.objects[key])
        return self._layouts[key]

    def _groups(self) -> list[_Group]:
        groups: dict[tuple[str, str, Pattern], _Group] = {}
        # The largest blocks first, as those that come after the deadline are named only by their root.
        for address in sorted(self._candidates, key=self._blocks.sizes.__getitem__, reverse=True):
            reach = self._best(address)
            pattern = self._pattern(reach, reach.arrays[address][0])
            key = reach.root.name, reach.root.where, pattern
            if key not in groups:
                groups[key] = _Group(reach.root, pattern)
            groups[key].reaches[address] = reach
            groups[key].bytes += self._blocks.sizes[address]
        return list(groups.values())

    def _pattern(self, reach: _Reach, key: int) -> Pattern:
        if self._deadline.passed():
            return reach.patterns[id(reach.root.value)]
        keys = [key]
        while keys[-1] not in reach.patterns:
            keys.append(reach.parents[keys[-1]] or 0)
        things = self._graph.objects
        for parent, child in itertools.pairwise(reversed(keys)):
            reach.patterns[child] = self._namer.follow(reach.patterns[parent], things[parent], things[child])
        return reach.patterns[key]

    def _holder(self, group: _Group) -> Holder:
        things = self._graph.objects
        keys = [key for address, reach in group.reaches.items() for key in reach.arrays[address]]
        address = max(group.reaches, key=self._blocks.sizes.__getitem__)
        reach = group.reaches[address]
        chain = [things[key] for key in reach.chain(reach.arrays[address][0])]
        steps = group.pattern.text()
        if len(keys) == 1 and (group.pattern.is_whole() or group.root.cause == Cause.OUTPUT_HISTORY):
            steps = self._namer.exact(chain)
        holder = Holder(
            name=printable(group.root.name + steps, 200),
            where=group.root.where,
            cause=group.pattern.cause,
            through=_variable_in(chain),
            bytes=group.bytes,
            addresses=tuple(group.reaches),
            viewed_bytes=sum(self._viewed(reach, address) for address, reach in group.reaches.items()),
            also=self._others(group),
            in_library=group.root.rank == Rank.LIBRARY,
        )
        return _with_arrays(holder, list(filter(None, map(self._layout, keys))))

    def _others(self, group: _Group) -> tuple[str, ...]:
        """A root with the holder's own name is nearly always the same variable, passed on as an argument."""
        shared: dict[Root, int] = defaultdict(int)
        for address in group.reaches:
            for reach in self._candidates[address]:
                if reach.root.rank <= Rank.RUNTIME and reach.root.name != group.root.name:
                    shared[reach.root] += self._blocks.sizes[address]
        roots = [root for root, size in shared.items() if 2 * size >= group.bytes]
        titles = [title(printable(root.name, 200), _unless(root.where, group.root.where), root.cause) for root in roots]
        return tuple(dict.fromkeys(titles))[:_MOST_OTHERS]


def _unless(place: str, said_already: str) -> str:
    return "" if place == said_already else place


def _variable_in(chain: list[object]) -> str:
    """The variable of a finished or suspended function that a chain goes through, if it does."""
    for parent, value in reversed(list(itertools.pairwise(chain))):
        frame = frame_of(parent)
        if frame:
            names = [name for name, held in local_variables(frame) if held is value]
            return f"`{printable(names[0], 60)}` in {frame_place(frame)}" if names else frame_place(frame)
    return ""
