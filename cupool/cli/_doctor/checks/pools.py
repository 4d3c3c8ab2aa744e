"""The pool itself, in the situations where it leans hardest on the driver."""

import functools
from typing import Any

import cupy

from cupool._util.sizes import format_bytes
from cupool.cli._doctor.checks import data, driver
from cupool.cli._doctor.checks.check import Check, Checklist
from cupool.cli._doctor.checks.data import MIB, PAGE, expect_equal
from cupool.cli._doctor.checks.errors import InconclusiveError, RefutedError, UnavailableError, expect
from cupool.cli._doctor.checks.rig import (
    PEEK_BYTES,
    Rig,
    capturing,
    eventually,
    fill,
    new_stream,
    require_pending,
)
from cupool.cli._doctor.outcome import Feature

CHECKS = Checklist()
BLOCK = 8 * MIB

_ROOM = 256 * MIB  # what the ballast leaves for the pool to fill


def _filled(pool: Any, size: int, value: int) -> Any:
    block = pool.malloc(size)
    fill(block.ptr, size, value, cupy.cuda.get_current_stream())
    return block


def _expect_filled(block: Any, value: int, what: str) -> None:
    expect_equal(data.load(block.ptr, block.mem.size), value * 0x01010101, what)


@CHECKS.add(Feature.VMM, "The pool moves idle chunks under queued work")
def pool_moves(rig: Rig) -> None:
    pool = rig.pool("vmm", slack=0)
    with new_stream() as stream:
        blocks = [_filled(pool, BLOCK, 7) for _ in range(16)]
        work = rig.late_work(stream)
        peeks = [rig.peek(block.ptr, stream) for block in blocks]
        held = pool.total_bytes()
        del blocks[::2]
        require_pending(work)
        large = _filled(pool, 6 * BLOCK, 9)
    stream.synchronize()
    if pool.total_bytes() >= held + 6 * BLOCK:
        raise InconclusiveError("the pool grew, and moved nothing")
    for peek in peeks:
        expect_equal(peek, 7, "a read that was queued before the move")
    for block in blocks:
        _expect_filled(block, 7, "a block that stayed")
    _expect_filled(large, 9, "the block on moved chunks")


def _handover(backend: str, rig: Rig) -> None:
    """The limit leaves the second stream nothing but the first one's memory."""
    pool = rig.pool(backend, limit=BLOCK)
    owner, unseen, successor = new_stream(), new_stream(), new_stream()
    for reader, what in ((owner, "its own stream"), (unseen, "a stream that the pool never saw")):
        with owner:
            block = _filled(pool, BLOCK, 1)
            owner.synchronize()
            work = rig.late_work(reader)
            peek = rig.peek(block.ptr + BLOCK - PEEK_BYTES, reader)
            del block
        require_pending(work)
        with successor:
            _filled(pool, BLOCK, 2)
        successor.synchronize()
        reader.synchronize()
        expect_equal(peek, 1, f"a freed block's last read on {what}")


def _trim(backend: str, rig: Rig) -> None:
    pool, unseen = rig.pool(backend), new_stream()
    block = _filled(pool, BLOCK, 3)
    driver.call("cuCtxSynchronize")
    work = rig.late_work(unseen)
    peek = rig.peek(block.ptr, unseen)
    del block
    require_pending(work)
    pool.free_all_blocks()
    expect_equal(peek, 3, "a read that was queued before the trim")
    expect(pool.total_bytes() == 0, f"the pool still holds {format_bytes(pool.total_bytes())}")


def _graph(backend: str, rig: Rig) -> None:
    pool, stream = rig.pool(backend), new_stream()
    with capturing(stream, cupy.cuda.runtime.streamCaptureModeGlobal) as graphs:
        temporary = _filled(pool, BLOCK, 4)
        result = pool.malloc(BLOCK)
        result.copy_from_device_async(temporary, BLOCK, stream)
        del temporary
    with stream:
        pool.free_all_blocks()
        bystander = _filled(pool, BLOCK, 5)
        graphs[0].launch(stream)
        stream.synchronize()
        _expect_filled(result, 4, "the graph's result")
        _expect_filled(bystander, 5, "a block from after the capture")
        del result, bystander
    graphs.clear()

    def is_empty() -> bool:
        pool.free_all_blocks()
        return pool.total_bytes() == 0

    expect(eventually(is_empty), "the graph's memory did not come back")


def _take_most_of_the_device(rig: Rig) -> None:
    if driver.attribute(driver.ATTRIBUTE_INTEGRATED):
        raise UnavailableError("the device shares the host's memory, and filling it would starve the system")
    free, total = driver.memory_info()
    if total - free > max(2048 * MIB, total // 16):
        raise UnavailableError(f"{format_bytes(total - free)} is in use, and filling the device could harm its user")
    wanted = piece = free - _ROOM
    while min(wanted, piece) >= PAGE:
        size = min(wanted, piece) // PAGE * PAGE
        try:
            rig.plain(size)
            wanted -= size
        except driver.CallError as error:
            if error.result != driver.OUT_OF_MEMORY:
                raise
            piece = size // 2


def _full_device(backend: str, rig: Rig) -> None:
    pool = rig.pool(backend)
    _take_most_of_the_device(rig)
    blocks: list[Any] = []
    try:
        while len(blocks) * BLOCK < 4 * _ROOM:
            blocks.append(_filled(pool, BLOCK, 6))
    except MemoryError:
        rig.note("left free", format_bytes(driver.memory_info()[0]))
    else:
        raise UnavailableError("the driver hands out more memory than the device has")
    if len(blocks) < 8:
        raise InconclusiveError("the device had too little room")

    # Only the vmm backend can join up the gaps between the survivors.
    size = len(blocks) // 4 * BLOCK
    blocks = blocks[::2] if backend == "vmm" else blocks[:1]
    try:
        large = _filled(pool, size, 8)
    except MemoryError as error:
        raise RefutedError(f"{format_bytes(size)} could not be had, though twice that was idle") from error
    _expect_filled(large, 8, "the block from after the error")
    for block in blocks:
        _expect_filled(block, 6, "a block from before the error")


def _for_backend(backend: str, feature: Feature) -> list[Check]:
    table = {
        "handover": (_handover, feature, "passes a block to another stream only after its last use"),
        "trim": (_trim, feature, "waits for every stream before it gives memory back"),
        "graph": (_graph, Feature.GRAPHS, "keeps a graph's memory, and gets it back afterwards"),
        "full_device": (_full_device, feature, "survives a full device"),
    }
    return [
        Check(f"{name}_{backend}", affected, f"The {backend} pool {claim}", functools.partial(body, backend))
        for name, (body, affected, claim) in table.items()
    ]


CHECKS.extend(_for_backend("vmm", Feature.VMM))
CHECKS.extend(_for_backend("malloc", Feature.MALLOC))
