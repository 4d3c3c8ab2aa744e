"""Pools whose blobs serve one plan at a time, and sets of them for work that runs at once."""

import copy
import math
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any, Self

from cupool._cupy.interrupts import finalizer
from cupool._native import core
from cupool.plan._buffers import Name
from cupool.plan._errors import OutgrownError, PoolTimeoutError, StateError, UnknownBufferError
from cupool.plan._memory import Array, Block, NamedMemory, Source, allocate_blobs
from cupool.plan._plan import Blob, Plan, require_plan
from cupool.plan._search import valid_seconds
from cupool.plan._streams import Handover

TIMEOUT = 60.0
_POLL_SECONDS = 0.05  # a binding that dies unreleased takes no lock, so it cannot wake those who wait for its pool


class Binding(NamedMemory):
    """A plan's names, bound to a pool's memory until `release`, or the end of a `with` block.

    Arrays taken from it stay mapped after that, but their bytes go to whoever acquires the pool next.
    """

    def __init__(self, pool: "BlobPool", plan: Plan) -> None:
        self._pool: BlobPool | None = pool
        self._plan = plan

    def _names(self) -> Mapping[Name, object]:
        return self._plan

    def _bound(self) -> "BlobPool":
        pool = self._pool
        if pool is None:
            raise StateError("the pool was released, so acquire it again before you use its buffers")
        return pool

    def __getitem__(self, name: Name) -> Array:
        blocks, place = self._bound()._blocks, self._plan[name]
        assert blocks is not None  # an acquired pool cannot be dropped
        return blocks[place.blob].view(place.offset, place.size, self)

    def release(self) -> None:
        """Unbind the names. Calling it again does nothing."""
        pool = self._pool
        if pool is None:
            return
        with pool._idle:
            if self._pool is not None:
                self._pool = None
                pool._release()

    def __enter__(self) -> Self:
        self._bound()
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    @finalizer
    def __del__(self, finalizing: Any = sys.is_finalizing) -> None:
        # Every array holds its binding, so none is left, and the pool can serve another.
        pool = self._pool
        if pool is None or finalizing():
            return
        try:
            if core.may_call_cuda():  # or else the next `acquire` waits for whatever the streams have by then
                pool._source.end(pool._handover)
        finally:
            self._pool = pool._binding = pool._holder = None


class BlobPool:
    """Memory for any of some plans, used by one at a time. The k-th blob is as large as any plan's k-th.

    Args:
        source: None for CuPy's current allocator, a `MemoryPool`, or `cupool.host_pool()` for NumPy arrays.
    """

    def __init__(self, *plans: Plan, source: Any = None) -> None:
        if not plans:
            raise TypeError("a pool needs at least one plan")
        self._plans, self._source = tuple(map(require_plan, plans)), Source(source)
        ranks = zip_longest(*(plan.blobs for plan in plans), fillvalue=Blob(0, 1))
        self._blobs = tuple(Blob(max(b.size for b in rank), math.lcm(*(b.alignment for b in rank))) for rank in ranks)
        self._start()

    def _start(self) -> None:
        self._idle = threading.Condition()
        self._handover = Handover(self._source.host)
        self._blocks: list[Block] | None = None
        self._holder: object = None  # who has the pool, or None
        self._binding: Binding | None = None  # kept only for a holder that may call `release` on the pool
        self._in_set = False
        self.restore()

    @property
    def blobs(self) -> tuple[Blob, ...]:
        return self._blobs

    @property
    def total_bytes(self) -> int:
        """The bytes held, which is 0 after `drop`."""
        return sum(block.size for block in self._blocks or ())

    def acquire(self, plan: Plan | None = None) -> Binding:
        """Bind a plan's names, and order the current stream after the last one. Nothing is allocated or cleared.

        Any plan that fits will do. It may be left out if the pool was made for only one.
        """
        with self._idle:
            plan = self._fitting(plan)
            self._require_idle("acquired again")
            self._acquire(holder=True)
            self._binding = Binding(self, plan)
            return self._binding

    def release(self) -> None:
        """Unbind the names that `acquire` bound, if any."""
        binding = self._binding
        if binding is not None:
            binding.release()

    def duplicate(self) -> "BlobPool":
        """An independent pool of the same sizes, allocated now, even if this one is dropped."""
        twin = copy.copy(self)
        twin._start()
        return twin

    def drop(self) -> None:
        """Give the memory back, once no array refers to it. Calling it again does nothing."""
        with self._idle:
            self._require_idle("dropped")
            self._blocks = None

    def restore(self) -> None:
        """Allocate the memory if it was dropped. The old contents are gone."""
        with self._idle:
            if self._blocks is None:
                self._blocks = allocate_blobs(self._source, self._blobs, self._handover)

    def _require_idle(self, action: str) -> None:
        if self._holder is not None:
            raise StateError(f"the pool is acquired, and cannot be {action} until it is released")

    def _fitting(self, plan: Plan | None) -> Plan:
        if plan is None and len(self._plans) > 1:
            raise TypeError("the pool serves several plans, so say which one to acquire")
        if plan is None or any(plan is own for own in self._plans):
            return self._plans[0] if plan is None else plan
        for rank, (need, have) in enumerate(zip_longest(require_plan(plan).blobs, self._blobs)):
            if need and (not have or need.size > have.size or have.alignment % need.alignment):
                raise OutgrownError(f"the plan has outgrown the pool: blob {rank} must be {need}, and is {have}")
        return plan

    def _acquire(self, holder: object) -> None:
        if self._blocks is None:
            raise StateError("the pool's memory was dropped: call restore() first")
        self._source.begin(self._handover)
        self._holder = holder

    def _release(self) -> None:
        try:
            self._source.end(self._handover)
        finally:
            self._holder = self._binding = None
            self._idle.notify_all()


class PoolSet:
    """`count` equal pools, so that as many threads or streams can run at once. The rest is as for `BlobPool`."""

    def __init__(self, *plans: Plan, count: int = 1, source: Any = None) -> None:
        if isinstance(count, bool) or not isinstance(count, int) or count < 1:
            raise ValueError(f"count must be 1 or more, not {count!r}")
        self._idle = threading.Condition()
        self._pools: list[BlobPool] = []  # the most recently acquired is last
        self._template = BlobPool(*plans, source=source)
        try:
            self.add(self._template)
            for _ in range(count - 1):
                self.add(self._template.duplicate())
        except BaseException:
            self.drop()  # or the traceback would hold their memory
            raise
        self._template = copy.copy(self._template)
        self._template._blocks = None

    def __len__(self) -> int:
        """The number of pools, busy or idle."""
        return len(self._pools)

    @property
    def total_bytes(self) -> int:
        return sum(pool.total_bytes for pool in list(self._pools))

    def acquire(self, plan: Plan | None = None, *, timeout: float | None = TIMEOUT) -> Binding:
        """Bind a plan's names to an idle pool, waiting up to `timeout` seconds for one, or with None for ever.

        A pool that was last used on the current stream is preferred, then the most recently used.
        """
        plan, ref = self._template._fitting(plan), self._template._source.current_stream()
        holder = (id(plan), threading.current_thread(), ref)
        with self._idle:
            if any(pool._holder == holder for pool in self._pools):
                raise StateError("this thread has already acquired the plan on this stream; release it first")
            self._wait(any, timeout)
            idle = [pool for pool in reversed(self._pools) if pool._holder is None]
            # Failing that, an unused pool is best: with it, this stream need not wait for another.
            usable = [pool for pool in idle if pool._blocks is not None] or idle
            pool = min(usable, key=lambda pool: (pool._handover.last != ref, pool._handover.last is not None))
            pool._acquire(holder)
            self._pools.remove(pool)
            self._pools.append(pool)
            return Binding(pool, plan)

    def add(self, pool: BlobPool) -> None:
        """Take in an idle pool with the same blobs and source as the others."""
        if not isinstance(pool, BlobPool):
            raise TypeError(f"expected a BlobPool, not {type(pool).__name__}")
        with self._idle, pool._idle:
            template = self._template
            if pool._in_set:
                raise StateError("the pool is already in a set")
            pool._require_idle("added to a set")
            if (pool.blobs, pool._source.device) != (template.blobs, template._source.device):
                raise UnknownBufferError("the pool does not match the set: its blobs, or their device, differ")
            pool._idle, pool._in_set = self._idle, True
            self._pools.append(pool)
            self._idle.notify_all()

    def remove(self) -> BlobPool | None:
        """Take out an idle pool. None if the set is empty."""
        with self._idle:
            if not self._pools:
                return None
            pool = next((pool for pool in self._pools if pool._holder is None), self._pools[0])
            pool._require_idle("removed")
            self._pools.remove(pool)
            pool._idle, pool._in_set = threading.Condition(), False
            self._idle.notify_all()
            return pool

    def clear(self) -> None:
        """Remove all the pools, which must be idle."""
        with self._idle:
            for _ in self._all_idle("removed"):
                self.remove()

    def drop(self) -> None:
        """Drop the memory of all the pools, which must be idle."""
        with self._idle:
            for pool in self._all_idle("dropped"):
                pool.drop()

    def restore(self) -> None:
        with self._idle:
            for pool in self._pools:
                pool.restore()

    def _all_idle(self, action: str) -> Sequence[BlobPool]:
        for pool in self._pools:
            pool._require_idle(action)
        return list(self._pools)

    def _wait(self, quantifier: Any, timeout: float | None) -> None:
        """Until any, or all, of the pools are idle."""
        deadline = math.inf if timeout is None else time.monotonic() + valid_seconds(timeout, "timeout")
        pools = self._pools
        while pools and not quantifier(pool._holder is None for pool in pools):
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                busy = sum(pool._holder is not None for pool in pools)
                raise PoolTimeoutError(f"{busy} of {len(pools)} pools were still acquired after {timeout} s")
            self._idle.wait(min(remaining, _POLL_SECONDS))
        if not pools:
            raise StateError("the set has no pools")

    @contextmanager
    def _exclusive(self, timeout: float | None) -> Iterator[None]:
        """Hold every pool, so that the current stream follows all earlier work and precedes all later work."""
        acquired = []
        try:
            with self._idle:
                self._wait(all, timeout)
                for pool in self._pools:
                    last = pool._handover.last
                    pool._acquire(holder=True)
                    pool._handover.last = last
                    acquired.append(pool)
            yield
        finally:
            with self._idle:
                for pool in acquired:
                    pool._release()
