"""What a planned function reports about its calls."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PlannedStats:
    calls: int = 0
    recordings: int = 0
    hits: int = 0
    """Allocations that an arena served."""
    fallbacks: int = 0
    """Allocations that differed from the recording and went to the pool. Results go there too, and are not counted."""
    arena_bytes: int = 0
    """Held now."""
