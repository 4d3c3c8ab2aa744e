"""The cffi module of the plan search."""

from pathlib import Path

from cffi import FFI

FOLDER = Path("csrc/plan")

ffi = FFI()
ffi.cdef((FOLDER / "plan.h").read_text())
ffi.set_source(
    "cupool.plan._native",
    '#include <stdint.h>\n#include "plan.h"',
    sources=sorted(str(path) for path in FOLDER.glob("*.c")),
    depends=sorted(str(path) for path in FOLDER.glob("*.h")),
    include_dirs=[str(FOLDER)],
    libraries=["m"],
    extra_compile_args=["-std=c11", "-O2", "-Wall", "-Wextra", "-fvisibility=hidden"],
    py_limited_api=True,
)
