"""The simulator's own error."""

from cupool._util.errors import CupoolError


class NotSimulatedError(CupoolError):
    """The program made a call that only a real GPU can serve. `call` names it."""

    def __init__(self, call: str, *, reason: str = "") -> None:
        super().__init__(call)
        self.call = call
        self._reason = reason

    def __str__(self) -> str:
        message = f"{self.call} needs a real GPU: cupool's simulator cannot run it"
        return f"{message}. {self._reason}" if self._reason else message
