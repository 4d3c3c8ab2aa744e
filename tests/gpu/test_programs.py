"""Real work on cupool's memory, with its results checked."""

import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy
import pytest
from blocks import M, Read, allocate, contents, cycle, stream
from gpu.rig import add, assert_computed, stall

import cupool
from cupool import sim
from cupool.cli._doctor.checks import driver

pytestmark = pytest.mark.gpu
runtime = cupy.cuda.runtime
MODES = [runtime.streamCaptureModeRelaxed, runtime.streamCaptureModeThreadLocal, runtime.streamCaptureModeGlobal]

# Each takes NumPy or CuPy and a square matrix.
WORKLOADS = {
    "elementwise": lambda xp, x: xp.sin(x) * 2 + xp.sqrt(abs(x.T)) - x.sum(axis=0),
    "matmul": lambda xp, x: x @ x.T,
    "fft": lambda xp, x: xp.fft.ifft2(xp.fft.fft2(x) * 2),
    "sort": lambda xp, x: xp.sort(x.ravel()),
}
HOLE = 2 * M


def fragment(pool):
    """Leaves dirty idle memory in pieces too small for the work, so that with VMM it runs in lanes."""
    blocks = [pool.malloc(HOLE) for _ in range(32)]
    for block in blocks:
        block.memset_async(0xFF, HOLE)
    return blocks[::2]


@pytest.mark.parametrize("name", WORKLOADS)
def test_results_equal_numpys(pool, name):
    workload = WORKLOADS[name]
    host = numpy.random.default_rng(0).standard_normal((550, 550))
    expected, survivors = workload(numpy, host), fragment(pool)
    held = pool.total_bytes()
    x = cupy.asarray(host)
    assert (x.get() == host).all() and x.nbytes > HOLE and (pool.total_bytes() == held) == (pool.backend == "vmm")
    first = workload(cupy, x)
    pool.free_all_blocks()
    second = workload(cupy, x)
    pool._validate()
    assert all(contents(survivor) == {0xFF} for survivor in survivors)
    assert_computed(first, expected, rtol=1e-9, atol=1e-8)
    assert_computed(second, expected, rtol=1e-9, atol=1e-8)


def test_a_loop_reuses_its_lanes_under_queued_work_and_stops_calling_the_driver(vmm):
    """Each pass uses the same bytes as small blocks at home, and then as one large block in a lane."""
    pool, busy, reads, mappings = cupool.MemoryPool("vmm"), stream(), {}, []
    with busy:
        survivors = [allocate(pool, 8 * M, value=0xFF) for _ in range(16)][::2]
        for value in range(2, 10, 2):
            stall(busy, 0.05)
            reads[value] = [Read(block) for block in [allocate(pool, 8 * M, value=value) for _ in range(8)]]
            large = pool.malloc(64 * M)
            large.memset_async(value + 1, 64 * M, busy)
            reads[value + 1] = [Read(large)]
            del large
            mappings.append(pool.stats().mappings)
        assert all(contents(survivor) == {0xFF} for survivor in survivors)
    assert all(read.values() == {value} for value in reads for read in reads[value])
    assert len(set(mappings)) == 1 and pool.total_bytes() == 128 * M


def test_idle_memory_changes_stream_once_its_work_has_finished(pool):
    """A fence need not be complete at its first query, so the pool may grow once for each that it records."""
    if not driver.has("cuCtxRecordEvent"):
        pytest.skip("a fence needs CUDA 12.5")
    size, streams, reads = 160 * M, [stream() for _ in range(8)], []
    for value, each in enumerate(streams):
        with each:
            block = allocate(pool, size, value=value)
            stall(each, 0.02)
            reads.append(Read(block))
            del block
        if value % 2:
            runtime.deviceSynchronize()
    assert [read.values() for read in reads] == [{value} for value in range(len(streams))]
    assert pool.stats().peak_held_bytes < len(streams) * size and pool.stats().waits == 0


def test_a_host_callback_can_free_a_block(pool):
    with stream() as own:
        blocks = [allocate(pool, 8 * M, value=1)]
        stall(own)
        read, address = Read(blocks[0]), blocks[0].ptr
        own.launch_host_func(list.clear, blocks)
        own.synchronize()
        assert (pool.used_bytes(), read.values()) == (0, {1})
        assert pool.malloc(8 * M).ptr == address


@pytest.mark.parametrize("limit", [0, 32 * M], ids=["plenty", "short"])
@pytest.mark.parametrize("owner", ["non_blocking", "blocking", "legacy", "per_thread"])
def test_a_busy_streams_memory_is_not_overwritten(pool, owner, limit):
    special = {"legacy": cupy.cuda.Stream.null, "per_thread": cupy.cuda.Stream.ptds}
    slow, quick = special.get(owner) or cupy.cuda.Stream(non_blocking=owner == "non_blocking"), stream()
    pool.set_limit(limit)
    with slow:
        block = allocate(pool, 32 * M, value=1)
        stall(slow)
        read = Read(block)
        del block
    later = allocate(pool, 32 * M, quick, value=2)
    runtime.deviceSynchronize()
    assert (read.values(), contents(later)) == ({1}, {2})


def test_record_stream_protects_a_reader(pool):
    owner, reader = stream(), stream()
    with owner:
        block = allocate(pool, 8 * M, value=1)
        reader.wait_event(owner.record())
        stall(reader)
        read = Read(block, reader)
        pool.record_stream(block, reader)
        del block
        later = allocate(pool, 8 * M, value=2)
    runtime.deviceSynchronize()
    assert (read.values(), contents(later)) == ({1}, {2})


def test_a_trim_waits_for_a_stream_that_the_pool_never_saw(pool):
    block, unseen = allocate(pool, 8 * M, value=3), stream()
    runtime.deviceSynchronize()
    stall(unseen)
    read = Read(block, unseen)
    del block
    pool.free_all_blocks()
    assert (pool.total_bytes(), read.values()) == (0, {3})


def test_a_pinned_block_is_not_reused_under_a_copy(pool):
    pinned, busy = cupool.PinnedMemoryPool(), stream()
    with busy:
        target, source = pool.malloc(2 * M), pinned.malloc(2 * M)
        numpy.frombuffer(source, "u1")[:] = 1
        stall(busy)
        target.copy_from_host_async(source.ptr, 2 * M, busy)
        del source
        numpy.frombuffer(pinned.malloc(2 * M), "u1")[:] = 2
        assert contents(target) == {1}


def test_threads_compute_on_their_own_streams(pool):
    host = numpy.arange(2**16 if sim.enabled() else 2**20, dtype="i8")

    def work(index):
        with stream() as own:
            x = cupy.asarray(host)
            for step in range(1, 51):
                x = cupy.concatenate([x + index, x[: 1000 * step]])[: host.size]
            own.synchronize()
            return x

    work(0)  # compiles the kernels once
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(work, range(8)))
    pool._validate()
    for index, x in enumerate(results):
        assert_computed(x, host + 50 * index, rtol=0)


@pytest.mark.parametrize("mode", MODES)
def test_a_graph_keeps_its_memory_and_gives_it_back(pool, mode):
    capturer = stream()
    cycle(pool, 4 * M, stream())
    with capturer:
        given = allocate(pool, 8 * M, value=4)
        capturer.begin_capture(mode)
        try:
            temporary = pool.malloc(64 * M)
            temporary.copy_from_device_async(given, 8 * M, capturer)
            result = pool.malloc(8 * M)
            result.copy_from_device_async(temporary, 8 * M, capturer)
            del given, temporary
        finally:
            graph = capturer.end_capture()
        pool.free_all_blocks()
        others = [allocate(pool, size, value=5) for size in (8 * M, 64 * M)]
        graph.launch(capturer)
        assert [contents(block) for block in (result, *others)] == [{4}, {5}, {5}]
    del graph, result, others
    deadline = time.monotonic() + 5
    while pool.total_bytes() and time.monotonic() < deadline:  # the driver tells of a graph's end from its own thread
        pool.free_all_blocks()
    assert pool.total_bytes() == 0


def test_a_graph_of_kernels_replays(pool):
    capturer, host = stream(), numpy.arange(2**18 if sim.enabled() else 2**22, dtype="u4")
    with capturer:
        x = cupy.asarray(host)
        (x * 3 + x).get()  # compiling is no part of a capture
        capturer.begin_capture()
        try:
            add(x.data.ptr, x.nbytes, 1)
            y = x * 3 + x
        finally:
            graph = capturer.end_capture()
        pool.free_all_blocks()
        bystanders = [cupy.zeros_like(x) for _ in range(4)]
        for _ in range(5):
            graph.launch(capturer)
        assert not any(array.get().any() for array in bystanders)
        assert_computed(y, (host + 5) * 4, rtol=0)


def test_another_device_can_read_the_memory(gpu):
    if runtime.getDeviceCount() < 2:
        pytest.skip("needs two devices")
    pool, host = cupool.install(), numpy.arange(HOLE // 2, dtype="i4")
    _survivors = fragment(pool)
    x = cupy.asarray(host)
    runtime.deviceSynchronize()
    with cupy.cuda.Device(1), warnings.catch_warnings(action="ignore"):  # CuPy warns that peer access is slow
        copy = cupy.empty(x.shape, x.dtype)
        copy.data.copy_from_device(x.data, x.nbytes)
        assert (copy.get() == host).all()
        if runtime.deviceCanAccessPeer(1, 0):
            assert_computed(x + copy, 2 * host, rtol=0)
