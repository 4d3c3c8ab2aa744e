"""The `cupool` command. A `command` only parses and prints; other modules do the work."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    """`cupool run` imports its part of this package into the user's program, which should not pay for click."""
    if name == "main":
        return importlib.import_module("cupool.cli._main").main
    raise AttributeError(f"module 'cupool.cli' has no attribute {name!r}")
