"""What `cupool run` knows of a job, beyond its trace."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Job:
    is_dry_run: bool = False
    """If so, its seconds say nothing of a GPU's."""
    capacity_bytes: int | None = None
    """Where to draw a line."""
    peak_held_bytes: int | None = None
    """If it is known better than from the trace, which misses other allocators."""
    needs: tuple[str, str] | None = None
    """The size of GPU that it needs with CuPy's pool, and with cupool."""
