"""What the processes of a run have left in its ledger."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from cupool._util.sites import UNKNOWN_SITE, SiteUse, split_site
from cupool.cli._run import _ledger
from cupool.cli._run._settings import Settings
from cupool.sim._scratch import is_estimate
from cupool.trace import DeviceUse

_NOTES = ("read", "unserved", "early", "refused", "recovered", "exhausted", "simulated", "pools", "violation")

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


@dataclass
class Note:
    """Something that a dry run saw; `_dry.py` writes them."""

    pid: int
    kind: str
    failures: int
    """How many of the process's requests cupool had refused by then."""
    details: list[str]


@dataclass
class Outcome:
    main: Usage
    children: list[Usage]
    notes: list[Note]
    """In the order in which they were written."""
    callers: dict[int, Callers]
    """By process."""

    def peaks_by_device(self, usage: Usage) -> Counter[int]:
        """The most that a process had on each simulated device, through any allocator."""
        return self.cupool_peaks_by_device(usage) | self._by_device(usage, "simulated")

    def cupool_peaks_by_device(self, usage: Usage) -> Counter[int]:
        """The recorder misses what is held only within a request, and a pool forgets what precedes `reset_peak`."""
        recorded = Counter({use.device: use.peak_held_bytes or 0 for use in usage.devices})
        return recorded | self._by_device(usage, "pools")

    def _by_device(self, usage: Usage, kind: str) -> Counter[int]:
        details = next((note.details for note in self.notes if (note.pid, note.kind) == (usage.pid, kind)), [])
        return Counter(dict(enumerate(map(int, details))))


def work_out(settings: Settings) -> Outcome:
    processes = {settings.pid: Usage(settings.pid)}
    notes = []
    used = set()
    callers: dict[int, Callers] = defaultdict(lambda: defaultdict(Counter))
    for pid, kind, fields in _ledger.read(settings.ledger):
        if kind in _NOTES:
            notes.append(Note(pid, kind, int(fields[0]), fields[1:]))
        elif kind == "callers":
            size, site, *outer = fields
            # A comprehension, and estimated scratch, have a frame of their own on the line that called them.
            elsewhere = (caller for caller in outer if split_site(caller)[:2] != split_site(site)[:2])
            callers[pid][site][tuple(elsewhere)] += int(size)
        else:
            _enter(processes.setdefault(pid, Usage(pid)), kind, fields)
        if kind in ("used", "other", "refused") or (kind == "simulated" and any(map(int, fields[1:]))):
            used.add(pid)
    main, *children = processes.values()
    # A helper process that never imported a GPU library may fail without it mattering.
    notes = [note for note in notes if note.pid in processes]
    outcome = Outcome(main, [child for child in children if child.pid in used], notes, callers)
    for usage in processes.values():
        usage.sites_at_peak.sort(key=lambda use: -use.bytes)
        if settings.simulate is not None:
            usage.other_bytes = (outcome.peaks_by_device(usage) - outcome.cupool_peaks_by_device(usage)).total()
            usage.estimated_scratch_bytes = sum(use.bytes for use in usage.sites_at_peak if is_estimate(use.site))
    return outcome


def _enter(usage: Usage, kind: str, fields: list[str]) -> None:
    if kind == "start":
        usage.trace = json.loads(fields[0])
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
