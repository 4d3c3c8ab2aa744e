"""Driver calls and host allocations that fail under CuPy. tests/native/faults.c tries every single call."""

import contextlib
import ctypes
import threading
from collections import Counter

import cupy
import pytest
from proof.program import BACKENDS, MIB, MODES, Program
from support import run_python, unwind_contexts

import cupool
from cupool import sim
from cupool._native import lib

CAPACITY = 48 * MIB
NEVER = 2**62


class DriverFault:
    """Fails a call only while the pool is at work, since the program's own calls have to succeed."""

    def __init__(self, name, nth, forever):
        self.name, self.left, self.forever, self.calls = name, nth, forever, Counter()

    @contextlib.contextmanager
    def __call__(self):
        before = sim.calls()
        sim.fail(self.name, self.left, self.forever)
        try:
            yield
        finally:
            sim.fail(self.name, NEVER)
            made = sim.calls() - before
            self.calls += made
            self.left -= made[self.name]
            if self.left < 1:
                self.left = 1 if self.forever else NEVER


def scenario(program, errors, capture=True):
    """Reaches a lane, other streams' memory, a full device, a capture and a trim. It carries on past any error."""

    def attempt(step, *arguments):
        try:
            return step(*arguments) if None not in arguments else None
        except (cupool.DriverError, MemoryError) as error:
            errors.append(str(error))
        except cupy.cuda.runtime.CUDARuntimeError:
            pass  # CuPy's own look-up of the current device, which the pool's methods make

    def use(lane, size):
        attempt(program.free, attempt(program.allocate, lane, size), lane)

    legacy, first, second, external = program.lanes
    attempt(program.allocate, legacy, 1000)
    shared, fence = attempt(program.allocate, first, 8 * MIB), attempt(program.allocate, external, 8 * MIB)
    attempt(program.read, shared, second)
    attempt(program.free, shared, first)
    second.finish()
    use(second, 16 * MIB)
    attempt(program.free, fence, external)
    use(first, 40 * MIB)
    attempt(program.call, legacy, program.pool.stats)
    attempt(program.call, legacy, program.pool.free_all_blocks)
    use(first, 30 * MIB)
    if not capture:
        return
    if program.pinned:
        first.finish()  # during a capture, a pinned pool waits for no other stream
    program.begin_capture(second, MODES[-1])
    attempt(program.allocate, second, 20 * MIB)
    graph = program.end_capture()
    attempt(program.allocate, first, 2 * MIB)
    attempt(program.launch, graph, second)
    program.drop_graph(graph)


def start(backend, around_pool):
    sim.configure(capacity=CAPACITY)
    program = Program(backend, around_pool, limit=CAPACITY)
    for kind in ("legacy", "non_blocking", "non_blocking", "external"):
        program.add_lane(kind)
    return program


def check_recovery(program):
    """Live blocks kept their data, all the memory can be had again, and none is left once the pool is dropped."""
    try:
        program.around_pool = contextlib.nullcontext
        program.finish()
        for block in list(program.blocks):
            program.free(block, program.lanes[0])
        program.allocate(program.lanes[1], CAPACITY)
        program.finish()
    finally:
        left = program.close()
    assert left == {}


@pytest.fixture
def thread_state(sim):
    """A call that fails for good can leave this thread in relaxed capture mode, or with contexts pushed."""
    yield
    unwind_contexts()
    ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(0)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_failed_driver_call_is_named_and_harms_nothing(sim, thread_state, backend):
    census, errors = DriverFault("cuInit", NEVER, False), []
    program = start(backend, census)
    scenario(program, errors)
    check_recovery(program)
    assert not errors
    named = set()
    for name, count in sorted(census.calls.items()):
        for nth, forever in [(count, False), (1, True)]:
            program, errors = start(backend, DriverFault(name, nth, forever)), []
            # A wait beside a capture makes an allocation of one byte, and gives that up if cuMemFree refuses. The
            # page would be missing from later tests, so that case is left to faults.c, which can free it.
            scenario(program, errors, capture=name != "cuMemFree")
            check_recovery(program)
            for message in errors:
                assert f"{name} failed with CUDA_ERROR" in message or "memory" in message or "not start" in message
            named.update(name for message in errors if name in message)
    assert named >= {"cuCtxSynchronize", "cuStreamIsCapturing", "cuStreamGetId"}


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_failed_host_allocation_is_a_memory_error_and_harms_nothing(sim, backend):
    """Failing for good, the nth allocation must cause an error as long as the scenario makes that many."""
    for nth in range(1, 100):
        for forever in (False, True):
            program, errors = start(backend, contextlib.nullcontext), []
            lib.cp_fail_host_allocation(nth, forever)
            try:
                scenario(program, errors)
            except MemoryError as error:  # the capture could not be announced
                errors.append(str(error))
            finally:
                lib.cp_fail_host_allocation(0, False)
            check_recovery(program)
            assert all("memory" in message for message in errors)
        if not errors:
            break
    assert nth > 10 and not errors


def test_a_pool_that_cannot_be_made_is_a_memory_error(sim):
    lib.cp_fail_host_allocation(1, False)
    with pytest.raises(MemoryError, match="out of host memory"):
        cupool.MemoryPool()


def test_nothing_is_unmapped_while_the_driver_will_not_say_which_peers_are_active(sim):
    program = Program("vmm")
    own, peer = program.add_lane("non_blocking"), program.add_lane("non_blocking", device=1)
    block = program.allocate(own, 8 * MIB)
    program.read(block, peer, record=False)
    program.free(block, own)
    sim.fail("cuDevicePrimaryCtxGetState", 2)
    with pytest.raises(cupool.DriverError, match="cuDevicePrimaryCtxGetState"):
        program.pool.free_all_blocks()
    program.finish()
    assert program.close() == {}


@pytest.mark.parametrize("backend", ["vmm", "pinned"])
def test_a_free_on_a_device_that_the_driver_will_not_name_is_safe(sim, backend):
    program = Program(backend, contextlib.nullcontext)
    own, peer = program.add_lane("non_blocking"), program.add_lane("non_blocking", device=1)
    block = program.allocate(own, 8 * MIB)
    own.finish()
    program.read(block, peer, record=False)
    program.around_pool = DriverFault("cuCtxGetDevice", 1, True)
    program.free(block, peer)
    program.around_pool = contextlib.nullcontext
    program.allocate(own, 8 * MIB)
    own.finish()
    sim.drain()
    program.finish()
    assert program.close() == {}


def test_a_peer_is_awaited_if_the_driver_will_not_say_whether_it_has_access(sim):
    program = Program("vmm")
    own, peer = program.add_lane("non_blocking"), program.add_lane("non_blocking", device=1, threaded=True)
    program.allocate(peer, MIB)
    block = program.allocate(own, 8 * MIB)
    program.read(block, peer, record=False)
    program.free(block, own)
    sim.fail("cuPointerGetAttribute", forever=True)
    asked = sim.calls()["cuPointerGetAttribute"]
    program.pool.device(0).free_all_blocks()
    assert sim.calls()["cuPointerGetAttribute"] > asked
    assert program.pool.device(0).total_bytes() == 0
    program.finish()
    assert program.close() == {}


def test_a_trim_is_put_off_while_the_driver_will_not_say_whether_a_stream_captures(sim):
    pool, stream = cupool.MemoryPool(), cupy.cuda.Stream(non_blocking=True)
    with stream:
        pool.malloc(8 * MIB)
    waits = sim.waits()
    sim.fail("cuStreamIsCapturing", forever=True)
    pool.free_all_blocks()
    assert (sim.waits(), pool.total_bytes()) == (waits, 8 * MIB)
    sim.fail("cuStreamIsCapturing", NEVER)
    pool.malloc(512)
    assert pool.total_bytes() == 2 * MIB


def test_a_graph_that_can_be_watched_at_the_second_try_gives_its_memory_back(sim):
    program = Program("vmm")
    lane = program.add_lane("non_blocking")
    sim.fail("cuGraphRetainUserObject")
    program.begin_capture(lane, MODES[0])
    program.free(program.allocate(lane, 8 * MIB), lane)
    graph = program.end_capture()
    assert sim.calls()["cuGraphRetainUserObject"] == 2
    program.pool.free_all_blocks()
    program.launch(graph, lane)
    program.finish()
    assert program.close() == {}


def test_a_graph_that_cannot_be_watched_keeps_its_inputs_and_gets_no_new_memory():
    """Such a graph counts as living for ever, so it has a process of its own."""
    code = """
        import cupool.sim
        cupool.sim.enable()
        from blocks import M, allocate, stream

        pool = cupool.MemoryPool()
        with stream() as capturing:
            block = allocate(pool, 8 * M, value=1)
            cupool.sim.fail("cuGraphRetainUserObject", forever=True)
            capturing.begin_capture()
            try:
                pool.malloc(M)
            except cupool.DriverError as error:
                print("cuGraphRetainUserObject failed" in str(error))
            del block
            graph = capturing.end_capture()
        pool.free_all_blocks()
        print(pool.used_bytes(), pool.total_bytes() // M)
    """
    assert run_python(code).stdout == "True\n0 8\n"


@pytest.mark.parametrize("call", ["cuMemMap", "cuMemSetAccess"])
def test_an_array_that_cannot_be_mapped_back_returns_when_the_driver_allows(sim, call):
    program = Program("vmm")
    lane = program.add_lane("non_blocking")
    program.allocate(lane, 2 * MIB)
    program.pool.offload()
    sim.fail(call, 2, forever=True)  # the first is for the copy
    with pytest.raises(cupool.DriverError, match=f"{call} failed.*The data is kept"):
        program.pool.restore()
    with pytest.raises(cupool.DriverError, match="The data is kept"):
        program.pool.malloc(MIB)
    sim.fail(call, NEVER)
    program.allocate(lane, MIB)
    for thread in threading.enumerate():
        if thread.name == "cupool repair":  # it holds the pool while it looks
            thread.join()
    program.finish()
    assert program.close() == {}
