"""Recording what a program allocates, reading traces, and reporting on them. See docs/traces.md.

`__all__` lists what is public. The other names are the way in for the rest of cupool, and may change between releases.
"""

import importlib
from typing import TYPE_CHECKING, Any

from cupool.trace._peaks import Peaks as Peaks
from cupool.trace._record import Recording as Recording
from cupool.trace._record import record

if TYPE_CHECKING:
    from cupool.trace._model import MAX_BUFFERS as MAX_BUFFERS
    from cupool.trace._model import MAX_TOTAL_BYTES as MAX_TOTAL_BYTES
    from cupool.trace._model import Lifetimes as Lifetimes
    from cupool.trace._model import Trace as Trace
    from cupool.trace._readers._read import read as read
    from cupool.trace._readers._read import read_trace as read_trace
    from cupool.trace._report._job import Job as Job
    from cupool.trace._report._report import Report as Report
    from cupool.trace._report._summary import MAX_ROWS as MAX_ROWS
    from cupool.trace._report._summary import DeviceUse as DeviceUse

__all__ = ["record"]

_LOADED_ON_FIRST_USE = {
    "_model": ("MAX_BUFFERS", "MAX_TOTAL_BYTES", "Lifetimes", "Trace"),
    "_readers._read": ("read", "read_trace"),
    "_report._job": ("Job",),
    "_report._report": ("Report",),
    "_report._summary": ("MAX_ROWS", "DeviceUse"),
}


def __getattr__(name: str) -> Any:
    """The readers and reports import NumPy, which a program that only records may not want."""
    for module, names in _LOADED_ON_FIRST_USE.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
