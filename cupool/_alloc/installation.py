"""Which pool is installed in this process, and what it took the place of."""

import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import Protocol

from cupool._alloc import capi, mpi
from cupool._alloc.cupy_settings import CupySettings, is_lost, trim
from cupool._alloc.pool import MemoryPool
from cupool._alloc.predecessors import Predecessors
from cupool._cupy import binding, fft_plans
from cupool._cupy.interrupts import WeakRegistry
from cupool._native import active_devices, check, lib
from cupool._util.sizes import format_bytes


class Adapter(Protocol):
    """Makes a library allocate from `installation.shared_pool()`. Each call may be repeated."""

    def _check(self) -> object:
        """Raise if `_attach` would fail. Return the allocator that it would replace, if someone chose one."""

    def _attach(self) -> None: ...

    def _detach(self) -> None:
        """Undo `_attach`, as far as the library allows."""


class Installation:
    def __init__(self) -> None:
        self.pool: MemoryPool | None = None
        self._lock = threading.RLock()
        self._latest: MemoryPool | None = None  # the installed pool, or the one that is kept after uninstall
        self._keep_latest = False  # a library may go on using it
        self._every_pool: WeakRegistry[MemoryPool] = WeakRegistry()  # that has been installed
        self._cupy: CupySettings | None = None
        self._adapters: dict[str, Adapter] = {}

    def install(
        self, pool: MemoryPool, *, with_cupy: bool, adapters: Mapping[str, Adapter], limit_given: bool
    ) -> MemoryPool:
        """Install `pool`, or keep the present one if it has the same options. Returns the one that is installed."""
        module = binding.module() if with_cupy else None
        with self._lock:
            cupy = self._cupy or (CupySettings(module) if module else None)
            previous = self._latest
            if previous is not None and previous._options == pool._options and not is_lost(previous):
                pool = previous

            # Nothing changes until every check has passed, and a warning may be made an error too.
            surprises = [*self._replaced_allocators(cupy, adapters), *self._dropped_options(pool, limit_given)]
            limits = cupy.limits() if cupy and not limit_given else {}
            for surprise in surprises:
                warnings.warn(f"cupool.install() {surprise}", RuntimeWarning, stacklevel=3)

            if cupy:
                cupy.attach(pool)
            self._cupy = cupy
            capi.allocate_from(pool, installed=True)
            self.pool = self._latest = pool
            for name, adapter in adapters.items():
                adapter._attach()
                self._adapters[name] = adapter
                self._keep_latest = True
            if previous is not None and previous is not pool:
                trim(previous)
            self._hand_down(pool, limits)
            if adapters:
                mpi.warn_once()  # for CuPy, its first allocation does that
        return pool

    def uninstall(self) -> None:
        with self._lock:
            if self._cupy:
                self._cupy.check()
                self._cupy.detach()
                fft_plans.stop()
            for adapter in self._adapters.values():
                adapter._detach()
            pool = self.pool
            self.pool, self._cupy, self._adapters = None, None, {}
            if not self._keep_latest:
                self._latest = None
            capi.allocate_from(self._latest, installed=False)
            if pool is not None:
                trim(pool)
                pool._succeed(Predecessors(pool._predecessors.ours))  # CuPy's pool is its own again

    def shared_pool(self) -> MemoryPool:
        """The pool of the adapters. Numba can choose cupool by itself, so one is installed now if there is none."""
        with self._lock:
            self._keep_latest = True
            if self._latest is not None:
                return self._latest
            check(lib.cp_driver_find())
            pool = self.install(MemoryPool(), with_cupy=False, adapters={}, limit_given=False)
            mpi.warn_once()
            return pool

    def _replaced_allocators(self, cupy: CupySettings | None, adapters: Mapping[str, Adapter]) -> Iterator[str]:
        for name, adapter in adapters.items():
            chosen = adapter._check()
            if chosen is not None:
                yield f"replaces {chosen!r}, which had been chosen as the allocator of {name}"
        if cupy is None:
            return
        cupy.check()
        chosen = cupy.chosen_allocator()
        # Importing cuDF sends CuPy to RMM. If that is on cupool as well, CuPy's arrays land in the same pool.
        by_rmm = getattr(chosen, "__name__", "") == "rmm_cupy_allocator" and "rmm" in {*adapters, *self._adapters}
        if chosen is not None and not by_rmm:
            yield f"replaces {chosen!r}, which had been chosen as CuPy's allocator"
        if cupy.has_chosen_pinned_allocator():
            yield "replaces the function that had been chosen as CuPy's allocator of pinned memory"

    def _dropped_options(self, pool: MemoryPool, limit_given: bool) -> Iterator[str]:
        previous = self.pool
        if previous is None or previous is pool:
            return
        old, new = previous._options, pool._options
        if old.backend != "auto" and new.backend == "auto":
            yield f"drops the earlier backend={old.backend!r}. Give it again to keep it"
        if limit_given or new.limit or new.limit_fraction:
            return
        limit = max(previous._limits.values(), default=old.limit)
        if limit or (old.limit_fraction and not previous._limits):
            amount = format_bytes(limit) if limit else f"{old.limit_fraction:.0%}"
            yield f"drops the earlier limit of {amount}. Give limit= again to keep it, or limit=0 to lift it"

    def _hand_down(self, pool: MemoryPool, limits: Mapping[int, int]) -> None:
        """Give `pool` CuPy's limits, and tell it which pools it stands in for, since a limit counts them too."""
        predecessors = Predecessors(cupys=list(self._cupy.replaced_pools) if self._cupy else [])
        for earlier in self._every_pool.alive():
            if earlier is not pool:
                predecessors.ours.add(earlier)
        self._every_pool.add(pool)
        pool._succeed(predecessors)
        if any(map(predecessors.held_bytes, active_devices())):
            capi.ask_python_when_short()
        for device, limit in limits.items():
            pool.device(device).set_limit(limit)


installation = Installation()
