import pytest

import cupool


@pytest.fixture
def pool(sim, cupy):
    """A pool that is CuPy's allocator, in every thread, for one test."""
    pool, before = cupool.MemoryPool(), cupy.cuda.get_allocator()
    cupy.cuda.set_allocator(pool.malloc)
    yield pool
    cupy.cuda.set_allocator(before)


@pytest.fixture
def streams(sim, cupy):
    """Two streams with no order between them. The simulator runs each only when something waits for it."""
    return cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)


@pytest.fixture
def fill():
    """Queue a memset of an array on the current stream."""

    def fill(array, value):
        array.data.memset_async(value, array.nbytes)
        return array

    return fill


@pytest.fixture
def copied(cupy):
    """Queue a copy of an array on the current stream."""

    def copied(array, out=None):
        out = cupy.empty_like(array) if out is None else out
        out.data.copy_from_device_async(array.data, array.nbytes)
        return out

    return copied


@pytest.fixture
def values(sim):
    """The distinct bytes of an array once all streams have run, those given first and in that order."""

    def values(array, *first):
        for stream in first:
            sim.drain(stream)
        sim.drain()
        return set(array.get().tobytes())

    return values
