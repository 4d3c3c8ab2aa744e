import gc

import pytest

import cupool
from cupool.cli._doctor.checks import driver, kernels


@pytest.fixture
def gpu(cupy):
    kernels.warm_up()
    yield
    cupy.cuda.runtime.deviceSynchronize()
    cupy.fft.config.get_plan_cache().clear()  # its work areas would count against the next pool's limit
    cupool.uninstall()
    gc.collect()


@pytest.fixture
def vmm(gpu):
    if not driver.attribute(driver.ATTRIBUTE_VMM):
        pytest.skip("this device has no virtual memory management")


@pytest.fixture(params=["vmm", "malloc", "managed"])
def pool(request, gpu):
    if request.param == "vmm":
        request.getfixturevalue("vmm")
    return cupool.install(request.param)
