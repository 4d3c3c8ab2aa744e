"""The pool itself, in the situations where it leans hardest on the driver's ordering of work."""

import functools

import cupy

from cupool._util.sizes import format_bytes
from cupool.cli._doctor.checks import driver
from cupool.cli._doctor.checks.check import Check, Checklist
from cupool.cli._doctor.checks.data import MIB, expect_equal
from cupool.cli._doctor.checks.errors import InconclusiveError, expect
from cupool.cli._doctor.checks.rig import (
    PEEK_BYTES,
    Rig,
    capturing,
    eventually,
    expect_filled,
    filled_block,
    new_stream,
    require_pending,
)
from cupool.cli._doctor.outcome import Feature

CHECKS = Checklist()
BLOCK = 8 * MIB


@CHECKS.add(Feature.VMM, "The pool joins freed pieces into one array while work on them is queued", "cuMemMap")
def pool_lanes(rig: Rig) -> None:
    """The same bytes are a small block, then part of a large one in a lane, and then a small block again."""
    pool = rig.pool("vmm", slack=0)
    with new_stream() as stream:
        blocks = [filled_block(pool, BLOCK, 7) for _ in range(16)]
        work = rig.late_work(stream)
        small_reads = [rig.peek(block.ptr, stream) for block in blocks]
        held = pool.total_bytes()
        del blocks[::2]
        require_pending(work)
        large = filled_block(pool, 8 * BLOCK, 8)
        rig.stall(stream)
        large_reads = [rig.peek(large.ptr + offset, stream) for offset in range(0, 8 * BLOCK, BLOCK)]
        del large
        successors = [filled_block(pool, BLOCK, 9) for _ in range(8)]
    stream.synchronize()
    if pool.total_bytes() >= held + 8 * BLOCK:
        raise InconclusiveError("the pool took new memory, and joined nothing")
    for read in small_reads:
        expect_equal(read, 7, "a read that was queued before the pieces were joined")
    for read in large_reads:
        expect_equal(read, 8, "a read of the joined array")
    for block in blocks:
        expect_filled(block, 7, "an array between the pieces")
    for block in successors:
        expect_filled(block, 9, "an array that reused a piece")


def _handover(backend: str, rig: Rig) -> None:
    """The limit leaves the second stream nothing but the first one's memory."""
    pool = rig.pool(backend, limit=BLOCK)
    owner, unseen, successor = new_stream(), new_stream(), new_stream()
    for reader, what in ((owner, "its own stream"), (unseen, "a stream that the pool never saw")):
        with owner:
            block = filled_block(pool, BLOCK, 1)
            owner.synchronize()
            work = rig.late_work(reader)
            peek = rig.peek(block.ptr + BLOCK - PEEK_BYTES, reader)
            del block
        require_pending(work)
        with successor:
            filled_block(pool, BLOCK, 2)
        successor.synchronize()
        reader.synchronize()
        expect_equal(peek, 1, f"a freed array's last read on {what}")


def _trim(backend: str, rig: Rig) -> None:
    pool, unseen = rig.pool(backend), new_stream()
    block = filled_block(pool, BLOCK, 3)
    driver.call("cuCtxSynchronize")
    work = rig.late_work(unseen)
    peek = rig.peek(block.ptr, unseen)
    del block
    require_pending(work)
    pool.free_all_blocks()
    expect_equal(peek, 3, "a read that was queued before free_all_blocks()")
    expect(pool.total_bytes() == 0, f"the pool still holds {format_bytes(pool.total_bytes())}")


def _graph(backend: str, rig: Rig) -> None:
    pool, stream = rig.pool(backend), new_stream()
    with capturing(stream, cupy.cuda.runtime.streamCaptureModeGlobal) as graphs:
        temporary = filled_block(pool, BLOCK, 4)
        result = pool.malloc(BLOCK)
        result.copy_from_device_async(temporary, BLOCK, stream)
        del temporary
    with stream:
        pool.free_all_blocks()
        bystander = filled_block(pool, BLOCK, 5)
        graphs[0].launch(stream)
        stream.synchronize()
        expect_filled(result, 4, "the graph's result")
        expect_filled(bystander, 5, "an array from after the capture")
        del result, bystander
    graphs.clear()

    def is_empty() -> bool:
        pool.free_all_blocks()
        return pool.total_bytes() == 0

    expect(eventually(is_empty), "the graph's memory did not come back")


def _for_backend(backend: str, feature: Feature) -> list[Check]:
    table = {
        "handover": (_handover, feature, "gives memory to another stream only after its last use", "cuCtxSynchronize"),
        "trim": (_trim, feature, "waits for every stream before it releases memory", "cuCtxSynchronize"),
        "graph": (_graph, Feature.GRAPHS, "keeps a graph's memory until the graph is gone", "cuGraphRetainUserObject"),
    }
    return [
        Check(
            f"{name}_{backend}", affected, f"The {backend} backend {claim}", (call,), functools.partial(body, backend)
        )
        for name, (body, affected, claim, call) in table.items()
    ]


CHECKS.extend(_for_backend("vmm", Feature.VMM))
CHECKS.extend(_for_backend("malloc", Feature.MALLOC))
