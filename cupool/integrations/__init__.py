"""Adapters for other libraries: `cupool.integrations.dask` and `cupool.integrations.numba`."""

from cupool._util.errors import CupoolError

__all__ = ["IntegrationError"]


class IntegrationError(CupoolError, RuntimeError):
    """A library cannot use cupool in the way that was asked."""
