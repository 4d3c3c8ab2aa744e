"""Ways to make Ctrl-C arrive at a chosen moment."""

import _thread
import itertools
import operator
import sys

import pytest


def _let_it_arrive():
    for _ in range(100):
        pass


def interrupted(step):
    """Run `step`, which must be written in C, with a Ctrl-C waiting, as if it had come during a driver call."""
    with pytest.raises(KeyboardInterrupt):
        list(map(operator.call, [_thread.interrupt_main, step]))
        _let_it_arrive()


def interrupted_at_each_step(action, check=lambda: None):
    """Repeat `action`, with a KeyboardInterrupt at each point in turn where Python looks for signals.

    Those are the start of a Python function and the end of a call into C. None may be lost, and `check` runs after
    each. Returns the number of points.
    """
    places = []
    for nth in itertools.count(1):
        steps = 0

        def profile(frame, event, _, nth=nth):
            nonlocal steps
            steps += event in ("call", "c_return") and frame.f_globals is not globals()
            if steps == nth:
                places.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
                raise KeyboardInterrupt

        try:
            sys.setprofile(profile)
            action()
            sys.setprofile(None)
            _let_it_arrive()
        except KeyboardInterrupt:
            pass
        else:
            assert steps < nth, f"the interrupt at {places[-1]} was lost"
            return steps
        check()
