"""Compaction and offloading, which give live memory new chunks at the same addresses."""

from typing import Any

import cupy

from cupool._alloc.pool import MemoryPool
from cupool._util.sizes import format_bytes
from cupool.cli._doctor.checks import data, driver, kernels
from cupool.cli._doctor.checks.check import Checklist
from cupool.cli._doctor.checks.data import MIB, PAGE, expect_stored
from cupool.cli._doctor.checks.errors import UnavailableError, expect
from cupool.cli._doctor.checks.rig import Rig, capturing, fill, new_stream
from cupool.cli._doctor.outcome import Feature

CHECKS = Checklist()
SIZE = 16 * MIB
_CALLS = "cuMemcpyDtoDAsync", "cuMemUnmap", "cuMemMap"


def _rehouse(rig: Rig, addresses: list[int], on_host: bool) -> None:
    """Give a live page a new chunk at each of its addresses: wait, copy, unmap, map."""
    chunks = rig.chunks
    handle = chunks.create(PAGE, on_host)
    staging = chunks.side_by_side([handle])
    driver.call("cuCtxSynchronize")
    driver.call("cuMemcpyDtoDAsync_v2", staging, addresses[0], PAGE, driver.LEGACY_STREAM)
    driver.call("cuStreamSynchronize", driver.LEGACY_STREAM)
    data.scramble(addresses[0], PAGE)  # whatever still reaches the old chunk gets wrong data
    for address in (*addresses, staging):
        chunks.unmap(address)
    for address in addresses:
        chunks.map(address, handle)


def _graph_survives(rig: Rig, route: list[bool]) -> None:
    """The graph has a kernel, a copy each way and a memset, since the driver may prepare each kind differently."""
    kernels.require_results()
    runtime, stream, plain = cupy.cuda.runtime, new_stream(), rig.plain(PAGE)
    alias, (home,) = rig.chunks.lane(False)
    with capturing(stream) as graphs:
        runtime.memcpyAsync(plain, alias, PAGE, runtime.memcpyDefault, stream.ptr)
        runtime.memsetAsync(home, 0, PAGE, stream.ptr)
        runtime.memcpyAsync(home, plain, PAGE // 2, runtime.memcpyDefault, stream.ptr)
        kernels.add(alias, PAGE, 1)

    def replay(graph: Any, when: str) -> data.Words:
        words = data.scramble(home, PAGE)
        graph.launch(stream)
        stream.synchronize()
        words[words.size // 2 :] = 0
        words += 1
        expect_stored(home, words, f"the graph's result {when}")
        return words

    words = replay(graphs[0], "before any move")
    for on_host in route:
        when = f"after a move to the {'host' if on_host else 'GPU'}"
        _rehouse(rig, [home, alias], on_host)
        expect_stored(alias, words, f"the data {when}")
        words = replay(graphs[0], when)


@CHECKS.add(Feature.COMPACTION, "Data and graphs survive when the memory behind an address is replaced", *_CALLS)
def remap(rig: Rig) -> None:
    _graph_survives(rig, [False])


@CHECKS.add(Feature.HOST, "Data and graphs survive a move to the host and back", *_CALLS)
def remap_to_host(rig: Rig) -> None:
    _graph_survives(rig, [True, False])


def scatter_survivors(pool: MemoryPool) -> list[tuple[Any, data.Words]]:
    """Blocks, with their contents, that keep larger chunks from being released."""
    pool.malloc(4 * SIZE)  # leaves large chunks, which the next blocks share
    blocks = [pool.malloc(PAGE) for _ in range(4 * SIZE // PAGE)][::4]
    pool.free_all_blocks()
    if not pool.free_bytes():
        raise UnavailableError("on a GPU this small, the pool releases single pages and has nothing to compact")
    return [(block, data.scramble(block.ptr, PAGE)) for block in blocks]


@CHECKS.add(Feature.COMPACTION, "The pool compacts its arrays, and keeps a write that was still queued", *_CALLS)
def pool_compacts(rig: Rig) -> None:
    pool = rig.pool("vmm")
    with new_stream() as stream:
        survivors = scatter_survivors(pool)
        rig.stall(stream)
        first, words = survivors[0]
        fill(first.ptr, PAGE, 1, stream)
        words[:] = 0x01010101
        expect(pool.compact(), "no memory was gained")
    stream.synchronize()
    for block, words in survivors:
        expect_stored(block.ptr, words, "an array after compaction")


@CHECKS.add(Feature.HOST, "The pool offloads an array to the host and restores it", *_CALLS)
def pool_offloads(rig: Rig) -> None:
    rig.chunks.span(True)  # finds out whether there are such chunks
    pool = rig.pool("vmm")
    block = pool.malloc(SIZE)
    words = data.scramble(block.ptr, SIZE)
    pool.offload()
    expect(pool.total_bytes() == 0, f"{format_bytes(pool.total_bytes())} stayed on the GPU")
    expect_stored(block.ptr, words, "an offloaded array")
    words = data.scramble(block.ptr, SIZE)
    pool.restore()
    expect(pool.stats().host_bytes == 0, f"{format_bytes(pool.stats().host_bytes)} stayed on the host")
    expect_stored(block.ptr, words, "a restored array")
