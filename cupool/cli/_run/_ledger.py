"""The file in which the processes of a run leave their figures.

It lives in the first process's memory, and the others reach it through /proc, so a killed run leaves nothing behind.
A line is a process id, a kind and its fields, with tabs between. csrc/record writes some of the kinds.
"""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from cupool._util.text import printable

_NAME = "cupool-run"


@dataclass
class Note:
    """Something that a dry run saw; `_dry.py` writes them."""

    pid: int
    kind: str
    failures: int
    """How many of the process's requests cupool had refused by then."""
    details: list[str]


def create() -> str:
    return f"/proc/{os.getpid()}/fd/{os.memfd_create(_NAME)}"


def join(path: str) -> int:
    """A descriptor to append to, or -1 if the first process is gone and the path may now mean another file."""
    with contextlib.suppress(OSError):
        if f"memfd:{_NAME}" in str(Path(path).readlink()):
            return os.open(path, os.O_WRONLY | os.O_APPEND)
    return -1


def write(descriptor: int, kind: str, *fields: object) -> None:
    line = "\t".join([str(os.getpid()), kind, *(printable(str(field)) for field in fields)])
    with contextlib.suppress(OSError):
        os.write(descriptor, f"{line}\n".encode())


def read(path: str) -> list[tuple[int, str, list[str]]]:
    lines = Path(path).read_bytes().decode(errors="replace").split("\n")[:-1]
    return [(int(pid), kind, fields) for pid, kind, *fields in (line.split("\t") for line in lines)]
