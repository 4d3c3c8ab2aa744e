import pytest

import cupool


@pytest.fixture
def pool(sim):
    """cupool, installed on a simulated device of 1 GiB."""
    sim.configure(capacity="1GiB", data=False, streams="eager")
    pool = cupool.install()
    yield pool
    cupool.uninstall()
