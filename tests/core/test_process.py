"""Threads, the collector, fork, exit and the life of a pool."""

import ast
import contextlib
import functools
import gc
import random
import threading
from pathlib import Path

import pytest
from blocks import G, K, M, OutOfMemoryError, Read, allocate, contents, cycle, disjoint, stream, write
from support import run_python

import cupool
from cupool._native import lib

pytestmark = pytest.mark.sanitized

START = """
import os, threading
import cupool, cupool.sim
cupool.sim.enable()
import cupy
"""


def run_threads(*works):
    failures = []

    def guarded(work):
        try:
            work()
        except BaseException as error:
            failures.append(error)

    threads = [threading.Thread(target=guarded, args=[work], daemon=True) for work in works]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures


def test_cupy_2074_the_collector_frees_from_any_thread(make_pool):
    pool, thresholds = make_pool(), gc.get_threshold()

    def work():
        with stream():
            for step in range(150):
                garbage = [allocate(pool, 512 << step % 13, value=step), pool.malloc(K)]
                garbage.append(garbage)
                assert contents(garbage[0]) == {step}

    gc.set_threshold(1)
    try:
        run_threads(*[work] * 8)
    finally:
        gc.set_threshold(*thresholds)
    gc.collect()
    assert pool.used_bytes() == 0


def test_cupy_105_threads_run_out_of_memory_while_another_trims(sim, make_pool):
    sim.configure(data=False)
    pool, live, lock = make_pool(G), {}, threading.Lock()

    def work(name):
        draw = random.Random(name)
        for _ in range(15):
            with contextlib.suppress(OutOfMemoryError):
                block = pool.malloc(draw.randint(1, 300) * M)
                with lock:
                    live[name] = block
                    assert disjoint(live.values())

    def trim():
        for _ in range(100):
            pool.free_all_blocks()

    run_threads(*[functools.partial(work, name) for name in range(8)], trim)
    assert pool.used_bytes() == sum(block.mem.size for block in live.values()) > 0
    assert pool.total_bytes() == sim.held_bytes()


@pytest.mark.own_interpreter
def test_chainer_1087_a_forked_child_is_told_to_use_spawn():
    result = run_python(
        START
        + """
pool = cupool.install()
x, pinned, host = cupy.empty(1000), cupy.cuda.alloc_pinned_memory(100), cupool.host_pool().empty(10)
if not os.fork():
    before = cupool.sim.calls()
    del x, pinned, host
    assert cupool.sim.calls() == before
    for call in (lambda: pool.malloc(8), pool.free_all_blocks, lambda: cupool.MemoryPool().malloc(8)):
        try:
            call()
        except cupool.DriverError as error:
            print("spawn" in str(error))
    print(cupool.host_pool().pinned, cupool.host_pool().zeros(3).sum(), flush=True)
    os._exit(0)
assert os.wait()[1] == 0 and pool.malloc(8).ptr
"""
    )
    assert result.stdout.split() == ["True", "True", "True", "False", "0.0"]


@pytest.mark.parametrize("variables", [{}, {"CUPOOL_HOOK": "public"}, {"CUPOOL_DEBUG": "1"}])
@pytest.mark.own_interpreter
def test_rmm_2366_exit_is_clean(variables):
    result = run_python(
        START
        + """
import atexit
atexit.register(lambda: print(cupy.empty(10).size))
pool = cupool.install()
kept, pinned, host = cupy.empty(1000), cupy.cuda.alloc_pinned_memory(100), cupool.host_pool().empty(10)
with cupy.cuda.Stream():
    garbage = [cupy.empty(10**6)]
garbage.append(garbage)
orphan = cupool.MemoryPool().malloc(100)
started = threading.Event()
def churn():
    while True:
        cupy.empty(10**6), pool.free_all_blocks(), started.set()
threading.Thread(target=churn, daemon=True).start()
started.wait()
""",
        variables,
    )
    assert (result.stdout, result.stderr) == ("10\n", "")


def test_rmm_2366_a_dropped_pool_goes_with_its_last_block(sim, make_pool):
    pool, before = make_pool(), sim.live_objects()
    cycle(pool, 64 * M, stream())
    block = allocate(pool, 8 * M, stream(), value=3)
    pool.device(0).stats()
    del pool
    sim.drain()
    assert contents(block) == {3}
    del block
    assert (sim.held_bytes(), sim.reserved_address_bytes(), sim.live_objects()) == (0, 0, before)


@pytest.mark.parametrize("explicit", [False, True])
def test_an_unwinding_exception_survives_a_free(cupy, make_pool, explicit):
    pool = make_pool()
    with stream() if explicit else cupy.cuda.Stream.null:
        address = cycle(pool, M)
        with pytest.raises(ZeroDivisionError):
            [pool.malloc(M), 1 / 0]
        assert (pool.used_bytes(), cycle(pool, M)) == (0, address)


def test_a_block_that_dies_with_its_thread_is_reused_safely(sim, make_pool):
    pool, local, reads = make_pool(), threading.local(), []

    def work():
        stream().use()
        local.block = write(pool.malloc(8 * M), 5)
        reads.append(Read(local.block))

    run_threads(work)
    assert pool.used_bytes() == 0 and contents(allocate(pool, 8 * M, value=6)) == {6}
    sim.drain()
    assert reads[0].values() == {5}


def test_a_host_callback_can_free_a_block_during_a_trim(sim, make_pool):
    pool, busy = make_pool(), stream()
    blocks = [allocate(pool, 8 * M)]
    cycle(pool, 64 * M)
    busy.launch_host_func(lambda held: held.clear(), blocks)
    run_threads(pool.free_all_blocks)
    assert pool.used_bytes() == 0
    # A callback may not call CUDA at all, but a free cannot know where it runs. It does nothing but ask.
    # CuPy's runtime asks for the version if this is the first error that it has to name.
    questions = {"cuCtxGetCurrent", "cuDeviceGetCount", "cuDriverGetVersion"}
    assert {violation.split(":")[0] for violation in sim.violations()} <= questions


def test_the_stub_declares_exactly_what_the_core_has():
    stub = ast.parse(Path(cupool.__file__).with_name("_core.pyi").read_text())
    (library,) = (node for node in stub.body if getattr(node, "name", "") == "_Library")
    declared = {node.name for node in library.body if isinstance(node, ast.FunctionDef)}
    assert declared == {name for name in dir(lib) if name.startswith("cp_")}
