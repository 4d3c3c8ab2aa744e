"""Builds the native parts. Each `csrc/**/build.py` describes one cffi module."""

import runpy
from pathlib import Path

from setuptools import setup

SIMULATOR = Path("csrc/sim/extensions.py")

setup(
    cffi_modules=[f"{path}:ffi" for path in sorted(Path("csrc").rglob("build.py"))],
    ext_modules=runpy.run_path(str(SIMULATOR))["EXTENSIONS"] if SIMULATOR.exists() else [],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
