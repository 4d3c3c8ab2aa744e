import gc

import pytest
from gpu.rig import ask, kernels

import cupool


@pytest.fixture
def gpu(cupy):
    kernels()
    yield
    cupy.cuda.runtime.deviceSynchronize()
    cupool.uninstall()
    gc.collect()


@pytest.fixture
def vmm(gpu):
    if not ask("cuDeviceGetAttribute", 102, 0):
        pytest.skip("this device has no virtual memory management")


@pytest.fixture(params=["vmm", "malloc", "managed"])
def pool(request, gpu):
    if request.param == "vmm":
        request.getfixturevalue("vmm")
    return cupool.install(request.param)
