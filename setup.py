"""Builds the native parts: a cffi module for each `csrc/**/build.py`, and the simulated driver."""

import os
import runpy
import sys
import sysconfig
from pathlib import Path

from setuptools import setup

# The extensions use the stable ABI, which such a build lacks, and CuPy's hook relies on the GIL.
if sysconfig.get_config_var("Py_GIL_DISABLED"):
    sys.exit("cupool does not support free-threaded Python: install it with an ordinary build of Python 3.11 or later.")

setup(
    cffi_modules=[f"{path}:ffi" for path in sorted(Path("csrc").rglob("build.py"))],
    ext_modules=runpy.run_path("csrc/sim/extensions.py")["EXTENSIONS"],
    options={"build_ext": {"parallel": os.cpu_count()}, "bdist_wheel": {"py_limited_api": "cp311"}},
)
