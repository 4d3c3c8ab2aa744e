"""Compaction, offloading and restoring: the calls that move live memory and keep its addresses."""

from collections.abc import Sequence
from typing import Any

from cupool._alloc.base import Allocator, Pool
from cupool._native import check, ffi, lib, text
from cupool._util.sizes import format_bytes

_EVERYTHING = 2**64 - 1


def compact(pool: Pool) -> int:
    gained = ffi.new("uint64_t *")
    _check(lib.cp_pool_compact(pool._handle(), _EVERYTHING, gained), *pool._where())
    return int(gained[0])


def why_compaction_did_not_help(pool: Pool, size: int) -> str:
    """A sentence for the error of a request that compaction could have served, or else ""."""
    gap = ffi.new("cp_shortfall *")
    lib.cp_pool_shortfall(pool._handle(), size, gap)
    if not gap.compactable or gap.compactable + gap.room_on_host < gap.lacking:
        return ""
    if lib.cp_capture_is_open():
        obstacle = "a stream is capturing"
    elif pool._where()[0]._options.compact == "never":
        obstacle = 'cupool moves live arrays only with compact="always"'
    else:
        obstacle = "it found no room to copy"
    enough = "enough" if gap.compactable >= gap.lacking else "enough with the overflow"
    return f"Compaction would have freed {format_bytes(gap.compactable)}, which is {enough}, but {obstacle}."


def offload(pool: Pool, arrays: Sequence[Any]) -> None:
    for allocator, device, addresses in _by_pool(pool, arrays):
        _check(lib.cp_pool_offload(allocator._handles()[device], addresses, len(addresses)), allocator, device)


def restore(pool: Pool, arrays: Sequence[Any]) -> None:
    for allocator, device, addresses in _by_pool(pool, arrays):
        handle = allocator._handles()[device]
        status = lib.cp_pool_restore(handle, addresses, len(addresses))
        if status == lib.CP_NO_MEMORY:
            allocator._make_room(device)
            status = lib.cp_pool_restore(handle, addresses, len(addresses))
        if status == lib.CP_NO_MEMORY:
            counters = ffi.new("cp_counters *")
            check(lib.cp_pool_counters(handle, counters))
            raise allocator._out_of_memory(counters.host_bytes, device, restoring=True)
        _check(status, allocator, device)


def _check(status: int, allocator: Allocator, device: int) -> None:
    if status != lib.CP_OK:
        raise allocator._error(status, text(lib.cp_error()), device)


def _by_pool(pool: Pool, arrays: Sequence[Any]) -> list[tuple[Allocator, int, list[int]]]:
    """An array may be on another device, or from an earlier install. With no arrays, it is the pool with no address."""
    allocator, device = pool._where()
    pool._handle()
    if not arrays:
        return [(allocator, device, [])]
    found: dict[tuple[Allocator, int], list[int]] = {}
    for array in arrays:
        block, address, device = allocator._locate(array)
        owner = getattr(block, "_pool", allocator)
        if address and device not in owner._handles():
            raise ValueError(f"{address:#x} is not in a live block of this pool")
        if address:  # an empty array has no block
            found.setdefault((owner, device), []).append(address)
    return [(owner, device, addresses) for (owner, device), addresses in found.items()]
