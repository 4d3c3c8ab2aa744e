"""The inner loops of the file reader."""

from pathlib import Path

from cffi import FFI

HERE = Path("csrc/trace")
HEADER = HERE / "reader.h"

ffi = FFI()
ffi.cdef("".join(line for line in HEADER.read_text().splitlines(keepends=True) if not line.startswith("#")))
ffi.set_source(
    "cupool.trace._native",
    '#include "reader.h"',
    sources=[str(path) for path in sorted(HERE.glob("*.c"))],
    depends=[str(HEADER)],
    include_dirs=[str(HERE)],
    extra_compile_args=["-std=c11", "-O2"],
    py_limited_api=True,
)
