import ctypes
import os
import subprocess
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

import pytest

import cupool


@pytest.fixture
def pool(sim):
    yield cupool.install()
    cupool.uninstall()


@pytest.fixture(scope="session")
def c():
    """The exported functions, declared as a caller of cupool.h would see them."""
    library = ctypes.CDLL(cupool.library_path())
    for name, result, *parameters in (
        ("last_error", c_char_p),
        ("malloc", c_int, POINTER(c_void_p), c_size_t, c_int, c_void_p),
        ("free", c_int, c_void_p, c_int, c_void_p),
        ("record_stream", c_int, c_void_p, c_int, c_void_p),
        ("usage", c_int, c_int, POINTER(c_size_t), POINTER(c_size_t)),
        ("begin_capture", c_int, c_int, c_void_p),
        ("end_capture", None, c_void_p),
        ("torch_alloc", c_void_p, c_size_t, c_int, c_void_p),
        ("torch_free", None, c_void_p, c_size_t, c_int, c_void_p),
        ("torch_record_stream", None, c_void_p, c_void_p),
    ):
        function = getattr(library, f"cupool_{name}")
        function.restype, function.argtypes = result, parameters
    return library


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Compile a file of this folder against the public header, as a user would, and return the library's path."""
    folder = tmp_path_factory.mktemp("callers")

    def compile_once(name):
        result = folder / f"{name}.so"
        if not result.exists():
            compiler = os.environ.get("CXX", "c++") if name.endswith(".cpp") else os.environ.get("CC", "cc")
            flags = ["-shared", "-fPIC", "-pthread", "-Wall", "-Wextra", "-Werror", f"-I{cupool.include_path()}"]
            source = Path(__file__).with_name(name)
            subprocess.run([compiler, *flags, source, cupool.library_path(), "-ldl", "-o", result], check=True)
        return result

    return compile_once
