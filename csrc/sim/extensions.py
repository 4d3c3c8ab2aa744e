"""The simulated driver. It is a plain shared library, built as an extension so that it ships in the wheel."""

from pathlib import Path

from setuptools import Extension

HERE = Path("csrc/sim")

EXTENSIONS = [
    Extension(
        "cupool.sim._libcuda",
        sources=sorted(map(str, HERE.glob("*.c"))),
        depends=sorted(map(str, [*HERE.glob("*.h"), *HERE.glob("*.inc"), "cupool/sim/_kernels/launch.h"])),
        extra_compile_args=["-std=c11", "-O2", "-fvisibility=hidden", "-pthread"],
        # Once it is loaded under this soname, every dlopen("libcuda.so.1") in the process gets it.
        extra_link_args=["-pthread", "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic", "-Wl,-z,nodelete"],
        py_limited_api=True,
    )
]
