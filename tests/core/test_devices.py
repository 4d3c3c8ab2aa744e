"""Several devices, and the choice of backend."""

import ctypes
import random
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from blocks import M, Read, allocate, calls, contents, cycle, stream
from support import run_python

import cupool


def test_using_device_3_touches_no_other():
    result = run_python(
        """
        import cupool, cupool.sim as sim, cupy, numpy
        sim.enable(devices=4)
        pool = cupool.install()
        print(sim.active_contexts())
        cupy.cuda.Device(3).use()
        x = cupy.asarray(numpy.arange(10))
        del x
        pool.free_all_blocks()
        print(sim.active_contexts(), list(pool._handles()), pool.device(3).name)
        """
    )
    assert result.stdout.splitlines() == ["set()", "{3} [3] gpu3"]


def test_rmm_1405_a_free_from_a_new_thread_touches_no_context():
    result = run_python(
        """
        import threading, cupool, cupool.sim as sim, cupy
        sim.enable(devices=2)
        pool = cupool.install(cache_limit=0)
        cupy.cuda.Device(1).use()
        arrays = [cupy.empty(10**7)]
        def free():
            arrays.clear()
            print(cupy.cuda.driver.ctxGetCurrent())
        thread = threading.Thread(target=free)
        thread.start()
        thread.join()
        print(sim.active_contexts(), sim.held_bytes(1), sim.violations())
        """
    )
    assert result.stdout.splitlines() == ["0", "{1} 0 []"]


def test_each_device_has_its_own_pool(cupy, sim, make_pool):
    pool = make_pool()
    with cupy.cuda.Device(1):
        first = pool.malloc(4 * M)
        assert pool.used_bytes() == 4 * M
    second = pool.device(2).malloc(8 * M)
    assert (first.device_id, second.device_id, cupy.cuda.runtime.getDevice()) == (1, 2, 0)
    assert [pool.device(id).used_bytes() for id in range(3)] == [0, 4 * M, 8 * M]
    assert sim.held_bytes(0) == 0 and sim.held_bytes(2) == pool.device(2).total_bytes()
    assert pool.device(1) is pool.device(1)


@pytest.mark.parametrize("id", [-1, 4, 64, 2**40])
def test_a_bad_device_id_is_refused(make_pool, id):
    with pytest.raises(ValueError, match="no device"):
        make_pool().device(id)


def test_racing_threads_get_one_pool(make_pool):
    pool, barrier, blocks = make_pool(), threading.Barrier(16), []

    def work():
        barrier.wait()
        blocks.append(pool.device(1).malloc(512))

    threads = [threading.Thread(target=work) for _ in range(16)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (pool.device(1).used_bytes(), list(pool._handles())) == (16 * 512, [1])


def test_xla_40852_peers_can_read_every_mapping(cupy, sim):
    pool = cupool.MemoryPool("vmm")
    for value in (1, 2):
        blocks = [allocate(pool, 32 * M, value=value) for _ in range(4)]
        del blocks[::2]
        blocks.append(allocate(pool, 64 * M, value=value))  # on moved chunks
        sim.drain()
        with cupy.cuda.Device(1):
            assert [contents(block) for block in blocks] == [{value}] * 3
        blocks.clear()
        pool.free_all_blocks()


def test_a_block_freed_under_another_device_waits_for_that_devices_stream(cupy, sim, make_pool):
    pool = make_pool()
    block = allocate(pool, 8 * M, value=5)
    sim.drain()
    with cupy.cuda.Device(1):
        read = Read(block)
        del block
    assert contents(allocate(pool, 8 * M, value=6)) == {6}
    sim.drain()
    assert read.values() == {5}


@pytest.mark.parametrize("how", ["recorded", "freed"])
def test_a_thread_with_no_context_yet_is_on_device_0(cupy, sim, make_pool, how):
    pool = make_pool()
    with cupy.cuda.Device(1):
        held = [allocate(pool, 8 * M, value=5)]
    sim.drain()
    read = Read(held[0])
    with ThreadPoolExecutor(1) as thread:
        if how == "recorded":
            thread.submit(pool.record_stream, held[0], cupy.cuda.Stream.null).result()
        else:
            thread.submit(held.clear).result()
    with cupy.cuda.Device(1):
        held.clear()
        assert contents(allocate(pool, 8 * M, value=6)) == {6}
    sim.drain()
    assert read.values() == {5}


def test_device_0s_default_stream_can_be_recorded_before_it_has_a_context():
    result = run_python(
        """
        import concurrent.futures, cupool, cupool.sim as sim, cupy
        sim.enable(devices=2)
        pool = cupool.install()
        cupy.cuda.Device(1).use()
        from blocks import M, Read, allocate, contents
        held = [allocate(pool, 8 * M, value=5)]
        sim.drain()
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            thread.submit(pool.record_stream, held[0], cupy.cuda.Stream.null).result()
            print(sim.active_contexts())
            read = thread.submit(lambda: Read(held[0])).result()
        held.clear()
        contents(allocate(pool, 8 * M, value=6))
        sim.drain()
        print(read.values())
        """
    )
    assert result.stdout.splitlines() == ["{1}", "{5}"]


def test_a_trim_waits_for_the_peers(cupy, sim, make_pool):
    pool = make_pool()
    block = allocate(pool, 8 * M, value=5)
    sim.drain()
    with cupy.cuda.Device(1):
        read = Read(block)
    del block
    pool.free_all_blocks()
    assert read.values() == {5}


def test_dali_6130_devices_that_are_not_peers_can_copy(cupy, sim):
    sim.configure(peers=False)
    pool = cupool.install()
    source = cupy.asarray(np.arange(1000))
    sim.drain()
    with cupy.cuda.Device(1):
        np.testing.assert_array_equal(cupy.asarray(source).get(), np.arange(1000))
    assert pool.backend == "malloc"


def test_a_refused_peer_does_not_fail_the_allocation(sim):
    pool = cupool.MemoryPool("vmm")
    cycle(pool, 8 * M)
    sim.fail("cuMemSetAccess", 1, error=101)
    assert contents(allocate(pool, 512, value=2)) == {2}


def test_auto_drops_the_rdma_flag_and_shrinks_its_range_as_wsl_needs(sim):
    sim.configure(rdma_fails=True, max_reservation="64GiB")
    pool = cupool.MemoryPool()
    assert contents(allocate(pool, 8 * M, value=2)) == {2} and pool.backend == "vmm"
    assert sim.held_bytes() == pool.total_bytes() == 8 * M


@pytest.mark.parametrize("broken", [None, "cuMemAddressReserve", "cuMemCreate", "cuMemMap", "cuMemSetAccess"])
def test_auto_falls_back_where_virtual_memory_does_not_work(sim, broken):
    sim.fail(broken, forever=True, error=801) if broken else sim.configure(vmm=False)
    pool = cupool.MemoryPool()
    assert contents(allocate(pool, 8 * M, value=2)) == {2} and pool.backend == "malloc"
    assert (sim.held_bytes(), sim.reserved_address_bytes()) == (8 * M, 0)
    with pytest.raises(cupool.DriverError, match=broken or "backend='malloc'"):
        cupool.MemoryPool("vmm").malloc(8 * M)


def test_the_backend_comes_from_the_argument_or_else_the_environment(cupy, sim, monkeypatch):
    assert cupool.MemoryPool().backend == "vmm"
    assert cupool.MemoryPool(cupy.cuda.malloc_managed).backend == "managed"
    assert cupool.MemoryPool(allocator=cupy.cuda.malloc_managed).backend == "managed"
    monkeypatch.setenv("CUPOOL_BACKEND", "malloc")
    assert cupool.MemoryPool("vmm").backend == "vmm"
    cycle(cupool.MemoryPool(), M)
    assert (calls("cuMemAlloc"), calls("cuMemCreate")) == (1, 0)


def test_managed_memory_can_exceed_the_device_and_be_advised(cupy, sim):
    sim.configure(capacity=64 * M)
    memory = cupool.MemoryPool("managed").malloc(128 * M).mem
    memory.prefetch(cupy.cuda.Stream.null)
    memory.advise(cupy.cuda.runtime.cudaMemAdviseSetReadMostly, cupy.cuda.Device(0))
    assert sum(count for name, count in sim.calls().items() if "Prefetch" in name or "Advise" in name) == 2


@pytest.mark.parametrize(("version", "outcome"), [(11080, "older than CUDA 12"), (12000, "CUDA driver did not start")])
def test_an_old_or_incomplete_driver_gets_a_clear_error(tmp_path, version, outcome):
    source = f"int cuDriverGetVersion(int *version) {{ *version = {version}; return 0; }}"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    code = "import cupool; cupool.MemoryPool().device(0)"
    error = run_python(code, {"LD_LIBRARY_PATH": tmp_path}, check=False).stderr.splitlines()[-1]
    assert "DriverError" in error and outcome in error and "CUDA 12 or later" in error


@pytest.mark.parametrize("ending", ["trim", "drop"])
def test_what_a_reset_leaves_of_a_pool_is_returned(backend, ending):
    run_python(
        """
        import ctypes, sys, pytest, cupool, cupool.sim as sim
        sim.enable()
        M, (backend, ending) = 2**20, sys.argv[1:]
        pool = cupool.MemoryPool(backend)
        blocks = [pool.malloc(size * M) for size in (1, 8, 64, 8)]
        del blocks[2]
        blocks.append(pool.malloc(96 * M))
        del blocks[1]
        assert ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxReset_v2(0) == 0
        successor = cupool.MemoryPool("malloc")
        kept = [successor.malloc(8 * M) for _ in range(8)]  # perhaps at the dead blocks' addresses
        blocks.clear()
        if ending == "trim":
            with pytest.raises(cupool.DriverError, match="was reset"):
                pool.free_all_blocks()
            pool._validate()
        else:
            del pool
        assert (sim.held_bytes(), sim.reserved_address_bytes(), sim.violations()) == (64 * M, 0, [])
        """,
        args=[backend, ending],
    )


def test_a_wait_passes_over_a_gpu_that_another_thread_drives(cupy, sim, make_pool):
    pool = make_pool()

    def other_rank():
        with cupy.cuda.Device(1):
            block = allocate(pool, 8 * M, value=5)
            return block, Read(block)

    with ThreadPoolExecutor(1) as thread:
        block, read = thread.submit(other_rank).result()
        cycle(pool, 8 * M)
        pool.free_all_blocks()
    assert pool.total_bytes() == 0 and read.values() != {5} and block  # its work, a collective perhaps, is still queued


def test_a_wait_covers_such_a_gpu_once_it_has_used_a_block(cupy, sim, make_pool):
    pool = make_pool()
    blocks = [allocate(pool, 8 * M, value=5)]
    sim.drain()

    def other_rank():
        with cupy.cuda.Device(1):
            pool.malloc(512)
            read = Read(blocks[0])
            blocks.clear()
            return read

    with ThreadPoolExecutor(1) as thread:
        read = thread.submit(other_rank).result()
    pool.free_all_blocks()
    assert pool.total_bytes() == 0 and read.values() == {5}


@pytest.mark.parametrize("cached", [False, True])
def test_a_thread_that_had_no_context_keeps_the_primary_one(cupy, make_pool, cached):
    pool = make_pool()
    cycle(pool, 8 * M if cached else 512)

    def allocate_and_look(part):
        part.malloc(8 * M)
        return cupy.cuda.driver.ctxGetCurrent()

    for part, context in (pool, cupy.cuda.driver.ctxGetCurrent()), (pool.device(1), 0):
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(allocate_and_look, part).result() == context


@pytest.mark.parametrize("then", ["trim", "reuse"])
def test_work_in_a_context_that_is_not_primary_is_waited_for(cupy, sim, then):
    pool, driver, context = cupool.MemoryPool("vmm", limit=8 * M), ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    cycle(pool, 8 * M)
    sim.drain()
    assert driver.cuCtxCreate_v2(ctypes.byref(context), 0, 0) == 0
    read = Read(allocate(pool, 8 * M, value=5))
    assert driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p())) == 0
    if then == "trim":
        pool.free_all_blocks()
    else:
        with stream():
            assert contents(allocate(pool, 8 * M, value=6)) == {6}
    sim.drain()
    assert read.values() == {5} and driver.cuCtxDestroy_v2(context) == 0
    cycle(pool, 8 * M)
    pool.free_all_blocks()


def test_a_failed_pop_after_a_wait_leaves_no_other_context_current(cupy, sim):
    pool, driver, context = cupool.MemoryPool("vmm"), ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    cycle(pool, 8 * M)
    primary = cupy.cuda.driver.ctxGetCurrent()
    assert driver.cuCtxCreate_v2(ctypes.byref(context), 0, 0) == 0
    cycle(pool, 8 * M)
    assert driver.cuCtxPopCurrent_v2(None) == 0
    sim.fail("cuCtxPopCurrent")
    pool.free_all_blocks()
    assert (cupy.cuda.driver.ctxGetCurrent(), pool.total_bytes()) == (primary, 0)
    assert driver.cuCtxDestroy_v2(context) == 0


def test_a_thread_with_no_context_keeps_none_when_no_pop_works(cupy, sim):
    part = cupool.MemoryPool().device(1)

    def allocate_and_look():
        sim.fail("cuCtxPopCurrent", forever=True)
        part.malloc(8 * M)
        sim.fail("cuCtxPopCurrent", 2**62)
        return cupy.cuda.driver.ctxGetCurrent()

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(allocate_and_look).result() == 0


def test_a_driver_that_is_not_ready_is_waited_for(sim):
    sim.configure(not_ready=True)
    pool = cupool.MemoryPool()
    blocks = [allocate(pool, 64 * M, value=value) for value in range(6)]
    del blocks[::2]
    blocks.append(allocate(pool, 192 * M, value=9))
    assert [contents(block) for block in blocks] == [{1}, {3}, {5}, {9}] and pool.backend == "vmm"


@pytest.mark.parametrize("call", ["cuMemMap", "cuMemSetAccess"])
def test_a_driver_that_is_never_ready_to_map_still_gives_plain_memory(sim, call):
    pool = cupool.MemoryPool()
    kept = allocate(pool, 8 * M, value=2)
    sim.fail(call, forever=True, error=600)
    more = allocate(pool, 8 * M, value=3)
    assert (contents(kept), contents(more), sim.held_bytes()) == ({2}, {3}, 16 * M)


def test_a_pair_that_cannot_be_peers_costs_only_those_two_the_vmm_backend(sim):
    sim.configure(not_peers=[(2, 3)])
    pool = cupool.MemoryPool()
    assert [pool.device(id).backend for id in range(4)] == ["vmm", "vmm", "malloc", "malloc"]


def test_a_ninth_peer_is_reported_and_not_asked_for_again():
    result = run_python(
        """
        import cupool, cupool.sim as sim, cupy
        sim.enable(devices=10)
        cupy.cuda.Device(9).use()
        cupy.cuda.runtime.free(0)
        cupy.cuda.Device(0).use()
        pool = cupool.MemoryPool("vmm")
        blocks = [pool.malloc(2**21)]
        sim.reset()
        blocks.append(pool.malloc(2**21))
        print(sim.calls()["cuMemSetAccess"])
        """
    )
    assert result.stdout == "1\n" and result.stderr.count("would not let devices [8] use the memory of gpu0") == 1


def test_addresses_are_reserved_in_proportion_to_need(sim):
    pools = [cupool.MemoryPool() for _ in range(200)]
    blocks = [pool.malloc(100) for pool in pools]
    assert sim.reserved_address_bytes() <= len(blocks) * 128 * M


def test_a_job_runs_where_addresses_are_scarce(sim):
    sim.configure(capacity="1GiB", address_space="1536MiB", data=False)
    pool, draw, blocks = cupool.MemoryPool(), random.Random(0), [None] * 4
    for _ in range(300):
        index = draw.randrange(4)
        blocks[index] = None
        blocks[index] = pool.malloc(draw.randrange(1, 200) * M)
    assert pool.backend == "vmm"


def test_most_of_rlimit_as_is_left_to_the_program():
    result = run_python(
        """
        import resource, cupool, cupool.sim as sim, cupy
        sim.enable(data=False)
        pool = cupool.MemoryPool()
        pool.malloc(0)
        with open("/proc/self/statm") as file:
            used = int(file.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**33, resource.RLIM_INFINITY))
        pool.malloc(2**28)
        print(sim.reserved_address_bytes() <= 2**30 + 2**21)
        """
    )
    assert result.stdout == "True\n"


@pytest.mark.parametrize("then", ["trim", "offload", "reuse on another stream"])
def test_a_peers_read_is_waited_for_though_the_pool_never_saw_it(cupy, sim, then):
    pool = cupool.MemoryPool("vmm")
    blocks = [allocate(pool, 8 * M, value=5)]
    sim.drain()

    def read_there():
        with cupy.cuda.Device(1):
            pool.malloc(512)
            return Read(blocks[0])

    with ThreadPoolExecutor(1) as thread:
        read = thread.submit(read_there).result()
        task = Path("/proc/self/task", str(thread.submit(threading.get_native_id).result()))
        if then == "offload":  # the thread lives on, and drives the peer
            pool.offload()
    while task.exists():  # a join returns a moment before the thread has ended
        time.sleep(0.001)
    blocks.clear()
    if then == "trim":
        pool.free_all_blocks()
    with stream():
        assert contents(allocate(pool, 8 * M, value=6)) == {6}
    sim.drain()
    assert read.values() == {5}
