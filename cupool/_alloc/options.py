"""A pool's options, from its arguments and the environment."""

import numbers
import os
from dataclasses import dataclass

from cupool._util.sizes import parse_bytes

BACKENDS = ("auto", "vmm", "malloc", "managed")
DEFAULT_SLACK = 0.01
Size = int | str


@dataclass(frozen=True)
class Options:
    backend: str
    limit: int = 0  # 0 for none, as in CuPy
    limit_fraction: float = 0.0
    cache_limit: int | None = None
    slack: float = DEFAULT_SLACK
    debug: bool = False


def device_options(backend: object, limit: Size | None, cache_limit: Size | None, slack: float) -> Options:
    """An argument left at its default gives way to the environment."""
    limit_name = "limit"
    if limit is None:
        limit, limit_name = os.environ.get("CUPY_GPU_MEMORY_LIMIT") or None, "CUPY_GPU_MEMORY_LIMIT"
    if isinstance(slack, bool) or not isinstance(slack, numbers.Real) or not slack >= 0:
        raise ValueError(f"slack must be a fraction of 0 or more, such as 0.01, or math.inf, not {slack!r}")
    return Options(
        _backend(backend),
        *_limit(limit, limit_name),
        _cache_limit(cache_limit),
        float(slack),
        debug=os.environ.get("CUPOOL_DEBUG", "").strip().lower() not in ("", "0", "false", "no", "off"),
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
