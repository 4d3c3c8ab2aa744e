"""The installed `cupool` command. The tests run it in a folder of their own."""

import os
import sys
from pathlib import Path

BIN = Path(sys.executable).parent
RUN = [str(BIN / "cupool"), "run"] if (BIN / "cupool").exists() else [sys.executable, "-m", "cupool", "run"]
DRY = ["--simulate", "1GiB"]
PATH = f"{BIN}{os.pathsep}{os.environ['PATH']}"

README_JOB = """
import cupy
volume = cupy.empty(6 * 2**30, "uint8")
del volume
result = cupy.empty(2**30, "uint8")
larger = cupy.empty(13 * 2**29, "uint8")
"""

# Starts two ranks of a command, as mpirun does.
MPIRUN = """#!/bin/sh
export OMPI_COMM_WORLD_SIZE=2
OMPI_COMM_WORLD_RANK=0 "$@" &
OMPI_COMM_WORLD_RANK=1 "$@" &
wait
"""


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
