"""The dry run: starts the simulator, and notes whatever bears on the verdict."""

import contextlib
import sys
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any

from cupool._alloc.base import Stats, allocators
from cupool._alloc.pool import MemoryPool
from cupool._diagnosis import call_sites
from cupool._util.errors import CupoolError
from cupool._util.text import printable
from cupool.cli._run._settings import Settings

_OUT_OF_MEMORY = 2  # the status, in the driver and in the runtime
_WORK = ("cuMemAlloc", "cuMemAllocManaged", "cuLaunchKernel")


class DryRun:
    def __init__(self, settings: Settings, note: Callable[..., None]) -> None:
        self._settings, self._note = settings, note
        self._started = self._has_read = False
        self._unserved: tuple[type[BaseException], ...] = ()
        self._seen: set[str] = set()
        self._work_at_failure: int | None = None
        self._show_exception, sys.excepthook = sys.excepthook, self._on_exception
        self._show_thread_exception, threading.excepthook = threading.excepthook, self._on_thread_exception

    def start(self) -> None:
        if self._started:
            return
        self._started = True
        from cupool import sim
        from cupool.sim._control import observe_reads

        devices, capacity = self._settings.devices, self._settings.simulate or 0
        if self._settings.compute:
            sim.enable(devices, capacity, streams="eager", kernels=True)
        else:
            sim.enable(devices, capacity, data=False, streams="eager")
            observe_reads(lambda size: self._on_read())
        self._unserved = (sim.NotSimulatedError,)
        _after_creating(sim.NotSimulatedError, self._on_unserved)

        cupy = sys.modules.get("cupy")  # the simulator has imported it, if it is installed
        if not cupy:
            return
        _after_creating(cupy.cuda.memory.OutOfMemoryError, self._on_failure)
        if not self._settings.compute:
            from cupool.sim import _dry

            _dry.attach(self._on_read)

    def _on_unserved(self, call: str) -> None:
        # show_config only prints each library's version, or why it has none.
        if call not in self._seen and not call.startswith("show_config"):
            self._seen.add(call)
            self._note("unserved", call, call_sites.current())

    def _on_read(self) -> None:
        if self._has_read:
            return
        self._has_read = True
        site = call_sites.current()
        self._note("read", site)
        # Said at once, since a loop that waits for a value may now never end.
        print(f"cupool: {printable(site)} reads from the GPU; in a dry run, reads give zeros", file=sys.stderr)

    def _on_failure(self, size: int = 0, *details: object, **named: object) -> None:
        """A request has failed, in cupool or in one of CuPy's own pools."""
        from cupool import sim

        if not sim.active_contexts():
            return  # it is another process's error, which is being unpickled
        device = sys.modules["cupy"].cuda.runtime.getDevice()
        in_use = sim.held_bytes(device) - sum(each.held_bytes - each.live_bytes for each in _pool_stats(device))
        self._work_at_failure = self._work()
        self._note("refused", size, in_use, call_sites.current())

    def _work(self) -> int:
        """A count that rises whenever the program allocates or launches a kernel."""
        from cupool import sim

        calls = sim.calls()
        stats = [each for device in range(self._settings.devices) for each in _pool_stats(device)]
        return sum(calls[name] for name in _WORK) + sum(each.hits + each.misses for each in stats)

    def ended_early(self, cause: str) -> None:
        self._note("early", cause)

    def finish(self) -> None:
        from cupool import sim

        if not sim.enabled():
            return
        if self._work_at_failure is not None and self._work() != self._work_at_failure:
            self._note("recovered")
        # These peaks include what the program allocated past cupool.
        devices = range(self._settings.devices)
        self._note("simulated", *(sim.peak_bytes(device) for device in devices))
        self._note("pools", *(sum(each.peak_held_bytes for each in _pool_stats(device)) for device in devices))
        if self._settings.compute:
            for violation in sim.violations():
                self._note("violation", violation)

    def _on_exception(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        self._note_uncaught(error, kind.__name__)
        if isinstance(error, self._unserved):
            print(f"cupool: the dry run stops here: {error}", file=sys.stderr)
        else:
            self._show_exception(kind, error, trace)
            if self._has_read and isinstance(error, Exception):
                print("cupool: the zeros that the dry run read may be the cause of this error", file=sys.stderr)

    def _on_thread_exception(self, failure: threading.ExceptHookArgs) -> None:
        if failure.exc_type is not SystemExit:
            self._note_uncaught(failure.exc_value, f"{failure.exc_type.__name__} in a thread")
        self._show_thread_exception(failure)

    def _note_uncaught(self, error: BaseException | None, cause: str) -> None:
        self.ended_early(cause)
        kind = type(error).__name__
        is_from_cuda = kind.startswith("CUDA") and getattr(error, "status", None) == _OUT_OF_MEMORY
        if kind == "OutOfMemoryError" or is_from_cuda:
            self._note("exhausted")


def _pool_stats(device: int) -> list[Stats]:
    found = []
    for pool in allocators():
        if isinstance(pool, MemoryPool) and device in pool._handles():
            with contextlib.suppress(CupoolError):  # the program may have reset the device
                found.append(pool.device(device).stats())
    return found


def _after_creating(error_type: Any, action: Callable[..., None]) -> None:
    """An error is noted as it is made, because the program may catch it and carry on along another path."""
    create = error_type.__init__

    def create_and_note(error: BaseException, *arguments: object, **named: object) -> None:
        create(error, *arguments, **named)
        action(*arguments, **named)

    error_type.__init__ = create_and_note
