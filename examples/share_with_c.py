"""A C library and CuPy take turns with the same memory. This needs a C compiler."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import cupy

import cupool

with tempfile.TemporaryDirectory() as folder:
    source, built = Path(__file__).with_suffix(".c"), f"{folder}/scratch.so"
    linking = [f"-I{cupool.include_path()}", cupool.library_path()]
    subprocess.run(["cc", "-shared", "-fPIC", source, *linking, "-o", built], check=True)
    work_with_scratch = ctypes.CDLL(built).work_with_scratch
work_with_scratch.argtypes = ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p

pool = cupool.install()
assert work_with_scratch(64 * 2**20, cupy.cuda.Device().id, cupy.cuda.get_current_stream().ptr) == 0
array = cupy.zeros(64 * 2**20, dtype="uint8")

print(f"Scratch space and then an array, of 64 MiB each, held {pool.stats().peak_held_bytes / 2**20:.0f} MiB")
