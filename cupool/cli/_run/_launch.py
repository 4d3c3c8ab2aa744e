"""The two programs that a run starts: the user's, and the one that prints the summary."""

import os
import shlex
import sys
from pathlib import Path
from typing import NoReturn

from cupool._util.errors import CupoolError
from cupool.cli._run._settings import Settings

_BOOT = str(Path(__file__).with_name("boot"))


def launch(settings: Settings, arguments: list[str]) -> NoReturn:
    """`arguments` are what would follow `python`."""
    if settings.html and not settings.trace:
        settings.scratch = _scratch_folder(Path(settings.html))
        settings.trace = f"{settings.scratch}/trace.csv.gz"
    settings.export()
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_BOOT, os.environ.get("PYTHONPATH")]))
    sys.stdout.flush()
    sys.stderr.flush()
    os.execv(sys.executable, [sys.executable, *arguments])


def summary_command(settings: Settings) -> str:
    """For the shell. The program may have broken any module by its end, so a fresh interpreter does the work."""
    path = os.pathsep.join(part for part in os.environ.get("PYTHONPATH", "").split(os.pathsep) if part != _BOOT)
    words = shlex.join([sys.executable, "-P", "-m", "cupool.cli._run._finish", settings.as_text()])
    return f"PYTHONPATH={shlex.quote(path)} exec {words} </dev/null"


def _scratch_folder(page: Path) -> str:
    """Beside the page if possible: /tmp may be held in memory, and a killed run's traces should be easy to find."""
    import tempfile

    beside = os.access(page.parent, os.W_OK) and (page.is_file() or not page.exists())
    try:
        return tempfile.mkdtemp(prefix=f"{page.stem[:50]}.traces-", dir=page.parent if beside else None)
    except OSError as error:
        raise CupoolError(f"cannot make a folder for the traces behind {page}: {error.strerror}") from None
