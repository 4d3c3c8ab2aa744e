"""The real numba-cuda package on the simulator."""

import importlib.util

import pytest
from support import run_python


@pytest.mark.skipif(not importlib.util.find_spec("numba_cuda"), reason="needs numba-cuda")
def test_numba_runs():
    result = run_python("""
        import numpy as np
        from cupool import sim
        sim.enable(devices=2)
        import cupy
        from numba import cuda

        assert cuda.is_available() and len(cuda.gpus) == 2
        host = np.arange(1000.0)
        array = cuda.to_device(host)
        assert np.array_equal(array.copy_to_host(), host)
        assert np.array_equal(cupy.asarray(array).get(), host)
        assert np.array_equal(cuda.as_cuda_array(cupy.asarray(host)).copy_to_host(), host)

        stream, pinned = cuda.stream(), cuda.pinned_array(1000)
        copy = cuda.device_array_like(array, stream)
        copy.copy_to_device(array, stream)
        copy.copy_to_host(pinned, stream)
        event = cuda.event()
        event.record(stream)
        assert not event.query() and not pinned.any()
        stream.synchronize()
        assert event.query() and np.array_equal(pinned, host)

        cuda.managed_array(8)[:] = 1
        with cuda.pinned(host):
            assert np.array_equal(cuda.to_device(host).copy_to_host(), host)
        with cuda.gpus[1]:
            assert np.array_equal(cuda.to_device(host).copy_to_host(), host)
        assert cuda.current_context().get_memory_info().total == 80 * 2**30
        cuda.synchronize()
        assert sim.violations() == []

        cuda.close()
        assert sim.held_bytes() == 0
        assert sim.active_contexts() == set()
        assert sim.violations() == []
    """)
    assert result.stderr == ""
