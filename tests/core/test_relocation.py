"""Compaction, overflow and offloading: live memory moves, and its addresses and bytes stay."""

import gc
import threading
import warnings

import numpy as np
import pytest
from blocks import MEMORY_CALLS, G, K, M, OutOfMemoryError, Read, allocate, calls, contents, cycle, stream, write

import cupool
from cupool._native import ffi, lib

pytestmark = pytest.mark.filterwarnings("ignore:.*overflow to host memory")


def scatter(pool, count=40):
    """Leaves `count` blocks of 2 MiB, each alone in a chunk of 8 MiB."""
    for block in [pool.malloc(8 * M) for _ in range(count)]:
        del block
    blocks = [pool.malloc(2 * M) for _ in range(4 * count)]
    return [write(block, value) for value, block in enumerate(blocks[1::4], 1)]


def values(blocks):
    return [contents(block).pop() for block in blocks]


def fill_device(cupy, sim):
    """Takes what is left of the device, outside any pool."""
    free = cupy.cuda.runtime.memGetInfo()[0]
    return cupy.cuda.Memory(free) if free else None


@pytest.fixture
def make(sim):
    def make(capacity=8 * G, **options):
        sim.configure(capacity=capacity)
        return cupool.MemoryPool(**options)

    return make


# Compaction


def test_compact_keeps_only_the_pages_under_live_blocks(sim, make):
    pool = make()
    kept = scatter(pool)
    pool.free_all_blocks()
    assert pool.total_bytes() == 320 * M
    sim.drain()
    reads = [Read(block, stream()) for block in kept]
    assert pool.compact() == 240 * M
    assert pool.total_bytes() == sim.held_bytes() == 80 * M and pool.compact() == 0
    assert values(kept) == [read.values().pop() for read in reads] == list(range(1, 41))


def test_every_byte_survives_in_blocks_that_share_pages_and_span_chunks(cupy, make):
    pool, draw = make(), np.random.default_rng(0)
    cycle(pool, 120 * M)
    with cupy.cuda.using_allocator(pool.malloc):
        expected = [draw.integers(0, 256, size, "uint8") for size in draw.integers(M + 1, 9 * M, 20)]
        arrays = [cupy.asarray(each) for each in expected]
    del expected[::2], arrays[::2]
    for step in pool.compact, lambda: pool.offload(*arrays[::3]), pool.offload, pool.restore:
        step()
        pool._validate()
        assert all((array.get() == each).all() for array, each in zip(arrays, expected, strict=True))
    assert pool._counters().copied_bytes > 2 * pool.used_bytes()


@pytest.mark.parametrize("host_chunks", ["work", "refused"])
def test_a_full_device_compacts_by_way_of_the_host_or_not_at_all(cupy, sim, make, host_chunks):
    sim.configure(host_chunks=host_chunks)
    pool = make()
    kept = scatter(pool)
    ballast = fill_device(cupy, sim)
    assert pool.compact() == (240 * M if host_chunks == "work" else 0)
    assert values(kept) == list(range(1, 41)) and sim.host_bytes() == 0 and ballast


def test_a_graph_replays_after_its_memory_has_moved(make):
    pool, capturing = make(), stream()
    source = scatter(pool, 4)[0]
    with capturing:
        capturing.begin_capture()
        scratch = pool.malloc(2 * M)
        scratch.copy_from_device_async(source, 2 * M)
        read = Read(scratch)
        del scratch
        graph = capturing.end_capture()
        for value, step in enumerate((pool.compact, pool.offload, pool.restore), 7):
            step()
            write(source, value)
            graph.launch()
            capturing.synchronize()
            assert read.values() == {value}


def test_a_request_compacts_only_as_much_as_it_needs(make):
    pool = make(compact="always")
    kept = scatter(pool)
    pool.set_limit(320 * M)
    block = allocate(pool, 60 * M, value=99)
    assert values([*kept, block]) == [*range(1, 41), 99]
    assert pool._counters().copied_bytes <= 24 * M


def test_a_pool_over_its_limit_compacts_and_leaves_nothing_on_the_host(make):
    pool = make(compact="always")
    kept = scatter(pool)
    pool.set_limit(200 * M)
    block = allocate(pool, 20 * M, value=99)
    assert pool.total_bytes() <= 200 * M and pool.stats().host_bytes == 0
    assert values([*kept, block]) == [*range(1, 41), 99]


def test_a_failure_after_the_swap_is_not_taken_for_a_shortage(sim, make):
    pool = make()
    kept = scatter(pool, 3)
    pool.free_all_blocks()
    sim.fail("cuMemUnmap", 2, error=2)
    with pytest.raises(cupool.DriverError, match="cuMemUnmap"):
        pool.compact()
    assert values(kept) == [1, 2, 3]


def test_a_graph_may_be_destroyed_while_its_memory_moves(sim, make):
    pool, capturing = make(), stream()
    kept, inputs = scatter(pool), [pool.malloc(6 * M) for _ in range(40)]
    with capturing:
        capturing.begin_capture()
        while inputs:
            write(inputs.pop(), 1)
        graphs = [capturing.end_capture()]

    def drop_the_graph_midway(start):
        while calls("cuMemUnmap") < start + 6:
            pass
        graphs.clear()

    thread = threading.Thread(target=drop_the_graph_midway, args=[calls("cuMemUnmap")], daemon=True)
    thread.start()
    pool.offload()
    thread.join()
    assert values(kept) == list(range(1, 41))


def test_by_default_nothing_moves_and_the_error_says_what_would_have_helped(make):
    pool = make()
    kept = scatter(pool)
    pool.set_limit(320 * M)
    with pytest.raises(OutOfMemoryError, match=r'(?s)would have freed 240.00 MiB.*compact="always".*no other thread'):
        pool.malloc(60 * M)
    with pytest.raises(OutOfMemoryError) as caught:
        pool.malloc(250 * M)
    assert "would have freed" not in str(caught.value) and values(kept) == list(range(1, 41))


@pytest.mark.parametrize(
    ("size", "verdict"),
    [(60 * M, "which is enough, but"), (250 * M, "which is enough with the overflow, but"), (270 * M, None)],
)
def test_the_error_says_so_too_when_the_overflow_was_too_small(make, size, verdict):
    def attempt(compact):
        pool = make(compact=compact, overflow=20 * M)
        kept = scatter(pool)
        pool.set_limit(320 * M)
        try:
            pool.malloc(size)
        except OutOfMemoryError as error:
            return str(error)
        finally:
            assert values(kept) == list(range(1, 41))

    message = attempt("never")
    assert "could not overflow" in message
    if verdict:
        assert f"would have freed 240.00 MiB, {verdict} cupool moves live arrays only with" in message
        assert attempt("always") is None
    else:
        assert "would have freed" not in message and attempt("always")


def test_nothing_moves_during_a_capture(make):
    pool, capturing = make(compact="always"), stream()
    kept = scatter(pool)
    pool.set_limit(320 * M)
    with capturing:
        capturing.begin_capture()
        for move in pool.compact, pool.offload, pool.restore:
            with pytest.raises(cupool.CupoolError, match="while a stream is capturing"):
                move()
        with pytest.raises(OutOfMemoryError, match="a stream is capturing"):
            pool.malloc(60 * M)
        capturing.end_capture().launch()
    assert values(kept) == list(range(1, 41))


@pytest.mark.parametrize("call", ["cuMemMap", "cuMemSetAccess"])
def test_memory_that_cannot_be_mapped_back_is_kept_and_returns_when_the_driver_agrees(sim, make, call):
    pool = make()
    kept = scatter(pool, 3)
    pool.free_all_blocks()
    sim.fail(call, 2, forever=True)  # the first call is for the copy
    with pytest.raises(cupool.CupoolError, match="The data is kept"):
        pool.compact()
    sim.reset()
    assert pool.used_bytes() == 6 * M and values(kept) == [1, 2, 3]


# Overflow


def test_only_the_excess_goes_to_the_host_and_the_line_is_named_once(sim, make):
    pool = make(limit=100 * M, overflow="1GiB")
    first = allocate(pool, 60 * M, value=1)
    with pytest.warns(RuntimeWarning, match="overflow to host memory") as caught:
        blocks = [pool.malloc(size * M) for size in (70, 10)]
    assert [warning.filename for warning in caught] == [__file__]
    now = pool.stats()
    assert (now.held_bytes, now.host_bytes, now.live_bytes) == (100 * M, 40 * M, 140 * M) and sim.host_bytes() == 40 * M
    assert values([first, *(write(block, 2) for block in blocks)]) == [1, 2, 2] and pool.free_bytes() == 0


def test_a_job_that_fits_makes_the_same_calls_with_overflow(sim, make):
    def job(**options):
        pool = make(200 * M, **options)
        blocks = [pool.malloc(20 * M)]  # with which host memory is tested
        sim.reset()
        blocks += [pool.malloc(20 * M) for _ in range(9)]
        del blocks[::2]
        blocks.append(pool.malloc(100 * M))
        return [sim.calls()[name] for name in MEMORY_CALLS], sim.waits(), sim.host_bytes()

    assert job(overflow=G) == job()


def test_after_its_peak_a_job_is_on_the_device_again(sim, make):
    pool = make(limit=100 * M, overflow=G)
    for _ in range(3):
        blocks = [allocate(pool, size) for size in (80 * M, 80 * M, K)]
        assert pool.stats().host_bytes <= 64 * M
        blocks.clear()
        before = pool._counters().overflowed_bytes
        blocks = [allocate(pool, size) for size in (80 * M, 10 * M, K)]
        assert pool._counters().overflowed_bytes == before
        blocks.clear()
    pool.free_all_blocks()
    assert sim.host_bytes() == sim.held_bytes() == 0


def test_a_job_that_keeps_overflowing_reuses_its_host_chunks_and_does_not_wait(sim, make):
    pool = make(limit=100 * M, overflow=G)
    kept = allocate(pool, 80 * M)
    cycle(pool, 80 * M)
    sim.reset()
    for _ in range(20):
        cycle(pool, 80 * M)
    assert (calls("cuMemCreate"), sim.waits()) == (0, 0) and contents(kept) == {1}


def test_garbage_is_still_collected_after_an_overflow(make):
    pool = make(limit=100 * M, overflow=G)
    cycle(pool, 110 * M)
    gc.disable()
    try:
        for _ in range(50):
            garbage = [pool.malloc(10 * M)]
            garbage.append(garbage)
    finally:
        gc.enable()
    assert pool.stats().host_bytes <= 20 * M and pool._counters().overflowed_bytes <= 30 * M


@pytest.mark.parametrize("sizes", [[10 * 1024], [128] * 80])
def test_the_device_keeps_a_little_room(cupy, sim, make, sizes):
    sim.configure(data=False)
    pool = make(overflow="8GiB", compact="always")
    blocks = [pool.malloc(size * M) for size in sizes]
    free = cupy.cuda.runtime.memGetInfo()[0]
    assert 126 * M <= free <= 128 * M and pool.stats().host_bytes == 2 * G + free and blocks


def test_the_budget_bounds_the_overflow(sim, make, monkeypatch):
    monkeypatch.setenv("CUPOOL_OVERFLOW", "50MiB")
    pool = make(limit=100 * M)
    kept = allocate(pool, 140 * M, value=3)
    with pytest.raises(OutOfMemoryError, match="could not overflow"):
        pool.malloc(20 * M)
    assert contents(kept) == {3} and sim.host_bytes() == 40 * M


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"driver_version": 12010}, "CUDA 12.2 or later"),
        ({"host_chunks": "refused"}, "cuMemCreate failed"),
        ({"host_chunks": "bad_kinds"}, "wrong bytes"),
        ({"host_chunks": "bad_seams"}, "wrong bytes"),
        ({"vmm": False}, "only the vmm backend"),
    ],
)
def test_host_memory_that_does_not_work_is_refused(sim, make, fault, reason):
    sim.configure(**fault)
    pool = make(limit=100 * M, overflow=G)
    kept = allocate(pool, 10 * M, value=4)
    with pytest.raises(OutOfMemoryError, match=reason):
        pool.malloc(120 * M)
    with pytest.raises(cupool.DriverError, match=reason):
        pool.offload()
    assert contents(kept) == {4} and sim.host_bytes() == 0


MEMINFO = "MemTotal: 4194304 kB\nMemFree: 1 kB\nMemAvailable: {} kB\n"
LITTLE_ROOM = {  # each leaves 356 MiB, of which 256 are the margin
    "ram": {"proc/meminfo": MEMINFO.format(356 * K)},
    "cgroup 2": {
        "proc/self/cgroup": "0::/jobs/one\n",
        "sys/fs/cgroup/jobs/one/memory.max": "max\n",
        "sys/fs/cgroup/jobs/memory.max": f"{G}\n",
        "sys/fs/cgroup/jobs/memory.current": f"{868 * M}\n",
        "sys/fs/cgroup/jobs/memory.stat": f"active_file 1\ninactive_file {200 * M}\n",
    },
    "cgroup 1": {
        "proc/self/cgroup": "5:cpu:/other\n4:memory:/docker/name\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{G}\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{668 * M}\n",
    },
}


@pytest.mark.parametrize("files", LITTLE_ROOM.values(), ids=LITTLE_ROOM)
def test_the_free_ram_and_the_containers_limit_are_heeded(make, tmp_path, files):
    for name, text in ({"proc/meminfo": MEMINFO.format(4 * M)} | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    pool, root = make(limit=200 * M, overflow="8GiB"), ffi.new("char[]", bytes(tmp_path))
    lib.cp_set_system_root(root)
    try:
        cycle(pool, 290 * M)
        pool.free_all_blocks()
        if "proc/self/cgroup" in files:  # the kernel would lower MemAvailable as memory is pinned, and a file does not
            with pytest.raises(OutOfMemoryError, match="too little free memory"):
                pool.malloc(320 * M)
        (tmp_path / "proc/meminfo").write_text(MEMINFO.format(256 * K))
        kept = allocate(pool, 20 * M, value=5)
        with pytest.raises(MemoryError, match="too little free memory"):
            pool.offload()
    finally:
        lib.cp_set_system_root(ffi.NULL)
    assert contents(kept) == {5}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compact": True}, "'never', 'always'"),
        ({"overflow": "plenty"}, "overflow.*GiB"),
        ({"overflow": G, "backend": "malloc"}, "needs the vmm backend"),
        ({"move_budget": -1}, "move_budget must be a fraction"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        cupool.MemoryPool(**options)


# Offloading


def test_offloading_one_array_leaves_its_neighbours_on_the_device(sim, make):
    pool = make()
    cycle(pool, 30 * M)
    blocks = [allocate(pool, size * M, value=size) for size in (6, 14, 10)]
    pool.offload(blocks[1])
    assert (sim.held_bytes(), sim.host_bytes()) == (16 * M, 14 * M) and values(blocks) == [6, 14, 10]
    pool.restore(blocks[1])
    assert (sim.held_bytes(), sim.host_bytes()) == (30 * M, 0) and values(blocks) == [6, 14, 10]


def test_offloading_everything_gives_the_device_back_and_new_blocks_go_there(sim, make):
    pool = make()
    blocks = [allocate(pool, size, value=value) for value, size in enumerate((K, K, 5 * M, 40 * M), 1)]
    pool.offload()
    assert sim.held_bytes() == pool.total_bytes() == 0 and values(blocks) == [1, 2, 3, 4]
    del blocks[1:]
    blocks += [allocate(pool, size, value=9) for size in (K, 40 * M)]
    assert sim.held_bytes() == 42 * M and values(blocks) == [1, 9, 9]


def test_a_restore_that_does_not_fit_brings_back_what_does_and_loses_nothing(cupy, sim, make):
    pool = make(200 * M)
    blocks = [allocate(pool, 40 * M, value=value) for value in (1, 2, 3)]
    pool.offload()
    ballast = cupy.cuda.Memory(150 * M)
    with pytest.raises(OutOfMemoryError):
        pool.restore()
    assert (pool.total_bytes(), pool.stats().host_bytes) == (50 * M, 70 * M) and values(blocks) == [1, 2, 3]
    del ballast
    pool.restore()
    assert pool.stats().host_bytes == 0 and values(blocks) == [1, 2, 3]


def test_what_is_not_the_pools_is_refused_before_anything_moves(cupy, sim, make):
    pool = make()
    block = allocate(pool, 4 * M)
    with pytest.raises(ValueError, match="not in a live block"):
        pool.offload(block, cupy.empty(10))
    with pytest.raises(TypeError, match="expected a CuPy array"):
        pool.offload(np.zeros(3))
    with warnings.catch_warnings(action="error"):
        pool.offload(pool.malloc(0))
    assert sim.host_bytes() == 0
