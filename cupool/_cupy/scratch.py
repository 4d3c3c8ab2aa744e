"""Lets graphs that never run at once share their temporaries."""

import itertools
import threading

_groups = itertools.count(1)
_thread = threading.local()


def new_group() -> int:
    return next(_groups)


def current_group() -> int:
    """That of the innermost `SharedScratch` that this thread is in, or 0."""
    entered: list[int] = vars(_thread).get("entered", [])
    return entered[-1] if entered else 0


class SharedScratch:
    """Graphs whose capture begins within `with scratch:` reuse each other's temporaries. It may be entered again.

    You promise that they never run at the same time. An array that one of them makes and keeps may lie in another's
    temporaries, so use it before you launch another, or make it before the capture.
    """

    def __init__(self) -> None:
        self._group = new_group()

    def __enter__(self) -> "SharedScratch":
        vars(_thread).setdefault("entered", []).append(self._group)
        return self

    def __exit__(self, *details: object) -> None:
        _thread.entered.pop()
