"""Finds the live block that an address lies in. It walks every pool, so it is for rare questions."""

from typing import Any

from cupool._alloc.base import allocators
from cupool._alloc.pool import DevicePool, MemoryPool
from cupool._native import ffi, lib


def find_block(address: int) -> tuple[DevicePool, range] | None:
    """The block's pool, and the addresses that were asked for."""
    for allocator in allocators():
        if not isinstance(allocator, MemoryPool):
            continue
        for device, pool in allocator._handles().items():
            for block in _blocks(pool):
                if address in block:
                    return allocator.device(device), block
    return None


def _blocks(pool: Any) -> list[range]:
    room = 256
    while True:
        listed = ffi.new("cp_block_info[]", room)
        count = lib.cp_pool_blocks(pool, listed, room)
        if count <= room:
            return [range(block.address, block.address + block.size) for block in listed[0:count]]
        room = 2 * count
