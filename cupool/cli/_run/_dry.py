"""The dry run: starts the simulator, and notes whatever bears on the verdict."""

import os
import sys
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any

from cupool._cupy import binding
from cupool._diagnosis import call_sites
from cupool._util.imports import import_ahead_of, when_imported
from cupool._util.text import printable
from cupool.cli._run import _memory, _refusals, _sentences, _terminal
from cupool.cli._run._failures import Failures
from cupool.cli._run._ledger import Note
from cupool.cli._run._ranks import own_rank
from cupool.cli._run._refusals import Fate
from cupool.cli._run._settings import Settings

_WORK = ("cuMemAlloc", "cuMemAllocManaged", "cuLaunchKernel")
_NUMBA_DRIVER = "numba.cuda.cudadrv.driver"


class DryRun:
    def __init__(self, settings: Settings, write: Callable[..., None], allocations: Callable[[], int]) -> None:
        """`write` puts a note in the ledger, and `allocations` counts those that cupool has served."""
        self._settings, self._write, self._allocations = settings, write, allocations
        self._started = False
        self._unserved: tuple[type[BaseException], ...] = ()
        self._seen: set[str] = set()
        self._notes: list[Note] = []
        self._failures = Failures(self._note, self._work)
        self._show_exception, sys.excepthook = sys.excepthook, self._on_exception
        self._show_thread_exception, threading.excepthook = threading.excepthook, self._on_thread_exception
        when_imported("cupool.sim", self.start)  # before the program can start it in its own way
        when_imported("numba", self.start)  # numba.cuda looks for the driver as it is imported
        when_imported(_NUMBA_DRIVER, lambda: self._failures.watch_cuda_errors(sys.modules[_NUMBA_DRIVER].CudaAPIError))
        when_imported(
            "concurrent.futures", lambda: self._failures.watch_futures(sys.modules["concurrent.futures"].Future)
        )
        # The simulator starts once `cupy` is imported. It must replace parts of these two, and not while they load.
        for package in ("cupyx", "cupy_backends"):
            import_ahead_of(package, first="cupy")

    def start(self) -> None:
        if self._started:
            return
        self._started = True
        from cupool import sim

        devices, capacity = self._settings.devices, self._settings.simulate or 0
        if self._settings.compute:
            sim.enable(devices, capacity, streams="eager", kernels=True)
        else:
            sim.enable(devices, capacity, data=False, streams="eager")
        self._unserved = (sim.NotSimulatedError,)
        _after_creating(sim.NotSimulatedError, self._on_unserved)

        cupy = sys.modules.get("cupy")  # the simulator has imported it, if it is installed
        if not cupy:
            return
        self._failures.watch_pool_errors(cupy.cuda.memory.OutOfMemoryError)
        self._failures.watch_cuda_errors(cupy.cuda.runtime.CUDARuntimeError)
        self._failures.watch_cuda_errors(cupy.cuda.driver.CUDADriverError)
        if not self._settings.compute:
            from cupool.sim import _dry

            _dry.attach(self._on_doubt, self._on_gpu_only)

    def ended_early(self, cause: str) -> None:
        self._note("early", cause)

    def has_failed(self) -> bool:
        """Whether the verdict is known, whatever the exit status will be."""
        is_early = any(note.kind == "early" for note in self._notes)
        return is_early or any(refusal.is_handled is False for refusal in _refusals.find(self._notes))

    def finish(self) -> None:
        error = getattr(sys, "last_value", None)
        if error is not None:  # the program may have replaced the hook
            self._note_uncaught(error, type(error).__name__)
        if not self._started:
            return
        from cupool import sim

        if not sim.enabled():
            return
        self._failures.finish()
        # The first peaks include what the program allocated past cupool.
        devices, pools = range(self._settings.devices), list(_memory.pools())
        self._note("simulated", *(sim.peak_bytes(device) for device in devices))
        self._note("pools", *(sum(it.peak_held_bytes for on, _, it in pools if on == device) for device in devices))
        if self._settings.compute:
            for violation in sim.violations():
                self._note("violation", violation)
        if own_rank() and not self._is_first():
            self._say_verdict()

    def _note(self, kind: str, *details: object) -> None:
        self._write(kind, *details)
        note = Note(os.getpid(), kind, 0, [printable(str(detail)) for detail in details])
        self._notes.append(note)
        # The other processes may now wait for this one for ever, and then no summary would come.
        if own_rank() or not self._is_first():
            if kind == "refused":
                self._say_refusal(note)
            elif kind == "fate" and details[1] == Fate.UNCAUGHT.value:
                self._say_verdict()

    def _is_first(self) -> bool:
        return os.getpid() == self._settings.pid

    def _is_new(self, topic: str) -> bool:
        is_new = topic not in self._seen
        self._seen.add(topic)
        return is_new

    def _name(self) -> str:
        rank = own_rank()
        return f"rank {rank.number}" if rank else f"process {os.getpid()}"

    def _say(self, line: str) -> None:
        _terminal.say([line], self._settings.folder)

    def _say_refusal(self, note: Note) -> None:
        (refusal,) = _refusals.find([note])
        # The driver refuses one of CuPy's own pools whenever that has to trim itself, and the pool then tries again.
        allocator = binding.module().cuda.get_allocator() if binding.loaded() else None
        is_routine = refusal.is_outside and allocator and binding.is_cupys_pool(getattr(allocator, "__self__", None))
        if not is_routine and self._is_new("refusal"):
            self._say(f"cupool: {self._name()} has run out of memory: {refusal.what}")

    def _say_verdict(self) -> None:
        fatal = [refusal for refusal in _refusals.find(self._notes) if refusal.is_handled is False]
        if fatal and self._is_new("verdict"):
            sentence = _sentences.does_not_fit(self._settings.simulate or 0, fatal[-1].what, fatal[-1].doubt)
            self._say(f"cupool: verdict for {self._name()}: {sentence}")

    def _on_unserved(self, call: str) -> None:
        # show_config only prints each library's version, or why it has none.
        if not call.startswith("show_config") and self._is_new(call):
            self._note("unserved", call, call_sites.current())

    def _on_gpu_only(self) -> None:
        if self._is_new("gpu_only"):
            self._note("gpu_only")

    def _on_doubt(self, kind: str) -> None:
        if not self._is_new(kind):
            return
        site = call_sites.current()
        self._note(kind, site)
        if kind == "read":
            # Said at once, since a loop that waits for a value may now never end.
            self._say(f"cupool: {printable(site)} reads from the GPU; in a dry run, reads give zeros")

    def _work(self) -> int:
        from cupool import sim

        calls = sim.calls()
        return sum(calls[name] for name in _WORK) + self._allocations()

    def _on_exception(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(error, self._unserved):
            self._say(f"cupool: the dry run stops here: {error}")
        else:
            self._show_exception(kind, error, trace)
            if self._seen & {"read", "unknown_size"} and not isinstance(error, MemoryError | KeyboardInterrupt):
                self._say("cupool: the zeros that the dry run read may be the cause of this error")
        self._note_uncaught(error, kind.__name__)

    def _on_thread_exception(self, failure: threading.ExceptHookArgs) -> None:
        self._show_thread_exception(failure)
        if failure.exc_value is not None and failure.exc_type is not SystemExit:
            self._note_uncaught(failure.exc_value, f"{failure.exc_type.__name__} in a thread")

    def _note_uncaught(self, error: BaseException, cause: str) -> None:
        self.ended_early(cause)
        self._failures.uncaught(error)


def _after_creating(error_type: Any, action: Callable[..., None]) -> None:
    """An error is noted as it is made, because the program may catch it and carry on along another path."""
    create = error_type.__init__

    def create_and_note(error: BaseException, *arguments: object, **named: object) -> None:
        create(error, *arguments, **named)
        action(*arguments)

    error_type.__init__ = create_and_note
