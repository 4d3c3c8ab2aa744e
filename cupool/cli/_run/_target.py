"""Tells a Python program from any other command."""

import os
import shutil
from pathlib import Path

from cupool._util.errors import CupoolError

_PYTHON_SUFFIXES = (".py", ".pyc", ".pyw", ".pyz", ".zip")


def as_command(program: str) -> list[str] | None:
    """The words that start `program`, or None if it is for this Python to run."""
    path = Path(program)
    if program == "-" or (path.is_file() and path.suffix in _PYTHON_SUFFIXES):
        return None
    if path.is_file():
        return _file_as_command(path)
    if shutil.which(program):  # even if a folder has the same name, as a project's package often does
        return [program]
    if path.exists():
        return None
    if "/" in program or path.suffix in _PYTHON_SUFFIXES:
        raise CupoolError(f"there is no file {program}")
    raise CupoolError(f"there is no file {program}, and no such command on PATH; to run a module, use -m")


def _file_as_command(path: Path) -> list[str] | None:
    try:
        with path.open("rb") as file:
            first_line = file.readline(256)
    except OSError as error:
        raise CupoolError(f"cannot read {path}: {error.strerror}") from None
    name = str(path) if path.is_absolute() else f"./{path}"
    is_binary, names_interpreter = first_line.startswith(b"\x7fELF"), first_line.startswith(b"#!")
    if not is_binary and not names_interpreter:
        return ["/bin/sh", name] if path.suffix == ".sh" else None
    if os.access(path, os.X_OK):
        return [name]
    if names_interpreter and b"python" in first_line:
        return None
    raise CupoolError(f"{path} is not executable; run `chmod +x {path}` first")
