"""The first process of a run whose command is not Python's. It waits for the command, and then prints the summary."""

import ctypes
import json
import os
import resource
import signal
import subprocess
import sys
from typing import NoReturn

from cupool._util.text import printable
from cupool.cli._run import _launch, _ledger
from cupool.cli._run._settings import Settings

_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_PR_SET_PDEATHSIG = 1
_CANNOT_RUN = 126  # as in a shell


def _supervise(settings: Settings, command: list[str]) -> NoReturn:
    settings.ledger = _ledger.create()
    if settings.trace_lock >= 0:
        os.set_inheritable(settings.trace_lock, False)
    try:
        pid, status = _run(command, _launch.environment_for_program(settings))
    except OSError as error:
        is_interpreter = isinstance(error, FileNotFoundError)
        cause = "the interpreter on its first line does not exist" if is_interpreter else error.strerror
        print(f"cupool: cannot run {printable(command[0])}: {cause}", file=sys.stderr)
        _launch.remove_scratch(settings)
        sys.exit(_CANNOT_RUN)

    ledger = _ledger.join(settings.ledger)
    _ledger.write(ledger, "command", pid)
    if status:
        _ledger.write(ledger, "early", 0, f"exit status {status}" if status > 0 else f"signal {-status}")
    try:
        from cupool.cli._run import _finish

        _finish.report(settings)
    finally:
        _launch.remove_scratch(settings)
    _end_with(status)


def _run(command: list[str], environment: dict[str, str]) -> tuple[int, int]:
    """Its process id, and its exit status or the negative of the signal that ended it."""
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    set_option = ctypes.CDLL(None).prctl

    def prepare_child() -> None:
        set_option(_PR_SET_PDEATHSIG, int(signal.SIGKILL))  # the one signal that cannot be passed on
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

    try:
        child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=prepare_child)
        while child.poll() is None:
            received = signal.sigwaitinfo(awaited)
            # A signal from the terminal has no sender, and has reached the command already.
            if received.si_signo in _PASSED_ON and received.si_pid not in (0, child.pid):
                child.send_signal(received.si_signo)
    finally:
        while signal.sigtimedwait(awaited, 0):
            pass  # these were meant for the command
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return child.pid, child.returncode


def _end_with(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a dump of this process would replace the command's
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    _supervise(Settings(**json.loads(sys.argv[1])), sys.argv[2:])
