"""What happens inside each process of a run: the pool is installed, a recording starts, and at the exit it ends."""

import atexit
import contextlib
import functools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NoReturn

from cupool._alloc.base import allocators
from cupool._alloc.cupy_settings import is_on_cupool
from cupool._alloc.pinned_use import pinned_counters
from cupool._alloc.pool import MemoryPool
from cupool._cupy import binding
from cupool._diagnosis import call_sites
from cupool._native import lib
from cupool._util.imports import when_imported
from cupool._util.text import printable
from cupool.cli._run import _ledger, _memory, _outputs, _program
from cupool.cli._run._dry import DryRun
from cupool.cli._run._launch import Reporter
from cupool.cli._run._ranks import own_rank
from cupool.cli._run._settings import Settings
from cupool.integrations._automatic import AutomaticInstall
from cupool.trace import Recording

_MODULES = {"cupy": "cupy", "torch": "torch", "numba": "numba.cuda", "rmm": "rmm"}
_REPLAYED_OPTIONS = ("cache_limit", "slack", "compact")


@functools.cache  # cupool.pth and sitecustomize may both lead here
def start() -> None:
    if settings := Settings.inherited():
        Process(settings)


class Process:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._recording: Recording | None = None
        self._trace: str | None = None
        self._ended = False
        if self._is_first():
            settings.ledger = _ledger.create()
            if settings.trace_lock >= 0:
                with contextlib.suppress(OSError):  # a program that calls exec comes here again, without it
                    os.set_inheritable(settings.trace_lock, False)
        self._ledger = _ledger.join(settings.ledger)
        self._write_rank()
        call_sites.own_packages += settings.own_packages
        _program.find_own_code()
        settings.own_packages = call_sites.own_packages
        settings.export()

        # The first to register is the last to run, after the program's own handlers.
        atexit.register(self._end)
        os._exit = functools.partial(self._exit, os._exit)  # type: ignore[assignment]
        os.register_at_fork(after_in_child=self._after_fork)
        self._dry = None if settings.simulate is None else DryRun(settings, self._note, self._allocations)
        self._installer = AutomaticInstall(settings.pool, self._dry.start if self._dry else lambda: None)
        for library in settings.libraries:
            when_imported(_MODULES[library], functools.partial(self._install, library))

    def _is_first(self) -> bool:
        return os.getpid() == self._settings.pid

    def _note(self, kind: str, *fields: object) -> None:
        _ledger.write(self._ledger, kind, self._recording.failures() if self._recording else 0, *fields)

    def _allocations(self) -> int:
        return self._recording.allocations() if self._recording else 0

    def _install(self, library: str) -> None:
        if library not in self._installer.libraries:
            self._installer.add(library)
        if self._recording is None:
            self._record()

    def _write_rank(self) -> None:
        if rank := own_rank():
            _ledger.write(self._ledger, "rank", *rank)

    def _write_pool(self) -> None:
        """At the start too, since a process that is terminated does not come to its end."""
        pool, options = self._installer.pool, self._installer.options
        if pool is None:
            return
        asked_for = {options.get("backend") or "auto", os.environ.get("CUPOOL_BACKEND", "").strip().lower() or "auto"}
        used = sorted(_memory.pools(), key=lambda each: each[2].peak_live_bytes)
        backend = used[-1][1] if used else pool._options.backend
        _ledger.write(self._ledger, "backend", backend)
        replayed = {name: options[name] for name in _REPLAYED_OPTIONS if name in options}
        is_for_mpi = asked_for == {"auto"} and backend == pool._options.backend == "malloc"
        _ledger.write(
            self._ledger, "options", json.dumps({"options": replayed, "is_for_mpi": is_for_mpi}, default=float)
        )
        if used:
            _ledger.write(self._ledger, "capacity", min(_memory.device_bytes(device) for device, _, _ in used))

    def _record(self) -> None:
        try:
            file = self._open_trace()
            self._recording = Recording(file, self._trace or "", usage=self._ledger, guard=True)
        except OSError as error:
            print(f"cupool: warning: cannot write {printable(self._trace or '')}: {error.strerror}", file=sys.stderr)
            self._trace = None
            self._recording = Recording(None, usage=self._ledger, guard=True)
        _ledger.write(self._ledger, "start", json.dumps(self._trace))
        self._write_pool()

    def _open_trace(self) -> BinaryIO | None:
        self._trace = self._settings.trace
        is_unreachable = self._settings.scratch and self._ledger < 0  # as from another machine
        if not self._trace or is_unreachable or (not self._is_first() and _outputs.is_special(Path(self._trace))):
            self._trace = None
            return None
        if not self._is_first():
            self._trace = str(_outputs.create_numbered(Path(self._trace), os.getpid()))
        return Path(self._trace).open("wb", buffering=0)

    def _after_fork(self) -> None:
        """A child can use the GPU only if CUDA had not started, and needs no recording otherwise."""
        recording, self._recording, self._trace = self._recording, None, None
        self._write_rank()
        if recording:
            recording.stop()
            if not any(isinstance(pool, MemoryPool) and pool._handles() for pool in allocators()):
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
        if self._dry:
            self._dry.finish()
        elif error := getattr(sys, "last_type", None):
            self._note("early", error.__name__)
        if self._recording:
            if self._recording.allocations():
                self._write_pool()
            self._recording.stop()
            if self._trace and not self._recording.rows and not self._is_first():
                Path(self._trace).unlink(missing_ok=True)
                _ledger.write(self._ledger, "no_trace")
            if "cupy" in self._installer.libraries and not is_on_cupool(binding.module().cuda.get_allocator()):
                _ledger.write(self._ledger, "other")
            _ledger.write(self._ledger, "pinned", sum(each.peak_held_bytes for each in pinned_counters()))
        self._report(abrupt)

    def _report(self, abrupt: bool) -> None:
        reporter = None
        if self._is_first():
            try:
                reporter = Reporter(self._settings)
            except OSError as error:
                print(f"cupool: cannot print the summary: {error.strerror}", file=sys.stderr)
        # A verdict needs the exit status, which is known only after Python has shut down. But a rank that has failed
        # may never get that far, since MPI waits there for the others.
        if self._dry and not abrupt and not self._dry.has_failed():
            pid, gate = (reporter.pid, reporter.gate) if reporter else (0, -1)
            if lib.cp_report_exit(self._ledger, pid, gate) == 0:
                return
        if reporter:
            reporter.run()
