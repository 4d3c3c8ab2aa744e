"""The programs that a run starts: the user's, and those that wait for it and print the summary."""

import contextlib
import os
import sys
from pathlib import Path
from typing import NoReturn

from cupool._util.errors import CupoolError
from cupool.cli._run._settings import VARIABLE, Settings

_BOOT = str(Path(__file__).with_name("boot"))


def launch(settings: Settings, arguments: list[str]) -> NoReturn:
    """`arguments` are a whole command, or else what would follow `python`."""
    if (settings.html or settings.savings) and not settings.trace:
        settings.scratch = _scratch_folder(Path(settings.html) if settings.html else None)
        settings.trace = f"{settings.scratch}/trace.csv.gz"
    sys.stdout.flush()
    sys.stderr.flush()
    if settings.is_command:
        os.execve(sys.executable, [*_tool("_supervise", settings), *arguments], _environment_for_tools())
    os.execve(sys.executable, [sys.executable, *arguments], environment_for_program(settings))


def environment_for_program(settings: Settings) -> dict[str, str]:
    environment = _environment_for_tools()
    path = os.pathsep.join(filter(None, [_BOOT, environment.get("PYTHONPATH")]))
    return environment | {"PYTHONPATH": path, VARIABLE: settings.as_text()}


def _environment_for_tools() -> dict[str, str]:
    """Without whatever would put a process on cupool."""
    left_out = (VARIABLE, "CUPOOL_INSTALL", "PYTHONPATH")
    environment = {name: value for name, value in os.environ.items() if name not in left_out}
    path = os.pathsep.join(part for part in os.environ.get("PYTHONPATH", "").split(os.pathsep) if part != _BOOT)
    return environment | ({"PYTHONPATH": path} if path else {})


def _tool(module: str, settings: Settings) -> list[str]:
    return [sys.executable, "-P", "-m", f"cupool.cli._run.{module}", settings.as_text()]


class Reporter:
    """The process that prints the summary. The program may have broken any module, so it is a fresh interpreter.

    It does nothing until a line is written to `gate`.
    """

    def __init__(self, settings: Settings) -> None:
        stdin, self.gate = os.pipe()
        try:
            self.pid = os.posix_spawn(
                sys.executable,
                _tool("_finish", settings),
                _environment_for_tools(),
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


def _scratch_folder(page: Path | None) -> str:
    """Beside the page if possible: /tmp may be held in memory, and a killed run's traces should be easy to find."""
    import tempfile

    beside = page and os.access(page.parent, os.W_OK) and (page.is_file() or not page.exists())
    prefix = f"{page.stem[:50] if page else 'cupool'}.traces-"
    try:
        return tempfile.mkdtemp(prefix=prefix, dir=page.parent if page and beside else None)
    except OSError as error:
        raise CupoolError(f"cannot make a folder for the run's traces: {error.strerror}") from None


def remove_scratch(settings: Settings) -> None:
    import shutil

    if settings.scratch:
        shutil.rmtree(settings.scratch, ignore_errors=True)
