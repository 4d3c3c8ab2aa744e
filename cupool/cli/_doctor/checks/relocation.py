"""The pool's own compaction, overflow and offloading."""

import warnings

from cupool._util.sizes import format_bytes
from cupool.cli._doctor.checks import data, driver
from cupool.cli._doctor.checks.check import Checklist
from cupool.cli._doctor.checks.data import MIB, PAGE, expect_stored
from cupool.cli._doctor.checks.errors import InconclusiveError, RefutedError, expect, first_line
from cupool.cli._doctor.checks.rig import Rig, fill, new_stream
from cupool.cli._doctor.outcome import Feature

CHECKS = Checklist()
SIZE = 16 * MIB


@CHECKS.add(Feature.COMPACTION, "The pool compacts, and keeps a write that was still queued")
def pool_compacts(rig: Rig) -> None:
    pool = rig.pool("vmm")
    with new_stream() as stream:
        pool.malloc(4 * SIZE)  # leaves large chunks, which the next blocks share
        blocks = [pool.malloc(PAGE) for _ in range(4 * SIZE // PAGE)][::4]
        contents = [data.scramble(block.ptr, PAGE) for block in blocks]
        pool.free_all_blocks()
        rig.stall(stream)
        fill(blocks[0].ptr, PAGE, 1, stream)
        contents[0][:] = 0x01010101
        gained = pool.compact()
    if not gained:
        raise InconclusiveError("there was nothing to compact")
    stream.synchronize()
    for block, words in zip(blocks, contents, strict=True):
        expect_stored(block.ptr, words, "a block after compaction")


@CHECKS.add(Feature.HOST, "The pool overflows, and puts only the excess on the host")
def pool_overflows(rig: Rig) -> None:
    rig.chunks.span(True)  # finds out whether there are host-located chunks
    pool = rig.pool("vmm", limit=SIZE // 2, overflow=SIZE)
    try:
        with warnings.catch_warnings(action="ignore"):  # the pool warns that it has overflowed
            block = pool.malloc(SIZE)
    except MemoryError as error:
        raise RefutedError(f"the pool did not overflow: {first_line(error)}") from error
    array, words = data.as_array(block.ptr, (SIZE // 4,), "u4"), data.pattern(SIZE)
    array.set(words)
    driver.call("cuCtxSynchronize")
    expect_stored(block.ptr, words, "a block that is half on the host")
    on_host = pool.stats().host_bytes
    expect(SIZE // 2 <= on_host < SIZE, f"{format_bytes(on_host)} of {format_bytes(SIZE)} went to the host")


@CHECKS.add(Feature.HOST, "The pool offloads an array and restores it")
def pool_offloads(rig: Rig) -> None:
    rig.chunks.span(True)
    pool = rig.pool("vmm")
    block = pool.malloc(SIZE)
    words = data.scramble(block.ptr, SIZE)
    pool.offload()
    expect(pool.total_bytes() == 0, f"{format_bytes(pool.total_bytes())} stayed on the device")
    expect_stored(block.ptr, words, "an offloaded block")
    words = data.scramble(block.ptr, SIZE)
    pool.restore()
    expect(pool.stats().host_bytes == 0, f"{format_bytes(pool.stats().host_bytes)} stayed on the host")
    expect_stored(block.ptr, words, "a restored block")
