"""Lets idle FFT plans give their memory back when it runs short.

CuPy keeps its latest plans, each with a work area from the pool, in a cache for every thread and device. It does not
say which plans are in use, so this wraps the functions that run a transform and the one that finds the cache.

A plan is dropped only if all of these hold:

- It was made for one of CuPy's own transforms, while this module was watching.
- It was never fetched during a capture. A graph may use such a plan at any time.
- It was never fetched by `get_fft_plan`. The program may have put such a plan in a graph.
- The last call that fetched it has returned, and the GPU has finished that call's work.
"""

import contextlib
import functools
import itertools
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cupool._cupy import binding, watch
from cupool._cupy.interrupts import WeakRegistry
from cupool._cupy.patches import Patches
from cupool._native import lib
from cupool._util.imports import when_imported

_TRANSFORMS = "cupy.fft._fft"
_GET_FFT_PLAN = "cupyx.scipy.fftpack._fft"


@dataclass
class _Call:
    """One transform."""

    running: bool = True


@dataclass(frozen=True, eq=False)
class _Use:
    """The latest use of a cached plan. It does not refer to the plan, which lives only as long as CuPy keeps it."""

    order: int
    bytes: int
    several_gpus: bool
    call: _Call | None
    """None if the plan must never be dropped."""


class _WatchedCache:
    """What CuPy's transforms get in place of this thread's `PlanCache`. It notes each use of a plan."""

    def __init__(self, cache: Any, device: int) -> None:
        self.cache, self.device = cache, device
        self._owner = threading.get_ident()
        self._lock = threading.RLock()
        self._uses: dict[object, _Use] = {}  # by CuPy's key, the oldest first

    def __getattr__(self, name: str) -> Any:
        return getattr(self.cache, name)

    def get(self, key: object, default: Any = None) -> Any:
        with self._lock:
            if self._is_out_of_date():
                self._update()
            plan = self.cache.get(key)
            if plan is None:
                return default
            earlier = self._uses.pop(key, None)
            self._note(key, plan, _call_that_may_drop() if earlier and earlier.call else None)
            return plan

    def __setitem__(self, key: object, plan: Any) -> None:
        with self._lock:
            self.cache[key] = plan
            self._note(key, plan, _call_that_may_drop())
            self._update()  # CuPy may have dropped others to make room

    def _note(self, key: object, plan: Any, call: _Call | None) -> None:
        several_gpus = plan.gpus is not None
        size = 0 if several_gpus or plan.work_area is None else plan.work_area.mem.size
        self._uses[key] = _Use(next(_order), size, several_gpus, call)

    def _is_out_of_date(self) -> bool:
        """The program can change the cache itself, as with `clear` or `set_size`."""
        return bool(self.cache.get_curr_size() != len(self._uses))

    def _update(self) -> None:
        """Only the owner may do this: walking a cache that its owner is clearing would crash."""
        uses = {}
        for key, node in reversed(list(self.cache)):
            if key not in self._uses:
                self._note(key, node.plan, None)
            uses[key] = self._uses[key]
        self._uses = uses

    def idle(self) -> list[_Use]:
        with self._lock:
            if self._owner == threading.get_ident():
                self._update()
            uses = list(self._uses.values())
            # Even a look at a plan for several GPUs changes the caches of the thread that looks.
            if self._is_out_of_date() or any(use.several_gpus for use in uses):
                return []
            return [use for use in uses if use.call and not use.call.running and use.bytes]

    def drop(self, chosen: set[_Use]) -> None:
        """Drop those of the chosen plans that have not been used since."""
        with self._lock:
            still_idle = chosen.intersection(self.idle())
            if not still_idle:
                return
            # The owner's `set_size` takes no lock, and lets other threads run halfway whenever it destroys a plan.
            # While `plans` holds them all it can destroy none, and a missing plan shows that it has begun already.
            plans = {key: self.cache.get(key) for key in self._uses}
            if None in plans.values():
                self._uses = {key: use for key, use in self._uses.items() if plans[key] is not None}
                return
            for key in [key for key, use in self._uses.items() if use in still_idle]:
                del self._uses[key]
                with contextlib.suppress(KeyError):  # the owner has just cleared the cache
                    del self.cache[key]


_order = itertools.count()
_thread = threading.local()  # `call`, the running transform; and `caches`, by device
_caches: WeakRegistry[_WatchedCache] = WeakRegistry()
_patches = Patches()
_watching = False


def start() -> None:
    """Watch the plans that are made from now on. It imports nothing, and calls nothing in CUDA."""
    global _watching
    _watching = True
    _patch_on_import()
    _patch()


def stop() -> None:
    """Give CuPy its functions back. The plans that are cached now stay for good, since their uses go unseen."""
    global _watching, _thread, _caches
    _watching = False
    _patches.undo()
    _thread, _caches = threading.local(), WeakRegistry()


def drop_idle(device: int, wanted: int) -> bool:
    """Drop idle plans of any thread, the oldest first, until they come to `wanted` bytes.

    Returns False if none can go. After True there may be more to drop, if other threads took the chosen ones.
    """
    watched = [cache for cache in _caches.alive() if cache.device == device]
    chosen: set[_Use] = set()
    for use in sorted((use for cache in watched for use in cache.idle()), key=lambda use: use.order):
        chosen.add(use)
        wanted -= use.bytes
        if wanted <= 0:
            break
    if not chosen:
        return False
    with binding.on_device(device):
        # A plan may have run on any stream. Waiting for them all, or destroying a plan, would spoil a capture.
        if _is_capturing() or lib.cp_wait_for_devices() != lib.CP_OK:
            return False
        for cache in watched:
            cache.drop(chosen)
    return True


def cached_bytes(device: int) -> int:
    """The work areas of this thread's plans, and of those of every thread that has been seen to use its cache."""
    if not binding.loaded():
        return 0
    # An IndexError means a simulated device that was added after CuPy counted them, and so has no plans.
    with binding.on_device(device), contextlib.suppress(IndexError):
        _own_cache(binding.module().fft.config.get_plan_cache)
    return sum(watched.cache.get_curr_memsize() for watched in _caches.alive() if watched.device == device)


def caches() -> list[Any]:
    """Every `PlanCache` that has been seen."""
    return [watched.cache for watched in _caches.alive()]


@functools.cache
def _patch_on_import() -> None:
    for module in (_TRANSFORMS, _GET_FFT_PLAN):
        when_imported(module, _patch)


def _patch() -> None:
    if _watching:
        _replace(_GET_FFT_PLAN, "get_plan_cache", _watching_cache)
        _replace(_TRANSFORMS, "get_plan_cache", _watching_cache)
        _replace(_TRANSFORMS, "_exec_fft", _watching_call)
        _replace(_TRANSFORMS, "_exec_fftn", _watching_call)


def _replace(module: str, name: str, wrap: Callable[[Any], Any]) -> None:
    original = getattr(sys.modules.get(module), name, None)
    if original is not None:
        _patches.set(sys.modules[module], name, functools.wraps(original)(wrap(original)))


def _watching_cache(get_plan_cache: Callable[[], Any]) -> Callable[[], Any]:
    return lambda: _own_cache(get_plan_cache) if _watching else get_plan_cache()


def _own_cache(get_plan_cache: Callable[[], Any]) -> _WatchedCache:
    own: dict[int, _WatchedCache] = vars(_thread).setdefault("caches", {})
    device = binding.module().cuda.runtime.getDevice()
    if device not in own:
        own[device] = _WatchedCache(get_plan_cache(), device)
        _caches.add(own[device])
    return own[device]


def _watching_call(transform: Callable[..., Any]) -> Callable[..., Any]:
    def watched_transform(*arguments: Any, **options: Any) -> Any:
        call = _thread.call = _Call()
        try:
            return transform(*arguments, **options)
        finally:
            call.running = False

    return watched_transform


def _call_that_may_drop() -> _Call | None:
    """The running transform, if the plan that is being fetched may be dropped after it."""
    call: _Call | None = getattr(_thread, "call", None)
    return call if call and call.running and not _is_capturing() else None


def _is_capturing() -> bool:
    try:
        return watch.capturing(binding.module().cuda.get_current_stream())
    except RuntimeError:  # CuPy's answer for a capture that has been spoiled
        return True
