"""A captured graph holds raw addresses, which must stay mapped and unshared for as long as it lives."""

import ctypes
import gc
import threading

import pytest
from blocks import K, M, OutOfMemoryError, Read, allocate, contents, cycle, disjoint, settle, stream, write

import cupool

pytestmark = pytest.mark.sanitized

GLOBAL, THREAD_LOCAL, RELAXED = range(3)
any_mode = pytest.mark.parametrize("mode", [GLOBAL, THREAD_LOCAL, RELAXED])


def in_thread(work):
    failures = []

    def run():
        try:
            work()
        except BaseException as error:
            failures.append(error)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    assert not failures


@any_mode
def test_cupy_9655_a_graph_keeps_its_blocks_and_then_returns_them(sim, make_pool, mode):
    pool, capturing = make_pool(), stream()
    x = allocate(pool, 16 * M, value=7)
    sim.drain()
    with capturing:
        capturing.begin_capture(mode)
        y, z = allocate(pool, 16 * M, value=8), allocate(pool, 16 * M, value=9)
        reads, extents = [Read(block) for block in (x, y, z)], [(block.ptr, 16 * M) for block in (x, y, z)]
        del x, y
        graph = capturing.end_capture()
        del z
        more = [allocate(pool, 16 * M, value=1) for _ in range(4)]
        pool.free_all_blocks()
        graph.launch()
        assert [contents(block) for block in more] == [{1}] * 4
    assert disjoint(extents + more) and [read.values() for read in reads] == [{7}, {8}, {9}]
    del graph
    more.clear()
    settle()
    held = pool.total_bytes()
    with capturing:
        more = [pool.malloc(16 * M) for _ in range(6)]  # the seventh is the default stream's
    assert pool.total_bytes() == held
    more.clear()
    pool.free_all_blocks()
    assert sim.held_bytes() == 0


@any_mode
@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize("cached_on", ["default", "other"])
def test_pytorch_193982_a_miss_leaves_the_capture_valid(cupy, make_pool, mode, blocking, cached_on):
    pool, capturing = make_pool(), cupy.cuda.Stream(non_blocking=not blocking)
    cycle(pool, 100 * M, stream() if cached_on == "other" else None)
    with capturing:
        capturing.begin_capture(mode)
        blocks = [allocate(pool, size, value=3) for size in (4, 64 * M, 512 * M)]
        capturing.end_capture().launch()
        assert [contents(block) for block in blocks] == [{3}] * 3


def test_temporaries_are_reused_within_a_capture(make_pool):
    pool, capturing = make_pool(), stream()
    with capturing:
        capturing.begin_capture()
        addresses = {cycle(pool, 32 * M) for _ in range(50)}
        graph = capturing.end_capture()
        assert len(addresses) == 1 and pool.total_bytes() == 32 * M
        assert cycle(pool, 32 * M) not in addresses
        graph.launch()


def test_a_capture_does_not_reuse_its_input(make_pool):
    pool, capturing = make_pool(), stream()
    with capturing:
        source = allocate(pool, 8 * M, value=5)
        capturing.synchronize()
        capturing.begin_capture()
        read = Read(source)
        del source
        cycle(pool, 8 * M)
        graph = capturing.end_capture()
        for _ in range(2):
            graph.launch()
        capturing.synchronize()
    assert read.values() == {5}


def test_a_capture_takes_the_memory_of_its_warm_up(make_pool):
    pool, capturing = make_pool(100 * M), stream()
    with capturing:
        address = cycle(pool, 80 * M)
        capturing.begin_capture(GLOBAL)
        assert cycle(pool, 80 * M) == address
        capturing.end_capture().launch()


def test_two_graphs_share_nothing(make_pool):
    pool, capturing, graphs, extents = make_pool(), stream(), [], []
    with capturing:
        for _ in range(3):
            capturing.begin_capture()
            extents.append((cycle(pool, 8 * M), 8 * M))
            graphs.append(capturing.end_capture())
    assert disjoint(extents)


def test_branches_of_one_capture_share_nothing(make_pool):
    pool, main, branch = make_pool(), stream(), stream()
    main.begin_capture()
    branch.wait_event(main.record())
    first, second = cycle(pool, 8 * M, main), cycle(pool, 8 * M, branch)
    assert first != second == cycle(pool, 8 * M, branch)
    main.wait_event(branch.record())
    main.end_capture().launch(main)


@pytest.mark.parametrize("freed_by", ["this thread", "another thread"])
def test_a_block_freed_outside_the_capturing_stream_stays_with_the_graph(sim, make_pool, freed_by):
    pool, capturing = make_pool(), stream()
    blocks = [allocate(pool, 8 * M, value=5)]
    sim.drain()
    capturing.begin_capture()
    read = Read(blocks[0], capturing)
    if freed_by == "this thread":
        blocks.clear()
    else:
        in_thread(blocks.clear)
    graph = capturing.end_capture()
    assert contents(allocate(pool, 8 * M, value=6)) == {6}
    graph.launch(capturing)
    capturing.synchronize()
    assert read.values() == {5}


@any_mode
def test_other_threads_go_on_during_a_capture(make_pool, mode):
    pool, capturing, other = make_pool(), stream(), stream()

    def work():
        assert len({cycle(pool, 64 * M, other) for _ in range(3)}) == 1
        pool.free_all_blocks()

    target = pool.malloc(K)
    capturing.begin_capture(mode)
    write(target, 4, capturing)
    in_thread(work)
    graph = capturing.end_capture()
    graph.launch(capturing)
    capturing.synchronize()
    pool.free_all_blocks()
    assert contents(target) == {4} and pool.total_bytes() == 2 * M


@any_mode
def test_running_out_of_memory_leaves_the_capture_valid(make_pool, mode):
    pool, capturing = make_pool(100 * M), stream()
    cycle(pool, 30 * M)
    with capturing:
        capturing.begin_capture(mode)
        kept = allocate(pool, 60 * M, value=2)
        cycle(pool, 8 * M)
        with pytest.raises(OutOfMemoryError):
            pool.malloc(41 * M)
        capturing.end_capture().launch()
        assert contents(kept) == {2}


def test_a_capture_begun_through_the_runtime_is_noticed(cupy, make_pool):
    pool, capturing, runtime = make_pool(), stream(), cupy.cuda.runtime
    with capturing:
        cycle(pool, 8 * M)
        runtime.streamBeginCapture(capturing.ptr, GLOBAL)
        address = cycle(pool, 8 * M)
        pool.free_all_blocks()
        graph = runtime.streamEndCapture(capturing.ptr)
        pool.free_all_blocks()
        assert cycle(pool, 8 * M) != address
    runtime.graphDestroy(graph)
    pool.free_all_blocks()
    assert pool.total_bytes() == 0


def test_the_per_thread_stream_can_capture(cupy, make_pool):
    pool = make_pool()
    with cupy.cuda.Stream.ptds as capturing:
        capturing.begin_capture()
        address = cycle(pool, 8 * M)
        graph = capturing.end_capture()
        assert cycle(pool, 8 * M) != address
        graph.launch()


def test_a_graph_outlives_its_pool(sim, make_pool):
    pool, capturing = make_pool(), stream()
    with capturing:
        capturing.begin_capture()
        read = Read(allocate(pool, 8 * M, value=5))
        graph = capturing.end_capture()
    del pool
    graph.launch(capturing)
    capturing.synchronize()
    assert read.values() == {5}
    del graph
    settle()
    make_pool().free_all_blocks()
    assert sim.held_bytes() == sim.reserved_address_bytes() == 0


@any_mode
@pytest.mark.parametrize("next_step", ["allocate", "trim"])
def test_a_capture_ends_with_its_stream_though_pools_hold_that(cupy, sim, make_pool, mode, next_step):
    pool, other = make_pool(), make_pool()
    blocking = cupy.cuda.Stream()
    with blocking:
        inputs = [allocate(pool, 8 * M), allocate(other, K)]
        blocking.begin_capture(mode)
        cycle(pool, 8 * M)
        inputs.clear()
    pool.free_all_blocks()
    pool.malloc(K)
    assert blocking.is_capturing()
    del blocking
    if next_step == "allocate":
        assert contents(allocate(pool, K, value=5)) == {5}  # the default stream works again
    pool.free_all_blocks()
    assert pool.total_bytes() == 0


def test_a_capture_ends_with_its_thread(cupy, make_pool):
    pool = make_pool()
    cycle(pool, 8 * M)

    def abandon():
        cupy.cuda.Stream.ptds.begin_capture()
        cupy.cuda.runtime.graphDestroy(cupy.cuda.runtime.streamEndCapture(cupy.cuda.runtime.streamPerThread))

    in_thread(abandon)
    pool.free_all_blocks()
    assert pool.total_bytes() == 0


def test_a_capture_is_still_heeded_after_the_wrong_thread_tries_to_end_it(cupy, sim, make_pool):
    pool, capturing = make_pool(), stream()
    cycle(pool, 8 * M)
    capturing.begin_capture(GLOBAL)

    def end():
        with pytest.raises(cupy.cuda.runtime.CUDARuntimeError):
            capturing.end_capture()

    in_thread(end)
    assert len(sim.violations()) == 1
    pool.free_all_blocks()
    assert not sim.violations()
    end()  # it was spoiled
    sim.violations()
    pool.free_all_blocks()
    assert pool.total_bytes() == 0


def test_a_dropped_capture_ends_though_the_collector_frees_blocks_at_any_moment(make_pool):
    pool, thresholds = make_pool(), gc.get_threshold()
    for threshold in range(1, 40):
        with stream() as capturing:
            gc.collect()
            gc.set_threshold(threshold)
            garbage = [allocate(pool, K, stream())]
            garbage.append(garbage)
            del garbage
            kept = allocate(pool, K)
            gc.set_threshold(*thresholds)
            capturing.begin_capture()
        del capturing, kept
        gc.collect()
        pool.free_all_blocks()
        assert pool.total_bytes() == 0


def capture_with_scratch(pool, capturing, value, size=200 * M):
    with capturing:
        capturing.begin_capture()
        read = Read(allocate(pool, size, value=value))
        return capturing.end_capture(), read


def test_graphs_that_never_run_at_once_can_share_scratch(sim, make_pool):
    pool, streams, scratch = make_pool("8GiB"), [stream(), stream()], cupool.SharedScratch()
    with scratch:
        graphs = [capture_with_scratch(pool, streams[value % 2], value) for value in range(1, 41)]
    with scratch:
        graphs.append(capture_with_scratch(pool, streams[0], 41))
    assert pool.total_bytes() == 200 * M
    outside = capture_with_scratch(pool, streams[0], 50)
    with cupool.SharedScratch():
        another = capture_with_scratch(pool, streams[0], 51)
    assert pool.total_bytes() == 600 * M
    for value, (graph, read) in enumerate(graphs, 1):
        graph.launch(streams[0])
        streams[0].synchronize()
        assert read.values() == {value}

    del graphs[1:], graph, outside, another
    settle()
    pool.free_all_blocks()
    assert pool.total_bytes() == 200 * M  # the first graph still needs it
    graphs.clear()
    settle()
    pool.free_all_blocks()
    assert pool.total_bytes() == 0


def test_branches_of_a_capture_that_shares_scratch_still_share_nothing(make_pool):
    pool, main, branch = make_pool(), stream(), stream()
    with cupool.SharedScratch():
        main.begin_capture()
        branch.wait_event(main.record())
        assert cycle(pool, 8 * M, main) != cycle(pool, 8 * M, branch)
        main.wait_event(branch.record())
        main.end_capture().launch(main)


def test_a_capture_that_another_library_announced_keeps_cupys_old_pool_from_trimming(cupy, sim):
    cupy.empty(M)
    older = cupy.empty(M)
    old_pool, pool = cupy.get_default_memory_pool(), cupool.install()
    del older
    runtime, library = cupy.cuda.runtime, ctypes.CDLL(cupool.library_path())
    handle = runtime.streamCreateWithFlags(1)
    assert library.cupool_begin_capture(0, ctypes.c_void_p(handle)) == 0
    runtime.streamBeginCapture(handle, GLOBAL)
    pool.free_all_blocks()
    assert old_pool.total_bytes() > 0
    runtime.graphDestroy(runtime.streamEndCapture(handle))
    library.cupool_end_capture(ctypes.c_void_p(handle))
    runtime.streamDestroy(handle)
    assert old_pool.total_bytes() == 0


def test_an_output_that_is_dropped_becomes_scratch_for_later_captures(sim, make_pool):
    pool, capturing = make_pool(), stream()
    with cupool.SharedScratch(), capturing:
        for value in range(1, 20):
            capturing.begin_capture()
            output = allocate(pool, 100 * M, value=value)
            graph = capturing.end_capture()
            graph.launch()
            assert contents(output) == {value}
            del output
    assert pool.total_bytes() == 100 * M
    kept = allocate(pool, 100 * M, value=77)
    graph.launch(capturing)
    sim.drain()
    assert contents(kept) == {77}


def test_a_shortage_in_a_capture_releases_the_plain_chunk_that_took_a_limits_last_bytes(sim):
    pool, capturing = cupool.MemoryPool("vmm", limit=3 * M), stream()
    pool.malloc(3 * M)
    assert pool.total_bytes() == 3 * M
    pool.set_limit(8 * M)
    with capturing:
        capturing.begin_capture()
        try:
            block = allocate(pool, 8 * M, value=5)
        finally:
            graph = capturing.end_capture()
        graph.launch()
        assert contents(block) == {5}
