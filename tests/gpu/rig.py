"""Shorthand for the tests on a GPU, which `gpu_check.py --rehearse` runs on the simulator."""

import numpy
import pytest

from cupool import sim
from cupool.cli._doctor.checks import kernels
from cupool.cli._doctor.checks.kernels import add

__all__ = ["add", "assert_computed", "needs_hardware", "stall"]


def stall(stream, seconds=0.3):
    kernels.spin(stream, seconds)


def needs_hardware(what):
    """A rehearsal goes as far as it can, and ends here."""
    if sim.enabled():
        pytest.skip(f"the simulator has no {what}")


def assert_computed(actual, expected, **tolerances):
    actual = actual.get()
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    numpy.testing.assert_allclose(actual, expected, **tolerances)
