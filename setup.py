"""Builds the native parts: a cffi module for each `csrc/**/build.py`, and the simulated driver."""

import runpy
from pathlib import Path

from setuptools import setup

setup(
    cffi_modules=[f"{path}:ffi" for path in sorted(Path("csrc").rglob("build.py"))],
    ext_modules=runpy.run_path("csrc/sim/extensions.py")["EXTENSIONS"],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
