"""Runs one Python process for the GPU check. One that hangs is made to print its stack, and is then ended."""

import contextlib
import os
import resource
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

SECONDS_TO_PRINT_A_STACK = 5


@dataclass(frozen=True)
class Ending:
    status: int | None
    """None if it was stopped."""
    printed: str
    errors: str


def run(
    python: str, arguments: list[str], folder: Path, variables: dict[str, str], is_late: Callable[[], bool]
) -> Ending:
    """Whatever the process started is ended with it."""
    with tempfile.TemporaryFile("w+", errors="replace") as out, tempfile.TemporaryFile("w+", errors="replace") as err:
        command = [python, "-X", "faulthandler", *arguments]
        child = subprocess.Popen(command, cwd=folder, env=variables, stdout=out, stderr=err, process_group=0)
        try:
            while (status := child.poll()) is None and not is_late():
                time.sleep(0.05)
            if status is None:
                ask_for_stack(child)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        out.seek(0)
        err.seek(0)
        return Ending(status, out.read(), err.read())


def ask_for_stack(child: subprocess.Popen) -> None:
    """faulthandler prints from the signal's own handler, so this works on a thread that is stuck inside the driver."""
    with contextlib.suppress(OSError):
        resource.prlimit(child.pid, resource.RLIMIT_CORE, (0, 0))
    child.send_signal(signal.SIGABRT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(SECONDS_TO_PRINT_A_STACK)
