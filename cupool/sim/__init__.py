"""A CUDA driver in software, on which cupool and CuPy run with no GPU. See docs/simulator.md."""

from cupool.sim._control import (
    active_contexts,
    calls,
    configure,
    drain,
    enable,
    enabled,
    fail,
    held_bytes,
    live_objects,
    peak_bytes,
    pinned_bytes,
    reserved_address_bytes,
    reset,
    reset_peak,
    violations,
    waits,
)
from cupool.sim._errors import NotSimulatedError

__all__ = [
    "NotSimulatedError",
    "active_contexts",
    "calls",
    "configure",
    "drain",
    "enable",
    "enabled",
    "fail",
    "held_bytes",
    "live_objects",
    "peak_bytes",
    "pinned_bytes",
    "reserved_address_bytes",
    "reset",
    "reset_peak",
    "violations",
    "waits",
]
