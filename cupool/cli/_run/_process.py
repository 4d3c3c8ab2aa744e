"""What happens inside each process of a run: the pool is installed, a recording starts, and at the exit it ends."""

import atexit
import contextlib
import functools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import cupool
from cupool._alloc.base import allocators
from cupool._alloc.pinned_use import pinned_counters
from cupool._cupy import binding
from cupool._diagnosis import call_sites
from cupool._native import lib
from cupool._util.imports import when_imported
from cupool._util.text import printable
from cupool.cli._run import _ledger, _outputs
from cupool.cli._run._dry import DryRun
from cupool.cli._run._launch import Reporter
from cupool.cli._run._settings import Settings
from cupool.trace import Recording

_MODULES = {"cupy": "cupy", "torch": "torch", "numba": "numba.cuda", "rmm": "rmm"}


def start() -> None:
    if settings := Settings.inherited():
        Process(settings)


class Process:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._recording: Recording | None = None
        self._trace: str | None = None
        self._libraries: list[str] = []
        self._dry: DryRun | None = None
        self._ended = False
        self._options: tuple[tuple[Any, ...], dict[str, Any]] = (), {}
        """What the program last gave `install`, which a library that it imports later must not undo."""
        if self._is_first():
            settings.ledger = _ledger.create()
            settings.export()
            if settings.trace_lock >= 0:
                with contextlib.suppress(OSError):  # a program that calls exec comes here again, without it
                    os.set_inheritable(settings.trace_lock, False)
        self._ledger = _ledger.join(settings.ledger)
        cupool.install = self._with_settings(cupool.install)
        if settings.module:
            call_sites.own_packages.append(settings.module.partition(".")[0])

        # The first to register is the last to run, after the program's own handlers.
        atexit.register(self._end)
        os._exit = functools.partial(self._exit, os._exit)  # type: ignore[assignment]
        os.register_at_fork(after_in_child=self._after_fork)
        if settings.simulate is not None:
            self._dry = DryRun(settings, self._note)
            when_imported("cupool.sim", self._dry.start)  # before the program can start it in its own way
            when_imported("numba", self._dry.start)  # numba.cuda looks for the driver as it is imported
        for library in settings.libraries:
            when_imported(_MODULES[library], functools.partial(self._install, library))

    def _is_first(self) -> bool:
        return os.getpid() == self._settings.pid

    def _note(self, kind: str, *fields: object) -> None:
        _ledger.write(self._ledger, kind, self._recording.failures() if self._recording else 0, *fields)

    def _with_settings(self, install: Callable[..., Any]) -> Callable[..., Any]:
        """`install` with the run's options as its defaults. The program may call it too, even before importing CuPy."""

        @functools.wraps(install)
        def install_with_settings(*values: Any, **named: Any) -> Any:
            if self._dry:
                self._dry.start()
            pool = install(*values, **dict(list(self._settings.pool.items())[len(values) :]) | named)
            self._options = values, named
            return pool

        return install_with_settings

    def _install(self, library: str) -> None:
        if library in self._libraries:
            return
        self._libraries.append(library)
        values, named = self._options
        named = {**named, "libraries": list(self._libraries)}
        try:
            cupool.install(*values, **named)
        except cupool.CupoolError as error:
            # The program may do without a GPU, as it would under plain Python.
            print(f"cupool: warning: {library} is not on cupool: {error}", file=sys.stderr)
            self._libraries.remove(library)
        if self._recording is None:
            self._record()

    def _record(self) -> None:
        try:
            file = self._open_trace()
            self._recording = Recording(file, self._trace or "", usage=self._ledger, guard=True)
        except OSError as error:
            print(f"cupool: warning: cannot write {printable(self._trace or '')}: {error.strerror}", file=sys.stderr)
            self._trace = None
            self._recording = Recording(None, usage=self._ledger, guard=True)
        _ledger.write(self._ledger, "start", json.dumps(self._trace))

    def _open_trace(self) -> BinaryIO | None:
        self._trace = self._settings.trace
        if not self._trace:
            return None
        if not self._is_first():
            self._trace = str(_outputs.create_numbered(Path(self._trace), os.getpid()))
        return Path(self._trace).open("wb", buffering=0)

    def _after_fork(self) -> None:
        """A child can use the GPU only if CUDA had not started, and needs no recording otherwise."""
        recording, self._recording, self._trace = self._recording, None, None
        if recording:
            recording.stop()
            if not any(isinstance(pool, cupool.MemoryPool) and pool._handles() for pool in allocators()):
                self._record()

    def _exit(self, leave: Callable[[int], NoReturn], status: int) -> None:
        """`os._exit` skips atexit, and is how multiprocessing's forked workers end."""
        try:
            if status and self._dry:
                self._dry.ended_early(f"exit status {status}")
            self._end(abrupt=True)
        finally:
            leave(status)

    def _end(self, abrupt: bool = False) -> None:
        if self._ended:
            return
        self._ended = True
        if self._is_first() and self._recording is None:
            self._record()  # the files that were asked for exist even if the program never used the GPU
        if self._recording:
            self._recording.stop()
            if self._trace and not self._recording.rows and not self._is_first():
                Path(self._trace).unlink(missing_ok=True)
            if "cupy" in self._libraries and _has_other_allocator():
                _ledger.write(self._ledger, "other")
            _ledger.write(self._ledger, "pinned", sum(each.peak_held_bytes for each in pinned_counters()))
            if self._dry and self._libraries:
                self._dry.finish()
        self._report(abrupt)

    def _report(self, abrupt: bool) -> None:
        reporter = None
        if self._is_first():
            try:
                reporter = Reporter(self._settings)
            except OSError as error:
                print(f"cupool: cannot print the summary: {error.strerror}", file=sys.stderr)
        interrupted = getattr(sys, "last_type", None) is KeyboardInterrupt
        if self._dry and not abrupt and not interrupted:
            # A verdict needs the exit status, which is known only after Python has shut down.
            pid, gate = (reporter.pid, reporter.gate) if reporter else (0, -1)
            if lib.cp_report_exit(self._ledger, pid, gate) == 0:
                return
        if reporter:
            reporter.run()


def _has_other_allocator() -> bool:
    allocator = binding.module().cuda.get_allocator()
    return not any(isinstance(pool, cupool.MemoryPool) and pool.malloc == allocator for pool in allocators())
