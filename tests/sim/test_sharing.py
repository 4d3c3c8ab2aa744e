"""What MPI asks of the driver: what a pointer is, and legacy IPC between two processes."""

import ctypes

import pytest
from support import run_python

PAGE = 2 * 2**20
INVALID_VALUE, NOT_SUPPORTED = 1, 801
SYNC_MEMOPS, MEMPOOL_HANDLE = 6, 17


class Handle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


def handle_of(cu, address):
    handle = Handle()
    cu.ok("IpcGetMemHandle", ctypes.byref(handle), address)
    return handle


def test_an_address_leads_to_its_chunk_even_after_the_release(cu, sim):
    base, handle, properties = cu.reserve(PAGE), cu.create(rdma=True), (ctypes.c_uint32 * 8)()
    cu.map(base, handle)
    cu.release(handle)
    assert cu.MemGetAllocationPropertiesFromHandle(properties, handle) and cu.caught("not a live allocation handle")
    assert [cu.get("MemRetainAllocationHandle", base + offset) for offset in (0, 99)] == [handle] * 2
    cu.ok("MemGetAllocationPropertiesFromHandle", properties, handle)
    assert list(properties) == list(cu.properties(rdma=True))
    cu.ok("MemUnmap", base, PAGE)
    for held in (PAGE, 0):
        cu.ok("MemRelease", handle)
        assert cu.held() == held
    assert cu.MemRetainAllocationHandle(cu.out, cu.alloc()) == INVALID_VALUE


def test_access_rights_can_be_read_back(cu):
    base = cu.reserve(PAGE)
    cu.map(base, cu.create())
    cu.ok("MemSetAccess", base, PAGE, cu.access(cu.device + 1, flags=1), 1)
    assert [cu.get("MemGetAccess", cu.access(device), base + 5) for device in (8, 9, 0)] == [3, 1, 0]
    assert cu.MemGetAccess(cu.out, cu.access(), cu.alloc()) == INVALID_VALUE


def test_no_address_belongs_to_a_pool_of_the_drivers(cu):
    assert cu.get("PointerGetAttribute", MEMPOOL_HANDLE, cu.alloc()) == 0
    assert cu.MemPoolGetAccess(cu.out, 0, cu.access()) == cu.MemPoolGetAccess(cu.out, 8, cu.access()) == INVALID_VALUE
    assert cu.caught("0x8 is not a memory pool")


def test_sync_memops_makes_a_synchronous_memset_wait_but_not_on_virtual_memory(cu):
    block, mapped, on = cu.alloc(), cu.reserve(PAGE), ctypes.byref(ctypes.c_uint(1))
    cu.ok("MemsetD8_v2", block, 1, 1)
    assert (cu.get("PointerGetAttribute", SYNC_MEMOPS, block), cu.read(block)) == (0, [0])
    cu.ok("PointerSetAttribute", on, SYNC_MEMOPS, block + 1)
    cu.ok("MemsetD8_v2", block, 2, 1)
    assert (cu.get("PointerGetAttribute", SYNC_MEMOPS, block), cu.read(block)) == (1, [2])
    cu.map(mapped, cu.create())
    assert cu.PointerSetAttribute(on, SYNC_MEMOPS, mapped) == NOT_SUPPORTED


def test_only_an_event_made_for_it_has_an_ipc_handle(cu):
    first, second = Handle(), Handle()
    for handle in (first, second):
        cu.ok("IpcGetEventHandle", ctypes.byref(handle), cu.get("EventCreate", 6))
    assert bytes(first) != bytes(second)
    assert cu.IpcGetEventHandle(ctypes.byref(first), cu.get("EventCreate", 2)) and cu.caught("INTERPROCESS")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("IpcOpenMemHandle_v2(cu.out, handle_of(cu, block), 1)", "its own handle"),
        ("IpcOpenMemHandle_v2(cu.out, Handle(), 1)", "not that of live memory"),
        ("IpcCloseMemHandle(block)", "did not come from cuIpcOpenMemHandle"),
    ],
)
def test_misuse_of_ipc_is_a_violation(cu, call, words):
    assert eval(f"cu.{call}", {**globals(), "cu": cu, "block": cu.alloc()})
    assert cu.caught(words)


def test_another_process_reads_and_writes_the_memory_that_it_opens(cu, sim):
    freed, _neighbour, block = cu.alloc(PAGE), cu.alloc(), cu.alloc()
    cu.fill(block, 7, size=16)
    sim.drain()
    handles = [bytes(handle_of(cu, address)).hex() for address in (block, freed)]
    cu.ok("MemFree_v2", freed)
    run_python(
        """
        import sys, pytest
        from cupool import sim
        sim.enable(capacity=0)
        from cupy.cuda import runtime

        live, freed = map(bytes.fromhex, sys.argv[1:])
        address = runtime.ipcOpenMemHandle(live)
        assert runtime.ipcOpenMemHandle(live) == address
        runtime.ipcCloseMemHandle(address)
        runtime.memset(address, 9, 1)
        runtime.memcpy(address + 2, address, 2, 3)
        runtime.deviceSynchronize()
        runtime.ipcCloseMemHandle(address)
        assert sim.violations() == [] and sim.live_objects()["allocations"] == 0
        with pytest.raises(runtime.CUDARuntimeError):
            runtime.ipcOpenMemHandle(freed)
        assert "not that of live memory" in sim.violations()[0]
        """,
        args=handles,
    )
    assert cu.read(block, 5) == [9, 7, 9, 7, 7]
