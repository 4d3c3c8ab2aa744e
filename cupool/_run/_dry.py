"""The dry run: starts the simulator, and notes whatever makes its estimate unsure."""

import sys
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn

from cupool._run._settings import Settings
from cupool.trace import _sites
from cupool.trace._text import printable


class DryRun:
    def __init__(self, settings: Settings, note: Callable[..., None]) -> None:
        self._settings, self._note = settings, note
        self._started = False
        self._unserved: tuple[type[BaseException], ...] = ()
        self._seen: set[str] = set()
        # How the program ends is not visible from an atexit handler.
        self._show_exception, sys.excepthook = sys.excepthook, self._on_exception
        self._show_thread_exception, threading.excepthook = threading.excepthook, self._on_thread_exception
        self._exit, sys.exit = sys.exit, self._on_exit

    def start(self) -> None:
        if self._started:
            return
        self._started = True
        from cupool import sim
        from cupool.sim._control import observe_reads

        sim.enable(self._settings.devices, self._settings.simulate or 0, data=False, streams="eager")
        observe_reads(self._on_read)
        self._unserved = (sim.NotSimulatedError,)
        create = sim.NotSimulatedError.__init__

        # Noted as it is raised, because the program may catch it and carry on along another path.
        def create_and_note(error: sim.NotSimulatedError, call: str) -> None:
            create(error, call)
            if call not in self._seen:
                self._seen.add(call)
                self._note("unserved", call, _sites.current())

        sim.NotSimulatedError.__init__ = create_and_note  # type: ignore[assignment, method-assign]

    def _on_read(self, size: int) -> None:
        if "" in self._seen:
            return
        self._seen.add("")
        site = _sites.current()
        self._note("read", site)
        # Said at once, since a loop that waits for a value may now never end.
        print(f"cupool: {printable(site)} reads from the GPU; in a dry run, reads give zeros", file=sys.stderr)

    def ended_early(self, cause: str) -> None:
        self._note("early", cause)

    def _on_exit(self, status: Any = None, /) -> NoReturn:
        if status not in (None, 0):
            self.ended_early(f"exit status {status if isinstance(status, int) else 1}")
        self._exit(status)

    def _on_exception(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        self.ended_early(kind.__name__)
        if isinstance(error, self._unserved):
            print(f"cupool: the dry run stops here: {error}", file=sys.stderr)
        else:
            self._show_exception(kind, error, trace)

    def _on_thread_exception(self, failure: threading.ExceptHookArgs) -> None:
        if failure.exc_type is not SystemExit:
            self.ended_early(f"{failure.exc_type.__name__} in a thread")
        self._show_thread_exception(failure)
