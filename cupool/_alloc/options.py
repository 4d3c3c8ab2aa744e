"""A pool's options, from its arguments and the environment."""

import numbers
import os
from dataclasses import dataclass

from cupool._util.sizes import parse_bytes

BACKENDS = ("auto", "vmm", "malloc", "managed")
COMPACT_MODES = ("never", "always")
DEFAULT_SLACK = 0.01
DEFAULT_MOVE_BUDGET = 0.02
Size = int | str


@dataclass(frozen=True)
class Options:
    backend: str
    limit: int = 0  # 0 for none, as in CuPy
    limit_fraction: float = 0.0
    cache_limit: int | None = None
    slack: float = DEFAULT_SLACK
    debug: bool = False
    move_budget: float = DEFAULT_MOVE_BUDGET
    compact: str = "never"
    overflow: int = 0


def device_options(
    backend: object = "auto",
    limit: Size | None = None,
    cache_limit: Size | None = None,
    slack: float = DEFAULT_SLACK,
    *,
    move_budget: float = DEFAULT_MOVE_BUDGET,
    compact: str | None = None,
    overflow: Size | None = None,
) -> Options:
    """An argument left at its default gives way to the environment."""
    limit_name = "limit"
    if limit is None:
        limit, limit_name = os.environ.get("CUPY_GPU_MEMORY_LIMIT") or None, "CUPY_GPU_MEMORY_LIMIT"
    chosen = _backend(backend)
    return Options(
        chosen,
        *_limit(limit, limit_name),
        _cache_limit(cache_limit),
        _fraction(slack, "slack", DEFAULT_SLACK),
        debug=os.environ.get("CUPOOL_DEBUG", "").strip().lower() not in ("", "0", "false", "no", "off"),
        move_budget=_fraction(move_budget, "move_budget", DEFAULT_MOVE_BUDGET),
        compact=_compact(compact),
        overflow=_overflow(overflow, chosen),
    )


def host_options(backend: str, limit: Size | None, cache_limit: Size | None) -> Options:
    return Options(backend, *_limit(limit, "limit"), _cache_limit(cache_limit))


def _backend(backend: object) -> str:
    name = "backend"
    if callable(backend) and getattr(backend, "__module__", None) == "cupy.cuda.memory":
        # cupy.cuda.MemoryPool takes an allocator in this place.
        backend = {"malloc_managed": "managed", "_malloc": "malloc"}.get(getattr(backend, "__name__", ""), backend)
    elif backend is None or backend == "auto":
        backend, name = os.environ.get("CUPOOL_BACKEND", "").strip().lower() or "auto", "CUPOOL_BACKEND"
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, BACKENDS))}, not {backend!r}")
    return backend


def _limit(limit: Size | None, name: str) -> tuple[int, float]:
    if limit is None:
        return 0, 0.0
    if isinstance(limit, str) and limit.rstrip().endswith("%"):
        try:
            if 0 <= (percent := float(limit.rstrip()[:-1])) <= 100:
                return 0, percent / 100
        except ValueError:
            pass  # the error below lists what is accepted
    return parse_bytes(limit, name, ", or a percentage from '0%' to '100%'"), 0.0


def _cache_limit(cache_limit: Size | None) -> int | None:
    return None if cache_limit is None else parse_bytes(cache_limit, "cache_limit", ", or None")


def _fraction(value: object, name: str, example: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) >= 0:
        raise ValueError(f"{name} must be a fraction of 0 or more, such as {example}, or math.inf, not {value!r}")
    return float(value)


def _compact(compact: object) -> str:
    name = "compact"
    if compact is None:
        compact, name = os.environ.get("CUPOOL_COMPACT", "").strip().lower() or "never", "CUPOOL_COMPACT"
    if not isinstance(compact, str) or compact not in COMPACT_MODES:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, COMPACT_MODES))}, not {compact!r}")
    return compact


def _overflow(overflow: Size | None, backend: str) -> int:
    """The variable applies to every pool in the process, so a pool that cannot overflow passes over it."""
    possible = backend in ("auto", "vmm")
    if overflow is None:
        size = parse_bytes(os.environ.get("CUPOOL_OVERFLOW", "").strip() or 0, "CUPOOL_OVERFLOW")
        return size if possible else 0
    size = parse_bytes(overflow, "overflow", ", or None")
    if size and not possible:
        raise ValueError(f"overflow needs the vmm backend, and cannot be used with {backend!r}")
    return size
