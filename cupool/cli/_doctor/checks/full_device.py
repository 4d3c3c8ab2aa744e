"""The pool on a device that is really full. Unlike a limit, that leaves the driver no room for its own tables."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from cupool._util.sizes import format_bytes
from cupool.cli._doctor.checks import driver, kernels, relocation
from cupool.cli._doctor.checks.check import Checklist
from cupool.cli._doctor.checks.data import MIB, PAGE, expect_stored
from cupool.cli._doctor.checks.errors import InconclusiveError, RefutedError, UnavailableError, expect
from cupool.cli._doctor.checks.rig import Rig, expect_filled, filled_block
from cupool.cli._doctor.outcome import Feature

CHECKS = Checklist()

_BLOCK = 8 * MIB
_ROOM = 16 * _BLOCK  # what the ballast leaves for the pool to fill
_MOST_HEADROOM = 256 * MIB
_BOTTOMLESS = "the driver hands out more memory than the GPU has"


def _take_all_but(rig: Rig, room: int) -> None:
    if driver.attribute(driver.ATTRIBUTE_INTEGRATED):
        raise UnavailableError("this GPU shares the host's memory, and filling it would starve the system")
    free, total = driver.memory_info()
    if total - free > max(2048 * MIB, total // 16):
        raise UnavailableError(f"{format_bytes(total - free)} is in use, and filling the GPU could harm its user")
    wanted = piece = free - room
    while min(wanted, piece) >= PAGE:
        size = min(wanted, piece) // PAGE * PAGE
        try:
            rig.plain(size)
            wanted -= size
        except driver.CallError as error:
            if error.result != driver.OUT_OF_MEMORY:
                raise
            piece = size // 2


@contextlib.contextmanager
def _must_fit(otherwise: str) -> Iterator[None]:
    """Elsewhere, a shortage only leaves a check unfinished."""
    try:
        yield
    except MemoryError as error:
        raise RefutedError(otherwise) from error


def _survives(backend: str, rig: Rig) -> None:
    pool = rig.pool(backend)
    _take_all_but(rig, _ROOM)
    blocks: list[Any] = []
    try:
        while len(blocks) * _BLOCK < 4 * _ROOM:
            blocks.append(filled_block(pool, _BLOCK, 6))
    except MemoryError:
        rig.note("memory left free", format_bytes(driver.memory_info()[0]))
    else:
        raise UnavailableError(_BOTTOMLESS)
    if len(blocks) < 8:
        raise InconclusiveError("the GPU had too little room")

    # Only the vmm backend can join up the gaps between the survivors.
    size = len(blocks) // 4 * _BLOCK
    blocks = blocks[::2] if backend == "vmm" else blocks[:1]
    with _must_fit(f"an array of {format_bytes(size)} did not fit, although twice that had been freed"):
        large = filled_block(pool, size, 8)
    expect_filled(large, 8, "an array from after the error")
    for block in blocks:
        expect_filled(block, 6, "an array from before the error")


@CHECKS.add(
    Feature.VMM, "The vmm backend goes on working after the GPU has run out of memory", "cuMemCreate", "cuMemMap"
)
def full_device_vmm(rig: Rig) -> None:
    _survives("vmm", rig)


@CHECKS.add(Feature.MALLOC, "The malloc backend goes on working after the GPU has run out of memory", "cuMemAlloc")
def full_device_malloc(rig: Rig) -> None:
    _survives("malloc", rig)


@CHECKS.add(
    Feature.COMPACTION, "Compaction makes room on a GPU that has no free memory at all", "cuMemCreate", "cuMemMap"
)
def full_device_compacts(rig: Rig) -> None:
    """With no room for a copy, the data has to go by way of the host."""
    rig.chunks.span(True)  # finds out whether there are such chunks
    pool = rig.pool("vmm", compact="always")
    survivors = relocation.scatter_survivors(pool)
    size = pool.free_bytes() * 2 // 3 // PAGE * PAGE
    _take_all_but(rig, 0)
    with _must_fit(f"an array of {format_bytes(size)} did not fit, although compaction could have freed more"):
        large = filled_block(pool, size, 9)
    if not pool._counters().copied_bytes:
        raise UnavailableError(_BOTTOMLESS)
    expect_filled(large, 9, "the array that needed the room")
    for block, words in survivors:
        expect_stored(block.ptr, words, "an array after compaction")


@CHECKS.add(Feature.HOST, "Arrays overflow to the host when the GPU has no free memory left", "cuMemCreate", "cuMemMap")
def full_device_overflows(rig: Rig) -> None:
    """The device is filled block by block, so the first host chunk is mapped with no room to spare. Then there is
    room for half of one more block."""
    rig.chunks.span(True)
    kernels.require_results()
    pool = rig.pool("vmm", overflow=4 * _ROOM)
    headroom = min(_MOST_HEADROOM, driver.memory_info()[1] // 64)  # what an overflowing pool leaves free
    blocks: list[Any] = []
    with _must_fit("an array did not fit, although it could have overflowed"), warnings.catch_warnings(action="ignore"):
        with contextlib.ExitStack() as until_it_overflows:
            spare = driver.ask("cuMemAlloc_v2", headroom + 2 * _BLOCK)
            until_it_overflows.callback(driver.call, "cuMemFree_v2", spare)
            _take_all_but(rig, _ROOM)
            while not pool.stats().host_bytes:
                if len(blocks) * _BLOCK > 4 * _ROOM:
                    raise UnavailableError(_BOTTOMLESS)
                blocks.append(filled_block(pool, _BLOCK, 6))
        before = pool.stats().host_bytes
        large = filled_block(pool, 4 * _BLOCK, 7)
    kernels.add(large.ptr, 4 * _BLOCK, 0x01010101)
    expect_filled(large, 8, "an array that is partly on the host")
    for block in blocks:
        expect_filled(block, 6, "an earlier array")
    expect(pool.stats().host_bytes - before < 4 * _BLOCK, "all of an array went to the host, although half would fit")
