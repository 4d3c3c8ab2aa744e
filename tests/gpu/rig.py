"""Kernels and bare driver calls for the tests on a GPU. `gpu_check.py --rehearse` runs them on the simulator."""

import ctypes
import functools
from ctypes import byref, c_int, c_ubyte, c_uint64, c_ushort, c_void_p
from pathlib import Path

import cupy
import numpy
import pytest

from cupool import sim

SOURCE = Path(__file__).with_name("kernels.cu").read_text()
NOT_READY = 600


@functools.cache
def kernels():
    """Loading a kernel can wait for the device, so each is launched once before any test counts on a busy stream."""
    module = cupy.RawModule(code=SOURCE)
    spin, add = module.get_function("spin"), module.get_function("add")
    spin((1,), (1,), (numpy.uint64(0),))
    add((1,), (1,), (numpy.uint64(0), numpy.uint64(0), numpy.uint32(0)))
    cupy.cuda.runtime.deviceSynchronize()
    return spin, add


def stall(stream, seconds=0.3):
    spin = kernels()[0]
    with stream:
        spin((1,), (1,), (numpy.uint64(seconds * 1e9),))


def add(address, size, amount):
    kernels()[1]((256,), (256,), (numpy.uint64(address), numpy.uint64(size // 4), numpy.uint32(amount)))


def needs_hardware(what):
    """A rehearsal goes as far as it can, and ends here."""
    if sim.enabled():
        pytest.skip(f"the simulator has no {what}")


def assert_computed(actual, expected, **tolerances):
    actual = actual.get()
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    needs_hardware("kernel results")
    numpy.testing.assert_allclose(actual, expected, **tolerances)


class Properties(ctypes.Structure):
    _fields_ = (
        *((name, c_int) for name in ("type", "handle_types", "location_type", "device")),
        ("win32", c_void_p),
        ("compression", c_ubyte),
        ("rdma", c_ubyte),
        ("usage", c_ushort),
        ("reserved", c_ubyte * 4),
    )


@functools.cache
def driver():
    return ctypes.CDLL("libcuda.so.1")


def attempt(name, *arguments):
    """A driver call's result. Integers go as 64 bits, which suits every parameter on x86-64 and aarch64."""
    return getattr(driver(), name)(*(c_uint64(value) if isinstance(value, int) else value for value in arguments))


def call(name, *arguments):
    result = attempt(name, *arguments)
    assert result == 0, f"{name} failed with {result}"


def ask(name, *arguments):
    """For a call whose first parameter is its answer."""
    answer = c_uint64()
    call(name, byref(answer), *arguments)
    return answer.value


def create(size):
    return ask("cuMemCreate", size, byref(Properties(type=1, location_type=1, device=0)), 0)


def grant(address, size):
    call("cuMemSetAccess", address, size, (c_int * 3)(1, 0, 3), 1)  # device 0 may read and write


def map_chunk(address, size, handle):
    call("cuMemMap", address, size, 0, handle, 0)
    grant(address, size)


def as_array(address, size, dtype):
    memory = cupy.cuda.UnownedMemory(address, size, None, 0)
    return cupy.ndarray(size // numpy.dtype(dtype).itemsize, dtype, cupy.cuda.MemoryPointer(memory, 0))
