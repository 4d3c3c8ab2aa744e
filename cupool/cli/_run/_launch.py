"""The two programs that a run starts: the user's, and the one that prints the summary."""

import contextlib
import os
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


class Reporter:
    """The process that prints the summary. The program may have broken any module, so it is a fresh interpreter.

    It does nothing until a line is written to `gate`.
    """

    def __init__(self, settings: Settings) -> None:
        path = os.pathsep.join(part for part in os.environ.get("PYTHONPATH", "").split(os.pathsep) if part != _BOOT)
        arguments = [sys.executable, "-P", "-m", "cupool.cli._run._finish", settings.as_text()]
        stdin, self.gate = os.pipe()
        try:
            self.pid = os.posix_spawn(
                sys.executable,
                arguments,
                {**os.environ, "PYTHONPATH": path},
                file_actions=[(os.POSIX_SPAWN_DUP2, stdin, 0)],
            )
        finally:
            os.close(stdin)

    def run(self) -> None:
        """Have it print now, and wait until it has."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os.write(self.gate, b"\n")
        # There is no child to wait for if the program ignores SIGCHLD. An interrupt ends the reporter too.
        with contextlib.suppress(ChildProcessError, KeyboardInterrupt):
            os.waitpid(self.pid, 0)


def _scratch_folder(page: Path) -> str:
    """Beside the page if possible: /tmp may be held in memory, and a killed run's traces should be easy to find."""
    import tempfile

    beside = os.access(page.parent, os.W_OK) and (page.is_file() or not page.exists())
    try:
        return tempfile.mkdtemp(prefix=f"{page.stem[:50]}.traces-", dir=page.parent if beside else None)
    except OSError as error:
        raise CupoolError(f"cannot make a folder for the traces behind {page}: {error.strerror}") from None
