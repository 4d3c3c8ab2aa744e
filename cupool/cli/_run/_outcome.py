"""What the processes of a run have left in its ledger."""

import dataclasses
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from cupool._util.sites import UNKNOWN_SITE, SiteUse, split_site
from cupool.cli._run import _ledger
from cupool.cli._run._ledger import Note
from cupool.cli._run._ranks import own_rank
from cupool.cli._run._refusals import DOUBTS
from cupool.cli._run._settings import Settings
from cupool.sim._scratch import is_estimate
from cupool.trace import DeviceUse

_NOTES = (
    *DOUBTS,
    "gpu_only",
    "early",
    "refused",
    "fate",
    "gave_up",
    "copy_caught",
    "unexplained",
    "simulated",
    "pools",
)

Callers = dict[str, Counter[tuple[str, ...]]]
"""For each call site, its bytes at the peak by the lines that called it, the innermost first."""


@dataclass
class Failure:
    bytes: int
    live_bytes: int
    site: str


@dataclass
class Usage:
    """One process's figures, over all its devices together."""

    pid: int
    rank: int | None = None
    backend: str | None = None
    device_bytes: int | None = None
    """The size of the smallest GPU that it used."""
    several_threads: bool = False
    finished: bool = False
    """If not, it was killed or is still running, and its figures are missing."""
    trace: str | None = None
    peak_live_bytes: int = 0
    peak_held_bytes: int = 0
    peak_host_bytes: int = 0
    """Of arrays that had overflowed or been offloaded."""
    peak_pinned_bytes: int = 0
    """The pinned host memory that cupool held for transfers."""
    live_bytes_at_end: int = 0
    allocations: int = 0
    other_allocator: bool = False
    """Whether the program left CuPy with an allocator that is not cupool's."""
    other_bytes: int = 0
    """On the simulator, what other allocators added to the peak held."""
    estimated_scratch_bytes: int = 0
    """On the simulator, the part of the live peak whose size only a GPU knows."""
    first_failure: Failure | None = None
    sites_at_peak: list[SiteUse] = field(default_factory=list)
    devices: list[DeviceUse] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"process {self.pid}" if self.rank is None else f"rank {self.rank}"


@dataclass
class Pool:
    options: dict[str, Any] = field(default_factory=dict)
    """Those that bear on how much it holds."""
    is_for_mpi: bool = False
    """Whether cupool chose the malloc backend because of MPI."""


@dataclass
class Outcome:
    main: Usage
    has_main: bool
    """If not, the command only started other processes, and `main` is empty."""
    children: list[Usage]
    notes: list[Note]
    """In the order in which they were written."""
    callers: dict[int, Callers]
    pools: dict[int, Pool]
    comings_and_goings: list[tuple[int, bool]]
    """A process and True when it has imported a GPU library, and the process and False when it ends."""
    missing_ranks: int

    @property
    def processes(self) -> list[Usage]:
        return [self.main, *self.children]

    def first(self, kind: str) -> str | None:
        """What the first note of that kind says."""
        return next((note.details[0] for note in self.notes if note.kind == kind), None)

    def concurrent_groups(self) -> Iterator[list[Usage]]:
        """Processes that used the GPU at the same time. Different ranks may, however their timing fell in this run."""
        by_peak = sorted(self.processes, key=lambda usage: usage.peak_held_bytes + usage.other_bytes)
        yield list({usage.rank: usage for usage in by_peak if usage.rank is not None}.values())
        alive = set()
        for pid, is_coming in self.comings_and_goings:
            if is_coming:
                alive.add(pid)
                yield [usage for usage in self.processes if usage.pid in alive]
            else:
                alive.discard(pid)

    def peaks_by_device(self, usage: Usage) -> Counter[int]:
        """The most that a process had on each simulated device, through any allocator."""
        return self.cupool_peaks_by_device(usage) | self._by_device(usage, "simulated")

    def cupool_peaks_by_device(self, usage: Usage) -> Counter[int]:
        """The recorder misses what is held only within a request, and a pool forgets what precedes `reset_peak`."""
        recorded = Counter({use.device: use.peak_held_bytes or 0 for use in usage.devices})
        # Two pools may have peaked at different times.
        return recorded | (self._by_device(usage, "pools") & self._by_device(usage, "simulated"))

    def _by_device(self, usage: Usage, kind: str) -> Counter[int]:
        details = next((note.details for note in self.notes if (note.pid, note.kind) == (usage.pid, kind)), [])
        return Counter(dict(enumerate(map(int, details))))


def work_out(settings: Settings) -> Outcome:
    lines = _ledger.read(settings.ledger)
    processes = {settings.pid: Usage(settings.pid, finished=settings.is_command)}
    notes = []
    used = set()
    callers: dict[int, Callers] = defaultdict(lambda: defaultdict(Counter))
    pools: dict[int, Pool] = defaultdict(Pool)
    for pid, kind, fields in lines:
        if kind in _NOTES:
            notes.append(Note(pid, kind, int(fields[0]), fields[1:]))
        elif kind == "callers":
            size, site, *outer = fields
            # A comprehension, and estimated scratch, have a frame of their own on the line that called them.
            elsewhere = (caller for caller in outer if split_site(caller)[:2] != split_site(site)[:2])
            callers[pid][site][tuple(elsewhere)] += int(size)
        elif kind == "options":
            pools[pid] = Pool(**json.loads(fields[0]))
        elif kind not in ("rank", "command"):
            _enter(processes.setdefault(pid, Usage(pid)), kind, fields)
        if kind in ("used", "other", "refused") or (kind == "simulated" and any(map(int, fields[1:]))):
            used.add(pid)
    # A helper process that never imported a GPU library may fail without it mattering.
    notes = [note for note in notes if note.pid in processes]
    ranks = {pid: (int(fields[0]), int(fields[1])) for pid, kind, fields in lines if kind == "rank"}
    for pid in ranks.keys() & processes.keys():
        processes[pid].rank = ranks[pid][0]

    main = processes[_main_pid(settings, lines, used & processes.keys())]
    outcome = Outcome(
        main=main,
        has_main=not settings.is_command or main.pid != settings.pid,
        children=[usage for usage in processes.values() if usage.pid in used and usage is not main],
        notes=notes,
        callers=callers,
        pools=pools,
        comings_and_goings=[(pid, kind == "start") for pid, kind, _ in lines if kind in ("start", "total")],
        missing_ranks=0
        if own_rank()
        else max((total for _, total in ranks.values()), default=0) - len(dict(ranks.values())),
    )
    for usage in outcome.processes:
        usage.sites_at_peak.sort(key=lambda use: -use.bytes)
        if settings.simulate is not None:
            _add_what_the_simulator_saw(usage, outcome)
    return outcome


def _main_pid(settings: Settings, lines: list[tuple[int, str, list[str]]], used: set[int]) -> int:
    """A command's own process if that is on cupool, or else the only one that used the GPU."""
    if not settings.is_command:
        return settings.pid
    command = next(int(fields[0]) for _, kind, fields in lines if kind == "command")
    if any((pid, kind) == (command, "start") for pid, kind, _ in lines):
        return command
    return next(iter(used)) if len(used) == 1 else settings.pid


def _add_what_the_simulator_saw(usage: Usage, outcome: Outcome) -> None:
    """The peaks that are shown must be those from which the verdict takes the room to spare."""
    own = outcome.cupool_peaks_by_device(usage)
    usage.other_bytes = (outcome.peaks_by_device(usage) - own).total()
    usage.devices = [dataclasses.replace(use, peak_held_bytes=own[use.device]) for use in usage.devices]
    usage.peak_held_bytes = max([usage.peak_held_bytes, *own.values()])
    usage.estimated_scratch_bytes = sum(use.bytes for use in usage.sites_at_peak if is_estimate(use.site))
    if usage.backend == "auto":  # the process was terminated before it could say
        usage.backend = "vmm"


def _enter(usage: Usage, kind: str, fields: list[str]) -> None:
    if kind == "start":
        usage.trace = json.loads(fields[0])
    elif kind == "no_trace":
        usage.trace = None
    elif kind == "backend":
        usage.backend = fields[0]
    elif kind == "capacity":
        usage.device_bytes = int(fields[0])
    elif kind == "threads":
        usage.several_threads = True
    elif kind == "other":
        usage.other_allocator = True
    elif kind == "total":
        usage.peak_live_bytes, usage.peak_held_bytes, usage.live_bytes_at_end, usage.allocations = map(int, fields)
        usage.finished = True
    elif kind == "host":
        usage.peak_host_bytes = int(fields[0])
    elif kind == "pinned":
        usage.peak_pinned_bytes = int(fields[0])
    elif kind == "device":
        usage.devices.append(DeviceUse(*map(int, fields)))
    elif kind == "failure":
        usage.first_failure = Failure(int(fields[0]), int(fields[1]), fields[2] or UNKNOWN_SITE)
    elif kind == "site":
        usage.sites_at_peak.append(SiteUse(fields[2] or UNKNOWN_SITE, int(fields[0]), int(fields[1])))
