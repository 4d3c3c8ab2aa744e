"""What the search returns: plain text and numbers, which keep nothing alive."""

import enum
from dataclasses import dataclass

from cupool._util.sizes import format_bytes
from cupool._util.text import plural


class Cause(enum.StrEnum):
    """The kind of thing that holds a block, which decides how to let go of it."""

    VARIABLE = "variable"
    FUNCTION_CACHE = "function cache"
    KEPT_EXCEPTION = "kept exception"
    HANDLED_EXCEPTION = "handled exception"
    SAVED_TRACEBACK = "saved traceback"
    OUTPUT_HISTORY = "output history"
    FFT_PLANS = "FFT plans"
    FAILED_LINE = "failed line"
    UNNAMED = "unnamed"


@dataclass(frozen=True)
class Holder:
    """One variable, attribute or container, and the blocks that it keeps alive."""

    name: str
    """Such as `cache` or `model.layers[*].weight`, where `[*]` stands for several items."""
    where: str
    """The file, or the function and its line. It may be empty."""
    cause: Cause
    bytes: int
    """The size of the blocks."""
    addresses: tuple[int, ...]
    """Those of the blocks."""
    viewed_bytes: int
    """How much of the blocks the arrays cover. Views can cover far less than they keep alive."""
    arrays: int = 0
    """0 for memory that is held through bare pointers."""
    shape: tuple[int, ...] | None = None
    """That of the largest array."""
    dtype: str | None = None
    alike: bool = True
    """Whether all the arrays have that shape and dtype."""
    through: str = ""
    """For a traceback or a generator, the function's variable that has the largest block."""
    also: tuple[str, ...] = ()
    """Other variables that keep at least half of these bytes alive too."""
    in_library: bool = False
    """The variable belongs to a library, so the user cannot change it."""

    @property
    def holds_views(self) -> bool:
        return 2 * self.viewed_bytes <= self.bytes

    @property
    def title(self) -> str:
        return title(self.name, self.where, self.cause)

    @property
    def summary(self) -> str:
        """Such as "`cache` in job.py holds 30 views of 1.00 MiB that keep 15.00 GiB alive"."""
        return f"{self.title} holds {self.contents}"

    @property
    def contents(self) -> str:
        size = format_bytes(self.bytes)
        if not self.arrays:
            return f"{size} in {plural(len(self.addresses), 'block')}"
        if not self.holds_views:
            return f"an array of {size}" if self.arrays == 1 else f"{self.arrays:,} arrays, {size} in all"
        if self.arrays == 1:
            return f"a view of {format_bytes(self.viewed_bytes)} that keeps {size} alive"
        if self.alike:
            return f"{self.arrays:,} views of {format_bytes(self.viewed_bytes // self.arrays)} that keep {size} alive"
        return f"{self.arrays:,} views, {format_bytes(self.viewed_bytes)} in all, that keep {size} alive"

    def __str__(self) -> str:
        text = self.summary
        if self.arrays:
            text += f": {'' if self.alike else 'the largest has '}shape {self.shape}, {self.dtype}"
        if self.cause == Cause.FUNCTION_CACHE:
            text += "; these are the function's cached results"
        if self.through:
            traceback = "a kept traceback, which has " if self.cause == Cause.KEPT_EXCEPTION else ""
            text += f"; through {traceback}{self.through}"
        if self.also:
            text += f"; also held by {', '.join(self.also)}"
        return text


@dataclass(frozen=True)
class Holders:
    found: tuple[Holder, ...] = ()
    """The largest first. Each block is under one holder at most."""
    complete: bool = True
    """False if the search ran out of time."""


SAVED_TRACEBACK = "the saved traceback of an earlier error"
FAILED_LINE = "the line that failed"


def title(name: str, where: str, cause: Cause) -> str:
    """Code goes in backticks. Some holders have no name in code, and are described in words."""
    if cause in (Cause.VARIABLE, Cause.FUNCTION_CACHE, Cause.KEPT_EXCEPTION, Cause.OUTPUT_HISTORY):
        name = f"`{name}`"
    return f"{name} in {where}" if where else name
