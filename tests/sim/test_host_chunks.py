"""Chunks located on the host, and ranges that move to other chunks."""

import ctypes

import pytest

import cupool
from cupool.sim._control import observe_reads

PAGE = 2 * 2**20
HOST_NUMA = (ctypes.c_uint32 * 8)(1, 0, 3, 0)
CPU_ACCESS = (ctypes.c_uint32 * 3)(3, 0, 3)


def create_on_host(cu):
    cu.handles.append(cu.get("MemCreate", PAGE, HOST_NUMA, 0))
    return cu.handles[-1]


@pytest.fixture
def seam(cu):
    """The address at which a device's chunk ends and the host's begins."""
    base = cu.reserve(2 * PAGE)
    cu.map(base, cu.create())
    cu.map(base + PAGE, create_on_host(cu))
    return base + PAGE


def test_the_hosts_chunks_are_counted_apart(cu, sim, seam):
    assert (cu.held(), sim.host_bytes()) == (PAGE, PAGE)
    assert [cu.get("PointerGetAttribute", 2, address) for address in (seam - 1, seam)] == [2, 1]
    sim.configure(host_capacity=PAGE)
    assert cu.MemCreate(cu.out, PAGE, HOST_NUMA, 0) == 2
    cu.ok("MemUnmap", seam, PAGE)
    cu.release(cu.handles[-1])
    assert sim.host_bytes() == 0
    create_on_host(cu)


def test_each_numa_node_has_its_own_room(cu, sim):
    def create(node):
        handle = ctypes.c_uint64()
        status = cu.MemCreate(ctypes.byref(handle), PAGE, (ctypes.c_uint32 * 8)(1, 0, 3, node), 0)
        cu.handles += [] if status else [handle.value]
        return status

    assert [create(1), cu.get("DeviceGetAttribute", 134, 0)] == [1, 2**32 - 1]
    sim.configure(host_nodes=["2MiB", 2 * PAGE, 0])
    assert [cu.get("DeviceGetAttribute", 134, device) for device in range(4)] == [0, 1, 2, 0]
    assert [create(node) for node in (0, 0, 1, 2, 3, -1)] == [0, 2, 0, 2, 1, 1]
    assert [sim.host_bytes(node) for node in (0, 1, 2, None)] == [PAGE, PAGE, 0, 2 * PAGE]
    cu.handles.append(cu.get("MemCreate", PAGE, (ctypes.c_uint32 * 8)(1, 0, 2, 0), 0))  # anywhere on the host
    assert (sim.host_bytes(1), create(1)) == (2 * PAGE, 2)
    cu.release(cu.handles[0])
    assert (sim.host_bytes(0), create(0)) == (0, 0)


def test_a_copy_across_a_seam_can_be_refused(cu, sim, seam):
    sim.configure(host_chunks="refused_seams")
    data, plain = ctypes.create_string_buffer(b"abc"), cu.alloc()
    assert cu.MemcpyHtoD_v2(seam - 2, data, 4) == cu.MemcpyDtoH_v2(data, seam - 2, 4) == 1
    assert cu.MemcpyDtoDAsync_v2(seam - 2, plain, 4, 0) == cu.Memcpy(plain, seam - 2, 4) == 1
    cu.ok("MemcpyHtoD_v2", seam - 4, data, 4)
    cu.ok("MemcpyDtoD_v2", seam, seam - 4, 4)
    cu.fill(seam - 1, 1, size=2)
    sim.drain()
    assert bytes(cu.read(seam - 4, 4) + cu.read(seam, 4)) == b"abc\1\1bc\0"


def test_only_the_hosts_chunks_can_be_opened_to_the_cpu(cu, seam):
    cu.ok("MemSetAccess", seam, PAGE, CPU_ACCESS, 1)
    assert cu.MemSetAccess(seam - PAGE, 2 * PAGE, CPU_ACCESS, 1) == 1
    assert cu.caught("CPU cannot")


@pytest.mark.parametrize(
    ("options", "created", "attributes"),
    [
        ({}, 0, [0, 0]),
        ({"driver_version": 12020}, 0, [0, 1]),
        ({"driver_version": 12010}, 801, [1, 1]),
        ({"host_chunks": "refused"}, 800, [0, 0]),
    ],
)
def test_not_every_driver_has_them(cu, sim, options, created, attributes):
    sim.configure(**options)
    handle = ctypes.c_uint64()
    assert cu.MemCreate(ctypes.byref(handle), PAGE, HOST_NUMA, 0) == created
    cu.handles += [] if created else [handle.value]
    assert [cu.DeviceGetAttribute(cu.out, number, cu.device) for number in (134, 141)] == attributes


@pytest.mark.parametrize(
    ("fault", "wrong"), [("work", set()), ("bad_kinds", {"named", "runtime"}), ("bad_seams", {"across"})]
)
def test_copies_go_wrong_only_as_the_fault_says(cu, sim, cupy, seam, fault, wrong):
    data = ctypes.create_string_buffer(b"abc")
    copies = {
        "inferred": (seam, lambda: cu.ok("Memcpy", seam, data, 4)),
        "named": (seam + 8, lambda: cu.ok("MemcpyHtoD_v2", seam + 8, data, 4)),
        "runtime": (seam + 16, lambda: cupy.cuda.runtime.memcpy(seam + 16, ctypes.addressof(data), 4, 1)),
        "across": (seam - 2, lambda: cu.ok("Memcpy", seam - 2, data, 4)),
        "device": (seam - 8, lambda: cu.ok("MemcpyHtoD_v2", seam - 8, data, 4)),
    }
    spoiled = set()
    for name, (address, copy) in copies.items():
        sim.configure(host_chunks=fault)
        copy()
        sim.configure(host_chunks="work")
        if bytes(cu.read(address, 4)) != data.raw:
            spoiled.add(name)
    assert spoiled == wrong


def move(cu, address, copy=True):
    """Give a page a new chunk on the host. The copy has a stream of its own, so no other work runs."""
    chunk, alias, stream = create_on_host(cu), cu.reserve(PAGE), cu.stream()
    cu.map(alias, chunk)
    if copy:
        cu.ok("MemcpyAsync", alias, address, PAGE, stream)
        cu.ok("StreamSynchronize", stream)
    cu.ok("MemUnmap", address, PAGE)
    cu.map(address, chunk)


def test_work_queued_across_a_move_is_reported(cu, sim, seam):
    cu.fill(seam - PAGE, 1)
    move(cu, seam - PAGE)
    sim.drain()
    assert cu.caught("by the time the queued work ran.*was unmapped")


def test_work_issued_in_the_middle_of_a_move_is_reported(cu, seam):
    cu.ok("MemUnmap", seam, PAGE)
    assert cu.MemsetD8Async(seam, 1, 1, 0) == 1
    assert cu.caught("not mapped")
    cu.ok("MemMap", seam, PAGE, 0, cu.handles[-1], 0)
    assert cu.MemsetD8Async(seam, 1, 1, 0) == 1
    assert cu.caught("no access right")


@pytest.mark.parametrize(("in_flight", "copy"), [(False, True), (True, True), (False, False)])
def test_a_graph_survives_a_move_between_its_launches_and_nothing_else(cu, sim, seam, in_flight, copy):
    page, stream = seam - PAGE, cu.stream()
    cu.ok("StreamBeginCapture_v2", stream, 2)
    cu.fill(page, 5, stream)
    graph = cu.ask("StreamEndCapture", stream)
    executable = cu.get("GraphInstantiateWithFlags", graph, 0)
    if in_flight:
        cu.ok("GraphLaunch", executable, stream)
    move(cu, page, copy)
    cu.ok("GraphLaunch", executable, stream)
    sim.drain()
    cu.ok("GraphExecDestroy", executable)
    cu.ok("GraphDestroy", graph)
    if in_flight or not copy:
        assert cu.caught("was unmapped")
    else:
        assert cu.read(page) == [5]


@pytest.mark.parametrize("data", [True, False])
def test_a_pools_probe_succeeds_in_every_mode_and_is_no_read_of_the_programs(sim, cupy, data):
    sim.configure(capacity="64MiB", data=data)
    cupy.arange(3)
    reads, pool = [], cupool.MemoryPool("vmm", overflow="1GiB")
    observe_reads(reads.append)
    try:
        with pytest.warns(match="overflow"):
            block = pool.malloc(2**27)
        assert pool.stats().host_bytes > 0 and reads == []
        array = cupy.ndarray(2**27, "u1", block)[-4:]
        array += 1
        array.get()
        assert reads == [4]
    finally:
        observe_reads(None)
