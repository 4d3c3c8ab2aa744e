"""The compiled core, and its statuses as exceptions."""

import importlib
from typing import TYPE_CHECKING, Any

from cupool._util.errors import CupoolError, DriverError

if TYPE_CHECKING:
    import cupool._core as core
else:
    core = importlib.import_module("cupool._core")

__all__ = ["NO_DRIVER_REMEDY", "active_devices", "check", "core", "error_for", "ffi", "lib", "text"]

ffi = core.ffi
lib = core.lib
lib.cp_hook_publish()

NO_DRIVER_REMEDY = (
    "Install an NVIDIA driver for CUDA 12 or later. To try cupool without a GPU, use the simulator: "
    "call cupool.sim.enable() first, or use `cupool run --simulate 16GiB`"
)


def text(characters: Any) -> str:
    return str(ffi.string(characters).decode(errors="replace"))


def error_for(status: int, message: str) -> Exception:
    if status == lib.CP_NO_DRIVER:
        return DriverError(f"{message}. {NO_DRIVER_REMEDY}.")
    if status in (lib.CP_NO_MEMORY, lib.CP_TOO_LARGE, lib.CP_NO_HOST_MEMORY):
        return MemoryError(message)
    if status in (lib.CP_BAD_DEVICE, lib.CP_BAD_POINTER):
        return ValueError(message)
    return CupoolError(message) if status == lib.CP_CAPTURING else DriverError(message)


def check(status: int) -> None:
    """Raise the error of the call that this thread has just made."""
    if status != lib.CP_OK:
        raise error_for(status, text(lib.cp_error()))


def active_devices() -> list[int]:
    """The devices that have a context. Asking creates none, and does not start CUDA."""
    bits = lib.cp_active_devices()
    return [device for device in range(bits.bit_length()) if bits >> device & 1]
