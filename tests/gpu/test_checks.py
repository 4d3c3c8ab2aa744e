"""The checks of `cupool doctor --check`, on the simulator: each passes on a sound driver, and fails on a faulty one."""

import contextlib
import ctypes
import functools
import gc
import importlib
import itertools
import os
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from gpu import faults
from gpu.faults import answers, ignored, refused, simulated
from support import run_python

from cupool.cli._doctor.checks import chunks, costs, data, driver, host, kernels, mappings, operations, streams
from cupool.cli._doctor.checks.catalogue import CHECKS
from cupool.cli._doctor.outcome import Feature, Outcome, Status
from cupool.cli._doctor.supervise import Results
from cupool.cli._doctor.verdict import judge

CSRC = Path(__file__).parents[2] / "csrc"
OPERATIONS = ("copies", "copies_2d", "kernel", "atomics", "textures", "fft", "matrix_product")
NO_BACKEND = None, "Keep CuPy's own pool"
MALLOC = "malloc", "set CUPOOL_BACKEND=malloc"
VMM = "vmm", "Use the vmm backend"
NO_GRAPHS = "vmm", "Do not capture CUDA graphs"
NO_COMPACTION = "vmm", 'Do not use compact="always"'
NO_HOST = "vmm", "Do not use overflow"
ONE_GPU = "vmm", "Give each process one GPU"
NO_CONTEXTS = "vmm", "Do not allocate in a context of your own"
PLACES = {"lane": MALLOC, "host": NO_HOST}

# A check, a fault that it must find, and the backend and advice that follow.
FAULTS = [
    ("description", answers("cuDeviceTotalMem_v2", 0, lambda arguments: 2**30), NO_BACKEND),
    ("new_thread", ignored("cuCtxPopCurrent_v2"), NO_BACKEND),
    ("new_thread", answers("cuCtxGetDevice", 0, lambda arguments: 1), NO_BACKEND),
    ("stream_ids", answers("cuStreamGetId", 1, lambda arguments: arguments[0]), NO_BACKEND),
    ("stream_ids", faults.stream_ids_keep_changing, NO_BACKEND),
    ("stream_query", ignored("cuStreamQuery"), NO_BACKEND),
    ("implicit_order", ignored("cuStreamGetFlags"), NO_BACKEND),
    ("implicit_order", faults.no_stream_blocks, NO_BACKEND),
    ("event_order", ignored("cuStreamWaitEvent"), NO_BACKEND),
    ("event_outlives_stream", ignored("cuEventRecord"), NO_BACKEND),
    ("blocking_event", faults.no_stream_blocks, NO_BACKEND),
    ("device_wait", faults.device_waits_miss_non_blocking_streams, NO_BACKEND),
    ("fence", faults.fences_miss_non_blocking_streams, NO_BACKEND),
    ("callback_thread", faults.callbacks_run_on_the_callers_thread, ("vmm", "inside a stream callback")),
    ("miss_during_capture", ignored("cuThreadExchangeStreamCaptureMode"), NO_GRAPHS),
    ("event_during_capture", ignored("cuEventRecord"), NO_GRAPHS),
    ("fence_during_capture", faults.a_fences_query_spoils_captures, NO_GRAPHS),
    ("capture_shows", ignored("cuStreamIsCapturing"), NO_GRAPHS),
    ("capture_shows", answers("cuStreamGetCaptureInfo_v3", 2, lambda arguments: 7), NO_GRAPHS),
    ("user_object", faults.graphs_do_not_keep_user_objects, NO_GRAPHS),
    ("free_waits", faults.freed_memory_is_reused_at_once("cuMemAlloc_v2", "cuMemFree_v2"), NO_CONTEXTS),
    ("managed", ignored("cuMemsetD8Async"), ("vmm", "Do not use the managed backend")),
    ("reservations", faults.a_second_mapping_is_other_memory, MALLOC),
    ("aliases", faults.a_second_mapping_is_other_memory, MALLOC),
    ("aliases", ignored("cuMemcpyDtoDAsync_v2"), MALLOC),
    ("map_under_a_kernel", faults.a_second_mapping_is_other_memory, MALLOC),
    ("unmap_under_a_kernel", faults.a_second_mapping_is_other_memory, MALLOC),
    ("map_while_busy", refused("cuMemSetAccess", driver.NOT_READY), MALLOC),
    ("memory_returns", faults.a_second_mapping_is_other_memory, MALLOC),
    ("memory_returns", faults.released_memory_never_returns, MALLOC),
    ("mapping_count", simulated(max_mappings=1000), MALLOC),
    ("mapping_count", faults.mappings_run_out_for_good, MALLOC),
    ("host_chunk", faults.host_chunks_are_on_the_device, NO_HOST),
    *(("host_probe", simulated(host_chunks=fault), NO_HOST) for fault in ("bad_kinds", "bad_seams", "refused_seams")),
    ("host_probe", ignored("cuThreadExchangeStreamCaptureMode"), NO_HOST),
    ("peer_grant", faults.peers_get_no_access, MALLOC),
    ("peer_access_shows", ignored("cuPointerGetAttribute"), ONE_GPU),
    ("peer_access_shows", refused("cuPointerGetAttribute", driver.INVALID_VALUE), ONE_GPU),
    ("peer_event", ignored("cuStreamWaitEvent"), ONE_GPU),
    ("pinned_free_waits", faults.freed_memory_is_reused_at_once("cuMemHostAlloc", "cuMemFreeHost"), ONE_GPU),
    ("pool_lanes", faults.the_pool_is_careless, MALLOC),
    *((f"{name}_vmm", faults.the_pool_is_careless, MALLOC) for name in ("handover", "trim", "full_device")),
    *((f"{name}_malloc", faults.the_pool_is_careless, VMM) for name in ("handover", "trim", "full_device")),
    *((f"graph_{backend}", faults.the_pool_is_careless, NO_GRAPHS) for backend in ("vmm", "malloc")),
    *(
        (f"{operation}_{place}", faults.operations_miss_the_second_chunk, expected)
        for operation in OPERATIONS
        for place, expected in PLACES.items()
    ),
    *((f"pointer_queries_{place}", faults.the_second_chunk_is_unknown, PLACES[place]) for place in PLACES),
    ("copies_lane", faults.a_second_mapping_is_other_memory, MALLOC),
    *(("copies_host", simulated(host_chunks=fault), NO_HOST) for fault in ("bad_kinds", "bad_seams", "refused_seams")),
    ("remap", ignored("cuMemcpyDtoDAsync_v2"), NO_COMPACTION),
    ("remap", faults.graphs_miss_a_new_chunk, NO_COMPACTION),
    ("remap_to_host", ignored("cuMemcpyDtoDAsync_v2"), NO_HOST),
    ("remap_to_host", faults.graphs_miss_a_new_chunk, NO_HOST),
    ("pool_compacts", faults.moving_loses_data("compact"), NO_COMPACTION),
    ("pool_offloads", faults.moving_loses_data("restore"), NO_HOST),
    ("pool_offloads", simulated(host_chunks="bad_kinds"), NO_HOST),
    ("full_device_compacts", faults.mapping_needs_free_memory, NO_COMPACTION),
    ("full_device_compacts", simulated(host_chunks="bad_seams"), NO_COMPACTION),
    ("full_device_overflows", faults.mapping_needs_free_memory, NO_HOST),
    ("full_device_overflows", simulated(host_chunks="bad_seams"), NO_HOST),
    ("time_mappings", refused("cuMemMap"), VMM),
    ("time_aliases", refused("cuMemMap"), VMM),
    ("time_host_mappings", refused("cuMemMap"), VMM),
    ("time_allocations", refused("cuMemGetInfo"), VMM),
    ("time_streams", refused("cuEventQuery"), VMM),
    ("time_fences", refused("cuCtxRecordEvent"), VMM),
    ("fork", ignored("cuInit"), VMM),
    ("other_context", answers("cuCtxGetId", 1, lambda arguments: 7), NO_CONTEXTS),
    ("other_context", ignored("cuMemcpy"), NO_CONTEXTS),
]
IN_THIS_PROCESS = [name for name, check in CHECKS.items() if not check.resets_context]  # see test_doctor_check.py

# The core's calls, each with the suffix of its symbol.
CORE_CALLS = {
    f"cu{name}": suffix
    for name, suffix in re.findall(r"^ +X\((\w+), (\w*), \(", (CSRC / "platform/driver.h").read_text(), re.MULTILINE)
}
CORE_SYMBOLS = {name + suffix for name, suffix in CORE_CALLS.items()} | {"cuStreamGetCaptureInfo_v3"}
# What a program does with the pool's memory, or with a capture that the pool has been at work in.
PROGRAMS_CALLS = {"cuMemcpy", "cuMemsetD8Async", "cuStreamEndCapture"}

# Kernels compute only in a process that asks for that from its start, so the checks that need them get their own.
KERNELS_COMPUTE = os.environ.get("CUPOOL_TEST_KERNELS") == "1"
NEED_KERNELS = ("aliases", "peer_grant", "remap", "kernel_", "atomics_", "fft_", "matrix_product_", "full_device_over")


def runs_here(name):
    return name.startswith(NEED_KERNELS) == KERNELS_COMPUTE


SOUND = list(filter(runs_here, IN_THIS_PROCESS))


@pytest.fixture
def run(sim, cupy, monkeypatch):
    """Runs a check, with fewer mappings than in the doctor. Whatever its outcome, it must give its memory back."""
    monkeypatch.setattr(mappings, "MOST_ALIASES", 4096)
    monkeypatch.setattr(mappings, "MOST_LANES", 128)

    def run_check(name):
        outcome = CHECKS[name].run()
        sim.reset()
        return outcome

    def memory_objects():
        gc.collect()
        for device in sim.active_contexts() & {0, 1}:
            with cupy.cuda.Device(device):
                cupy.get_default_memory_pool().free_all_blocks()
        cupy.get_default_pinned_memory_pool().free_all_blocks()
        return [sim.live_objects()[kind] for kind in ("handles", "mappings", "allocations", "reservations")]

    kernels.warm_up()
    before = memory_objects()
    yield run_check
    monkeypatch.undo()
    sim.configure(devices=4)
    sim.reset()
    assert memory_objects() == before, "the check left memory behind"


@pytest.fixture
def liar(sim, monkeypatch):
    with contextlib.ExitStack() as undo:
        yield faults.Liar(monkeypatch, undo)


@pytest.fixture
def textures(monkeypatch, cupy):
    """The simulator has none. These stand-ins copy, which rehearses all of the check but the driver's part."""

    class Opaque:
        def __init__(self, channel, width, height):
            self._copy = cupy.empty((height, width), "u4")

        def copy_from(self, array):
            self._copy.data.copy_from_device(array.data, array.nbytes)

        def copy_to(self, array):
            array.data.copy_from_device(self._copy.data, array.nbytes)

    def fetch(grid, block, arguments):
        resource, out = arguments
        cupy.cuda.runtime.memcpy(int(out), resource.arr.data.ptr, 4 * grid[0] * block[0], 4)

    kernel = kernels.kernel
    monkeypatch.setattr(cupy.cuda.texture, "CUDAarray", Opaque)
    monkeypatch.setattr(cupy.cuda.texture, "TextureObject", lambda resource, sampling: resource)
    monkeypatch.setattr(kernels, "kernel", lambda name: fetch if name.startswith("fetch") else kernel(name))


@pytest.mark.parametrize("name", SOUND)
def test_a_check_passes_on_a_sound_driver_and_makes_the_calls_that_it_names(
    sim, run, textures, liar, monkeypatch, name
):
    """No fresh fence is complete at once here, and no stream is idle unless it has just been waited for."""
    sim.configure(streams="busy", fresh_fences="pending")
    monkeypatch.setattr(driver, "arrange", lambda *arguments: liar.truly(*arguments) and pytest.fail(arguments[0]))
    sim.reset()
    outcome = CHECKS[name].run()
    assert (outcome.status, outcome.reason) == ("passed", "")
    assert set(outcome.calls) <= set(sim.calls()) | liar.calls
    assert liar.calls <= CORE_SYMBOLS | PROGRAMS_CALLS, "a call that only sets the scene belongs in driver.arrange"


@pytest.mark.parametrize(
    ("name", "fault", "expected"), [pytest.param(*row, id=row[0]) for row in FAULTS if runs_here(row[0])]
)
def test_a_check_fails_on_a_faulty_driver(run, textures, liar, name, fault, expected):
    fault(liar)
    outcome = run(name)
    assert outcome.status == "failed", outcome.reason
    others = [Outcome("", "", feature, Status.PASSED) for feature in Feature]
    verdict = judge(Results([outcome, *others]), "vmm")
    backend, advice = expected
    assert (verdict.result, verdict.backend) == ("failed", backend) and advice in " ".join(verdict.advice)


def test_the_checks_that_need_kernels_do_both_too(sim):
    code = "import sys, pytest, cupool.sim; cupool.sim.enable(devices=4, kernels=True); sys.exit(pytest.main())"
    arguments = [__file__, "-q", "-p", "no:cacheprovider", "-k", "test_a_check_"]
    printed = run_python(code, {"CUPOOL_TEST_KERNELS": "1"}, args=arguments).stdout
    names = [*CHECKS, *(name for name, *_ in FAULTS)]
    assert f"{sum(name.startswith(NEED_KERNELS) for name in names)} passed" in printed


def test_every_check_has_a_fault():
    assert {name for name, *_ in FAULTS} == set(IN_THIS_PROCESS)


def test_the_checks_are_about_the_calls_of_the_core_and_no_others():
    assert {call for check in CHECKS.values() for call in check.calls} == set(CORE_CALLS)
    # This one is about a thread on which the core must make no call at all.
    assert [name for name, check in CHECKS.items() if not check.calls] == ["callback_thread"]


def test_the_core_makes_every_call_that_it_lists():
    sources = [path for folder in ("platform", "core", "relocate") for path in (CSRC / folder).glob("*.c")]
    made = re.findall(r"(?:\bCU\(|TIMED\(|cp_cu\.)([A-Z]\w+)", "".join(path.read_text() for path in sources))
    assert {f"cu{name}" for name in made} == set(CORE_CALLS)


@pytest.mark.parametrize("call", CORE_CALLS)
def test_a_driver_that_refuses_a_call_of_the_core_fails_a_check_of_it(run, liar, monkeypatch, call):
    """A call that undoes something takes effect all the same, so that nothing is left behind."""
    monkeypatch.setattr(kernels, "require_results", lambda: None)
    name = next(name for name, check in CHECKS.items() if call in check.calls)
    undoes = re.search("Free|Release|Destroy|Unmap|Pop", call)

    def refuse(symbol, *arguments):
        if undoes:
            liar.truly(symbol, *arguments)
        return 999

    for symbol in (call + CORE_CALLS[call], f"{call}_v3"):
        liar.replace(symbol, functools.partial(refuse, symbol))
    outcome = run(name)
    assert outcome.status == "failed", outcome.reason


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("callback_thread", "cuLaunchHostFunc"),
        ("peer_access_shows", "cuCtxEnablePeerAccess"),
        ("user_object", "cuStreamBeginCapture"),
    ],
)
def test_a_refused_call_that_the_core_never_makes_is_no_failure(sim, run, name, call):
    sim.fail(call, forever=True)
    outcome = run(name)
    assert outcome.status == "unfinished" and f"could not be set up, because {call}" in outcome.reason


@pytest.mark.parametrize(
    ("path", "pattern", "value"),
    [
        ("core/policy.c", r"define MOST_ALIASES (\d+)", mappings.MOST_ALIASES),
        ("core/policy.c", r"define MOST_LANES (\d+)", mappings.MOST_LANES),
        ("core/policy.c", r"define CHUNKS_PER_DEVICE (\d+)", mappings.CHUNKS_PER_DEVICE),
        ("core/backing.h", r"CP_MAP_COST = (\d+)", costs.PLANNED_ALIAS_MICROSECONDS),
        ("core/host_chunks.c", r"PROBE_BYTES = (\d+)", host.PROBE_BYTES),
        ("core/miss.c", r"QUERIES = (\d+)", streams.FENCE_QUERIES),
    ],
)
def test_the_checks_use_the_cores_own_numbers(path, pattern, value):
    assert re.findall(pattern, (CSRC / path).read_text()) == [str(value)]


@pytest.mark.parametrize(
    ("machine", "name", "reason"),
    [
        ({}, "aliases", "compute nothing"),
        ({}, "textures_lane", "needs a real GPU"),
        ({"vmm": False}, "reservations", "no virtual memory"),
        ({"vmm": False}, "trim_vmm", "no virtual memory"),
        ({"devices": 1}, "peer_event", "no second GPU"),
        ({"peers": False}, "peer_access_shows", "cannot reach"),
        ({"host_chunks": "refused"}, "copies_host", "no host memory"),
        ({"host_chunks": "refused"}, "full_device_compacts", "no host memory"),
        ({"capacity": "2GiB"}, "pool_compacts", "nothing to compact"),
        ({"driver_version": 12010}, "host_probe", "CUDA 12.2"),
        ({"driver_version": 12040}, "fence", "no cuCtxRecordEvent"),
        ({"driver_version": 12040}, "fence_during_capture", "no cuCtxRecordEvent"),
        ({"driver_version": 12040}, "time_fences", "no cuCtxRecordEvent"),
    ],
)
def test_what_a_machine_lacks_is_skipped(sim, run, machine, name, reason):
    sim.configure(**machine)
    outcome = run(name)
    assert outcome.status == "skipped" and reason in outcome.reason


@pytest.mark.parametrize(
    ("machine", "name", "fact", "value"),
    [
        ({"rdma_fails": True}, "reservations", "the memory is made ready for GPUDirect RDMA", "no"),
        ({"not_ready": True}, "map_while_busy", "times that the driver asked to wait and retry", "32 in 32 mappings"),
        ({"not_ready": True}, "map_under_a_kernel", "mapping waits for the kernel", "yes"),
        ({"max_reservation": "16GiB"}, "reservations", "largest range", "1.00 GiB"),
        ({"fresh_fences": "pending"}, "fence", "queries until it is complete on an idle GPU", "2"),
        ({"streams": "busy"}, "fence", "queries until it is complete on an idle GPU", "more than 200"),
    ],
)
def test_what_the_core_works_around_is_noted_and_passes(sim, run, machine, name, fact, value):
    sim.configure(**machine)
    outcome = run(name)
    assert (outcome.status, outcome.facts[fact]) == ("passed", value)


@pytest.mark.parametrize(
    ("most", "made"), [(None, r"4,096 in .* all that cupool uses"), (3000, r"2,9\d\d in .* then the driver refused")]
)
def test_mappings_are_counted_up_to_the_cores_bound_or_the_drivers(sim, run, most, made):
    sim.configure(max_mappings=most)
    outcome = run("mapping_count")
    assert outcome.status == "passed" and re.fullmatch(made, outcome.facts["mappings made"])


@pytest.mark.parametrize(("seconds", "status", "count"), [(0.05, "passed", "3,168"), (0.5, "unfinished", "288")])
def test_counting_the_mappings_of_a_slow_driver_stops_in_time(run, monkeypatch, seconds, status, count):
    clock = (lanes * seconds for lanes in itertools.count())
    monkeypatch.setattr(mappings, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    outcome = run("mapping_count")
    assert outcome.status == status and re.fullmatch(f"{count} in .* the time was up", outcome.facts["mappings made"])


def test_one_allocation_by_another_program_does_not_upset_the_count_of_memory(run, liar, cupy):
    neighbours = []

    def unmap(*arguments):
        neighbours[:] = neighbours or [cupy.cuda.Memory(2**28)]
        return liar.truly("cuMemUnmap", *arguments)

    liar.replace("cuMemUnmap", unmap)
    liar.patch(chunks.Chunks, "_can_map", lambda self: True)
    assert run("memory_returns").status == "passed" and neighbours.pop()


@pytest.mark.parametrize(("readable", "status"), [(True, "passed"), (False, "failed")])
def test_the_cpu_must_be_able_to_read_what_a_pointer_query_calls_host_memory(run, monkeypatch, readable, status):
    """The CPU cannot read the simulator's addresses, so a copy stands in for that."""

    def string_at(address, size):
        return data.load(address, size).tobytes() if readable else bytes(size)

    monkeypatch.setattr(operations, "sim", SimpleNamespace(enabled=lambda: False))
    monkeypatch.setattr(operations, "ctypes", SimpleNamespace(string_at=string_at))
    assert run("pointer_queries_host").status == status


@pytest.mark.parametrize(("profile", "waits"), [("typical", False), ("blocking", True)])
def test_the_timings_show_a_call_that_waits_for_a_kernel(sim, run, profile, waits):
    sim.configure(costs=profile)
    waited = {cost.call: cost.waited for cost in run("time_mappings").costs}
    assert (waited["cuMemUnmap, 2 MiB"], waited["cuMemCreate, 2 MiB"]) == (waits, False)


@pytest.mark.parametrize("capacity", ["4GiB", "6GiB"])
def test_compaction_is_checked_on_a_small_device_too(sim, run, capacity):
    sim.configure(capacity=capacity)
    assert run("full_device_compacts").status == "passed"


def test_a_device_that_another_program_uses_is_not_filled(sim, run, cupy):
    neighbour = cupy.cuda.Memory(20 * 2**30)
    outcome = CHECKS["full_device_vmm"].run()
    assert outcome.status == "skipped" and sim.peak_bytes() < neighbour.size + 2**30


def test_work_that_cannot_be_held_back_is_no_pass(sim, run):
    sim.configure(streams="eager")
    assert run("fence").status == "unfinished"


def test_a_shortage_is_no_failure(sim, run):
    sim.fail("cuMemCreate", forever=True)
    outcome = run("reservations")
    assert outcome.status == "unfinished" and "too little free memory" in outcome.reason


def test_a_fault_that_plain_memory_shares_is_not_blamed_on_the_chunks(run, monkeypatch):
    monkeypatch.setattr(operations.runtime, "memcpy2DAsync", lambda *arguments: None)
    outcome = run("copies_2d_lane")
    assert outcome.status == "unfinished" and "ordinary GPU memory too" in outcome.reason


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_the_kernels_compile_for_a_gpu(architecture):
    from cupy_backends.cuda.libs import nvrtc

    program = nvrtc.createProgram(kernels.SOURCE, "kernels.cu", [], [])
    try:
        nvrtc.compileProgram(program, [f"-arch={architecture}"])
        binary = nvrtc.getCUBIN(program)
    finally:
        log = nvrtc.getProgramLog(program)
        nvrtc.destroyProgram(program)
        assert not log.strip("\0")
    for name in ("spin", "stir", "add", "tally", "fetch_linear", "fetch_pitched"):
        assert f".text.{name}".encode() in binary


def test_the_declarations_agree_with_cuda_h():
    include = Path(importlib.import_module("cuda.pathfinder").find_nvidia_header_directory("cudart"))
    properties, access = driver.Properties, driver.Access
    facts = {
        "CUDA_ERROR_OUT_OF_MEMORY": driver.OUT_OF_MEMORY,
        "CUDA_ERROR_INVALID_VALUE": driver.INVALID_VALUE,
        "CUDA_ERROR_NOT_INITIALIZED": driver.NOT_INITIALIZED,
        "CU_STREAM_NON_BLOCKING": driver.STREAM_NON_BLOCKING,
        "CU_STREAM_CAPTURE_STATUS_ACTIVE": driver.CAPTURE_ACTIVE,
        "CU_STREAM_CAPTURE_MODE_RELAXED": driver.CAPTURE_MODE_RELAXED,
        "CU_USER_OBJECT_NO_DESTRUCTOR_SYNC": driver.USER_OBJECT_NO_SYNC,
        "CU_GRAPH_USER_OBJECT_MOVE": driver.USER_OBJECT_MOVE,
        "CU_POINTER_ATTRIBUTE_DEVICE_POINTER": driver.POINTER_DEVICE_ADDRESS,
        "CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY": driver.ATTRIBUTE_MANAGED_MEMORY,
        "CUDA_ERROR_NOT_READY": driver.NOT_READY,
        "CU_EVENT_DISABLE_TIMING": driver.EVENT_DISABLE_TIMING,
        "CU_MEMHOSTALLOC_PORTABLE": driver.HOST_ALLOC_PORTABLE,
        "CU_MEM_ATTACH_GLOBAL": driver.ATTACH_GLOBAL,
        "CU_MEM_ALLOCATION_TYPE_PINNED": driver.ALLOCATION_PINNED,
        "CU_MEM_ACCESS_FLAGS_PROT_READWRITE": driver.ACCESS_READ_WRITE,
        "CU_MEM_LOCATION_TYPE_DEVICE": driver.LOCATION_DEVICE,
        "CU_MEM_LOCATION_TYPE_HOST_NUMA": driver.LOCATION_HOST_NUMA,
        "CU_DEVICE_ATTRIBUTE_INTEGRATED": driver.ATTRIBUTE_INTEGRATED,
        "CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED": driver.ATTRIBUTE_VMM,
        "CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED": driver.ATTRIBUTE_VMM_RDMA,
        "CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID": driver.ATTRIBUTE_HOST_NUMA_ID,
        "sizeof(CUmemAllocationProp)": ctypes.sizeof(properties),
        "offsetof(CUmemAllocationProp, location)": properties.location.offset,
        "offsetof(CUmemAllocationProp, allocFlags.gpuDirectRDMACapable)": properties.rdma.offset,
        "sizeof(CUmemAccessDesc)": ctypes.sizeof(access),
        "offsetof(CUmemAccessDesc, flags)": access.flags.offset,
    }
    lines = [f'_Static_assert({name} == {value}, "{name}");' for name, value in facts.items()]
    source = "\n".join(["#include <stddef.h>", "#include <cuda.h>", *lines])
    subprocess.run(["cc", "-fsyntax-only", f"-I{include}", "-xc", "-"], input=source, text=True, check=True)
