"""PyTorch's `pool=` argument, with a stand-in for its graph class. test_torch.py has the real one, on a GPU."""

import itertools
from types import SimpleNamespace

import pytest
from interrupts import interrupted

import cupool
from cupool._native import lib
from cupool.integrations._torch_graphs import watch_captures

MIB = 2**20


@pytest.fixture
def capture(pool, c, cupy):
    """Captures a graph that has one temporary of 64 MiB."""
    runtime, ids = cupy.cuda.runtime, itertools.count(1)
    stream = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
    lib.cp_capi_trust_stream(stream, 0)  # like PyTorch's own, it is never destroyed

    class Graph:
        def capture_begin(self, pool=None, capture_error_mode="global"):
            self.id = getattr(pool, "id", pool) or (next(ids), 0)
            runtime.streamBeginCapture(stream, runtime.streamCaptureModeGlobal)

        def capture_end(self):
            made.append(runtime.streamEndCapture(stream))

        def pool(self):
            return self.id

    def capture(*arguments, **options):
        graph = Graph()
        graph.capture_begin(*arguments, **options)
        temporary = c.cupool_torch_alloc(64 * MIB, 0, stream)
        runtime.memsetAsync(temporary, 1, 64 * MIB, stream)
        c.cupool_torch_free(temporary, 64 * MIB, 0, stream)
        graph.capture_end()
        return graph

    made = []
    watch_captures(Graph, lambda: SimpleNamespace(cuda_stream=stream, device_index=0))
    capture.stream = stream
    yield capture
    for graph in made:
        runtime.graphDestroy(graph)
    pool.free_all_blocks()
    assert pool.total_bytes() == 0


def test_graphs_share_scratch_only_within_a_pool(pool, capture):
    def reserved():
        return pool.snapshot().graph_bytes // (64 * MIB)

    first = capture()
    capture(first.pool())
    capture(pool=first.pool())
    assert reserved() == 1
    capture()
    assert reserved() == 2
    capture((0, 7))
    capture(SimpleNamespace(id=(0, 7)))
    assert reserved() == 3
    with cupool.SharedScratch():
        capture(), capture()
    assert reserved() == 4


def test_a_graph_that_dies_in_its_capture_closes_it_and_keeps_ctrl_c(pool, capture, cupy):
    graphs = [type(capture())()]
    graphs[0].capture_begin()
    cupy.cuda.runtime.graphDestroy(cupy.cuda.runtime.streamEndCapture(capture.stream))
    interrupted(graphs.clear)
    cupy.empty(8 * MIB, "u1")
    pool.free_all_blocks()
    assert pool.total_bytes() == 64 * MIB
