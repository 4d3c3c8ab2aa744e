"""A quick look at the arrays while an allocation is failing.

The full search waits until the error is printed. By then Python has freed whatever only the failed line held, such as a
half-built list or the temporary results of compiled code. So this notes the little that would be lost.
"""

import gc
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

from cupool._diagnosis.failed_line import Stack, expression_in
from cupool._diagnosis.holders import roots
from cupool._diagnosis.holders.deadline import Deadline
from cupool._diagnosis.holders.graph import Graph
from cupool._diagnosis.holders.memory import Blocks, Layout
from cupool._diagnosis.holders.model import Cause
from cupool._diagnosis.holders.objects import local_variables, no_collections
from cupool._diagnosis.holders.roots import Root, Roots

# CPU time for each stage. They go breadth first, so what they miss lies deep in a large structure.
_USER_SECONDS = 0.05
_OTHER_SECONDS = 0.005
_ARRAYS_SECONDS = 0.1


@dataclass(frozen=True)
class Glance:
    """Blocks are given by their addresses."""

    named: frozenset[int]
    """A variable outside the failed call leads to these."""
    saved: frozenset[int]
    """The saved traceback leads to these. An interactive interpreter replaces it before it prints the message."""
    in_call: frozenset[int]
    """Only the variables of the failed library call lead to these."""
    inputs: frozenset[int]
    """The named blocks that the failed call, or a running call of the user's, was given."""
    outer_inputs: frozenset[int]
    """Those of them that the failed call itself was not given."""
    arrays: Mapping[int, list[Layout]]
    """The arrays in each block that is not named. The base of a view is left out, if only views refer to it."""
    wanted: Layout | None
    """The array that the request was for."""

    def has_only_views(self, address: int) -> bool:
        return bool(self.arrays.get(address)) and all(layout.is_view for layout in self.arrays[address])


def take(sizes: Mapping[int, int], request: int, stack: Stack) -> Glance:
    with no_collections():
        return _take(Blocks(sizes), request, stack)


def _take(blocks: Blocks, request: int, stack: Stack) -> Glance:
    starts = Roots(None)

    def reached(these: Iterable[Root], seconds: float = _OTHER_SECONDS) -> frozenset[int]:
        graph = Graph(blocks, starts.barriers)
        graph.explore(these, Deadline(seconds))
        return frozenset(graph.addresses.values())

    # The plan of a running FFT is in CuPy's cache, but its work area counts as a temporary of the call.
    named = reached((root for root in starts.of_the_user() if root.cause != Cause.FFT_PLANS), _USER_SECONDS)
    named |= reached(starts.of_running_libraries(leaving_out=stack.called))
    called = reached(roots.in_frames(reversed(stack.called)))
    arrays, wanted = _unnamed_arrays(blocks, named, request)
    given = (called & named).union(_mentioned(blocks, stack.own[:1]))
    inputs = given.union(_mentioned(blocks, stack.own[1:]))
    return Glance(named, reached(roots.saved_traceback()), called - named, inputs, inputs - given, arrays, wanted)


def _mentioned(blocks: Blocks, frames: list[FrameType]) -> Iterator[int]:
    """The blocks of the variables in each running expression. Compiled code has no frame to show its arguments."""
    for frame in frames:
        variables = dict(local_variables(frame))
        for name in expression_in(frame).names:
            address = blocks.address_under(variables.get(name, dict.get(frame.f_globals, name)))
            if address is not None:
                yield address


def _unnamed_arrays(
    blocks: Blocks, named: frozenset[int], request: int
) -> tuple[dict[int, list[Layout]], Layout | None]:
    found: dict[int, dict[int, Layout]] = defaultdict(dict)  # by address, and then by the array's id
    wanted = None
    arrays = roots.every_array(blocks.array_type)
    deadline = Deadline(_ARRAYS_SECONDS)
    for array in reversed(arrays):  # the newest are usually last
        if deadline.passed():
            break
        address = blocks.address_under(array)
        if address is None:
            layout = blocks.layout_if_waiting(array)
            wanted = wanted or (layout if layout and layout.bytes == request else None)
        elif address not in named and (layout := blocks.layout(array)):
            found[address][id(array)] = layout
    del arrays
    bases = {key for layouts in found.values() for key in _base_of_small_views(layouts)}
    forgotten = bases - _referred_to(bases, blocks.array_type) if len(bases) > 1 else set()
    kept = {address: [layouts[key] for key in layouts if key not in forgotten] for address, layouts in found.items()}
    return kept, wanted


def _base_of_small_views(layouts: dict[int, Layout]) -> list[int]:
    viewed = sum(layout.bytes for layout in layouts.values() if layout.is_view)
    return [key for key, layout in layouts.items() if not layout.is_view and 0 < 2 * viewed <= layout.bytes]


def _referred_to(keys: set[int], array_type: type[Any]) -> set[int]:
    """The objects, of those with these ids, that something other than an array refers to."""
    others = [thing for thing in gc.get_objects() if not issubclass(type(thing), array_type)]
    return keys.intersection(map(id, gc.get_referents(*others)))
