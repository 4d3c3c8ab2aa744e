"""The search from end to end: first the user's variables, then the libraries', then whatever is left."""

import contextlib
import gc
from collections.abc import Iterator, Mapping

from cupool._alloc.holders import roots
from cupool._alloc.holders.blame import blame
from cupool._alloc.holders.deadline import Deadline
from cupool._alloc.holders.graph import Graph
from cupool._alloc.holders.memory import Blocks
from cupool._alloc.holders.model import Holders
from cupool._alloc.holders.roots import Roots
from cupool._cupy import binding

# CPU time for each stage. An ordinary program needs a small part of it.
_USER_SECONDS = 0.6
_LIBRARY_SECONDS = 0.6
_STRAY_SECONDS = 0.2
_BLAME_SECONDS = 0.4
_GLANCE_SECONDS = 0.002


def find(sizes: Mapping[int, int], error: BaseException | None = None) -> Holders:
    """The holders of the blocks in `sizes`, which gives the bytes at each address.

    With `error`, the variables of the functions that it came through are named as such, not as its traceback.
    """
    if not sizes or not binding.loaded():
        return Holders()
    with _no_collections():
        return _search(Blocks(sizes), Roots(error))


def in_saved_traceback(sizes: Mapping[int, int]) -> frozenset[int]:
    """A glance at which blocks the saved traceback leads to, for use before the next error replaces it."""
    with _no_collections():
        graph = Graph(Blocks(sizes), Roots(None).barriers)
        graph.explore(roots.saved_traceback(), Deadline(_GLANCE_SECONDS))
        return frozenset(graph.addresses.values())


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """A collection would run the program's finalizers, and spend the search's time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _search(blocks: Blocks, starts: Roots) -> Holders:
    graph = Graph(blocks, starts.barriers)
    finished = graph.explore(starts.of_the_user(), Deadline(_USER_SECONDS))
    if not graph.has_every_block():
        finished &= graph.explore(starts.of_libraries(), Deadline(_LIBRARY_SECONDS))
    complete = finished or graph.has_every_block()
    if not graph.has_every_block():
        name = "compiled code or garbage" if finished else "something that the search had no time to name"
        strays = roots.strays(blocks.array_type, name)
        complete &= graph.explore(strays, Deadline(_STRAY_SECONDS))
    deadline = Deadline(_BLAME_SECONDS)
    found = blame(graph, blocks, deadline)
    return Holders(found, complete and not deadline.missed)
