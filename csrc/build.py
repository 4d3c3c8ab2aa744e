"""The core extension: the allocator, CuPy's hook, the recorder and the C interface."""

from pathlib import Path

from cffi import FFI

FOLDERS = [Path("csrc", name) for name in ("platform", "core", "relocate", "validate", "record", "hook", "capi")]
HEADERS = [folder / "api.h" for folder in FOLDERS if (folder / "api.h").exists()]

ffi = FFI()
for header in HEADERS:
    ffi.cdef("\n".join(line for line in header.read_text().splitlines() if not line.startswith("#")))
ffi.set_source(
    "cupool._core",
    "\n".join(f'#include "{header.relative_to("csrc")}"' for header in HEADERS),
    sources=[str(source) for folder in FOLDERS for source in sorted(folder.glob("*.c"))],
    depends=[str(header) for folder in FOLDERS for header in sorted(folder.glob("*.h"))],
    include_dirs=["csrc"],
    libraries=["dl", "pthread"],
    define_macros=[("Py_LIMITED_API", "0x030B0000"), ("_GNU_SOURCE", None)],
    # Link-time optimisation inlines a hit across the layers. PyTorch's out-of-memory exception unwinds through C.
    extra_compile_args=["-std=c11", "-O2", "-flto", "-fvisibility=hidden", "-fno-plt", "-fexceptions", "-Wextra"],
    extra_link_args=["-O2", "-flto=auto"],
)
