"""The out-of-memory error: CuPy's own, with an account of where the memory is and what is most likely to help.

Many programs catch the error and try again with less. So raising it only copies the pool's numbers. The search for
holders and the text wait until the message is first read.
"""

import contextlib
import dataclasses
import functools
import os
import sys
import weakref
from typing import Any

from cupool._cupy import binding
from cupool._diagnosis.advice import Refusal, advise, growth, on_overflow
from cupool._diagnosis.holders import search
from cupool._diagnosis.holders.model import Cause, Holder, saved_traceback_holder
from cupool._diagnosis.snapshot import BlockList, Snapshot, totals
from cupool._diagnosis.subject import Subject
from cupool._native import lib


def out_of_memory(pool: Subject, size: int, note: str = "", *, restoring: bool = False) -> Exception:
    """`note` says why compaction or overflow did not help. `restoring` means that `size` bytes stay on the host."""
    lib.cp_record_failure()
    arguments = size, pool.total_bytes(), pool.get_limit()
    error: Exception = binding.module().cuda.memory.OutOfMemoryError(*arguments)
    # The caller must get this error even if the account cannot be made.
    with contextlib.suppress(Exception):
        refusal = Refusal(
            size,
            note,
            restoring=restoring,
            capturing=_is_capturing(),
            earlier_pool_bytes=pool._pool._predecessors.held_bytes(pool.id),
            overflow_budget=pool._pool._options.overflow,
        )
        message = _Message(error)
        message.account = _Account(pool, refusal, error)
        error.args = (message,)
        _pickle_with_message(error, arguments)
    return error


class _Message(str):
    """CuPy's one line, to code that takes `error.args[0]` apart. Printed or pickled, it has the account as well."""

    account: "_Account"

    def __str__(self) -> str:
        return "\n".join([self, *self.account.lines()])

    def __repr__(self) -> str:
        return repr(str(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def _pickle_with_message(error: Exception, arguments: tuple[int, ...]) -> None:
    """CuPy's `__reduce__` would build the short message again, and a subclass would need cupool to unpickle.

    pickle asks the instance, so the instance gets a recipe that restores both the message and the recipe.
    """
    state: dict[str, Any] = {"args": error.args}
    state["__reduce__"] = vars(error)["__reduce__"] = functools.partial(tuple, [type(error), arguments, state])


class _Account:
    """The pool as it was at the error. It keeps alive neither the pool nor the error, whose traceback has arrays."""

    def __init__(self, pool: Subject, refusal: Refusal, error: Exception) -> None:
        self._pool = weakref.ref(pool._pool)
        self._device = pool.id
        self._process = os.getpid()
        self._error = weakref.ref(error)
        self._refusal = refusal
        self._totals = totals(pool)
        self._blocks = BlockList(pool)
        # An interactive interpreter replaces its saved traceback with this error's before it prints the message.
        has_traceback = getattr(sys, "last_traceback", None) is not None
        self._saved = search.in_saved_traceback(self._blocks.sizes()) if has_traceback else frozenset()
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
        with contextlib.suppress(Exception):  # the numbers are worth having without the holders
            now = self._with_holders(now)
        lines = [
            repr(now),
            growth(self._blocks),
            self._refusal.note,
            on_overflow(now, self._refusal),
            f"Most likely to help: {advise(now, self._refusal)}",
        ]
        return list(filter(None, lines))

    def _with_holders(self, now: Snapshot) -> Snapshot:
        sizes = self._still_live()
        result = search.find(sizes, self._error(), explained=self._saved)
        found = self._with_saved_traceback(result.found)
        explained = set(sizes).union(*(holder.addresses for holder in found))
        freed = sum(block.bytes for block in now.blocks if block.address not in explained)
        return dataclasses.replace(now, holders=found, search_complete=result.complete, _freed_bytes=freed)

    def _still_live(self) -> dict[int, int]:
        """The program has run on since the error, and may have freed a block and used its address again."""
        pool = self._pool()
        if pool is None:
            return {}
        then = {(block.address, block.size, block.site) for block in self._blocks}
        if os.getpid() != self._process:  # a forked child cannot ask the pool
            return self._blocks.sizes()
        now = BlockList(pool.device(self._device))
        return {block.address: block.size for block in now if (block.address, block.size, block.site) in then}

    def _with_saved_traceback(self, found: tuple[Holder, ...]) -> tuple[Holder, ...]:
        """The blocks that the replaced traceback led to were its own, unless a variable has them too."""
        named = [holder for holder in found if holder.cause != Cause.UNNAMED]
        addresses = self._saved.difference(*(holder.addresses for holder in named))
        if not addresses:
            return found
        sizes = self._blocks.sizes()
        saved = saved_traceback_holder({address: sizes[address] for address in addresses})
        others = [holder for holder in found if addresses.isdisjoint(holder.addresses)]
        return tuple(sorted([saved, *others], key=lambda holder: -holder.bytes))


def _is_capturing() -> bool:
    stream = binding.module().cuda.get_current_stream()
    # Another owner's handle may be dead, and the driver does not check.
    return binding.stream_lasts(stream) and stream.ptr > 1 and bool(stream.is_capturing())
