"""The facts that the advice is drawn from, besides the snapshot."""

from dataclasses import dataclass

from cupool._diagnosis.failed_line import FailedLine
from cupool._diagnosis.holders.memory import Layout
from cupool._diagnosis.holders.model import Holder
from cupool._diagnosis.launch import Launch
from cupool._diagnosis.snapshot import Snapshot


@dataclass(frozen=True)
class OtherGpu:
    id: int
    room: int
    """The bytes that could be had there. For a GPU that this process does not use, its whole size."""
    in_use: bool


@dataclass(frozen=True)
class Refusal:
    """What the allocator knows about a failed request."""

    size: int
    note: str
    """Why compaction or overflow did not help."""
    restoring: bool
    """The request was `restore`, and `size` is what stays on the host."""
    capturing: bool
    earlier_pool_bytes: int
    """Held by the pools that this one took the place of. They count towards its limit."""
    overflow_budget: int
    compacts: bool
    """The option is compact="always" already."""
    limit_is_option: bool
    """The limit comes from the pool's options, rather than from a call of `set_limit`."""
    vmm_was_declined: bool
    """The device could use the vmm backend, and either the user or the rule for MPI chose malloc."""
    under_mpi: bool
    launch: Launch
    on_dask: bool
    other_gpus: tuple[OtherGpu, ...]

    def lacking(self, now: Snapshot) -> int:
        return max(self.size - now.available_bytes, 1)


@dataclass(frozen=True)
class Work:
    """What the failed line was working on. Blocks are given as the bytes at each address."""

    line: FailedLine
    wanted: Layout | None
    """The array that the request was for."""
    inputs: dict[int, int]
    outer_inputs: frozenset[int]
    """Those inputs that only the calls which led to the line were given."""
    temporaries: dict[int, int]
    """Made by the line or by the call on it, and held by no variable outside that call."""
    layouts: dict[int, Layout]
    """The largest array in each temporary block that has one."""
    results: Holder | None
    """Those temporaries that no variable held at all, such as the items of a half-built list."""
