"""cupool.h, from C, from C++ and through ctypes, beside CuPy."""

import concurrent.futures
import ctypes
import gc
import os
import subprocess
import weakref
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import pytest
from support import run_python

import cupool
from cupool._native import lib
from cupool.plan import planned

pytestmark = pytest.mark.sanitized

MIB = 2**20
OK, OUT_OF_MEMORY, NOT_INSTALLED, INVALID_POINTER, INVALID_DEVICE, DRIVER, FORKED = range(7)


def malloc(c, size, device=0, stream=None):
    pointer = c_void_p()
    assert c.cupool_malloc(byref(pointer), size, device, stream) == OK, c.cupool_last_error()
    return pointer.value


@pytest.fixture
def raw_stream(cupy):
    """Makes handles that no CuPy object owns."""
    made = []

    def make():
        made.append(cupy.cuda.runtime.streamCreateWithFlags(cupy.cuda.runtime.streamNonBlocking))
        return made[-1]

    yield make
    for stream in made:
        cupy.cuda.runtime.streamDestroy(stream)


@pytest.fixture(params=["c", "torch"])
def api(request, c):
    """(allocate, free, record_stream) of either interface, on device 0."""

    def succeed(status):
        assert status == OK, c.cupool_last_error()

    if request.param == "c":
        return (
            lambda size, stream: malloc(c, size, 0, stream),
            lambda pointer, stream: succeed(c.cupool_free(pointer, 0, stream)),
            lambda pointer, stream: succeed(c.cupool_record_stream(pointer, 0, stream)),
        )
    return (
        lambda size, stream: c.cupool_torch_alloc(size, 0, stream),
        lambda pointer, stream: c.cupool_torch_free(pointer, 0, 0, stream),
        c.cupool_torch_record_stream,
    )


def read(cupy, pointer, size, stream=0):
    runtime, host = cupy.cuda.runtime, np.empty(size, "u1")
    runtime.memcpyAsync(host.ctypes.data, pointer, size, runtime.memcpyDeviceToHost, stream)
    runtime.streamSynchronize(stream)
    return host


def test_c_and_cupy_reuse_each_others_memory(pool, c, cupy):
    pointer = malloc(c, 64 * MIB)
    live, held = c_size_t(), c_size_t()
    assert c.cupool_usage(0, byref(live), byref(held)) == OK
    assert (live.value, held.value) == (pool.used_bytes(), pool.total_bytes()) == (64 * MIB, 64 * MIB)
    assert c.cupool_free(pointer, 0, None) == OK
    assert cupy.empty(64 * MIB, "u1").data.ptr == pointer
    assert malloc(c, 64 * MIB) == pointer
    assert c.cupool_free(pointer, 0, None) == c.cupool_trim(0) == OK
    assert pool.total_bytes() == 0
    assert c.cupool_api_version() == 1


def test_each_device_has_its_pool(pool, c):
    pointer = malloc(c, 4096, device=2)
    assert [pool.device(device).used_bytes() for device in (0, 2)] == [0, 4096]
    assert c.cupool_free(pointer, 2, None) == OK
    assert pool.device(2).used_bytes() == 0


def test_bad_pointers_harm_nothing(pool, c, cupy):
    array, block, freed = cupy.asarray(np.arange(1000)), malloc(c, 4096), malloc(c, 0)
    assert c.cupool_free(freed, 0, None) == OK
    before = pool.stats()
    for pointer in (None, freed, array.data.ptr, block + 512, 1, 2**64 - 512):
        assert c.cupool_free(pointer, 0, None) == INVALID_POINTER
        assert b"null" in c.cupool_last_error() or f"{pointer:#x}".encode() in c.cupool_last_error()
        c.cupool_torch_free(pointer, 4096, 0, None)
    for pointer in (None, freed, 1):
        assert c.cupool_record_stream(pointer, 0, None) == INVALID_POINTER
        c.cupool_torch_record_stream(pointer, None)
    assert c.cupool_malloc(None, 8, 0, None) == INVALID_POINTER
    assert pool.stats() == before
    pool._validate()
    assert np.array_equal(array.get(), np.arange(1000))
    assert c.cupool_free(block, 0, None) == OK


@pytest.mark.parametrize("device", [-1, 4, 64, 2**31 - 1])
def test_a_bad_device_is_refused(pool, c, device):
    pointer, block = c_void_p(7), malloc(c, 8)
    assert c.cupool_malloc(byref(pointer), 8, device, None) == INVALID_DEVICE
    assert pointer.value is None and f"no device {device}".encode() in c.cupool_last_error()
    assert c.cupool_free(block, device, None) == c.cupool_record_stream(block, device, None) == INVALID_DEVICE
    assert c.cupool_trim(device) == c.cupool_usage(device, None, None) == INVALID_DEVICE
    assert c.cupool_free(block, 0, None) == OK


def test_out_of_memory_is_a_status(pool, c):
    pool.set_limit(64 * MIB)
    block = malloc(c, 48 * MIB)
    for size in (32 * MIB, 2**64 - 1):
        assert c.cupool_malloc(byref(c_void_p()), size, 0, None) == OUT_OF_MEMORY
        assert b"48.00 MiB is live" in c.cupool_last_error() and b"limit is 64.00 MiB" in c.cupool_last_error()
    assert c.cupool_free(block, 0, None) == c.cupool_free(malloc(c, 32 * MIB), 0, None) == OK


def test_an_idle_arena_gives_way_to_c(pool, c, cupy):
    function = planned(lambda: cupy.empty(48 * MIB, "u1").size)
    function(), function()
    pool.set_limit(64 * MIB)
    assert function.stats().arena_bytes == 48 * MIB
    assert c.cupool_free(malloc(c, 48 * MIB), 0, None) == OK


def test_the_limit_counts_older_arrays_for_c_until_they_die(pool, c, cupy):
    older = cupy.empty(48 * MIB, "u1")
    cupool.install(limit=64 * MIB)
    assert c.cupool_malloc(byref(c_void_p()), 48 * MIB, 0, None) == OUT_OF_MEMORY
    del older
    assert c.cupool_free(malloc(c, 48 * MIB), 0, None) == OK


def test_every_host_allocation_may_fail(pool, c):
    """Enough blocks to make the table of loans grow."""
    blocks, refusals = [], 0
    while len(blocks) < 3000:
        pointer = c_void_p()
        lib.cp_fail_host_allocation(1, True)
        status = c.cupool_malloc(byref(pointer), 512, 0, None)
        lib.cp_fail_host_allocation(0, False)
        assert status in (OK, OUT_OF_MEMORY)
        refusals += status
        blocks.append(pointer.value or malloc(c, 512))
    assert refusals > 3 and len(set(blocks)) == 3000
    np.random.default_rng(0).shuffle(blocks)
    assert [c.cupool_free(block, 0, None) for block in blocks] == [OK] * 3000
    assert pool.used_bytes() == 0


def test_blocks_outlive_their_installation(sim, c, cupy):
    assert c.cupool_malloc(byref(c_void_p()), 8, 0, None) == NOT_INSTALLED
    assert b"cupool.install()" in c.cupool_last_error()
    first = weakref.ref(cupool.install(limit="1GiB"))
    old = malloc(c, 8 * MIB)
    cupy.cuda.runtime.memset(old, 7, 8 * MIB)
    second = cupool.install("malloc")
    new = malloc(c, 4 * MIB)
    assert (first().used_bytes(), second.used_bytes()) == (8 * MIB, 4 * MIB)
    cupool.uninstall()
    gc.collect()
    assert c.cupool_malloc(byref(c_void_p()), 8, 0, None) == c.cupool_trim(0) == NOT_INSTALLED
    assert (read(cupy, old, 8 * MIB) == 7).all()
    assert c.cupool_free(old, 0, None) == c.cupool_free(new, 0, None) == OK
    assert first().total_bytes() == second.total_bytes() == 0
    cupool.uninstall()
    gc.collect()
    assert first() is None


def test_a_busy_streams_block_goes_only_to_that_stream(pool, api, cupy, raw_stream):
    allocate, free, _ = api
    one, other = raw_stream(), raw_stream()
    pointer = allocate(8 * MIB, one)
    cupy.cuda.runtime.memsetAsync(pointer, 1, 8 * MIB, one)
    free(pointer, one)
    elsewhere = allocate(8 * MIB, other)
    assert elsewhere != pointer == allocate(8 * MIB, one)
    free(pointer, one)
    free(elsewhere, other)


@pytest.mark.parametrize("readers", [1, 3])
@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize("cupys", [False, True])
def test_record_stream_keeps_a_block_for_its_readers(pool, api, cupy, raw_stream, readers, trusted, cupys):
    allocate, free, record = api
    runtime, size = cupy.cuda.runtime, 8 * MIB
    # A trusted stream must never be destroyed.
    streams = [runtime.streamCreateWithFlags(1) if trusted else raw_stream() for _ in range(readers)]
    copies = [cupy.empty(size, "u1") for _ in streams]
    owner = cupy.empty(size, "u1") if cupys else None
    pointer = owner.data.ptr if cupys else allocate(size, None)
    runtime.memset(pointer, 1, size)
    runtime.deviceSynchronize()
    for stream, copy in zip(streams, copies, strict=True):
        if trusted:
            lib.cp_capi_trust_stream(stream, 0)
        record(pointer, stream)
        runtime.memcpyAsync(copy.data.ptr, pointer, size, runtime.memcpyDeviceToDevice, stream)
    owner = None if cupys else free(pointer, None)
    successor = cupy.empty(size, "u1")
    successor.data.memset(2, size)
    runtime.streamSynchronize(0)
    assert all((read(cupy, copy.data.ptr, size, s) == 1).all() for s, copy in zip(streams, copies, strict=True))

    if record.__name__ == "cupool_torch_record_stream" and not trusted:  # which device the stream is on cannot be told
        return
    # Once the readers have finished, the memory is used again without waiting for a shortage.
    held = pool.total_bytes()
    del successor
    both = cupy.empty(size, "u1"), cupy.empty(size, "u1")
    assert pointer in [array.data.ptr for array in both] and pool.total_bytes() <= max(held, pool.used_bytes())


def test_a_block_freed_on_another_stream_waits_for_both_and_comes_back(pool, c, cupy, raw_stream):
    runtime, size, stream = cupy.cuda.runtime, 8 * MIB, raw_stream()
    pointer = malloc(c, size, 0, stream)
    runtime.memsetAsync(pointer, 1, size, stream)
    assert c.cupool_free(pointer, 0, None) == OK
    array = cupy.asarray(np.full(size, 2, "u1"))
    runtime.deviceSynchronize()
    assert array.data.ptr != pointer == malloc(c, size, 0, stream) and (array.get() == 2).all()
    assert c.cupool_free(pointer, 0, stream) == OK


def test_pytorch_may_destroy_an_external_stream_before_its_tensors(pool, c, cupy):
    """The simulator fails the test if the dead handle reaches it."""
    stream = cupy.cuda.runtime.streamCreate()
    pointer = c.cupool_torch_alloc(8 * MIB, 0, stream)
    cupy.cuda.runtime.streamDestroy(stream)
    c.cupool_torch_free(pointer, 8 * MIB, 0, stream)
    c.cupool_torch_reset()
    assert pool.total_bytes() == 0


def test_pytorchs_default_stream_may_be_another_devices(pool, c, cupy):
    runtime, size = cupy.cuda.runtime, 8 * MIB
    pointer = c.cupool_torch_alloc(size, 0, None)
    with cupy.cuda.Device(1):
        runtime.memsetAsync(pointer, 1, size, 0)
    c.cupool_torch_record_stream(pointer, None)
    c.cupool_torch_free(pointer, size, 0, None)
    assert cupy.empty(size, "u1").data.ptr != pointer


def test_a_capture_keeps_its_blocks_and_is_not_disturbed(pool, api, c, cupy, raw_stream):
    allocate, free, _ = api
    runtime, stream = cupy.cuda.runtime, raw_stream()
    free(allocate(4 * MIB, None), None)
    assert c.cupool_begin_capture(0, stream) == OK
    runtime.streamBeginCapture(stream, runtime.streamCaptureModeGlobal)
    pointer = allocate(8 * MIB, stream)
    runtime.memsetAsync(pointer, 1, 8 * MIB, stream)
    free(pointer, stream)
    assert c.cupool_trim(0) == OK
    graph = runtime.streamEndCapture(stream)
    c.cupool_end_capture(stream)
    pool.free_all_blocks()
    assert pool.total_bytes() >= 8 * MIB and pool.used_bytes() == 0
    runtime.graphDestroy(graph)
    pool.free_all_blocks()
    assert pool.total_bytes() == 0


@pytest.mark.parametrize("source", ["caller.c", "torch_caller.cpp"])
def test_native_threads_run_beside_cupy_while_the_pool_changes(sim, build, cupy, source):
    caller = ctypes.CDLL(build(source))
    pools = [cupool.install()]
    with concurrent.futures.ThreadPoolExecutor() as executor:
        faults, step = executor.submit(caller.churn_in_threads, 2000), 0
        while not faults.done() or step < 30:
            step += 1
            host = np.full(1 + step * 997 % 100_000, step)
            assert np.array_equal(cupy.asarray(host).get(), host)
            if step in (10, 20):
                pools.append(cupool.install(slack=step))
    cupool.uninstall()
    assert faults.result() == 0
    assert sum(pool.stats().hits + pool.stats().misses for pool in pools) >= 4 * 2000
    for pool in pools:
        pool._validate()
        assert pool.used_bytes() == 0


def test_native_threads_need_no_gil(pool, build):
    """PyDLL keeps the GIL for the whole call."""
    assert ctypes.PyDLL(build("caller.c")).churn_in_threads(200) == 0
    assert ctypes.PyDLL(build("torch_caller.cpp")).churn_in_threads(200) == 0


def test_of_racing_frees_one_succeeds(pool, c, build):
    blocks = (c_void_p * 2000)(*(malloc(c, 512) for _ in range(2000)))
    assert ctypes.CDLL(build("caller.c")).race_to_free(blocks, 2000) == 2000
    pool._validate()
    assert pool.used_bytes() == 0


def test_pytorch_gets_exceptions_and_never_null(sim, c, build):
    attempt = ctypes.CDLL(build("torch_caller.cpp")).try_allocate
    attempt.restype, attempt.argtypes = c_void_p, (c_size_t, c_int, c_char_p, c_size_t)

    def error_of(size, device=0):
        message = ctypes.create_string_buffer(512)
        assert attempt(size, device, message, len(message)) is None
        return message.value.decode()

    assert "call cupool.install()" in error_of(8)
    pool = cupool.install(limit="64MiB", libraries=[])
    assert error_of(96 * MIB).startswith("CUDA out of memory. Tried to allocate 96.00 MiB on device 0.")
    assert "no device 9" in error_of(8, 9)
    sim.fail("cuMemCreate", forever=True, error=999)
    sim.fail("cuMemAlloc", forever=True, error=999)
    assert "999" in error_of(MIB)
    sim.reset()
    assert error_of(0) == ""  # an empty tensor has no memory
    c.cupool_torch_free(attempt(MIB, 0, None, 0), MIB, 0, None)
    assert (pool.used_bytes(), pool.stats().peak_live_bytes) == (0, MIB)
    cupool.uninstall()


@pytest.mark.parametrize(
    "flags",
    [["-D_GLIBCXX_USE_CXX11_ABI=0"], [], ["-DOWN_CONSTRUCTOR"]],
    ids=["2.4 to 2.6", "2.7 to 2.12", "2.13 and later"],
)
@pytest.mark.own_interpreter
def test_each_layout_of_pytorchs_libraries_gets_its_own_error(tmp_path, flags):
    compiler = [os.environ.get("CXX", "c++"), "-shared", "-fPIC", *flags, Path(__file__).with_name("c10.cpp")]
    core, cuda = tmp_path / "libc10.so", tmp_path / "libc10_cuda.so"
    subprocess.run([*compiler, "-DCORE", f"-Wl,-soname,{core.name}", "-o", core], check=True)
    subprocess.run([*compiler, core, f"-Wl,-soname,{cuda.name},-rpath,{tmp_path}", "-o", cuda], check=True)
    result = run_python(
        """
        import ctypes, sys
        sys.modules["cupy"] = None
        import cupool, cupool.sim
        cupool.sim.enable()
        cupool.install(libraries=[])
        attempt = ctypes.CDLL(sys.argv[1]).out_of_memory_text
        attempt.restype = ctypes.c_char_p
        print(attempt(ctypes.CDLL(cupool.library_path()).cupool_torch_alloc, ctypes.c_size_t(2**40)))
        """,
        args=[cuda],
    )
    assert "CUDA out of memory. Tried to allocate 1.00 TiB" in result.stdout


@pytest.mark.own_interpreter
def test_fork_and_exit(build):
    result = run_python(
        """
        import ctypes, os, sys
        import cupool, cupool.sim
        cupool.sim.enable()
        cupool.install(cache_limit=0, libraries=[])
        c, caller, pointer = ctypes.CDLL(cupool.library_path()), ctypes.CDLL(sys.argv[1]), ctypes.c_void_p()

        def in_child(work):
            if not (child := os.fork()):
                os._exit(work())
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

        def allocate():
            return c.cupool_malloc(ctypes.byref(pointer), ctypes.c_size_t(2**23), 0, None)

        print(in_child(allocate), allocate(), in_child(allocate), in_child(lambda: c.cupool_free(pointer, 0, None)))
        caller.free_at_exit(pointer)
        """,
        args=[build("caller.c")],
        check=False,
    )
    assert (result.stdout.split(), result.returncode) == ([str(code) for code in (OK, OK, FORKED, FORKED)], 42)
