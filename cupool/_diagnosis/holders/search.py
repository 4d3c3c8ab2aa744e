"""The search from end to end: first the user's variables, then the libraries', then whatever is left."""

import math
from collections.abc import Mapping, Set

from cupool._cupy import binding
from cupool._diagnosis.holders import roots
from cupool._diagnosis.holders.blame import blame
from cupool._diagnosis.holders.deadline import Deadline
from cupool._diagnosis.holders.graph import Graph
from cupool._diagnosis.holders.memory import Blocks
from cupool._diagnosis.holders.model import Holders
from cupool._diagnosis.holders.objects import no_collections
from cupool._diagnosis.holders.roots import Roots

# CPU time for each stage. An ordinary program needs a small part of it.
_USER_SECONDS = 0.6
_LIBRARY_SECONDS = 0.6
_STRAY_SECONDS = 0.2
_BLAME_SECONDS = 0.4
_GLANCE_SECONDS = 0.002


def find(sizes: Mapping[int, int], error: BaseException | None = None, explained: Set[int] = frozenset()) -> Holders:
    """The holders of the blocks in `sizes`, which gives the bytes at each address.

    With `error`, the variables of the functions that it came through are named as such, not as its traceback.
    The search does not go on to the libraries for the sake of the addresses in `explained`.
    """
    if not sizes or not binding.loaded():
        return Holders()
    with no_collections():
        return _search(Blocks(sizes), Roots(error), explained)


def in_saved_traceback(sizes: Mapping[int, int]) -> frozenset[int]:
    """A glance at which blocks the saved traceback leads to."""
    with no_collections():
        graph = Graph(Blocks(sizes), Roots(None).barriers)
        graph.explore(roots.saved_traceback(), Deadline(_GLANCE_SECONDS))
        return frozenset(graph.addresses.values())


def arrays_in(things: list[object], sizes: Mapping[int, int]) -> list[object]:
    """An array or a pointer for each block that these objects lead to. This search has no time limit."""
    with no_collections():
        graph = Graph(Blocks(sizes), Roots(None).barriers)
        graph.explore([roots.Root(things, "", "", roots.Rank.USER)], Deadline(math.inf))
        return list({address: graph.objects[key] for key, address in graph.addresses.items()}.values())


def _search(blocks: Blocks, starts: Roots, explained: Set[int]) -> Holders:
    graph = Graph(blocks, starts.barriers)
    graph.missing -= explained
    finished = graph.explore(starts.of_the_user(), Deadline(_USER_SECONDS))
    if graph.missing:
        finished &= graph.explore(starts.of_libraries(), Deadline(_LIBRARY_SECONDS))
    complete = finished or not graph.missing
    if graph.missing:
        name = "compiled code, or an object awaiting garbage collection,"
        if not finished:
            name = "something that the search had no time to name"
        strays = roots.strays(blocks.array_type, name)
        complete &= graph.explore(strays, Deadline(_STRAY_SECONDS))
    deadline = Deadline(_BLAME_SECONDS)
    found = blame(graph, blocks, deadline)
    return Holders(found, complete and not deadline.missed)
