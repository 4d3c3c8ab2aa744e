"""The line of the user's code that asked for the memory, and the call that it was making."""

import dis
import functools
import inspect
import itertools
import linecache
import sys
from dataclasses import dataclass
from types import CodeType, FrameType

from cupool._diagnosis import call_sites
from cupool._diagnosis.places import is_launcher, origin, short_file
from cupool._util.frames import package_of
from cupool._util.sites import site_name
from cupool._util.text import printable

_LONGEST_CODE = 80
_COLLECTING = ("LIST_APPEND", "SET_ADD", "MAP_ADD")  # the instructions that end a pass of a comprehension


@dataclass(frozen=True)
class Expression:
    """What one frame was evaluating. It does not refer to the frame, and so keeps no array alive."""

    code: CodeType
    line: int
    span: dis.Positions
    names: frozenset[str]
    """The variables, attributes and keys that it mentions."""
    is_collected: bool
    """Its result is on its way into a list or the like, as in a comprehension or a generator."""

    @property
    def site(self) -> str:
        return site_name(self.code.co_filename, self.line, self.code.co_name)

    @property
    def place(self) -> str:
        """Such as "job.py:2"."""
        return printable(f"{short_file(self.code.co_filename)}:{self.line}", 200)

    def source(self) -> str:
        """As the user wrote it, on one line. It is empty if the source cannot be had."""
        first, last, start, end = self.span
        if first is None or last is None:
            return ""
        lines = [linecache.getline(self.code.co_filename, number).encode() for number in range(first, last + 1)]
        lines[-1] = lines[-1][:end]
        lines[0] = lines[0][start:]
        return printable(" ".join(b"".join(lines).decode(errors="replace").split()), _LONGEST_CODE)


@dataclass(frozen=True)
class FailedLine:
    expressions: tuple[Expression, ...]
    """One for each running function of the user's, the innermost first. There is at least one."""
    function: str
    """The library function that the innermost one called, such as "cupy.fft.fft". Empty for compiled code."""
    call_collects: bool
    """That function was in a comprehension or a generator of its own."""

    @property
    def place(self) -> str:
        return self.expressions[0].place

    @property
    def origin(self) -> str:
        return origin(self.expressions[0].site, tuple(each.site for each in self.expressions[1:]))

    @property
    def call(self) -> str:
        """Such as "`cupy.sort(x)` at job.py:2"."""
        code = self.expressions[0].source() or self.function
        return f"`{code}` at {self.place}" if code else f"the operation at {self.place}"

    @property
    def collector(self) -> Expression | None:
        """The innermost comprehension or generator that was running."""
        return next((each for each in self.expressions if each.is_collected), None)

    def mentions(self, name: str) -> bool:
        return any(name in each.names for each in self.expressions)


@dataclass
class Stack:
    """This thread's frames, the innermost first. It refers to the program's arrays, so it is not for keeping."""

    own: list[FrameType]
    """The user's. A program that is all installed code has one instead: the innermost outside CuPy."""
    called: list[FrameType]
    """Those of the library call that the first of `own` is making."""

    @staticmethod
    def here() -> "Stack":
        """It leaves out the frames of diagnosis, where a list of frames would form a cycle."""
        frames = []
        frame = sys._getframe().f_back
        while frame:
            if not str(frame.f_globals.get("__name__")).startswith(f"{__package__}."):
                frames.append(frame)
            frame = frame.f_back
        # The simulator labels its estimates with frames of its own making, whose names are several words.
        real = [frame for frame in frames if " " not in frame.f_code.co_name]
        outside = [frame for frame in real if package_of(frame) not in ("cupool", "cupy", "cupyx")]
        own = list(filter(_is_users, real)) or outside[:1] or frames[-1:]
        return Stack(own, frames[: frames.index(own[0])])

    def line(self) -> FailedLine:
        return FailedLine(
            tuple(map(expression_in, self.own)),
            function=_public_name(self.called[-1]) if self.called else "",
            call_collects=any(expression_in(frame).is_collected for frame in self.called),
        )


def expression_in(frame: FrameType) -> Expression:
    return _expression(frame.f_code, frame.f_code.co_filename, frame.f_lasti, frame.f_lineno or 0)


@functools.lru_cache(maxsize=256)
def _expression(code: CodeType, file: str, offset: int, line: int) -> Expression:
    """A loop that retries fails at the same place again. Code in two files can be equal, hence `file`."""
    span = dis.Positions(*next(itertools.islice(code.co_positions(), offset // 2, None)))
    names: set[str] = set()
    is_collected = bool(code.co_flags & inspect.CO_GENERATOR)
    for instruction in dis.get_instructions(code):
        if "LOAD_" in instruction.opname and _lies_in(instruction.positions, span):
            loaded = instruction.argval if type(instruction.argval) is tuple else [instruction.argval]
            names.update(name for name in loaded if type(name) is str)
        elif instruction.opname in _COLLECTING and _lies_in(span, instruction.positions):
            is_collected = True
    return Expression(code, line, span, frozenset(names), is_collected)


def _lies_in(inner: dis.Positions | None, outer: dis.Positions | None) -> bool:
    if inner is None or outer is None or inner.lineno is None or outer.lineno is None:
        return False
    starts_later = (inner.lineno, inner.col_offset or 0) >= (outer.lineno, outer.col_offset or 0)
    ends_sooner = (inner.end_lineno, inner.end_col_offset or 0) <= (outer.end_lineno, outer.end_col_offset or 0)
    return starts_later and ends_sooner


def _is_users(frame: FrameType) -> bool:
    return call_sites.is_users(frame.f_code.co_filename) and not is_launcher(frame.f_code.co_filename)


def _public_name(frame: FrameType) -> str:
    """`randint` in cupy.random._sample becomes "cupy.random.randint"."""
    if package_of(frame) == "cupool" or not frame.f_code.co_name.isidentifier():
        return ""
    parts = str(frame.f_globals.get("__name__", "")).split(".")
    public = itertools.takewhile(lambda part: not part.startswith("_"), parts)
    return printable(".".join([*public, frame.f_code.co_qualname]), _LONGEST_CODE)
