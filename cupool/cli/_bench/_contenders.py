"""The pools that are compared. Each opens fresh, takes over CuPy's allocator hook, and gives everything back."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from cupool._alloc.options import DEFAULT_SLACK
from cupool._alloc.pool import MemoryPool
from cupool._cupy import binding

CUPOOL = "cupool"
CUPY = "CuPy"


@dataclass(frozen=True)
class OpenPool:
    allocate: Callable[[int], object]
    counts: Callable[[], tuple[int | None, int | None]] = lambda: (None, None)
    """Its own count of mappings and of waits, for where the driver keeps none."""
    trim: Callable[[], None] = lambda: None


@dataclass(frozen=True)
class Contender:
    name: str
    open: Callable[[int], contextlib.AbstractContextManager[OpenPool]]
    """Takes a limit in bytes, or 0 for none."""
    takes_limit: bool = True


def cupool(backend: str = "auto", slack: float = DEFAULT_SLACK, through_cupy: bool = True, **options: Any) -> Contender:
    """`options` are further arguments of `MemoryPool`. Unless they say so, no live memory is moved."""
    options = {"backend": backend, "slack": slack, "compact": "never", **options}
    return Contender(CUPOOL, functools.partial(_open_cupool if through_cupy else _open_core, options))


def rivals(on_gpu: bool) -> list[Contender]:
    """The simulator has no stream-ordered allocator, and RMM's own copy of the CUDA runtime does not start on it."""
    found = [Contender(CUPY, _open_cupy)]
    if on_gpu:
        # MemoryAsyncPool's limit is a threshold for releasing memory, which it may pass.
        found.append(Contender("MemoryAsyncPool", _open_async, takes_limit=False))
        if importlib.util.find_spec("rmm"):
            found.append(Contender("RMM", _open_rmm))
    return found


@contextlib.contextmanager
def _hooked(pool: Any) -> Iterator[Callable[[int], object]]:
    cuda = binding.module().cuda
    try:
        with _allocator(pool.malloc):
            yield cuda.alloc
    finally:
        cuda.runtime.deviceSynchronize()
        pool.free_all_blocks()


@contextlib.contextmanager
def _allocator(malloc: Callable[[int], object]) -> Iterator[None]:
    """Programs call `set_allocator`, and `using_allocator` takes another path through `cupy.cuda.alloc`."""
    cuda = binding.module().cuda
    before = cuda.get_allocator()
    cuda.set_allocator(malloc)
    try:
        yield
    finally:
        cuda.set_allocator(before)


def _own_counts(pool: MemoryPool) -> tuple[int, int]:
    stats = pool.stats()
    return stats.mappings, stats.waits


@contextlib.contextmanager
def _open_cupool(options: dict[str, Any], limit: int) -> Iterator[OpenPool]:
    pool = MemoryPool(limit=limit, **options)
    pool.total_bytes()  # binds to CuPy and starts the context, which no pass should pay for
    with _hooked(pool) as allocate:
        yield OpenPool(allocate, functools.partial(_own_counts, pool), pool.free_all_blocks)


class _PoolWithoutCupy(MemoryPool):
    def _out_of_memory(self, size: int, device: int, reason: str = "", *, restoring: bool = False) -> Exception:
        return MemoryError()


@contextlib.contextmanager
def _open_core(options: dict[str, Any], limit: int) -> Iterator[OpenPool]:
    pool = _PoolWithoutCupy(limit=limit, **options)
    device = pool.device(0)
    try:
        yield OpenPool(lambda size: pool._take(size, 0))
    finally:
        device.free_all_blocks()


@contextlib.contextmanager
def _open_cupy(limit: int) -> Iterator[OpenPool]:
    cuda = binding.module().cuda
    mappings = 0

    def counted_malloc(size: int) -> object:
        nonlocal mappings
        mappings += 1
        return cuda.MemoryPointer(cuda.Memory(size), 0)

    pool = cuda.MemoryPool(counted_malloc)
    pool.set_limit(limit)
    with _hooked(pool) as allocate:
        yield OpenPool(allocate, lambda: (mappings, None), pool.free_all_blocks)


@contextlib.contextmanager
def _open_async(limit: int) -> Iterator[OpenPool]:
    with _hooked(binding.module().cuda.MemoryAsyncPool()) as allocate:
        yield OpenPool(allocate)


@contextlib.contextmanager
def _open_rmm(limit: int) -> Iterator[OpenPool]:
    from rmm import mr
    from rmm.allocators.cupy import rmm_cupy_allocator

    before = mr.get_current_device_resource()
    most = -(-limit // 256) * 256 or None  # RMM accepts only multiples of its alignment
    pool = mr.PoolMemoryResource(mr.CudaMemoryResource(), initial_pool_size=0, maximum_pool_size=most)
    mr.set_current_device_resource(pool)
    try:
        with _allocator(rmm_cupy_allocator):
            yield OpenPool(binding.module().cuda.alloc)
    finally:
        mr.set_current_device_resource(before)
