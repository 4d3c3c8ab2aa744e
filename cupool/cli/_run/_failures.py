"""Notes each request that fails in a dry run, and what becomes of its error.

An error's traceback begins at the frame that caught it. But holding the error would keep its frames' arrays alive. So
the traceback is read as the error dies, or when the process ends.
"""

import dis
import functools
import inspect
import itertools
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from types import FrameType, TracebackType
from typing import Any

from cupool._diagnosis import call_sites
from cupool._util.frames import package_of
from cupool._util.sites import site_name
from cupool.cli._run import _memory
from cupool.cli._run._refusals import Fate

_OUT_OF_MEMORY = 2  # the status, in the driver and in the runtime
_CUPY = ("cupy", "cupyx", "cupy_backends", "cupool")
_UNPICKLERS = ("cloudpickle", "concurrent", "copy", "distributed", "joblib", "multiprocessing", "pickle", "tblib")
# The keys under which an error's own dictionary has what is known of it.
_NUMBER, _COPIED_SIZE, _LOOKED_AT = "_cupool_number", "_cupool_copied_size", "_cupool_looked_at"


class Failures:
    def __init__(self, note: Callable[..., None], work: Callable[[], int]) -> None:
        """`work` gives a count that rises whenever the program allocates or launches a kernel."""
        self._note, self._work = note, work
        self._numbers = itertools.count()
        self._unsettled: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._latest = -1, -1  # a failure's number, and the work done by then

    def watch_pool_errors(self, error_type: Any) -> None:
        self._watch(error_type, self._on_pool_error)

    def watch_cuda_errors(self, error_type: Any) -> None:
        self._watch(error_type, self._on_cuda_error)

    def watch_futures(self, future_type: Any) -> None:
        """A task's error may lie in its future for good, and wrap one of the failures."""
        store, look_at = future_type.set_exception, future_type.exception

        @functools.wraps(store)
        def set_exception(future: Any, exception: BaseException | None) -> None:
            if exception is not None:
                future._cupool_task = task = _FailedTask(exception, self._settle_task)
                self._unsettled[next(self._numbers)] = task
            store(future, exception)

        @functools.wraps(look_at)
        def exception(future: Any, timeout: float | None = None) -> Any:
            error = look_at(future, timeout)
            caller = sys._getframe(1)
            if error is not None and package_of(caller) != "concurrent":  # `wait` looks, and tells no one
                vars(error)[_LOOKED_AT] = None if _is_standard(caller) else (_site(caller), _is_programs(caller))
            return error

        future_type.set_exception, future_type.exception = set_exception, exception

    def uncaught(self, error: BaseException) -> None:
        for cause in _with_causes(error):
            self._settle(cause, Fate.UNCAUGHT)

    def finish(self) -> None:
        # Tasks come first, since they know more about the errors that they wrap.
        for each in sorted(self._unsettled.values(), key=lambda each: isinstance(each, BaseException)):
            each.__del__()
        number, work = self._latest
        if number >= 0 and work == self._work():
            self._note("gave_up", number)
        if size := _memory.take_refused_bytes():
            self._note("unexplained", size)

    def _watch(self, error_type: Any, on_error: Callable[..., None]) -> None:
        create = error_type.__init__

        def create_and_note(error: BaseException, *arguments: object, **named: object) -> None:
            create(error, *arguments, **named)
            on_error(error, *arguments, *named.values())

        error_type.__init__ = create_and_note
        error_type.__del__ = lambda error: self._settle(error)

    def _on_pool_error(self, error: BaseException, size: int = 0, *_: object) -> None:
        if package_of(sys._getframe(2)) in _UNPICKLERS or not _memory.is_in_use():
            vars(error)[_COPIED_SIZE] = size  # it is another process's error
            self._unsettled[next(self._numbers)] = error
        else:
            _memory.take_refused_bytes()
            self._add(error, size, is_outside=False)

    def _on_cuda_error(self, error: BaseException, status: object = None, *_: object) -> None:
        if status == _OUT_OF_MEMORY and (size := _memory.take_refused_bytes()):
            self._add(error, size, is_outside=True)

    def _add(self, error: BaseException, size: int, is_outside: bool) -> None:
        number = vars(error)[_NUMBER] = next(self._numbers)
        self._unsettled[number] = error
        self._latest = number, self._work()
        live, idle, free = _memory.on_current_device()
        idle_in_the_way = idle if is_outside and size <= free + idle else 0
        self._note("refused", number, size, live, int(is_outside), idle_in_the_way, call_sites.current())

    def _settle(self, error: BaseException, fate: Fate | None = None) -> None:
        number, copied_size = vars(error).pop(_NUMBER, None), vars(error).pop(_COPIED_SIZE, None)
        if number is None and copied_size is None:
            return
        fate, catcher = (fate, "") if fate else _fate(error)
        if number is not None:
            self._note("fate", number, fate.value, catcher)
        elif fate is Fate.CAUGHT:
            self._note("copy_caught", copied_size)

    def _settle_task(self, error: BaseException) -> None:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        was_raised_again = any(
            package_of(frame) == "concurrent" and frame.f_code.co_name == "result" for frame in frames
        )
        if was_raised_again or _LOOKED_AT in vars(error):
            return
        for cause in _with_causes(error):
            self._settle(cause, Fate.LOST)
        # Libraries have tasks of their own that fail. A process pool's error has its traceback as the cause.
        if any(_is_programs(frame) or package_of(frame) in _CUPY for frame in frames) or (
            not frames and error.__cause__
        ):
            self._note("early", f"{type(error).__name__} in a task whose result was never fetched")


class _FailedTask:
    """Lives as long as the future that holds the error."""

    def __init__(self, error: BaseException, settle: Callable[[BaseException], None]) -> None:
        self._errors, self._settle = [error], settle

    def __del__(self) -> None:
        while self._errors:
            self._settle(self._errors.pop())


def _fate(error: BaseException) -> tuple[Fate, str]:
    """And the line that caught it."""
    trace = error.__traceback__
    if trace is None or package_of(trace.tb_frame) in _CUPY:
        return Fate.INTERNAL, ""
    frame = trace.tb_frame
    if _is_standard(frame) or _left_a_coroutine(trace):
        if vars(error).get(_LOOKED_AT):
            site, by_program = vars(error)[_LOOKED_AT]
            return Fate.CAUGHT if by_program else Fate.LIBRARY, site
        ended_its_thread_or_process = frame.f_code.co_name.startswith("_bootstrap")
        return Fate.UNCAUGHT if ended_its_thread_or_process else Fate.LOST, ""
    site = site_name(frame.f_code.co_filename, trace.tb_lineno, frame.f_code.co_name)
    return Fate.CAUGHT if _is_programs(frame) else Fate.LIBRARY, site


def _left_a_coroutine(trace: TracebackType) -> bool:
    """asyncio catches a task's error in C, so the traceback begins at a frame that did not catch it."""
    frame = trace.tb_frame
    if not frame.f_code.co_flags & inspect.CO_COROUTINE:
        return False
    last_step = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return frame.f_lasti == trace.tb_lasti or last_step in ("RERAISE", "RAISE_VARARGS")


def _with_causes(error: BaseException) -> Iterator[BaseException]:
    """The error, and those that it only wraps."""
    found = [error]
    for each in found:
        yield each
        causes: list[BaseException | None] = [*each.exceptions] if isinstance(each, BaseExceptionGroup) else []
        causes.append(each.__cause__ or (each.__context__ if _was_raised_by_handler(each) else None))
        found += [cause for cause in causes if cause is not None and not any(cause is known for known in found)]


def _was_raised_by_handler(error: BaseException) -> bool:
    """As opposed to by a function that the `except` block called, as it went on with its work."""
    handled = error.__context__ and error.__context__.__traceback__
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return bool(frames) and isinstance(handled, TracebackType) and frames[-1] is handled.tb_frame


def _is_standard(frame: FrameType) -> bool:
    return package_of(frame) in sys.stdlib_module_names and not call_sites.is_users(frame.f_code.co_filename)


def _is_programs(frame: FrameType) -> bool:
    filename = frame.f_code.co_filename
    return call_sites.is_users(filename) and not filename.endswith(".pyx")  # Cython's frames have no folder to go by


def _site(frame: FrameType) -> str:
    return site_name(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
