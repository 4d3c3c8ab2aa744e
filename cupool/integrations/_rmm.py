"""Makes the pool the current resource of RMM on every device, so that cuDF and cuML allocate from it."""

import ctypes
import functools
import re
import threading
from ctypes import c_int, c_size_t, c_void_p
from typing import Any

import rmm

from cupool._alloc.capi import library_path
from cupool._alloc.installation import installation
from cupool._cupy.interrupts import finalizer
from cupool._native import check, ffi, lib
from cupool._util.errors import DriverError
from cupool.integrations import IntegrationError

_SUCCESS, _OUT_OF_MEMORY, _NOT_INSTALLED = range(3)  # of cupool.h
_OLDEST_RMM = 25, 12  # the first whose streams have `__cuda_stream__`
_replaced: dict[int, Any] = {}  # RMM's resources before cupool's, by device


class _Callbacks:
    """One device's side of a `CallbackMemoryResource`.

    RMM would turn a Ctrl-C in these into a RuntimeError, or drop it, so they are finalizers. Each call gets a new
    `stream` object, which tells a call that is repeated after an interrupt from the next one.
    """

    def __init__(self, device: int) -> None:
        self._device = device
        self._last_call = threading.local()
        library = ctypes.CDLL(library_path())
        self._malloc, self._free, self._error = library.cupool_malloc, library.cupool_free, library.cupool_last_error
        self._malloc.argtypes = ctypes.POINTER(c_void_p), c_size_t, c_int, c_void_p
        self._free.argtypes = c_void_p, c_int, c_void_p
        self._error.restype = ctypes.c_char_p

    @finalizer
    def allocate(self, size: int, stream: Any) -> int:
        call = self._last_call
        if getattr(call, "stream", None) is not stream:
            call.pointer, call.stream = c_void_p(), stream
        pointer: c_void_p = call.pointer
        if pointer.value:
            return pointer.value
        handle = stream.__cuda_stream__()[1]
        status = self._malloc(pointer, size, self._device, handle)
        if status == _OUT_OF_MEMORY:
            installation.shared_pool()._make_room(self._device)
            status = self._malloc(pointer, size, self._device, handle)
        if status == _NOT_INSTALLED:  # an adaptor of RMM's may still wrap this resource after uninstall
            address = ffi.cast("uint64_t *", ctypes.addressof(pointer))
            check(lib.cp_capi_allocate_any_stream(size, self._device, 0, address))
        elif status != _SUCCESS:
            kind = MemoryError if status == _OUT_OF_MEMORY else DriverError
            raise kind(self._error().decode(errors="replace"))
        return pointer.value or 0

    @finalizer
    def deallocate(self, address: int, size: int, stream: Any) -> None:
        handle = stream.__cuda_stream__()[1]
        if getattr(self._last_call, "freed_on", None) is not stream:
            self._last_call.freed_on = stream
            self._free(address, self._device, handle)


@functools.cache  # for good, since buffers made in C++ refer to their resource without keeping it alive
def _resource(device: int) -> Any:
    callbacks = _Callbacks(device)
    return rmm.mr.CallbackMemoryResource(callbacks.allocate, callbacks.deallocate)


def _devices() -> range:
    version, count = ffi.new("int *"), ffi.new("int *")
    check(lib.cp_driver_describe(version, count))
    return range(count[0])


def _check() -> object:
    release = re.match(r"(\d+)\.(\d+)", rmm.__version__)
    if release and (int(release[1]), int(release[2])) < _OLDEST_RMM:
        raise IntegrationError(
            f"cupool needs RMM 25.12 or later, and this is RMM {rmm.__version__}, which does not say what stream an "
            'allocation is for. Upgrade RMM, or leave "rmm" out of `libraries`.'
        )
    for device in _devices():
        current = rmm.mr.get_per_device_resource(device)
        if current is not _resource(device) and type(current) is not rmm.mr.CudaMemoryResource:
            return current
    return None


def _attach() -> None:
    for device in _devices():
        current = rmm.mr.get_per_device_resource(device)
        if current is not _resource(device):
            _replaced[device] = current
            rmm.mr.set_per_device_resource(device, _resource(device))


def _detach() -> None:
    for device, original in _replaced.items():
        if rmm.mr.get_per_device_resource(device) is _resource(device):
            rmm.mr.set_per_device_resource(device, original)
