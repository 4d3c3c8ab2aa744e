"""Shorthand for tests of the allocator: sizes, and queued writes and reads of a block."""

import ctypes
import gc
import itertools

import cupy

from cupool import sim

K, M, G = 2**10, 2**20, 2**30
PROBE = 256
MEMORY_CALLS = ("cuMemCreate", "cuMemMap", "cuMemUnmap", "cuMemRelease", "cuMemSetAccess", "cuMemAlloc", "cuMemFree")
OutOfMemoryError = cupy.cuda.memory.OutOfMemoryError
# Allocating or freeing pinned memory would wait for the GPU, or spoil a capture.
_RESULTS = cupy.cuda.PinnedMemory(4096 * 2 * PROBE, cupy.cuda.runtime.hostAllocPortable)
_slots = itertools.cycle(range(4096))


def write(pointer, value, stream=None):
    """Queue a write to both ends of the block."""
    for end in _ends(pointer):
        cupy.cuda.runtime.memsetAsync(end, value, PROBE, (stream or cupy.cuda.get_current_stream()).ptr)
    return pointer


class Read:
    """A queued copy of both ends of a block, which keeps no reference to it."""

    def __init__(self, pointer, stream=None):
        self._address = _RESULTS.ptr + next(_slots) * 2 * PROBE
        ctypes.memset(self._address, 0xEE, 2 * PROBE)
        handle = (stream or cupy.cuda.get_current_stream()).ptr
        for index, end in enumerate(_ends(pointer)):
            target = self._address + index * PROBE
            cupy.cuda.runtime.memcpyAsync(target, end, PROBE, cupy.cuda.runtime.memcpyDefault, handle)

    def values(self):
        """The distinct bytes that were read, once the stream has run."""
        return set(ctypes.string_at(self._address, 2 * PROBE))


def contents(pointer):
    read = Read(pointer)
    cupy.cuda.get_current_stream().synchronize()
    return read.values()


def allocate(pool, size, stream=None, value=1):
    """A block with a write queued on it."""
    with stream or cupy.cuda.get_current_stream():
        return write(pool.malloc(size), value)


def cycle(pool, size, stream=None):
    """Allocate, use and free on one stream. Returns the address."""
    with stream or cupy.cuda.get_current_stream():
        return allocate(pool, size).ptr


def free_on(stream, blocks):
    with stream:
        blocks.clear()


def calls(*names):
    made = sim.calls()
    return sum(made[name] for name in names)


def disjoint(extents):
    """Takes MemoryPointers or (address, size) pairs."""
    pairs = sorted((item.ptr, item.mem.size) if hasattr(item, "mem") else item for item in extents)
    return all(start + size <= pairs[index + 1][0] for index, (start, size) in enumerate(pairs[:-1]))


def stream():
    return cupy.cuda.Stream(non_blocking=True)


def settle():
    gc.collect()
    sim.drain()


def _ends(pointer):
    return pointer.ptr, pointer.mem.ptr + pointer.mem.size - PROBE
