"""What the vmm backend, compaction and offloading assume of mappings."""

import itertools
from ctypes import byref
from typing import Any

import cupy

from cupool._util.sizes import format_bytes
from cupool.cli._doctor.checks import data, driver, kernels
from cupool.cli._doctor.checks.check import Checklist
from cupool.cli._doctor.checks.data import MIB, PAGE, expect_equal, expect_stored
from cupool.cli._doctor.checks.errors import UnavailableError, expect, first_line
from cupool.cli._doctor.checks.rig import Rig, capturing, fill, new_stream, require_pending
from cupool.cli._doctor.outcome import Feature

CHECKS = Checklist()


@CHECKS.add(Feature.MALLOC, "Plain allocations are aligned to 256 bytes")
def plain_alignment(rig: Rig) -> None:
    addresses = [rig.plain(size) for size in (1, 1, 256, 513, 4097, MIB + 1)]
    alignment = min(address & -address for address in addresses)
    expect(alignment >= 256, f"one is aligned to {alignment} bytes only")


@CHECKS.add(Feature.VMM, "A chunk outlives its first mapping and its handle")
def chunk_lifetime(rig: Rig) -> None:
    chunks = rig.chunks
    granularity = driver.ask("cuMemGetAllocationGranularity", byref(chunks.properties(on_host=False)), 0)
    rig.note("granularity", format_bytes(granularity))
    rig.note("the RDMA flag is used", chunks.rdma)
    old, new, handle = chunks.reserve(PAGE), chunks.reserve(PAGE), chunks.create()
    chunks.map(old, handle)
    words = data.scramble(old, PAGE)
    chunks.map(new, handle)
    chunks.unmap(old)
    chunks.release(handle)
    chunks.map(old, chunks.create())  # this would get the same memory, had it been given up
    data.scramble(old, PAGE)
    expect_stored(new, words, "the second mapping")


@CHECKS.add(Feature.VMM, "Two addresses of one chunk agree, in stream order")
def aliases(rig: Rig) -> None:
    kernels.require_results()
    chunks = rig.chunks
    old, handle = chunks.reserve(2 * PAGE), chunks.create()
    new = old + PAGE
    chunks.map(old, handle)
    chunks.map(new, handle)
    words = data.scramble(old, PAGE)
    with new_stream() as stream:
        rig.stall(stream)  # so that the kernels run back to back
        for address in [old, new] * 20:
            kernels.add(address, PAGE, 1)
    stream.synchronize()
    expect_stored(old, words + 40, "kernels that take turns at the two addresses")


@CHECKS.add(Feature.VMM, "A chunk can be mapped again under a running kernel")
def move_under_a_kernel(rig: Rig) -> None:
    chunks, stream = rig.chunks, new_stream()
    old, handle = chunks.reserve(2 * PAGE), chunks.create()
    new = old + PAGE
    chunks.map(old, handle)
    words = data.scramble(old, PAGE)
    work = rig.running_work(stream, old, PAGE)
    fill(old, PAGE // 2, 1, stream)
    require_pending(work)
    chunks.map(new, handle)
    rig.note("mapping waited for the kernel", bool(work.any()))
    fill(new, PAGE // 4, 2, stream)
    stream.synchronize()
    words[: words.size // 2] = 0x01010101
    words[: words.size // 4] = 0x02020202
    expect_stored(new, words, "the new address")


@CHECKS.add(Feature.VMM, "A chunk's old address and its neighbour can be unmapped under a running kernel")
def unmap_under_a_kernel(rig: Rig) -> None:
    chunks, stream = rig.chunks, new_stream()
    old, handle, neighbour = chunks.reserve(3 * PAGE), chunks.create(), chunks.create()
    new = old + PAGE
    chunks.map(old, handle)
    words = data.scramble(old, PAGE)
    chunks.map(new, handle)
    chunks.map(new + PAGE, neighbour)
    work = rig.running_work(stream, new, PAGE)
    require_pending(work)
    chunks.unmap(old)
    chunks.release(neighbour)
    chunks.unmap(new + PAGE)
    chunks.map(old, chunks.create())
    fill(old, PAGE, 1, stream)
    stream.synchronize()
    expect_stored(new, words, "the kernel's memory")


@CHECKS.add(Feature.VMM, "Mapping on a busy device works, if need be after NOT_READY and a wait")
def not_ready(rig: Rig) -> None:
    chunks, stream, count = rig.chunks, new_stream(), 32
    start = chunks.reserve(count * PAGE)
    addresses = range(start, start + count * PAGE, PAGE)
    chunks.retries = 0
    peeks = []
    for value, address in enumerate(addresses, 1):
        kernels.spin(stream, rig.stall_seconds / 10)
        chunks.map(address, chunks.create())
        fill(address, PAGE, value, stream)
        peeks.append(rig.peek(address, stream))
    stream.synchronize()
    rig.note("NOT_READY answers", f"{chunks.retries} in {count} mappings")
    for value, peek in enumerate(peeks, 1):
        expect_equal(peek, value, f"mapping {value}")


@CHECKS.add(Feature.VMM, "Addresses can be reserved in pieces, and chunks move between the pieces")
def reservations(rig: Rig) -> None:
    chunks, total = rig.chunks, driver.memory_info()[1]
    pieces = {chunks.reserve(size): size for size in (PAGE, 64 * MIB, 1024 * MIB)}
    for size in (total // PAGE * PAGE, 4 * (total // PAGE) * PAGE):
        try:
            pieces[chunks.reserve(size)] = size
        except driver.CallError:  # WSL and Jetson have few addresses, and the core then asks for less
            break
    rig.note("largest piece", format_bytes(max(pieces.values())))
    for start, following in itertools.pairwise(sorted(pieces)):
        expect(start + pieces[start] <= following, "two reservations overlap")
    expect(not any(start % PAGE for start in pieces), "a reservation is not aligned as it was asked to be")

    last_pages = [start + size - PAGE for start, size in pieces.items()]
    handle = chunks.create()
    for address in last_pages:
        chunks.map(address, handle)
    words = data.scramble(last_pages[0], PAGE)
    chunks.unmap(last_pages[0])
    chunks.unreserve(last_pages[0])
    for address in last_pages[1:]:
        expect_stored(address, words, "a chunk from a reservation that has since been freed")
    following = last_pages[1] + PAGE
    rig.note("a piece can be placed after another", chunks.reserve(64 * MIB, hint=following) == following)


@CHECKS.add(Feature.VMM, "A grant lets a peer's kernel use a chunk")
def peer(rig: Rig) -> None:
    runtime = cupy.cuda.runtime
    if runtime.getDeviceCount() < 2 or not runtime.deviceCanAccessPeer(1, 0):
        raise UnavailableError("there is no second device that can reach this one")
    try:
        with cupy.cuda.Device(1):
            kernels.warm_up()
    except (runtime.CUDARuntimeError, MemoryError) as error:
        raise UnavailableError(f"the second device is full or taken: {first_line(error)}") from error
    kernels.require_results()
    address = rig.chunks.span(False)
    rig.chunks.grant(address, PAGE, driver.read_write(driver.Location(driver.LOCATION_DEVICE, 1)))
    words = data.scramble(address, PAGE)
    with cupy.cuda.Device(1):
        kernels.add(address, PAGE, 1)
        runtime.deviceSynchronize()
    expect_stored(address, words + 1, "the peer's kernel")


def _rehouse(rig: Rig, address: int, on_host: bool) -> None:
    """Give a live page a new chunk at the same address: wait, copy, unmap, map."""
    chunks = rig.chunks
    handle, staging = chunks.create(PAGE, on_host), chunks.reserve(PAGE)
    chunks.map(staging, handle)
    driver.call("cuCtxSynchronize")
    driver.call("cuMemcpyDtoD_v2", staging, address, PAGE)
    driver.call("cuCtxSynchronize")
    data.scramble(address, PAGE)  # whatever still reaches the old chunk gets wrong data
    chunks.unmap(staging)
    chunks.unmap(address)
    chunks.map(address, handle)


def _data_survives(rig: Rig, route: list[bool]) -> None:
    address = rig.chunks.span(False, False)
    words = data.scramble(address, 2 * PAGE)
    for on_host in route:
        _rehouse(rig, address, on_host)
        expect_stored(address, words, f"after a move to the {'host' if on_host else 'device'}")


def _graph_survives(rig: Rig, route: list[bool]) -> None:
    """The graph has a kernel, a copy each way and a memset, since the driver may prepare each kind differently."""
    kernels.require_results()
    runtime, stream = cupy.cuda.runtime, new_stream()
    address, plain = rig.chunks.span(False), rig.plain(PAGE)
    words = data.scramble(address, PAGE)
    with capturing(stream) as graphs:
        runtime.memcpyAsync(plain, address, PAGE, runtime.memcpyDefault, stream.ptr)
        runtime.memsetAsync(address, 0, PAGE, stream.ptr)
        runtime.memcpyAsync(address, plain, PAGE // 2, runtime.memcpyDefault, stream.ptr)
        kernels.add(address, PAGE, 1)

    def replay(graph: Any, when: str) -> None:
        graph.launch(stream)
        stream.synchronize()
        words[words.size // 2 :] = 0
        words[:] += 1
        expect_stored(address, words, f"a replay {when}")

    replay(graphs[0], "before any move")
    for on_host in route:
        _rehouse(rig, address, on_host)
        words[:] = data.scramble(address, PAGE)
        replay(graphs[0], f"after a move to the {'host' if on_host else 'device'}")


@CHECKS.add(Feature.COMPACTION, "Data survives a new chunk at the same address")
def remap_data(rig: Rig) -> None:
    _data_survives(rig, [False])


@CHECKS.add(Feature.COMPACTION, "A captured graph survives a new chunk at the same address")
def remap_graph(rig: Rig) -> None:
    _graph_survives(rig, [False])


@CHECKS.add(Feature.HOST, "A host-located chunk holds data, and takes no device memory")
def host_chunk(rig: Rig) -> None:
    chunks, size = rig.chunks, 64 * MIB
    address = chunks.reserve(size)
    free = driver.memory_info()[0]
    chunks.map(address, chunks.create(size, on_host=True))
    taken = free - driver.memory_info()[0]
    rig.note("NUMA node", chunks.properties(on_host=True).location.id)
    last_page = address + size - PAGE
    expect_stored(last_page, data.scramble(last_page, PAGE), "the chunk")
    if not driver.attribute(driver.ATTRIBUTE_INTEGRATED):  # there, host and device share their memory
        # Any other amount is the doing of another program.
        expect(not size <= taken <= size + 2 * PAGE, f"it took {format_bytes(taken)} from the device")


@CHECKS.add(Feature.HOST, "Data survives a move to the host and back, at the same address")
def offload_data(rig: Rig) -> None:
    _data_survives(rig, [True, False])


@CHECKS.add(Feature.HOST, "A captured graph survives a move to the host and back")
def offload_graph(rig: Rig) -> None:
    _graph_survives(rig, [True, False])
