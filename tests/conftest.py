"""The suite runs on the simulator, or with CUPOOL_TEST_GPU=1 on the real driver."""

import gc
import signal

import pytest
from support import ON_GPU, unwind_contexts

import cupool.sim

DEVICES = 4
# A shell ignores Ctrl-C in its background jobs, and the tests of it and their children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def _size_cupys_tables():
    """CuPy counts the devices once, which must not be during a test that has asked for fewer."""
    import cupy

    cupy.cuda.get_current_stream().use()
    cupy.get_default_memory_pool().used_bytes()
    cupy.fft.config.get_plan_cache()


if not ON_GPU:
    cupool.sim.enable(devices=DEVICES)
    _size_cupys_tables()


@pytest.hookimpl(tryfirst=True)  # before pytest-xdist reads the groups
def pytest_collection_modifyitems(items):
    for item in items:
        # With several processes, one runs a whole file, so a module's fixture is made once. So is native/'s build.
        folder = item.path.parent.name
        item.add_marker(pytest.mark.xdist_group(folder if folder == "native" else f"{folder}-{item.path.stem}"))
        if not ON_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a real GPU: set CUPOOL_TEST_GPU=1, or run `make gpu-check`"))
        if ON_GPU and "sim" in getattr(item, "fixturenames", ()):
            item.add_marker(
                pytest.mark.skip(reason="needs the simulator, and CUPOOL_TEST_GPU=1 selects the real driver")
            )


def pytest_collection_finish():
    # The `sim` fixture collects garbage around every test, and need not walk the imported modules each time.
    gc.collect()
    gc.freeze()


@pytest.fixture
def cupy():
    import cupy

    return cupy


@pytest.fixture
def sim():
    """`cupool.sim`, freshly reset.

    The test fails on any violation that it does not take with `sim.violations()`, and on a context left pushed.
    """
    cupool.sim.enable(devices=DEVICES)
    cupool.sim.reset()
    unwind_contexts()
    gc.collect()
    _reset_cupy()
    cupool.sim.reset()
    yield cupool.sim
    gc.collect()
    cupool.sim.drain()
    violations = cupool.sim.violations()
    cupool.sim.enable(devices=DEVICES)
    cupool.sim.reset()
    pushed = unwind_contexts()
    if pushed:
        violations.append(f"{pushed} contexts were pushed and not popped")
    if violations:
        pytest.fail("the driver's rules were broken:\n" + "\n".join(violations), pytrace=False)


def _reset_cupy():
    """Start on device 0, and without what earlier tests left cached, which would count against the capacity."""
    import cupy

    if cupy.cuda.runtime.getDevice():
        cupy.cuda.Device(0).use()
    for device in sorted(cupool.sim.active_contexts() & set(range(DEVICES))):
        with cupy.cuda.Device(device):
            cupy.get_default_memory_pool().free_all_blocks()
    cupy.get_default_pinned_memory_pool().free_all_blocks()
