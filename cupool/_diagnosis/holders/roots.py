"""Where the search starts: the variables of functions and modules, and what the interpreter keeps for the user."""

import enum
import gc
import re
import sys
import traceback
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from types import FrameType, ModuleType
from typing import Any

from cupool._cupy import fft_plans
from cupool._diagnosis import call_sites
from cupool._diagnosis.holders.model import SAVED_TRACEBACK, Cause
from cupool._diagnosis.holders.objects import is_a, local_variables, named_items, read
from cupool._diagnosis.places import ipython_shell, short_file
from cupool._util.text import printable

SAVED_TRACEBACK_NAMES = ("last_exc", "last_value", "last_traceback")  # in sys
OUTPUT_NAME = re.compile(r"_{1,3}|_\d+")  # IPython's names for the results that cells have shown
_DIAGNOSIS_FOLDER = f"{PurePath(__file__).parents[1]}/"


class Rank(enum.IntEnum):
    """Of several roots that keep a block alive, the lowest rank is named as its holder."""

    USER = 0
    RUNTIME = 1
    """What Python, IPython or CuPy keeps on the user's behalf."""
    LIBRARY = 2
    STRAY = 3


@dataclass(slots=True, eq=False, repr=False)
class Root:
    value: object
    name: str
    where: str
    rank: Rank
    cause: Cause = Cause.VARIABLE


class Roots:
    """The roots of one search.

    A module, a running function or the shell leads to nearly everything. Their variables are roots, and the search
    does not pass through them: `barriers` has their ids.
    """

    def __init__(self, error: BaseException | None) -> None:
        """The functions that `error` came through count as still running, as they were when it was raised."""
        self._error = error
        self._shell = ipython_shell()
        self._frames = _frames(error)
        self._namespaces = _namespaces(self._frames)
        self.barriers = {id(thing) for thing in (error, self._shell, *self._frames, *self._namespaces)}

    def of_the_user(self) -> Iterator[Root]:
        yield from self._variables(Rank.USER)
        handled = [sys.exception(), self._error.__context__ if self._error else None]
        for exception in handled:
            yield Root(exception, "the exception being handled", "", Rank.RUNTIME, Cause.HANDLED_EXCEPTION)
        yield from saved_traceback()
        for cache in fft_plans.caches():
            yield Root(cache, "CuPy's FFT plan cache", "", Rank.RUNTIME, Cause.FFT_PLANS)
        if self._shell:
            yield from self._output_history()

    def _output_history(self) -> Iterator[Root]:
        """`%reset out` empties `Out`, but IPython still has the results under names such as `_7`."""
        history = self._shell.history_manager.output_hist
        listed = {id(result) for result in list(history.values())}
        yield Root(history, "Out", "the notebook", Rank.RUNTIME, Cause.OUTPUT_HISTORY)
        for name, result in named_items(self._shell.user_ns_hidden):
            if OUTPUT_NAME.fullmatch(name) and id(result) not in listed:
                yield Root(result, name, "the notebook", Rank.RUNTIME, Cause.OUTPUT_HISTORY)

    def of_libraries(self) -> Iterator[Root]:
        yield from self._variables(Rank.LIBRARY)
        if self._shell:
            yield Root(vars(self._shell), "vars(get_ipython())", "", Rank.LIBRARY)

    def of_running_libraries(self, leaving_out: Collection[FrameType]) -> Iterator[Root]:
        """The variables of the libraries' running functions, in every thread."""
        frames = [frame for frame in self._frames if _file_rank(frame.f_code.co_filename) == Rank.LIBRARY]
        return in_frames(frame for frame in frames if frame not in leaving_out)

    def _variables(self, rank: Rank) -> Iterator[Root]:
        """Globals come first, then callers before the functions that they called: an earlier root wins a tie."""
        for namespace in self._namespaces:
            file = namespace.get("__file__")
            module = namespace.get("__name__")
            if _namespace_rank(file, module) != rank:
                continue
            if self._shell and namespace is self._shell.user_global_ns:
                yield from self._notebook_variables()
                continue
            where = _namespace_place(file, module, rank)
            for name, value in named_items(namespace):
                if not name.startswith("__") or not name.endswith("__"):
                    yield Root(value, name, where, rank)
        yield from in_frames(frame for frame in self._frames if _file_rank(frame.f_code.co_filename) == rank)

    def _notebook_variables(self) -> Iterator[Root]:
        """IPython's own names, such as `_` and `_7`, are left out: `Out` stands for them."""
        hidden = self._shell.user_ns_hidden
        for name, value in named_items(self._shell.user_ns):
            if hidden.get(name) is not value:
                yield Root(value, name, "the notebook", Rank.USER)


def saved_traceback() -> Iterator[Root]:
    """An interactive interpreter keeps the last error for its debugger, and so the variables of its functions."""
    kept = [getattr(sys, name, None) for name in SAVED_TRACEBACK_NAMES]
    shell = ipython_shell()
    if shell:
        kept.append(getattr(shell.last_execution_result, "error_in_exec", None))
        kept.append(getattr(shell.InteractiveTB, "tb", None))
    for value in kept:
        if value is not None:
            yield Root(value, SAVED_TRACEBACK, "", Rank.RUNTIME, Cause.SAVED_TRACEBACK)


def in_frames(frames: Iterable[FrameType]) -> Iterator[Root]:
    for frame in frames:
        where, rank = frame_place(frame), _file_rank(frame.f_code.co_filename)
        for name, value in local_variables(frame):
            yield Root(value, name, where, rank)


def strays(array_type: type, name: str) -> Iterator[Root]:
    return (Root(array, name, "", Rank.STRAY, Cause.UNNAMED) for array in every_array(array_type))


def every_array(array_type: type) -> list[Any]:
    """Every array that the garbage collector knows of, whatever holds it.

    It finds them by their class, in one pass that cannot be cut short but is quicker than a collection.
    """
    return [thing for thing in gc.get_referrers(*array_type.__subclasses__()) if is_a(thing, array_type)]


def _frames(error: BaseException | None) -> list[FrameType]:
    """The frames of the error and of every thread, with each caller before the function that it called."""
    innermost = list(map(_outside_the_search, sys._current_frames().values()))
    if error:
        innermost[:0] = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    found: dict[FrameType, None] = {}
    for frame in innermost:
        found |= dict.fromkeys(_new_callers(frame, found))
    return list(found)


def _outside_the_search(frame: FrameType | None) -> FrameType | None:
    """The search's own frames refer to the list of frames. In it, they would form a cycle that outlives the search."""
    while frame is not None and frame.f_code.co_filename.startswith(_DIAGNOSIS_FOLDER):
        frame = frame.f_back
    return frame


def _new_callers(frame: FrameType | None, known: dict[FrameType, None]) -> list[FrameType]:
    chain = []
    while frame is not None and frame not in known:
        chain.append(frame)
        frame = frame.f_back
    return chain[::-1]


def _namespaces(frames: list[FrameType]) -> list[dict[str, Any]]:
    """Code from `exec` or `runpy` has globals that belong to no module."""
    modules = [module for module in list(sys.modules.values()) if is_a(module, ModuleType)]
    namespaces = [frame.f_globals for frame in frames]
    namespaces += [read(module, ModuleType, "__dict__") for module in modules]
    return list({id(namespace): namespace for namespace in namespaces if type(namespace) is dict}.values())


def _file_rank(file: str) -> Rank:
    return Rank.USER if call_sites.is_users(file) else Rank.LIBRARY


def _namespace_rank(file: object, module: object) -> Rank:
    if type(module) is str and module == "__main__":
        return Rank.USER
    if type(file) is str:
        return _file_rank(file)
    return Rank.LIBRARY if type(module) is str and module in sys.modules else Rank.USER


def _namespace_place(file: object, module: object, rank: Rank) -> str:
    if rank == Rank.USER and type(file) is str and not file.endswith("__init__.py"):
        return printable(short_file(file), 100)
    return printable(module, 100) if type(module) is str else ""


def frame_place(frame: FrameType) -> str:
    code = frame.f_code
    return printable(f"{code.co_name} ({short_file(code.co_filename)}:{frame.f_lineno})", 200)
