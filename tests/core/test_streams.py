"""Reuse across streams. The simulator runs them lazily, so a reuse that is not ordered reads the wrong bytes."""

import threading
import warnings

import pytest
from blocks import MEMORY_CALLS, G, K, M, Read, allocate, calls, contents, cycle, free_on, settle, stream, write

pytestmark = pytest.mark.sanitized

EVENT_CALLS = ("cuEventCreate", "cuCtxRecordEvent", "cuEventRecord", "cuEventQuery", "cuStreamWaitEvent")


def external(cupy, handle):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return cupy.cuda.ExternalStream(handle)


def test_cupy_8068_finished_streams_strand_nothing(sim, make_pool):
    pool, before, streams = make_pool(), sim.live_objects()["streams"], []
    for _ in range(200):
        streams.append(stream())
        cycle(pool, 256 * M, streams[-1])
        streams[-1].synchronize()
    assert sim.peak_bytes() <= G
    streams.clear()
    pool.free_all_blocks()
    assert sim.live_objects()["streams"] == before


@pytest.mark.parametrize("told_by", ["record_stream", "the free"])
def test_cupy_8068_a_second_reader_sees_the_old_data(make_pool, told_by):
    pool, a, b = make_pool(), stream(), stream()
    blocks = [allocate(pool, 4 * M, a, value=5)]
    b.wait_event(a.record())
    read = Read(blocks[0], b)
    if told_by == "record_stream":
        pool.record_stream(blocks[0], b)
    address = blocks[0].ptr
    free_on(a if told_by == "record_stream" else b, blocks)
    kept = allocate(pool, 4 * M, a, value=6)
    a.synchronize()
    b.synchronize()
    assert read.values() == {5} and kept.ptr != address
    held = pool.total_bytes()
    assert cycle(pool, 4 * M, a) and pool.total_bytes() == held


@pytest.mark.parametrize("kind", ["cupy", "external"])
def test_rmm_649_a_reused_handle_is_another_stream(cupy, sim, make_pool, kind):
    pool, runtime = make_pool(), cupy.cuda.runtime

    def new():
        return stream() if kind == "cupy" else external(cupy, runtime.streamCreateWithFlags(1))

    first = new()
    with first:
        read = Read(allocate(pool, 4 * M, value=5))
    if kind == "external":
        runtime.streamDestroy(first.ptr)
    del first
    second = new()
    kept = allocate(pool, 4 * M, second, value=6)
    second.synchronize()
    sim.drain()
    assert read.values() == {5} and contents(kept) == {6}
    if kind == "external":
        runtime.streamDestroy(second.ptr)


def test_cuml_2632_blocks_outlive_their_streams(make_pool):
    pool = make_pool(850 * M)
    blocks = [allocate(pool, 100 * M, stream()) for _ in range(8)]
    blocks.clear()
    assert contents(allocate(pool, 700 * M, value=2)) == {2}


def test_a_block_outlives_its_external_stream(cupy, make_pool):
    pool, handle = make_pool(100 * M), cupy.cuda.runtime.streamCreateWithFlags(1)
    with external(cupy, handle):
        block = allocate(pool, 80 * M, value=5)
        read = Read(block)
    cupy.cuda.runtime.streamDestroy(handle)
    del block
    assert contents(allocate(pool, 80 * M, value=6)) == {6}
    settle()
    assert read.values() == {5}


def test_rmm_2039_two_busy_streams_give_way_to_one_block(sim, make_pool):
    pool, streams, reads = make_pool(1100 * M), [stream(), stream()], []
    blocks = [[], []]
    for index in range(64):
        blocks[index % 2].append(allocate(pool, 16 * M, streams[index % 2], value=index))
        reads.append(Read(blocks[index % 2][-1], streams[index % 2]))
    for owner, owned in zip(streams, blocks, strict=True):
        free_on(owner, owned)
    with stream():
        large = pool.malloc(768 * M)
        for offset in range(0, 768 * M, 8 * M):
            write(large + offset, 99)
        assert contents(large) == {99}
    sim.drain()
    assert [read.values() for read in reads] == [{index} for index in range(64)]


def test_vllm_45615_a_trim_waits_for_streams_it_never_saw(sim, make_pool):
    pool, unseen = make_pool(), stream()
    block = allocate(pool, 64 * M, value=5)
    sim.drain()
    read = Read(block, unseen)
    del block
    pool.free_all_blocks()
    assert sim.held_bytes() == 0 and read.values() == {5}


@pytest.mark.parametrize("non_blocking", [False, True])
def test_rmm_1995_a_warm_stream_makes_no_event_or_memory_call(cupy, sim, make_pool, non_blocking):
    pool = make_pool()
    with cupy.cuda.Stream(non_blocking=non_blocking):
        cycle(pool, 4 * K)
        sim.reset()
        for _ in range(10_000):
            pool.malloc(4 * K)
        assert calls(*EVENT_CALLS, *MEMORY_CALLS, "cuStreamQuery") == 0


def test_streams_are_not_made_to_wait_while_memory_is_plentiful(sim, make_pool):
    pool, streams = make_pool(), [stream() for _ in range(4)]
    assert len({cycle(pool, 64 * M, each) for each in streams * 3}) == 4
    assert (calls("cuStreamWaitEvent"), sim.waits()) == (0, 0)


def test_a_little_idle_memory_stays_with_its_stream_and_needs_no_fence(sim, make_pool):
    pool, a, b = make_pool(), stream(), stream()
    addresses = cycle(pool, 64 * M, a), cycle(pool, 64 * M, b)
    sim.drain()
    assert addresses[0] != addresses[1] and (cycle(pool, 64 * M, a), cycle(pool, 64 * M, b)) == addresses
    assert calls(*EVENT_CALLS) == 0


def test_much_idle_memory_changes_stream_only_after_a_fence_has_completed(sim, make_pool):
    pool, streams, unseen = make_pool(), [stream() for _ in range(5)], stream()
    reads = []
    for value, each in enumerate(streams[:4], 1):
        with each:
            block = allocate(pool, 200 * M, value=value)
            unseen.wait_event(each.record())
            reads.append(Read(block, unseen))
            del block
        each.synchronize()
    assert pool.total_bytes() == 800 * M and calls("cuStreamWaitEvent") == 4 and pool.stats().waits == 0
    sim.drain()
    cycle(pool, 200 * M, streams[4])
    assert pool.total_bytes() == 800 * M and [read.values() for read in reads] == [{1}, {2}, {3}, {4}]


def test_each_thread_has_its_own_default_stream(cupy, sim, make_pool):
    pool, results = make_pool(), []

    def work(value):
        with cupy.cuda.Stream.ptds:
            block = allocate(pool, 16 * M, value=value)
            results.append((block.ptr, Read(block)))
            del block

    for value in (1, 2):
        thread = threading.Thread(target=work, args=[value])
        thread.start()
        thread.join()
    sim.drain()
    assert results[0][0] != results[1][0] and [read.values() for _, read in results] == [{1}, {2}]


@pytest.mark.parametrize("kind", ["stream", "thread"])
@pytest.mark.parametrize("driver_version", [13000, 12020])
def test_a_stream_for_each_task_reuses_the_last_ones_memory_beside_a_stream_that_never_finishes(
    cupy, sim, make_pool, kind, driver_version
):
    sim.configure(driver_version=driver_version)
    pool, blocked = make_pool(), stream()
    kept = allocate(pool, K, blocked)

    def task(value):
        with cupy.cuda.Stream.ptds if kind == "thread" else stream():
            results.append(contents(allocate(pool, 64 * M, value=value)))

    results = []
    for value in range(20):
        thread = threading.Thread(target=task, args=[value])
        thread.start()
        thread.join()
    assert results == [{value} for value in range(20)] and kept
    assert pool.total_bytes() <= 4 * 64 * M and not blocked.done


def test_short_lived_streams_are_let_go_without_a_trim(sim, make_pool):
    pool, before = make_pool(), sim.live_objects()["streams"]
    for _ in range(1000):
        each = stream()
        cycle(pool, 512, each)
        each.synchronize()
    assert sim.live_objects()["streams"] - before < 200


def test_a_trim_of_one_stream_leaves_the_others_cache(make_pool):
    pool, a, b = make_pool(G), stream(), stream()
    cycle(pool, 64 * M, a)
    address = cycle(pool, 128 * M, b)
    pool.free_all_blocks(stream=a)
    assert pool.total_bytes() == 128 * M and cycle(pool, 128 * M, b) == address


def test_record_stream_takes_arrays_views_pointers_and_addresses(cupy, sim, make_pool):
    pool, other = make_pool(), stream()
    for form in (lambda x: x, lambda x: x[100:], lambda x: x.data, lambda x: x.data.ptr + 8):
        with cupy.cuda.using_allocator(pool.malloc):
            array = cupy.empty(M, "int32")
        address = write(array.data, 1, other).ptr
        pool.record_stream(form(array), other)
        del array
        assert cycle(pool, 4 * M) != address
        pool.free_all_blocks()


def test_record_stream_refuses_what_is_not_its_own(cupy, make_pool):
    pool = make_pool()
    block = pool.malloc(K)
    with pytest.raises(ValueError, match="not in a live block"):
        pool.record_stream(cupy.empty(10), stream())
    with pytest.raises(TypeError, match="CuPy array"):
        pool.record_stream([1], stream())
    with pytest.raises(TypeError, match="stream"):
        pool.record_stream(block, "fast")
    pool.record_stream(pool.malloc(0), stream())


def test_blocks_dropped_outside_a_blocking_stream_that_never_idles_do_not_pile_up(cupy, sim, make_pool):
    pool, busy = make_pool(), cupy.cuda.Stream()
    kept, reads = allocate(pool, K), []
    for value in range(40):
        block = allocate(pool, 8 * M, busy, value=value)
        reads.append(Read(block))  # on the legacy stream, which is current at the free
        del block
        if value % 4 == 3:
            sim.drain()
        write(kept, 1, busy), write(kept, 1)
    sim.drain()
    assert [read.values() for read in reads] == [{value} for value in range(40)]
    assert pool.total_bytes() <= 10 * 8 * M and sim.waits() == 0


def test_blocks_recorded_on_a_foreign_stream_come_back_without_a_wait(cupy, sim, make_pool):
    pool, foreign = make_pool(), cupy.cuda.runtime.streamCreateWithFlags(1)
    for value in range(30):
        block = allocate(pool, 16 * M, value=value)
        sim.drain()
        read = Read(block, external(cupy, foreign))
        pool.record_stream(block, foreign)
        del block
        cycle(pool, 16 * M)
        cupy.cuda.get_current_stream().synchronize()
        sim.drain()
        assert read.values() == {value}
    assert pool.total_bytes() <= 64 * M and pool.stats().waits == 0
    cupy.cuda.runtime.streamDestroy(foreign)


@pytest.mark.parametrize("kind", ["per_thread", "external"])
def test_streams_that_never_call_again_strand_little(cupy, sim, make_pool, kind):
    pool, blocks, reads = make_pool(), [], []

    def produce(value):
        handle = cupy.cuda.runtime.streamCreateWithFlags(1) if kind == "external" else None
        with external(cupy, handle) if handle else cupy.cuda.Stream.ptds:
            blocks.append(allocate(pool, 64 * M, value=value))
            reads.append(Read(blocks[-1]))
        if handle:
            cupy.cuda.runtime.streamDestroy(handle)

    for value in range(40):
        thread = threading.Thread(target=produce, args=[value])
        thread.start()
        thread.join()
        blocks.clear()
        sim.drain()
    assert [read.values() for read in reads] == [{value} for value in range(40)]
    assert pool.stats().peak_held_bytes <= 384 * M and pool.stats().waits == 0


def test_an_event_or_a_pointer_is_no_stream(cupy, make_pool):
    pool = make_pool()
    block = pool.malloc(K)
    for mistake in (cupy.cuda.Event(), block):
        with pytest.raises(TypeError, match="a stream must be"):
            pool.record_stream(block, mistake)
        with pytest.raises(TypeError, match="a stream must be"):
            pool.free_all_blocks(mistake)


@pytest.mark.parametrize("driver_version", [13000, 12020])
@pytest.mark.parametrize("capacity", [G, 8 * M])
def test_a_range_passes_on_only_after_the_work_of_streams_that_the_pool_never_saw(
    sim, make_pool, driver_version, capacity
):
    sim.configure(driver_version=driver_version)
    pool, reads = make_pool(capacity), []
    for value, (upload, compute) in enumerate([(stream(), stream()) for _ in range(3)], 1):
        blocks = [allocate(pool, 8 * M, upload, value=value)]
        compute.wait_event(upload.record())
        reads.append(Read(blocks[0], compute))
        free_on(upload, blocks)
        upload.synchronize()
    sim.drain()
    assert [read.values() for read in reads] == [{1}, {2}, {3}]


@pytest.mark.parametrize("size", [10 * M, 100 * M])
@pytest.mark.parametrize("host_keeps_step", [True, False])
def test_double_buffering_holds_a_few_batches_whichever_stream_lags(cupy, sim, make_pool, size, host_keeps_step):
    pool, upload, previous, reads = make_pool(), stream(), None, []
    for value in range(1, 40):
        batch = allocate(pool, size, upload, value=value)
        cupy.cuda.Stream.null.wait_event(upload.record())
        reads.append(Read(batch))
        done = cupy.cuda.Stream.null.record()
        if previous and host_keeps_step:
            previous[1].synchronize()
        previous = batch, done
    assert pool.stats().peak_held_bytes <= 4 * size and pool.stats().waits == 0
    sim.drain(upload)
    sim.drain()
    assert [read.values() for read in reads] == [{value} for value in range(1, 40)]


@pytest.mark.parametrize("driver_version", [13000, 12020])
def test_memory_that_waits_for_busy_streams_changes_stream_when_the_device_is_full(sim, make_pool, driver_version):
    sim.configure(driver_version=driver_version)
    pool, reads = make_pool(320 * M), []
    streams = [stream() for _ in range(30)]
    for value, each in enumerate(streams, 1):
        with each:
            reads.append(Read(allocate(pool, 64 * M, value=value)))
    assert pool.stats().waits and pool.stats().peak_held_bytes == 320 * M
    for each in reversed(streams):
        sim.drain(each)
    assert [read.values() for read in reads] == [{value} for value in range(1, 31)]


def test_a_miss_makes_as_many_calls_among_many_busy_streams_as_among_few(sim, make_pool):
    def calls_of_a_miss(count):
        pool, streams = make_pool(), [stream() for _ in range(count)]
        blocks = [[allocate(pool, K, each)] for each in streams]
        for each, block in zip(streams, blocks, strict=True):
            free_on(each, block)
        before = sim.calls().total()
        pool.malloc(4 * M)
        return sim.calls().total() - before

    assert calls_of_a_miss(50) == calls_of_a_miss(5)


def test_tasks_that_each_wait_for_a_new_stream_hold_little_while_the_default_stream_is_busy(make_pool):
    pool, kept = make_pool(), []
    kept.append(allocate(pool, K))
    for value in range(1, 20):
        with stream():
            assert contents(allocate(pool, 10 * M, value=value)) == {value}
    assert pool.stats().peak_held_bytes <= 22 * M and pool.stats().waits == 0
