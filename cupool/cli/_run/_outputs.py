"""Gives each process files of its own, when several are told to write to the same name."""

import contextlib
import fcntl
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from cupool.cli._run._ranks import own_rank


def for_this_rank(path: Path) -> Path:
    """job.csv becomes job.rank3.csv, unless the user has put the rank in the path already.

    Ranks may start at any time, and on machines that do not see each other's locks, so they never share a name.
    """
    rank = own_rank()
    if not rank or is_special(path) or rank.number in map(int, re.findall(r"\d+", str(path))):
        return path
    return labelled(path, f"rank{rank.number}")


def lock(path: Path) -> int | None:
    """Creates the file if need be, and returns a descriptor that marks it as in use. None if another run has it."""
    if is_special(path):
        return -1
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    except OSError:
        pass  # some network file systems have no locks
    os.set_inheritable(descriptor, True)  # the command is about to turn into the program
    return descriptor


def create_numbered(path: Path, pid: int) -> Path:
    """Creates job.PID.csv beside job.csv, or job.PID-2.csv if that exists, and so on."""
    numbered = labelled(path, str(pid))
    for attempt in itertools.count(2):
        with contextlib.suppress(FileExistsError):
            numbered.touch(exist_ok=False)
            break
        numbered = labelled(path, f"{pid}-{attempt}")
    return numbered


def version(path: Path) -> str:
    """Changes whenever the file is written."""
    if not path.is_file():
        return ""
    status = path.stat()
    return f"{status.st_ino} {status.st_mtime_ns}"


@contextlib.contextmanager
def unless_written_since(path: Path, earlier_version: str, pid: int) -> Iterator[Path]:
    """The name to write within this block: `path`, or a numbered one if another run has written that meanwhile."""
    with contextlib.ExitStack() as cleanup:
        with contextlib.suppress(OSError):  # the folder may be unreadable, or have no locks
            folder = os.open(path.parent, os.O_RDONLY)
            cleanup.callback(os.close, folder)
            fcntl.flock(folder, fcntl.LOCK_EX)
        yield path if version(path) in ("", earlier_version) else create_numbered(path, pid)


def is_special(path: Path) -> bool:
    """A pipe or a device, which is written to as it is."""
    return path.exists() and not path.is_file()


def labelled(path: Path, label: str) -> Path:
    """job.csv.gz becomes job.LABEL.csv.gz."""
    suffixes = "".join(path.suffixes[-2 if path.suffix.lower() == ".gz" else -1 :])
    return path.with_name(f"{path.name.removesuffix(suffixes)}.{label}{suffixes}")
