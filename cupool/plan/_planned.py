"""The decorator that plans a CuPy function's temporaries."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, cast, overload

from cupool.plan._plan import Plan
from cupool.plan._planned_stats import PlannedStats
from cupool.plan._search import valid_seconds

if TYPE_CHECKING:
    from cupool.plan._dispatcher import Dispatcher

P = ParamSpec("P")
R = TypeVar("R", covariant=True)


class PlannedFunction(Protocol[P, R]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., R]: ...

    def stats(self) -> PlannedStats: ...

    def plans(self) -> tuple[Plan, ...]:
        """One for each stream that the recorded call allocated on."""

    def clear(self) -> None:
        """Give the arenas back. The next call allocates them anew."""

    def reset(self) -> None:
        """Also forget the recording, so that the next call is recorded."""


class _Lazy:
    """Makes the dispatcher at the first call, so that decorating needs no CuPy. A pickled copy starts afresh."""

    def __init__(self, arenas: int, time_limit: float) -> None:
        self._options = arenas, time_limit

    def __reduce__(self) -> tuple[Any, ...]:
        return _Lazy, self._options

    @functools.cached_property
    def dispatcher(self) -> "Dispatcher":
        from cupool.plan._dispatcher import Dispatcher

        return Dispatcher(*self._options)


@overload
def planned(function: Callable[P, R], /, *, arenas: int = 1, time_limit: float = 0.5) -> PlannedFunction[P, R]: ...
@overload
def planned(*, arenas: int = 1, time_limit: float = 0.5) -> Callable[[Callable[P, R]], PlannedFunction[P, R]]: ...
def planned(function: Callable[..., Any] | None = None, /, *, arenas: int = 1, time_limit: float = 0.5) -> Any:
    """Wrap a CuPy function. Its first call is recorded and planned, and later calls take temporaries from an arena.

    Results come from the pool, as does whatever differs from the recording. After several calls in a row have
    differed, the next is recorded again. Between calls, the arenas give way to any allocation that runs short.
    The wrapper has `stats()`, `plans()`, `clear()` and `reset()`.

    Args:
        arenas: How many threads or streams get an arena of their own. Further streams take turns with one, and
            further threads use the pool while all are busy.
        time_limit: The most seconds spent on planning a recording.
    """
    if isinstance(arenas, bool) or not isinstance(arenas, int) or arenas < 1:
        raise ValueError(f"arenas must be 1 or more, not {arenas!r}")
    state = _Lazy(arenas, valid_seconds(time_limit, "time_limit"))
    if function is None:
        return functools.partial(planned, arenas=arenas, time_limit=time_limit)
    deferred = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    if not callable(function) or any(test(function) for test in deferred):
        raise TypeError(f"planned needs a function that does its work before it returns, not {function!r}")

    @functools.wraps(function, updated=("__dict__",) if inspect.isfunction(function) else ())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return state.dispatcher.call(function, args, kwargs)

    vars(wrapper).update(
        stats=lambda: state.dispatcher.stats(),
        plans=lambda: state.dispatcher.plans(),
        clear=lambda: state.dispatcher.clear(),
        reset=lambda: state.dispatcher.reset(),
    )
    return cast("PlannedFunction[..., Any]", wrapper)
