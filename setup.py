"""Builds the native parts, a cffi module for each `csrc/**/build.py` and the simulated driver, and adds the files
that Python reads as it starts.
"""

import os
import runpy
import sys
import sysconfig
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

# The extensions use the stable ABI, which such a build lacks, and CuPy's hook relies on the GIL.
if sysconfig.get_config_var("Py_GIL_DISABLED"):
    sys.exit("cupool does not support free-threaded Python: install it with an ordinary build of Python 3.11 or later.")


class BuildWithStartupFiles(build_py):
    """Puts cupool.pth and cupool.start at the top of the wheel, so that they are installed into site-packages."""

    def run(self):
        super().run()
        # An editable wheel leaves out the build folder, and is packed from the folder of the install command.
        top = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.mkpath(top)
        for path in Path("csrc/startup").iterdir():
            self.copy_file(str(path), top)


setup(
    cmdclass={"build_py": BuildWithStartupFiles},
    cffi_modules=[f"{path}:ffi" for path in sorted(Path("csrc").rglob("build.py"))],
    ext_modules=runpy.run_path("csrc/sim/extensions.py")["EXTENSIONS"],
    options={"build_ext": {"parallel": os.cpu_count()}, "bdist_wheel": {"py_limited_api": "cp311"}},
)
