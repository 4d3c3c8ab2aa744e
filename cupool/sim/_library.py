"""Loads the simulated driver, and declares its controls (csrc/sim/control.h) to ctypes."""

import ctypes
import os
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path

from cupool._util.errors import DriverError

MAX_DEVICES = 16
MAX_NODES = 16
OBJECTS = ("streams", "events", "handles", "mappings", "allocations", "reservations", "graphs", "user_objects")
DeviceMasks = c_uint * MAX_DEVICES
NodeBytes = c_uint64 * MAX_NODES
ReadObserver = ctypes.CFUNCTYPE(None, c_size_t)
LibraryServer = ctypes.CFUNCTYPE(None, c_uint64, c_int, POINTER(c_int))


class Options(ctypes.Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("capacity", "max_reservation", "address_space", "host_capacity")),
        *((name, c_uint64) for name in ("max_mappings", "context_bytes")),
        ("host_node_sizes", NodeBytes),
        *((name, c_int) for name in ("host_nodes", "devices", "peers", "vmm", "data", "streams", "rdma_fails")),
        *((name, c_int) for name in ("driver_version", "costs", "not_ready", "host_chunks", "fresh_fences")),
        ("not_peers", DeviceMasks),
    )


class Stats(ctypes.Structure):
    _fields_ = (
        ("held", c_uint64 * MAX_DEVICES),
        ("peak", c_uint64 * MAX_DEVICES),
        *((name, c_uint64) for name in ("pinned", "reserved", "waits", "host", "host_peak")),
        ("host_by_node", NodeBytes),
        *((name, c_uint64) for name in ("moved", "driver_nanoseconds", "active_contexts", *OBJECTS)),
    )


def load() -> ctypes.CDLL:
    """Load the simulator as this process's libcuda.so.1."""
    _refuse_real_driver()
    library = ctypes.CDLL(str(Path(__file__).with_name("_libcuda.abi3.so")))
    for name, result, *parameters in (
        ("get_options", None, POINTER(Options)),
        ("configure", c_int, POINTER(Options)),
        ("get_stats", None, POINTER(Stats)),
        ("drain_stream", c_int, c_void_p),
        ("advance", None, c_uint64),
        ("call_name", c_char_p, c_int),
        ("call_count", c_uint64, c_int),
        ("fail", c_int, c_char_p, c_uint64, c_int, c_int),
        ("take_violation", c_int, c_char_p, c_size_t),
        ("observe_reads", None, ReadObserver),
        ("take_unsupported", c_char_p),
        ("take_refused_bytes", c_uint64),
        ("start_computing", c_int, LibraryServer),
        ("function", c_void_p, c_void_p),
        ("library_copy", c_int, c_uint64, c_void_p, c_size_t, c_int),
        ("runtime_function", c_void_p, c_char_p, c_int),
        ("redirect", c_int, c_void_p, c_size_t, c_void_p),
    ):
        function = getattr(library, f"cusim_{name}")
        function.restype, function.argtypes = result, parameters
    return library


def _refuse_real_driver() -> None:
    try:
        loaded = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return
    if not hasattr(loaded, "cusim_configure"):
        raise DriverError(
            "the simulator cannot start, because this process has already loaded a real CUDA driver. "
            "Call cupool.sim.enable() before anything uses the GPU."
        )
