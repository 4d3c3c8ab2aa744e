"""Runs the checks in a child process, so that one that crashes or hangs is reported and the others still run."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any

from cupool.cli._doctor.outcome import Outcome, Status

_WORKER = """
import sys
sys.path.insert(0, sys.argv[1])
from cupool.cli._doctor.worker import main
main()
"""
# These would change what is being checked. With CUDA_LAUNCH_BLOCKING, no work could be held back.
_IGNORED = ("CUPOOL_", "CUPY_GPU_MEMORY_LIMIT", "CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "CUDA_LAUNCH_BLOCKING")
_KEPT = ("CUPOOL_HOOK", "CUPOOL_CACHE_DIR")


@dataclass
class Results:
    outcomes: list[Outcome] = field(default_factory=list)
    problem: str = ""
    """Why the checks could not start, or could not go on."""


@dataclass
class _Worker:
    process: "subprocess.Popen[bytes]"
    pipe: Connection
    output: IO[bytes]

    def receive(self, seconds: float) -> Any:
        """Raises TimeoutError, or EOFError if the process has ended."""
        if not self.pipe.poll(max(seconds, 0)):
            raise TimeoutError
        return self.pipe.recv()

    def ending(self) -> str:
        status = self.process.wait()
        self.output.seek(0)
        last_line = self.output.read().decode(errors="replace").strip().rpartition("\n")[2]
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"the process ended ({cause}){': ' if last_line else ''}{last_line}"


@contextlib.contextmanager
def _start_worker(simulate: bool, names: list[str] | None) -> Iterator[_Worker]:
    reading, writing = os.pipe()
    orders = json.dumps({"pipe": writing, "simulate": simulate, "names": names})
    command = [sys.executable, "-P", "-c", _WORKER, str(Path(__file__).parents[3]), orders]
    variables = {name: value for name, value in os.environ.items() if not name.startswith(_IGNORED)}
    variables |= {name: os.environ[name] for name in _KEPT if name in os.environ}
    with Connection(reading, writable=False) as pipe, tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(command, env=variables, pass_fds=[writing], stdout=output, stderr=output)
        finally:
            os.close(writing)
        with process:
            try:
                yield _Worker(process, pipe, output)
            finally:
                process.kill()


def run_checks(
    simulate: bool,
    seconds: float,
    names: list[str] | None = None,
    on_start: Callable[[Outcome, int, int], None] = lambda outcome, done, total: None,
) -> Results:
    """Run the named checks, or all. One check may take half of `seconds`."""
    deadline = time.monotonic() + seconds
    results = Results()
    waiting: list[Outcome] = []
    while not results.problem:
        with _start_worker(simulate, names) as worker:
            listed = _await_list(worker, deadline - time.monotonic())
            if isinstance(listed, str):
                results.problem = listed
                break
            waiting = listed
            ruined = False
            while waiting and not ruined:
                on_start(waiting[0], len(results.outcomes), len(results.outcomes) + len(waiting))
                patience = min(seconds / 2, deadline - time.monotonic())
                outcome, ruined = _await_outcome(worker, waiting.pop(0), patience)
                results.outcomes.append(outcome)
        if not waiting:
            break
        names = [outcome.name for outcome in waiting]
    for outcome in waiting:
        outcome.reason = "it was not started"
    results.outcomes += waiting
    return results


def _await_list(worker: _Worker, seconds: float) -> list[Outcome] | str:
    try:
        listed: list[Outcome] | str = worker.receive(seconds)
    except TimeoutError:
        return "time ran out; --timeout allows more"
    except EOFError:
        return worker.ending()
    return listed


def _await_outcome(worker: _Worker, blank: Outcome, seconds: float) -> tuple[Outcome, bool]:
    """The outcome, and whether the worker is of no more use."""
    start = time.monotonic()
    try:
        outcome, ruined = worker.receive(seconds)
    except TimeoutError:
        blank.reason = f"it was stopped after {max(seconds, 0):.0f} s"
    except EOFError:
        blank.status, blank.reason = Status.FAILED, worker.ending()
    else:
        return outcome, ruined
    blank.seconds = time.monotonic() - start
    return blank, True
