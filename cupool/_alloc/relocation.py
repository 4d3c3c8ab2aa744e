"""Compaction, offloading and restoring: the calls that move live memory and keep its addresses."""

from collections.abc import Callable, Sequence
from typing import Any

from cupool._alloc import bystanders
from cupool._alloc.base import Allocator, Pool
from cupool._cupy import watch
from cupool._native import check, ffi, lib
from cupool._util.sizes import format_bytes

_EVERYTHING = 2**64 - 1
_HEADROOM = 0  # in place of the bytes wanted
_PAGE = 2 * 2**20


def compact(pool: Pool, wanted: int = _EVERYTHING) -> int:
    gained = ffi.new("uint64_t *")
    watch.end_abandoned_captures()
    check(lib.cp_pool_compact(pool._handle(), wanted, gained))
    return int(gained[0])


def compact_for(pool: Pool, size: int, everything: bool) -> tuple[bool, str]:
    """Compact, if that helps a request that has failed. Returns whether any memory was gained, or else why not."""
    gain = lib.cp_pool_compactable(pool._handle())
    now = pool._counters()
    over_limit = max(now.held_bytes - now.limit, 0) if now.limit else 0
    lacking = max(size - pool._survey().available_bytes, 1) + over_limit
    room_on_host = max(pool._where()[0]._options.overflow - now.host_bytes, 0)
    if not gain or gain + room_on_host < lacking:
        return False, ""
    refusal = _relocate_unasked(pool, _EVERYTHING if everything else -(-lacking // _PAGE) * _PAGE)
    if lib.cp_pool_compactable(pool._handle()) < gain:
        return True, ""
    refusal = refusal or "it found no room to copy"
    enough = "enough" if gain >= lacking else "enough with the overflow"
    return False, f"Compaction would have freed {format_bytes(gain)}, which is {enough}, but {refusal}."


def make_headroom(pool: Pool) -> None:
    """Before an overflow, offload a little if the device has no room left for kernels, and that is allowed."""
    _relocate_unasked(pool, _HEADROOM)


def _relocate_unasked(pool: Pool, wanted: int) -> str:
    """Returns why that was not allowed, or ""."""
    allocator, device = pool._where()
    if lib.cp_capture_is_open():
        return "a stream is capturing"
    if allocator._options.compact == "never":
        return 'the option is compact="never"'
    if allocator._options.compact == "auto":
        return _relocate_if_alone(allocator, device, wanted)
    if wanted == _HEADROOM:
        return _refusal(lib.cp_pool_make_headroom(pool._handle()))
    return _refusal(lib.cp_pool_compact(pool._handle(), wanted, ffi.new("uint64_t *")))


def _relocate_if_alone(allocator: Allocator, device: int, wanted: int) -> str:
    for _ in range(3):  # an idle thread may wake for a moment between the look and the compaction
        threads = bystanders.positions()
        obstacle = bystanders.obstacle(threads)
        if obstacle:
            return (
                f"{obstacle} might use the GPU meanwhile. Call pool.compact() at a quiet moment, or vouch for that "
                'with compact="always"'
            )
        # A host callback that is still queued would need the GIL, so the GPU is drained without it first.
        status: int | None = lib.cp_wait_for_devices()
        if status == lib.CP_OK:
            status = allocator._relocate_with_gil(device, wanted, threads)
        if status is not None:
            return _refusal(status)
    return "other threads kept running"


def _refusal(status: int) -> str:
    """Too little room, or no host chunks, is one more reason for the request's own error. Any other failure is news."""
    if status == lib.CP_CAPTURING:
        return "a stream is capturing"
    if status not in (lib.CP_NO_MEMORY, lib.CP_UNSUPPORTED):
        check(status)
    return ""


def offload(pool: Pool, arrays: Sequence[Any]) -> None:
    for allocator, device, addresses in _by_pool(pool, arrays):
        check(_move(lib.cp_pool_offload, allocator, device, addresses))


def restore(pool: Pool, arrays: Sequence[Any]) -> None:
    for allocator, device, addresses in _by_pool(pool, arrays):
        status = _move(lib.cp_pool_restore, allocator, device, addresses)
        if status == lib.CP_NO_MEMORY:
            allocator._make_room(device)
            status = _move(lib.cp_pool_restore, allocator, device, addresses)
        if status == lib.CP_NO_MEMORY:
            counters = ffi.new("cp_counters *")
            check(lib.cp_pool_counters(allocator._handles()[device], counters))
            raise allocator._out_of_memory(counters.host_bytes, device, restoring=True)
        check(status)


def _move(function: Callable[[Any, Any, int], int], allocator: Allocator, device: int, addresses: list[int]) -> int:
    watch.end_abandoned_captures()
    return function(allocator._handles()[device], addresses, len(addresses))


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
