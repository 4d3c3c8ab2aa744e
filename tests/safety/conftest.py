"""Ordinary programs that work on CuPy's pool. Each runs there too, which shows that it is a fair one."""

import gc

import cupy
import pytest
from proof.program import clear_the_stage, set_peer_access

import cupool


@pytest.fixture(params=["cupy", "vmm", "malloc"])
def pool(sim, request):
    """The default pool: CuPy's own, or cupool's on each backend. No GPU has access to another yet."""
    clear_the_stage()
    set_peer_access(False)
    if request.param != "cupy":
        cupool.install(backend=request.param)
    yield cupy.get_default_memory_pool()
    gc.collect()
    sim.drain()
    if request.param != "cupy":
        pool = cupy.get_default_memory_pool()
        for device in pool._handles():
            pool.device(device)._validate()
        cupool.uninstall()
    set_peer_access(False)
