"""Runs a test that has the `limit_gpu_memory` marker. `pytest_cupool.py` is the plugin that calls this."""

import contextlib
from collections.abc import Generator
from typing import Any

import pytest

from cupool._alloc.installation import installation
from cupool._alloc.pool import MemoryPool
from cupool._cupy import binding
from cupool._util.errors import CupoolError
from cupool._util.sizes import format_bytes, parse_bytes
from cupool.integrations._install import install, uninstall
from cupool.integrations._peaks import peak_lines
from cupool.trace import Recording


def limited(marker: pytest.Mark) -> Generator[None, Any, None]:
    """Yields once, for the test to run, and is sent pluggy's record of the outcome."""
    with contextlib.ExitStack() as cleanup:
        try:
            limit = _limit(marker)
            _use_cupool(cleanup)
        except (ValueError, CupoolError) as error:
            problem = f"limit_gpu_memory: {error}"
        else:
            problem = ""
        if problem:
            pytest.fail(problem, pytrace=False)
        # Blocks from fixtures and earlier tests are left out, so that the order of the tests does not matter.
        recording = Recording(peaks=True, count_earlier=False)
        cleanup.callback(recording.stop)
        outcome = yield
    peaks = recording.peaks
    if outcome.excinfo is None and peaks and peaks.live_bytes > limit:
        headline = (
            f"GPU memory peaked at {format_bytes(peaks.live_bytes)} ({peaks.live_bytes:,} bytes), "
            f"over the limit of {format_bytes(limit)}. These lines allocated the arrays that were alive then:"
        )
        outcome.force_exception(pytest.fail.Exception("\n".join([headline, *peak_lines(peaks)]), pytrace=False))


def _limit(marker: pytest.Mark) -> int:
    values = [*marker.args, *marker.kwargs.values()]
    if len(values) != 1 or not set(marker.kwargs) <= {"size"}:
        raise ValueError('give one size, as in @pytest.mark.limit_gpu_memory("1GiB")')
    return parse_bytes(values[0], "the limit")


def _use_cupool(cleanup: contextlib.ExitStack) -> None:
    """Make CuPy allocate from a cupool pool until `cleanup` closes. Any other allocator would pass every limit."""
    cuda = binding.module().cuda
    allocator = cuda.get_allocator()
    if isinstance(getattr(allocator, "__self__", None), MemoryPool):
        return
    pool = installation.pool
    if pool is None:
        install()
        cleanup.callback(uninstall)
    else:
        cuda.set_allocator(pool.malloc)
        cleanup.callback(cuda.set_allocator, allocator)
