"""Which pool is installed in this process, and what it took the place of."""

import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from cupool._alloc import capi, mpi
from cupool._alloc.base import allocators
from cupool._alloc.cupy_settings import CupySettings, is_lost, trim
from cupool._alloc.options import Options
from cupool._alloc.pool import MemoryPool
from cupool._alloc.predecessors import Predecessors
from cupool._cupy import binding, fft_plans, watch
from cupool._cupy.interrupts import WeakRegistry
from cupool._native import active_devices, check, core, lib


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
        self._arguments: dict[str, Any] = {}  # the options that the calls of install have given

    def install(self, given: Mapping[str, Any], *, with_cupy: bool, adapters: Mapping[str, Adapter]) -> MemoryPool:
        """Install a pool with the options that are `given`, and otherwise those of the earlier calls."""
        module = binding.module() if with_cupy else None
        with self._lock:
            cupy = self._cupy or (CupySettings(module) if module else None)
            arguments = {**self._arguments, **given}
            if given.get("backend") in ("malloc", "managed") and "overflow" not in given:
                arguments.pop("overflow", None)
            fresh = MemoryPool(**arguments)
            previous = self._latest
            pool = previous if previous is not None and _can_become(previous, fresh._options) else fresh

            # Nothing changes until every check has passed, and a warning may be made an error too.
            for surprise in list(self._replaced_allocators(cupy, adapters)):
                warnings.warn(f"cupool.install() {surprise}", RuntimeWarning, stacklevel=3)
            new_limit = arguments.get("limit") != self._arguments.get("limit")
            limits = {} if new_limit else self._limits_in_force(cupy)

            if pool is previous:
                pool._configure(fresh._options)
            if cupy:
                cupy.attach(pool)
            self._cupy, self._arguments = cupy, arguments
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
            self.pool, self._cupy, self._adapters, self._arguments = None, None, {}, {}
            if not self._keep_latest:
                self._latest = None
            capi.allocate_from(self._latest, installed=False)
            if pool is not None:
                trim(pool)
                pool._succeed(Predecessors(pool._predecessors.ours))  # CuPy's pool is its own again
            del pool
            watch.stop_unless(lambda: bool(allocators()) or core.close_orphans())

    def shared_pool(self) -> MemoryPool:
        """The pool of the adapters. Numba can choose cupool by itself, so one is installed now if there is none."""
        with self._lock:
            self._keep_latest = True
            if self._latest is not None:
                return self._latest
            check(lib.cp_driver_find())
            pool = self.install({}, with_cupy=False, adapters={})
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

    def _limits_in_force(self, cupy: CupySettings | None) -> dict[int, int]:
        """By device: those of the installed pool, and those of CuPy's own."""
        return (self.pool._limits if self.pool else {}) | (cupy.limits() if cupy else {})

    def _hand_down(self, pool: MemoryPool, limits: Mapping[int, int]) -> None:
        """Give `pool` the limits, and tell it which pools it stands in for, since a limit counts them too."""
        predecessors = Predecessors(cupys=list(self._cupy.replaced_pools) if self._cupy else [])
        for earlier in self._every_pool.alive():
            if earlier is not pool:
                predecessors.ours.add(earlier)
        self._every_pool.add(pool)
        pool._succeed(predecessors)
        if any(map(predecessors.held_bytes, active_devices())):
            capi.ask_python_when_short()
        for device in {*limits, *pool._handles()}:
            pool.device(device).set_limit(limits.get(device, pool.device(device).get_limit()))


def _can_become(pool: MemoryPool, options: Options) -> bool:
    """A pool can take on any options, but the memory that it has must stay what it is."""
    same_backend = options.backend == pool._options.backend or pool._backends() <= {options.backend}
    return same_backend and options.debug == pool._options.debug and not is_lost(pool)


installation = Installation()
