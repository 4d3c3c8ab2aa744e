"""Bare driver calls, so that the driver is tested with none of cupool in between. The numbers are cuda.h's."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_ubyte, c_uint64, c_ushort, c_void_p
from typing import Any

from cupool.cli._doctor.checks.errors import InconclusiveError, UnavailableError

INVALID_VALUE = 1
OUT_OF_MEMORY = 2
NOT_INITIALIZED = 3
NOT_READY = 600

LEGACY_STREAM = 1
STREAM_NON_BLOCKING = 1
CAPTURE_ACTIVE = 1
CAPTURE_MODE_RELAXED = 2
USER_OBJECT_NO_SYNC = 1
USER_OBJECT_MOVE = 1
POINTER_DEVICE_ADDRESS = 3
EVENT_DISABLE_TIMING = 2
HOST_ALLOC_PORTABLE = 1
ATTACH_GLOBAL = 1
ALLOCATION_PINNED = 1
ACCESS_READ_WRITE = 3
LOCATION_DEVICE = 1
LOCATION_HOST_NUMA = 3

ATTRIBUTE_INTEGRATED = 18
ATTRIBUTE_MANAGED_MEMORY = 83
ATTRIBUTE_VMM = 102
ATTRIBUTE_VMM_RDMA = 110
ATTRIBUTE_HOST_NUMA_ID = 134

_FIRST_VERSIONS = {"cuStreamGetCaptureInfo_v3": 12030, "cuCtxRecordEvent": 12050}


class Location(ctypes.Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class Properties(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location", Location),
        ("win32", c_void_p),
        ("compression", c_ubyte),
        ("rdma", c_ubyte),
        ("usage", c_ushort),
        ("reserved", c_ubyte * 4),
    )


class Access(ctypes.Structure):
    _fields_ = (("location", Location), ("flags", c_int))


class CallError(Exception):
    def __init__(self, call: str, result: int) -> None:
        name = c_char_p()
        _library().cuGetErrorName(result, byref(name))
        super().__init__(f"{call} failed with {(name.value or b'an unknown error').decode()} ({result})")
        self.result = result


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def has(name: str) -> bool:
    if name in _FIRST_VERSIONS and version() < _FIRST_VERSIONS[name]:
        return False
    return hasattr(_library(), name)


def version() -> int:
    """Such as 12020, for CUDA 12.2."""
    number = c_int()
    _library().cuDriverGetVersion(byref(number))
    return number.value


def bind(name: str, *arguments: Any) -> "functools.partial[int]":
    """The call, ready to be made. Integers go as 64 bits, which suits every parameter on x86-64 and aarch64."""
    if not has(name):
        raise UnavailableError(f"the driver has no {name}")
    widened = [c_uint64(value) if isinstance(value, int) else value for value in arguments]
    return functools.partial(getattr(_library(), name), *widened)


def attempt(name: str, *arguments: Any) -> int:
    """Make a call, and return its result."""
    return bind(name, *arguments)()


def call(name: str, *arguments: Any) -> None:
    result = attempt(name, *arguments)
    if result:
        raise CallError(name, result)


def ask(name: str, *arguments: Any) -> int:
    """Make a call whose first parameter is its answer."""
    answer = c_uint64()
    call(name, byref(answer), *arguments)
    return answer.value


def arrange(name: str, *arguments: Any) -> None:
    """Make a call that only sets the scene. cupool never makes it, so a refusal says nothing about cupool."""
    result = attempt(name, *arguments)
    if result:
        raise InconclusiveError(f"the check could not be set up, because {CallError(name, result)}")


@contextlib.contextmanager
def entered(context: int) -> Iterator[None]:
    """The state in which the core calls the driver: that context is current, and the capture mode is relaxed."""
    mode = c_int(CAPTURE_MODE_RELAXED)
    call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        call("cuCtxPushCurrent_v2", context)
        try:
            yield
        finally:
            ask("cuCtxPopCurrent_v2")
    finally:
        call("cuThreadExchangeStreamCaptureMode", byref(mode))


def is_done(query: str, handle: int) -> bool:
    """The answer of cuStreamQuery or cuEventQuery."""
    result = attempt(query, handle)
    if result not in (0, NOT_READY):
        raise CallError(query, result)
    return result == 0


def attribute(number: int) -> int:
    value = c_int()
    call("cuDeviceGetAttribute", byref(value), number, 0)
    return value.value


def memory_info() -> tuple[int, int]:
    """The device's free and total bytes."""
    total = c_uint64()
    free = ask("cuMemGetInfo_v2", byref(total))
    return free, total.value


def read_write(*locations: Location) -> Any:
    """The descriptors for cuMemSetAccess."""
    return (Access * len(locations))(*(Access(location, ACCESS_READ_WRITE) for location in locations))
