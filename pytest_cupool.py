"""cupool's pytest plugin: `@pytest.mark.limit_gpu_memory("1GiB")`.

pytest imports this module into every suite where cupool is installed. It stands outside the package so that cupool
itself is imported only when a marked test runs.
"""

from collections.abc import Generator
from typing import Any

import pytest


def pytest_configure(config: "pytest.Config") -> None:
    config.addinivalue_line(
        "markers", 'limit_gpu_memory(size): fail if the test\'s CuPy arrays pass this size at once, such as "1GiB"'
    )


# The older kind of wrapper, because a suite that does not use the marker may have any version of pytest.
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: "pytest.Item") -> Generator[None, Any, None]:
    marker = item.get_closest_marker("limit_gpu_memory")
    if marker is None:
        yield
        return
    from cupool.integrations._pytest import limited

    yield from limited(marker)
