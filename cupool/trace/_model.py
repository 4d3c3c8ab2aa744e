"""What the reader returns: a trace of events, or a list of lifetimes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from cupool._util.errors import InputError

MAX_BUFFERS = 10_000_000
"""The most buffers in a `Lifetimes`."""

MAX_TOTAL_BYTES = 2**62
"""The most that the sizes in a lifetime file may add up to."""

MAX_EVENTS = 100_000_000
"""The most events in a `Trace`, which is held in memory. Reports stream their input and have no such limit."""


@dataclass(frozen=True, eq=False)
class Lifetimes:
    """Buffer i has `size[i]` bytes and lives over `[lower[i], upper[i])`.

    ids are distinct, lower <= upper, size >= 0, alignment >= 1 and offset >= 0.
    """

    ids: Sequence[str]
    lower: NDArray[np.int64]
    upper: NDArray[np.int64]
    size: NDArray[np.int64]
    alignment: NDArray[np.int64] | None = None
    offset: NDArray[np.int64] | None = None
    extra: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The file's other columns, by name."""
    warnings: tuple[str, ...] = ()
    titles: tuple[str, str, str] = ("id", "lower", "upper")
    """The file's names for those three columns. One that is named "end" has `upper - 1` in the file."""

    def __len__(self) -> int:
        return len(self.size)


@dataclass(frozen=True, eq=False)
class Trace:
    """Allocations and frees in order, one array element each.

    Blocks are numbered from 0 in the order of their allocation. Each is allocated once and then freed at most once.
    Blocks older than the recording are allocated first. Failed requests and blocks of no bytes are left out.
    """

    name: str
    is_allocation: NDArray[np.bool_]
    block: NDArray[np.int64]
    size: NDArray[np.int64]
    stream: NDArray[np.int32]
    """An index into `streams`."""
    device: NDArray[np.int16]
    streams: tuple[str, ...]
    """The file's stream labels in hexadecimal, such as `0x0`, in order of first use."""
    blocks: int
    peak_live_bytes: int
    """Over all devices together."""
    warnings: tuple[str, ...] = ()
    failures: int = 0
    """How many requests failed."""
    ends_in_failure: bool = False
    """Whether the last request was one of those."""

    def __len__(self) -> int:
        return len(self.size)

    def lifetimes(self) -> Lifetimes:
        """One buffer a block, with event numbers as time. A block that is never freed lives to the end."""
        if self.blocks > MAX_BUFFERS:
            raise InputError(f"{self.name}: {self.blocks:,} blocks are more than the limit of {MAX_BUFFERS:,} buffers")
        lower = np.flatnonzero(self.is_allocation).astype(np.int64)
        frees = np.flatnonzero(~self.is_allocation)
        upper = np.full(self.blocks, len(self), np.int64)
        upper[self.block[frees]] = frees
        ids = [str(block) for block in range(self.blocks)]
        return Lifetimes(ids, lower, upper, self.size[lower], warnings=self.warnings)
