"""Finds out what this machine offers, in ways that leave the simulator able to start."""

import importlib.metadata
import importlib.util
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cupool._cupy import binding
from cupool._native import check, ffi, lib, text

_START_DRIVER = """
import sys
sys.path.insert(0, sys.argv[1])
from cupool._native import lib, text
print(text(lib.cp_error()) if lib.cp_driver_start() else "")
"""
_PATIENCE_SECONDS = 120


@dataclass(frozen=True)
class Device:
    name: str
    total_bytes: int
    vmm: bool


def driver_problem() -> str:
    """Why the driver does not start, or "" if it does.

    A child process tries, because a driver that loads and then finds no device would keep the simulator out.
    """
    command = [sys.executable, "-P", "-c", _START_DRIVER, str(Path(__file__).parents[2])]
    try:
        child = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        return f"the CUDA driver did not start within {_PATIENCE_SECONDS} seconds"
    if child.returncode:
        return f"starting the CUDA driver ended the process with status {child.returncode}"
    return child.stdout.strip()


def describe_device(device: int) -> Device:
    """Creates no context."""
    info = ffi.new("cp_device_info *")
    check(lib.cp_device_describe(device, info))
    return Device(text(info.name), info.total_bytes, bool(info.vmm))


def own_version() -> str:
    try:
        return importlib.metadata.version("cupool")
    except importlib.metadata.PackageNotFoundError:  # a checkout on the import path
        return "unknown"


def cupy_is_installed() -> bool:
    return importlib.util.find_spec("cupy") is not None


def start_simulator(**options: Any) -> bool:
    """Returns whether CuPy runs on it."""
    from cupool import sim

    try:
        sim.enable(**options)
    except ImportError as error:
        raise binding.CupyMissingError(f"CuPy cannot be imported ({error}). {binding.INSTALL_REMEDY}.") from error
    return cupy_is_installed()
