"""Makes one small folder that runs the GPU check on a machine with no network.

That machine needs Python with its headers, a C compiler, CuPy and pytest. The folder brings the source, and the wheels
of cffi and the other small packages. There, run: python3 FOLDER/check.py --report FILE
"""

import argparse
import platform
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MOST_BYTES = 20_000_000
SOURCE = ("bench", "csrc", "cupool", "docs", "examples", "tests", "*.py", "*.toml", "*.in", "LICENSE", "README.md")
LEFT_OUT = shutil.ignore_patterns("__pycache__", "*.so", "*.o", ".*")
# NumPy comes with CuPy, and the check draws no plots.
TOO_LARGE = {"matplotlib", "numpy", "plotly", "scipy"}
ENTRY = '''"""Builds cupool, checks it on this machine's GPU, and writes the report: python3 check.py --report FILE"""

import os
import platform
import sys

wanted = "Python {python} on {machine}"
found = "Python %d.%d on %s" % (*sys.version_info[:2], platform.machine())
if found != wanted:
    sys.exit(f"This bundle is for {{wanted}}, and this is {{found}}. Make one with FOR_PYTHON or FOR_MACHINE set.")
here = os.path.dirname(os.path.abspath(__file__))
defaults = ["--bundled", f"{{here}}/wheels", "--report", "gpu-check.md"]
os.execv(sys.executable, [sys.executable, "-B", f"{{here}}/source/bench", "gpu-check", *defaults, *sys.argv[1:]])
'''


def requirements() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    wanted = [*project["build-system"]["requires"], *project["project"]["dependencies"]]
    return [each for each in wanted if re.split(r"[^\w-]", each)[0] not in TOO_LARGE]


def copy_source(target: Path) -> None:
    target.mkdir(parents=True)
    for path in (path for pattern in SOURCE for path in ROOT.glob(pattern)):
        if path.is_dir():
            shutil.copytree(path, target / path.name, ignore=LEFT_OUT)
        else:
            shutil.copy(path, target)


def fetch_wheels(target: Path, python: str, machine: str) -> None:
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check", "-d", str(target)]
    download += ["--only-binary=:all:", "--python-version", python]
    for tag in ("manylinux2014", "manylinux_2_17", "manylinux_2_28"):
        download += ["--platform", f"{tag}_{machine}"]
    # The machine's own pytest is used, and must not be covered by another.
    if subprocess.call([*download, *requirements()]) or subprocess.call([*download, "--no-deps", "pytest-timeout"]):
        sys.exit(f"The wheels for Python {python} on {machine} could not be fetched.")


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python", default="3.12", help="the other machine's version (default: %(default)s)")
    parser.add_argument("--machine", default=platform.machine(), help="its processor (default: %(default)s)")
    given = parser.parse_args()
    if not re.fullmatch(r"3\.\d+", given.python):
        parser.error(f"--python must be such as 3.12, not {given.python!r}")
    folder = given.folder
    if folder.exists():
        if folder.is_file() or {path.name for path in folder.iterdir()} - {"check.py", "source", "wheels"}:
            parser.error(f"{folder} exists, and holds something other than a bundle")
        shutil.rmtree(folder)

    copy_source(folder / "source")
    fetch_wheels(folder / "wheels", given.python, given.machine)
    (folder / "check.py").write_text(ENTRY.format(python=given.python, machine=given.machine))
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    if size >= MOST_BYTES:
        sys.exit(f"{folder} takes {size / 1e6:.1f} MB, and a bundle must take under {MOST_BYTES / 1e6:.0f} MB.")
    print(f"{folder} takes {size / 1e6:.1f} MB. Copy it to the GPU's machine, and run:")
    print(f"    python3 {folder.name}/check.py --report FILE")
