"""Adds to CuPy's out-of-memory error an account of where the memory is, and of what is most likely to help.

Many programs catch the error and try again with less. So raising it only copies the pool's numbers and takes a glance
at the arrays. The full search for holders and the text wait until the message is first read.
"""

import contextlib
import dataclasses
import functools
import os
import weakref
from collections.abc import Set
from typing import Any

from cupool._diagnosis.advice import advise, growth, on_overflow
from cupool._diagnosis.failed_line import Stack
from cupool._diagnosis.holders import glance, search
from cupool._diagnosis.holders.blame import unnamed_holder
from cupool._diagnosis.holders.model import FAILED_LINE, SAVED_TRACEBACK, Cause, Holder
from cupool._diagnosis.refusal import Refusal, Work
from cupool._diagnosis.snapshot import BlockList, Snapshot
from cupool._diagnosis.subject import Subject
from cupool._util.sizes import format_bytes


def add_account(error: Any, pool: Subject, totals: Snapshot, refusal: Refusal) -> None:
    """`error` is new, and this thread is still in the allocation that failed."""
    kind, arguments = error.__reduce__()
    message = _Message(error)
    message.account = _Account(error, pool, totals, refusal)
    error.args = (message,)
    # CuPy's `__reduce__` would build the short message again, and a subclass would need cupool to unpickle. pickle
    # asks the instance, so the instance gets a recipe that restores both the message and the recipe.
    state: dict[str, Any] = {"args": error.args}
    state["__reduce__"] = vars(error)["__reduce__"] = functools.partial(tuple, [kind, arguments, state])


class _Message(str):
    """CuPy's one line, to code that takes `error.args[0]` apart. Printed or pickled, it has the account as well."""

    account: "_Account"

    def __str__(self) -> str:
        return "\n".join([self, *self.account.lines()])

    def __repr__(self) -> str:
        return repr(str(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class _Account:
    """The pool as it was at the error. It keeps alive neither the pool nor the error, whose traceback has arrays."""

    def __init__(self, error: Exception, pool: Subject, totals: Snapshot, refusal: Refusal) -> None:
        self._pool = weakref.ref(pool._pool)
        self._device = pool.id
        self._process = os.getpid()
        self._error = weakref.ref(error)
        self._refusal = refusal
        self._totals = totals
        self._blocks = BlockList(pool)
        self._sizes = self._blocks.sizes()
        stack = Stack.here()
        self._line = stack.line()
        self._glance = glance.take(self._sizes, refusal.size, stack)
        self._lines: list[str] | None = None

    def lines(self) -> list[str]:
        if self._lines is None:
            try:
                self._lines = self._write()
            except Exception:  # CuPy's line alone is better than an error while printing an error
                return []
        return self._lines

    def _write(self) -> list[str]:
        now = dataclasses.replace(self._totals, blocks=self._blocks.described())
        gone: Set[int] = set()
        with contextlib.suppress(Exception):  # the numbers are worth having without the holders
            gone = self._sizes.keys() - self._still_live()
            now = self._with_holders(now, gone)
        work = self._work(now, gone)
        lines = [
            self._request_line(),
            repr(now),
            growth(self._blocks),
            self._refusal.note,
            on_overflow(now, self._refusal),
            f"Most likely to help: {advise(now, self._refusal, work)}",
        ]
        return list(filter(None, lines))

    def _request_line(self) -> str:
        if self._refusal.restoring:
            return ""
        array = f" for an array with {self._glance.wanted}" if self._glance.wanted else ""
        return f"Unable to allocate {format_bytes(self._refusal.size)}{array}, at {self._line.origin}."

    def _still_live(self) -> Set[int]:
        """The program has run on since the error, and may have freed a block and used its address again."""
        pool = self._pool()
        if pool is None:
            return set()
        if os.getpid() != self._process:  # a forked child cannot ask the pool
            return self._sizes.keys()
        then = {(block.address, block.size, block.site) for block in self._blocks}
        now = BlockList(pool.device(self._device))
        return {block.address for block in now if (block.address, block.size, block.site) in then}

    def _with_holders(self, now: Snapshot, gone: Set[int]) -> Snapshot:
        seen = self._glance
        result = search.find(self._sizes_of(self._sizes.keys() - gone), self._error(), explained=seen.saved)
        found = list(result.found)
        # The blocks that the replaced traceback led to were its own, unless a variable has them too.
        saved = seen.saved.difference(*(holder.addresses for holder in found if holder.cause != Cause.UNNAMED))
        if saved:
            found = [holder for holder in found if saved.isdisjoint(holder.addresses)]
            found.append(self._holder(SAVED_TRACEBACK, Cause.SAVED_TRACEBACK, saved))
        # Views are listed apart from the whole arrays that the line was working on.
        views = {address for address in gone - seen.named if seen.has_only_views(address)}
        for addresses in filter(None, [views, gone - seen.named - views]):
            results = self._holder(FAILED_LINE, Cause.FAILED_LINE, addresses)
            found.append(dataclasses.replace(results, in_library=self._line.call_collects and not self._line.collector))
        return dataclasses.replace(
            now,
            holders=tuple(sorted(found, key=lambda holder: -holder.bytes)),
            search_complete=result.complete,
            _freed_bytes=sum(self._sizes_of((gone & seen.named) - saved).values()),
        )

    def _holder(self, name: str, cause: Cause, addresses: Set[int]) -> Holder:
        return unnamed_holder(name, cause, self._sizes_of(addresses), self._glance.arrays)

    def _work(self, now: Snapshot, gone: Set[int]) -> Work:
        seen = self._glance
        temporaries = self._sizes_of((gone - seen.named) | seen.in_call)
        return Work(
            self._line,
            seen.wanted,
            inputs=self._sizes_of(seen.inputs),
            outer_inputs=seen.outer_inputs,
            temporaries=temporaries,
            layouts={
                address: max(seen.arrays[address], key=lambda layout: (not layout.is_view, layout.bytes))
                for address in temporaries
                if seen.arrays.get(address)
            },
            results=next((holder for holder in now.holders if holder.cause == Cause.FAILED_LINE), None),
        )

    def _sizes_of(self, addresses: Set[int]) -> dict[int, int]:
        return {address: self._sizes[address] for address in sorted(addresses)}
