"""The limit on a stage of the search."""

import time


class Deadline:
    """A span of this thread's CPU time, so that a busy machine does not cut the search short."""

    def __init__(self, seconds: float) -> None:
        self._end = time.thread_time() + seconds
        self._calls = 0
        self._shortened = False
        self.missed = False

    def allow_last(self, seconds: float) -> None:
        """End at most this long after the first call."""
        if not self._shortened:
            self._shortened = True
            self._end = min(self._end, time.thread_time() + seconds)

    def passed(self) -> bool:
        """For tight loops: it reads the clock only now and then."""
        self._calls += 1
        return self.passed_now() if self._calls % 64 == 0 else self.missed

    def passed_now(self) -> bool:
        self.missed = time.thread_time() > self._end
        return self.missed
