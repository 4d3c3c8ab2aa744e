"""The checks of `cupool doctor --check`, on the simulator: each passes on a sound driver, and fails on a faulty one."""

import ctypes
import importlib
import os
import subprocess
from pathlib import Path

import pytest
from gpu import faults
from gpu.faults import ignored, refused, simulated
from support import run_python

from cupool.cli._doctor.checks import driver, kernels
from cupool.cli._doctor.checks.catalogue import CHECKS
from cupool.cli._doctor.outcome import Feature, Outcome, Status
from cupool.cli._doctor.supervise import Results
from cupool.cli._doctor.verdict import judge

PLACES = ("device", "host", "seam")
OPERATIONS = ("copies", "copies_2d", "kernel", "atomics", "textures", "fft", "matrix_product")
NO_BACKEND = None, "Keep CuPy's own pool"
MALLOC = "malloc", "set CUPOOL_BACKEND=malloc"
VMM = "vmm", "Use the vmm backend"
NO_GRAPHS = "vmm", "Do not capture CUDA graphs"
NO_COMPACTION = "vmm", "do not call compact()"
NO_HOST = "vmm", "Do not use overflow"
BY_PLACE = {"device": MALLOC, "host": NO_HOST, "seam": NO_HOST}

# A check, a fault that it must find, and the backend and advice that follow.
FAULTS = [
    ("stream_ids", faults.stream_id_is_the_handle, NO_BACKEND),
    ("event_outlives_stream", ignored("cuEventRecord"), NO_BACKEND),
    ("legacy_query", ignored("cuStreamQuery"), NO_BACKEND),
    ("legacy_event", ignored("cuStreamWaitEvent"), NO_BACKEND),
    ("blocking_event", ignored("cuEventRecord"), NO_BACKEND),
    ("thread_without_context", refused("cuCtxGetId", 201), NO_BACKEND),
    ("context_event", faults.context_event_misses_non_blocking_streams, NO_BACKEND),
    ("stream_waits_for_context", faults.context_event_misses_non_blocking_streams, NO_BACKEND),
    ("context_waits", faults.context_wait_misses_non_blocking_streams, NO_BACKEND),
    ("miss_during_capture", ignored("cuThreadExchangeStreamCaptureMode"), NO_GRAPHS),
    ("event_before_capture", ignored("cuEventRecord"), NO_GRAPHS),
    ("legacy_reveals_capture", ignored("cuStreamIsCapturing"), NO_GRAPHS),
    ("user_object", faults.graphs_do_not_keep_user_objects, NO_GRAPHS),
    ("plain_alignment", faults.allocations_are_misaligned, VMM),
    ("chunk_lifetime", faults.a_second_mapping_is_other_memory, MALLOC),
    ("aliases", faults.a_second_mapping_is_other_memory, MALLOC),
    ("move_under_a_kernel", faults.a_second_mapping_is_other_memory, MALLOC),
    ("unmap_under_a_kernel", faults.a_second_mapping_is_other_memory, MALLOC),
    ("not_ready", refused("cuMemSetAccess", driver.NOT_READY), MALLOC),
    ("reservations", faults.a_second_mapping_is_other_memory, MALLOC),
    ("peer", faults.peers_get_no_access, MALLOC),
    ("remap_data", ignored("cuMemcpyDtoD_v2"), NO_COMPACTION),
    ("remap_graph", faults.graphs_miss_a_new_chunk, NO_COMPACTION),
    ("host_chunk", faults.host_chunks_are_on_the_device, NO_HOST),
    ("offload_data", ignored("cuMemcpyDtoD_v2"), NO_HOST),
    ("offload_graph", faults.graphs_miss_a_new_chunk, NO_HOST),
    ("pool_moves", faults.the_pool_is_careless, MALLOC),
    *((f"{name}_vmm", faults.the_pool_is_careless, MALLOC) for name in ("handover", "trim", "full_device")),
    *((f"{name}_malloc", faults.the_pool_is_careless, VMM) for name in ("handover", "trim", "full_device")),
    *((f"graph_{backend}", faults.the_pool_is_careless, NO_GRAPHS) for backend in ("vmm", "malloc")),
    *(
        (f"{operation}_{place}", faults.operations_miss_the_second_chunk, BY_PLACE[place])
        for operation in OPERATIONS
        for place in PLACES
    ),
    *((f"pointer_queries_{place}", faults.the_second_chunk_is_unknown, BY_PLACE[place]) for place in PLACES),
    ("pool_compacts", faults.moving_loses_data("compact"), NO_COMPACTION),
    ("pool_offloads", faults.moving_loses_data("restore"), NO_HOST),
    ("pool_offloads", simulated(host_chunks="bad_kinds"), NO_HOST),
    ("pool_overflows", simulated(host_chunks="bad_seams"), NO_HOST),
    ("copies_host", simulated(host_chunks="bad_kinds"), NO_HOST),
    ("copies_seam", simulated(host_chunks="bad_seams"), NO_HOST),
    ("copies_seam", simulated(host_chunks="refused_seams"), NO_HOST),
    ("time_mappings", refused("cuMemMap"), VMM),
    ("time_host_mappings", refused("cuMemMap"), VMM),
    ("time_allocations", refused("cuMemGetInfo"), VMM),
    ("time_streams", refused("cuEventQuery"), VMM),
    ("time_context_events", refused("cuCtxWaitEvent"), VMM),
    ("other_context", ignored("cuMemcpy"), ("vmm", "Allocate only in primary contexts")),
    ("fork", ignored("cuInit"), VMM),
]
IN_THIS_PROCESS = [name for name, check in CHECKS.items() if not check.resets_context]  # see test_doctor_check.py

# Kernels compute only in a process that asks for that from its start, so the checks that need them get their own.
KERNELS_COMPUTE = os.environ.get("CUPOOL_TEST_KERNELS") == "1"
NEED_KERNELS = ("aliases", "peer", "remap_graph", "offload_graph", "kernel_", "atomics_", "fft_", "matrix_product_")


def runs_here(name):
    return name.startswith(NEED_KERNELS) == KERNELS_COMPUTE


@pytest.fixture
def run(sim):
    def run_check(name):
        kernels.warm_up()
        outcome = CHECKS[name].run()
        sim.reset()
        return outcome

    return run_check


@pytest.fixture
def liar(sim, monkeypatch):
    return faults.Liar(monkeypatch)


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


@pytest.mark.parametrize("name", list(filter(runs_here, IN_THIS_PROCESS)))
def test_a_check_passes_on_a_sound_driver(run, textures, name):
    outcome = run(name)
    if outcome.status == "skipped" and "CPU cannot read" in outcome.reason:
        pytest.skip(outcome.reason)
    assert (outcome.status, outcome.reason) == ("passed", "")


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
    assert f"{2 * sum(name.startswith(NEED_KERNELS) for name in CHECKS)} passed" in printed


def test_every_check_has_a_fault():
    assert {name for name, *_ in FAULTS} == set(IN_THIS_PROCESS)


@pytest.mark.parametrize(
    ("machine", "name", "reason"),
    [
        ({}, "aliases", "compute nothing"),
        ({}, "textures_device", "needs a real GPU"),
        ({"vmm": False}, "chunk_lifetime", "no virtual memory"),
        ({"vmm": False}, "trim_vmm", "no virtual memory"),
        ({"peers": False}, "peer", "no second device"),
        ({"host_chunks": "refused"}, "copies_seam", "no host-located memory"),
        ({"host_chunks": "refused"}, "pool_overflows", "no host-located memory"),
        ({"driver_version": 12010}, "offload_data", "CUDA 12.2"),
        ({"driver_version": 12040}, "context_event", "no cuCtxRecordEvent"),
        ({"driver_version": 12040}, "context_waits", "no cuCtxRecordEvent"),
        ({"driver_version": 12040}, "time_context_events", "no cuCtxRecordEvent"),
    ],
)
def test_what_a_machine_lacks_is_skipped(sim, run, machine, name, reason):
    sim.configure(**machine)
    outcome = run(name)
    assert outcome.status == "skipped" and reason in outcome.reason


@pytest.mark.parametrize(
    ("machine", "name", "fact", "value"),
    [
        ({"rdma_fails": True}, "chunk_lifetime", "the RDMA flag is used", "no"),
        ({"not_ready": True}, "not_ready", "NOT_READY answers", "32 in 32 mappings"),
        ({"not_ready": True}, "move_under_a_kernel", "mapping waited for the kernel", "yes"),
        ({"max_reservation": "16GiB"}, "reservations", "largest piece", "1.00 GiB"),
    ],
)
def test_what_the_core_works_around_is_noted_and_passes(sim, run, machine, name, fact, value):
    sim.configure(**machine)
    outcome = run(name)
    assert (outcome.status, outcome.facts[fact]) == ("passed", value)


@pytest.mark.parametrize(("costs", "waits"), [("typical", False), ("blocking", True)])
def test_the_timings_show_a_call_that_waits_for_a_kernel(sim, run, costs, waits):
    sim.configure(costs=costs)
    waited = {cost.call: cost.waited for cost in run("time_mappings").costs}
    assert (waited["cuMemUnmap, 2 MiB"], waited["cuMemCreate, 2 MiB"]) == (waits, False)


def test_a_device_that_another_program_uses_is_not_filled(sim, run, cupy):
    neighbour = cupy.cuda.Memory(20 * 2**30)
    outcome = CHECKS["full_device_vmm"].run()
    assert outcome.status == "skipped" and sim.peak_bytes() < neighbour.size + 2**30


def test_work_that_cannot_be_held_back_is_no_pass(sim, run):
    sim.configure(streams="eager")
    assert run("context_event").status == "unfinished"


def test_a_shortage_is_no_failure(sim, run):
    sim.fail("cuMemCreate", forever=True)
    outcome = run("chunk_lifetime")
    assert outcome.status == "unfinished" and "too little free memory" in outcome.reason


def test_a_fault_that_plain_memory_shares_is_not_blamed_on_the_chunks(run, monkeypatch, cupy):
    monkeypatch.setattr(cupy.cuda.runtime, "memcpy2DAsync", lambda *arguments: None)
    outcome = run("copies_2d_device")
    assert outcome.status == "unfinished" and "plain memory too" in outcome.reason


def test_the_checks_leave_nothing_behind(sim, run, liar):
    run("chunk_lifetime")
    before = sim.live_objects()
    faults.a_second_mapping_is_other_memory(liar)
    assert [run(name).status for name in ("miss_during_capture", "reservations")] == ["passed", "failed"]
    assert sim.live_objects() == before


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
