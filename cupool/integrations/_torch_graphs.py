"""Tells the pool of PyTorch's graph captures. The allocator's own callbacks name no stream, so methods are wrapped."""

import functools
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from cupool._cupy import scratch, watch
from cupool._cupy.interrupts import finalizer
from cupool._native import check, lib

_NO_POOL = 0, 0


@dataclass
class _Capture:
    graph: "weakref.ref[Any]"  # its callback closes the capture
    stream_key: int


_open: dict[int, _Capture] = {}  # by the id of the graph
_groups: dict[Hashable, int] = {}  # of graphs that share scratch memory, by the id of their PyTorch pool


def watch_captures(graph_type: Any, current_stream: Callable[[], Any]) -> None:
    begin, pool_of = graph_type.capture_begin, graph_type.pool

    @functools.wraps(begin)
    def announced_begin(graph: Any, *arguments: Any, **options: Any) -> Any:
        stream, key = current_stream(), id(graph)
        if key in _open or not stream.cuda_stream:
            return begin(graph, *arguments, **options)  # PyTorch's to refuse
        graph._cupool_group = _group_of(arguments[0] if arguments else options.get("pool"))
        name = stream.cuda_stream, stream.device_index
        try:
            _open[key] = _Capture(
                weakref.ref(graph, functools.partial(_close, key)), lib.cp_announced_stream_key(*name)
            )
            check(lib.cp_announce_capture(*name, False, graph._cupool_group))
            result = begin(graph, *arguments, **options)
        except BaseException:
            _close(key)
            raise
        lib.cp_announce_capture_begun(*name)
        return result

    @functools.wraps(pool_of)
    def noted_pool(graph: Any) -> Any:
        """A graph that was given no pool has one of its own, which a later graph can be given."""
        pool = pool_of(graph)
        if hasattr(graph, "_cupool_group"):
            _groups.setdefault(tuple(pool), graph._cupool_group)
        return pool

    graph_type.capture_begin, graph_type.pool = announced_begin, noted_pool
    for name in ("capture_end", "capture_end_pre", "reset"):
        if hasattr(graph_type, name):
            setattr(graph_type, name, _closing(getattr(graph_type, name)))


def _group_of(pool: Any) -> int:
    """`pool` is None, an id, or a MemPool that has one."""
    key = _NO_POOL if pool is None else tuple(getattr(pool, "id", pool))
    if key == _NO_POOL:
        return scratch.current_group() or scratch.new_group()
    return _groups.setdefault(key, scratch.new_group())


def _closing(end: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(end)
    def announced_end(graph: object, *arguments: Any, **options: Any) -> Any:
        key = id(graph)
        try:
            return end(graph, *arguments, **options)
        finally:
            _close(key)

    return announced_end


@finalizer
def _close(key: int, dead_reference: object = None) -> None:
    if key in _open:
        stream_key = _open[key].stream_key
        del _open[key]
        watch.end_capture(stream_key, may_trim=dead_reference is None)
