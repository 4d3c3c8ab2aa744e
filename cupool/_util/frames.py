"""Finds the user's own line, for a warning."""

import sys
from types import FrameType


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def calling_line() -> tuple[str, int]:
    """The file and line of the innermost caller outside cupool, CuPy and the import system."""
    frame = sys._getframe(1)
    while frame.f_back and package_of(frame) in ("cupool", "cupy", "cupyx", "importlib"):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno
