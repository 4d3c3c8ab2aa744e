"""The dry run: starts the simulator, and notes whatever makes its estimate unsure."""

import sys
import threading
from collections.abc import Callable
from types import TracebackType

from cupool._alloc import call_sites
from cupool._util.text import printable
from cupool.cli._run._settings import Settings


class DryRun:
    def __init__(self, settings: Settings, note: Callable[..., None]) -> None:
        self._settings, self._note = settings, note
        self._started = self._has_read = False
        self._unserved: tuple[type[BaseException], ...] = ()
        self._seen: set[str] = set()
        self._show_exception, sys.excepthook = sys.excepthook, self._on_exception
        self._show_thread_exception, threading.excepthook = threading.excepthook, self._on_thread_exception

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
            # show_config only prints each library's version, or why it has none.
            if call not in self._seen and not call.startswith("show_config"):
                self._seen.add(call)
                self._note("unserved", call, call_sites.current())

        sim.NotSimulatedError.__init__ = create_and_note  # type: ignore[assignment, method-assign]

    def _on_read(self, size: int) -> None:
        if self._has_read:
            return
        self._has_read = True
        site = call_sites.current()
        self._note("read", site)
        # Said at once, since a loop that waits for a value may now never end.
        print(f"cupool: {printable(site)} reads from the GPU; in a dry run, reads give zeros", file=sys.stderr)

    def ended_early(self, cause: str) -> None:
        self._note("early", cause)

    def device_peaks(self) -> list[int]:
        """As the simulator saw them, which includes what the program allocated past cupool."""
        from cupool import sim

        return [sim.peak_bytes(device) for device in range(self._settings.devices)] if sim.enabled() else []

    def _on_exception(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        self.ended_early(kind.__name__)
        if isinstance(error, self._unserved):
            print(f"cupool: the dry run stops here: {error}", file=sys.stderr)
        else:
            self._show_exception(kind, error, trace)
            if self._has_read and isinstance(error, Exception):
                print("cupool: the zeros that the dry run read may be the cause of this error", file=sys.stderr)

    def _on_thread_exception(self, failure: threading.ExceptHookArgs) -> None:
        if failure.exc_type is not SystemExit:
            self.ended_early(f"{failure.exc_type.__name__} in a thread")
        self._show_thread_exception(failure)
