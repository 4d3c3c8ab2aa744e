"""Lifetimes from calls made in order."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from cupool.plan._buffers import (
    POOL_ALIGNMENT,
    Buffer,
    Name,
    Table,
    check_count,
    valid_alignment,
    valid_name,
    whole_number,
)
from cupool.plan._errors import BadBufferError, StateError, UnknownBufferError


@dataclass(slots=True)
class _Entry:
    name: Name
    lower: int
    size: int
    alignment: int
    upper: int | None = None
    holders: int = 1


class Timeline:
    """A dry run: say what is allocated and freed, in order, then pass it to `plan_offsets` or `plan_blobs`.

    A buffer that is never freed lives to the end. Iterating gives the `Buffer`s.
    """

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._named: dict[Name, _Entry] = {}
        self._live: set[Name] = set()
        self._step = 0

    @classmethod
    def record(cls, function: Callable[..., object], /, *args: Any, **kwargs: Any) -> "Timeline":
        """Run a CuPy function once, and record its allocations. They are named 0, 1, 2 and so on."""
        from cupool.plan._recording import Recording

        recording = Recording()
        recording.run(function, args, kwargs)
        timeline = cls()
        for name, allocation in enumerate(recording.allocations):
            timeline.allocate(name, allocation.size, POOL_ALIGNMENT)
            timeline._entries[-1].lower = allocation.lower
            if allocation.upper is not None:
                timeline.free(name)
                timeline._entries[-1].upper = allocation.upper
        timeline._step = recording.step
        return timeline

    def allocate(self, name: Name, size: int, alignment: int = 1) -> None:
        """Start a buffer's life. Allocate a step's outputs before freeing its inputs, and they will not overlap."""
        name = self._unused(name)
        check_count(len(self._entries) + 1)
        entry = _Entry(name, self._step, whole_number(size, f"the size of {name!r}"), valid_alignment(alignment))
        self._entries.append(entry)
        self._named[name] = entry
        self._live.add(name)
        self._step += 1

    def alias(self, name: Name, of: Name) -> None:
        """Give a live buffer another name, as a reshape or an in-place step does. It lives until all are freed."""
        name, entry = self._unused(name), self._living(of)
        entry.holders += 1
        self._named[name] = entry
        self._live.add(name)

    def resize(self, name: Name, size: int, alignment: int | None = None) -> None:
        """Set the size of a live buffer, for when it is not known at the start. It holds for the whole life."""
        entry, size = self._living(name), whole_number(size, f"the size of {name!r}")
        entry.alignment = entry.alignment if alignment is None else valid_alignment(alignment)
        entry.size = size

    def free(self, name: Name) -> None:
        entry = self._living(name)
        self._live.remove(name)
        entry.holders -= 1
        if not entry.holders:
            entry.upper = self._step
            self._step += 1

    def __iter__(self) -> Iterator[Buffer]:
        for entry in self._entries:
            upper = self._step if entry.upper is None else entry.upper
            yield Buffer(entry.name, entry.lower, upper, entry.size, entry.alignment)

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def _table(self) -> Table:
        entries = self._entries
        upper = [self._step if entry.upper is None else entry.upper for entry in entries]
        columns = [[e.lower for e in entries], upper, [e.size for e in entries], [e.alignment for e in entries]]
        aliases = {name: entry.name for name, entry in self._named.items() if name != entry.name}
        return Table.from_columns([entry.name for entry in entries], columns, aliases)

    def _unused(self, name: Name) -> Name:
        name = valid_name(name)
        if name in self._named:
            raise BadBufferError(f"the name {name!r} is used twice")
        return name

    def _living(self, name: Name) -> _Entry:
        if name not in self._named:
            raise UnknownBufferError(f"no buffer named {name!r} was allocated")
        if name not in self._live:
            raise StateError(f"buffer {name!r} was already freed")
        return self._named[name]
