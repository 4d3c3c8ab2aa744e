"""Orders of events that random programs seldom reach."""

from concurrent.futures import ThreadPoolExecutor

import cupy
import pytest
from proof.program import MIB, MODES, Program, host_bytes
from support import run_python

import cupool


@pytest.mark.parametrize("backend", ["vmm", "pinned"])
@pytest.mark.parametrize("kind", ["per_thread", "external", "non_blocking"])
@pytest.mark.parametrize("link", ["its thread", "its stream"])
def test_an_input_that_another_thread_frees_during_the_capture_stays_with_the_graph(sim, backend, kind, link):
    program = Program(backend)
    capturer, beside = program.add_lane(kind), program.add_lane("non_blocking")
    maker, collector = (program.add_lane("non_blocking", threaded=True) for _ in range(2))
    block = program.allocate(beside if link == "its thread" else maker, 8 * MIB)
    if link == "its stream":
        program.record(block, capturer)
    program.begin_capture(capturer, MODES[0])
    program.read(block, capturer, record=False)
    program.free(block, collector)
    graph = program.end_capture()
    program.pool.free_all_blocks()
    program.allocate(collector, 8 * MIB)
    collector.finish()
    program.launch(graph, capturer)
    program.finish()
    assert program.close() == {}


def test_a_dropped_pool_that_a_graph_keeps_open_does_not_make_other_pools_wait(sim):
    dropped, stream, held = cupool.MemoryPool(), cupy.cuda.Stream(non_blocking=True), sim.held_bytes()
    with stream:
        stream.begin_capture()
        dropped.malloc(8 * MIB)
        graph = stream.end_capture()
    del dropped
    pool, waits = cupool.MemoryPool(), sim.waits()
    blocks = [pool.malloc(8 * MIB) for _ in range(10)]
    assert sim.waits() == waits
    del graph, blocks
    pool.free_all_blocks()
    assert sim.held_bytes() == held


def test_a_pinned_block_from_a_thread_with_no_context_yet_waits_for_that_threads_copy(sim):
    pool, device, stream = cupool.PinnedMemoryPool(), cupy.cuda.Memory(512), cupy.cuda.Stream(non_blocking=True)

    def stage():
        staged = pool.malloc(2 * MIB)
        host_bytes(staged.ptr, 512)[:] = 1
        cupy.cuda.runtime.memcpyAsync(device.ptr, staged.ptr, 512, cupy.cuda.runtime.memcpyHostToDevice, 0)
        return staged

    with ThreadPoolExecutor(1) as thread, stream:
        staged = thread.submit(stage).result()
        thread.shutdown()
        del staged
        later = pool.malloc(2 * MIB)
    host_bytes(later.ptr, 512)[:] = 2
    assert set(cupy.ndarray(512, "u1", cupy.cuda.MemoryPointer(device, 0)).get()) == {1}


@pytest.mark.parametrize("kind", ["legacy", "per_thread"])
def test_record_stream_takes_a_default_stream_to_be_the_current_devices(sim, kind):
    program = Program("vmm")
    owner, reader = program.add_lane("non_blocking", device=1), program.add_lane(kind, device=0)
    block = program.allocate(owner, 8 * MIB)
    program.read(block, reader)
    program.free(block, owner)
    program.allocate(owner, 8 * MIB)
    owner.finish()
    program.finish()
    assert program.close() == {}


def test_record_stream_follows_cupy_in_taking_the_null_stream_to_be_per_thread():
    code = """
        import cupool.sim
        cupool.sim.enable()
        import cupy
        from blocks import M, Read, allocate, stream

        pool, owner = cupool.MemoryPool(), stream()
        with owner:
            block = allocate(pool, 8 * M, value=1)
            owner.synchronize()
            read = Read(block, cupy.cuda.Stream.ptds)
            pool.record_stream(block, cupy.cuda.Stream.null)
            del block
            later = allocate(pool, 8 * M, value=2)
            owner.synchronize()
        cupool.sim.drain()
        print(read.values())
    """
    assert run_python(code, {"CUPY_CUDA_PER_THREAD_DEFAULT_STREAM": "1"}).stdout == "{1}\n"
