import gc

import pytest

import cupool
from cupool._alloc.base import allocators
from cupool._native import core


@pytest.fixture(autouse=True)
def _validate_every_pool(request):
    if "sim" in request.fixturenames:
        request.getfixturevalue("sim")  # so that it is torn down after the pools
    yield
    for allocator in allocators():
        for device in allocator._handles():
            (allocator.device(device) if isinstance(allocator, cupool.MemoryPool) else allocator)._validate()
    allocator = None
    cupool.uninstall()
    gc.collect()
    core.close_orphans()


@pytest.fixture(params=["vmm", "malloc"])
def backend(request):
    return request.param


@pytest.fixture
def make_pool(sim, backend):
    """Makes a pool of each backend in turn, on a device of the given capacity."""

    def make(capacity="80GiB", **options):
        sim.configure(capacity=capacity)
        return cupool.MemoryPool(backend, **options)

    return make
