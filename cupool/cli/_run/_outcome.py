"""What a run came to, worked out from its ledger."""

import json
from collections import Counter
from dataclasses import dataclass, field

from cupool._util.sites import UNKNOWN_SITE, SiteUse
from cupool._util.sizes import format_bytes
from cupool.cli._run import _ledger
from cupool.cli._run._settings import Settings
from cupool.trace._report._summary import DeviceUse

_REASONS_SHOWN = 3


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
    live_bytes_at_end: int = 0
    allocations: int = 0
    other_allocator: bool = False
    """Whether the program left CuPy with an allocator that is not cupool's."""
    first_failure: Failure | None = None
    sites_at_peak: list[SiteUse] = field(default_factory=list)
    devices: list[DeviceUse] = field(default_factory=list)


@dataclass
class Estimate:
    capacity_bytes: int
    verdict: str = "unknown"
    reason: str = ""
    first_read: str | None = None
    unserved_calls: list[dict[str, str]] = field(default_factory=list)


@dataclass
class Outcome:
    main: Usage
    children: list[Usage]
    estimate: Estimate | None


def work_out(settings: Settings) -> Outcome:
    processes = {settings.pid: Usage(settings.pid)}
    doubts = []
    used = set()
    simulated: dict[int, list[int]] = {}
    for pid, kind, fields in _ledger.read(settings.ledger):
        if kind in ("read", "unserved", "early"):
            doubts.append((pid, kind, int(fields[0]), fields[1:]))
        elif kind == "simulated":
            simulated[pid] = [int(peak) for peak in fields]
        else:
            _enter(processes.setdefault(pid, Usage(pid)), kind, fields)
        if kind in ("used", "other"):
            used.add(pid)
    for usage in processes.values():
        usage.sites_at_peak.sort(key=lambda use: -use.bytes)
    main, *children = processes.values()
    children = [child for child in children if child.pid in used]
    if settings.simulate is None:
        return Outcome(main, children, None)
    # A helper process that never imported a GPU library may fail without it mattering.
    doubts = [doubt for doubt in doubts if doubt[0] in processes]
    peaks = [
        Counter({use.device: use.peak_held_bytes or 0 for use in usage.devices})
        | Counter(dict(enumerate(simulated.get(pid, []))))
        for pid, usage in processes.items()
    ]
    return Outcome(main, children, _estimate(settings.simulate, [main, *children], peaks, doubts))


def _enter(usage: Usage, kind: str, fields: list[str]) -> None:
    if kind == "start":
        usage.trace = json.loads(fields[0])
    elif kind == "other":
        usage.other_allocator = True
    elif kind == "total":
        usage.peak_live_bytes, usage.peak_held_bytes, usage.live_bytes_at_end, usage.allocations = map(int, fields)
        usage.finished = True
    elif kind == "device":
        usage.devices.append(DeviceUse(*map(int, fields)))
    elif kind == "failure":
        usage.first_failure = Failure(int(fields[0]), int(fields[1]), fields[2] or UNKNOWN_SITE)
    elif kind == "site":
        usage.sites_at_peak.append(SiteUse(fields[2] or UNKNOWN_SITE, int(fields[0]), int(fields[1])))


def _estimate(
    capacity: int, processes: list[Usage], peaks: list[Counter[int]], doubts: list[tuple[int, str, int, list[str]]]
) -> Estimate:
    """`peaks` has each process's by device. A doubt is a process, a kind, its failed requests so far, and details."""
    estimate = Estimate(capacity)
    estimate.first_read = next((details[0] for _, kind, _, details in doubts if kind == "read"), None)
    for _, kind, _, details in doubts:
        if kind == "unserved" and not any(call["call"] == details[0] for call in estimate.unserved_calls):
            estimate.unserved_calls.append({"call": details[0], "site": details[1]})
    # A failure counts only while the program was still doing what it would do on a GPU.
    astray = {pid for pid, kind, failures, _ in doubts if kind != "early" and not failures}
    failure = next((it.first_failure for it in processes if it.first_failure and it.pid not in astray), None)
    early = next((details[0] for _, kind, _, details in doubts if kind == "early"), None)
    together = max(sum(peaks, Counter[int]()).values(), default=0)
    alone = max((peak for process in peaks for peak in process.values()), default=0)

    reasons = [f"{call['site']} calls {call['call']}, which needs a real GPU" for call in estimate.unserved_calls]
    if estimate.first_read:
        reasons.insert(0, f"{estimate.first_read} reads a computed value back, and got zeros")
    if len(reasons) > _REASONS_SHOWN:
        reasons[_REASONS_SHOWN:] = [f"and {len(reasons) - _REASONS_SHOWN} more, which --json lists"]
    if early:
        reasons.append(f"the program stopped early, with {early}, so the peak covers only part of it")
    if failure:
        estimate.verdict = "does not fit"
        estimate.reason = (
            f"{failure.site} asks for {format_bytes(failure.bytes)} with {format_bytes(failure.live_bytes)} live"
        )
    elif reasons:
        estimate.reason = "; ".join(reasons)
    elif not all(process.finished for process in processes):
        estimate.reason = "a child process was killed, or is still running"
    elif not together:
        estimate.reason = "the program allocated no GPU memory"
    elif alone > capacity:
        estimate.reason = f"with managed memory it peaks at {format_bytes(alone)}, so some would move to the host"
    elif together > capacity:
        estimate.reason = f"each process has room alone, but their peaks add up to {format_bytes(together)}"
    else:
        estimate.verdict = "fits"
        estimate.reason = f"{format_bytes(capacity - together)} to spare"
    return estimate
