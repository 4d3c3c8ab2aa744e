"""Whether the program of a dry run fits: on a GPU, and on the path that it took with the values that it was given."""

from collections import Counter
from dataclasses import dataclass, field

from cupool._util.sizes import format_bytes
from cupool.cli._run._outcome import Failure, Note, Outcome, Usage

_REASONS_SHOWN = 3
_DOUBTS = ("read", "unserved", "violation")
"""After one of these, the program may no longer be doing what it would do on a GPU."""


@dataclass
class Estimate:
    capacity_bytes: int
    verdict: str
    reason: str
    fits_on_this_path: bool | None
    """None if even that is unknown, as when the program stopped early for another cause."""
    reason_on_this_path: str
    first_read: str | None = None
    unserved_calls: list[dict[str, str]] = field(default_factory=list)
    violations: list[str] = field(default_factory=list)


@dataclass
class _Refusal:
    """The last request that failed in a process."""

    what: str
    is_fatal: bool
    is_certain: bool
    """It came before any doubt."""


def estimate(outcome: Outcome, capacity: int) -> Estimate:
    found = (_last_refusal(usage, outcome.notes) for usage in (*outcome.children, outcome.main))
    refusals = sorted(filter(None, found), key=lambda refusal: (not refusal.is_fatal, not refusal.is_certain))
    refusal = refusals[0] if refusals else None
    fits, why = _on_this_path(outcome, capacity, refusal)
    result = Estimate(capacity, "unknown", why, fits, why)

    result.first_read = next((note.details[0] for note in outcome.notes if note.kind == "read"), None)
    result.violations = [note.details[0] for note in outcome.notes if note.kind == "violation"]
    for note in outcome.notes:
        if note.kind == "unserved" and all(call["call"] != note.details[0] for call in result.unserved_calls):
            result.unserved_calls.append({"call": note.details[0], "site": note.details[1]})
    doubts = _doubts(result)
    if refusal and refusal.is_fatal and refusal.is_certain:
        result.verdict = "does not fit"
    elif doubts:
        result.reason = "; ".join(doubts if fits else [*doubts, why])
    elif fits:
        result.verdict = "fits"
    return result


def _doubts(estimate: Estimate) -> list[str]:
    doubts = [f"{estimate.first_read} reads a computed value back"] if estimate.first_read else []
    doubts += [f"{call['site']} calls {call['call']}, which needs a real GPU" for call in estimate.unserved_calls]
    doubts += [f"it broke a rule of the driver: {violation}" for violation in estimate.violations]
    if len(doubts) > _REASONS_SHOWN:
        doubts[_REASONS_SHOWN:] = [f"and {len(doubts) - _REASONS_SHOWN} more, which --json lists"]
    return doubts


def _last_refusal(usage: Usage, all_notes: list[Note]) -> _Refusal | None:
    notes = [note for note in all_notes if note.pid == usage.pid]
    kinds = [note.kind for note in notes]
    refused = [index for index, kind in enumerate(kinds) if kind == "refused"]
    if refused:
        size, live, site = notes[refused[-1]].details
        # A program has got over a failure if it caught the error, and went on using the GPU.
        is_fatal = "exhausted" in kinds or ("recovered" not in kinds and usage.finished)
        is_certain = not any(kind in _DOUBTS for kind in kinds[: refused[-1]])
        return _Refusal(_describe(Failure(int(size), int(live), site)), is_fatal, is_certain)
    if usage.first_failure:  # another library's request, of which only the recorder knows
        is_certain = not any(note.kind in _DOUBTS and not note.failures for note in notes)
        return _Refusal(_describe(usage.first_failure), "early" in kinds, is_certain)
    if "exhausted" in kinds:
        is_certain = not any(kind in _DOUBTS for kind in kinds)
        return _Refusal("a request that went past every pool ran out of memory", True, is_certain)
    return None


def _describe(failure: Failure) -> str:
    return f"{failure.site} asks for {format_bytes(failure.bytes)} with {format_bytes(failure.live_bytes)} live"


def _on_this_path(outcome: Outcome, capacity: int, refusal: _Refusal | None) -> tuple[bool | None, str]:
    processes = [outcome.main, *outcome.children]
    peaks = [outcome.peaks_by_device(usage) for usage in processes]
    together = max(sum(peaks, Counter[int]()).values(), default=0)
    alone = max((peak for process in peaks for peak in process.values()), default=0)
    early = next((note.details[0] for note in outcome.notes if note.kind == "early"), None)
    if refusal and refusal.is_fatal:
        return False, refusal.what
    if early:
        return None, f"the program stopped early, with {early}, so the peak covers only part of it"
    if not all(usage.finished for usage in processes):
        return None, "a child process was killed, or is still running"
    if not together:
        return None, "the program allocated no GPU memory"
    if alone > capacity:
        return None, f"with managed memory it peaks at {format_bytes(alone)}, so some would move to the host"
    if together > capacity:
        return None, f"each process has room alone, but their peaks add up to {format_bytes(together)}"

    reason = f"{format_bytes(capacity - together)} to spare"
    host_bytes = sum(usage.peak_host_bytes for usage in processes)
    if host_bytes:
        reason += f", with up to {format_bytes(host_bytes)} of its arrays in host memory"
    if refusal:
        reason += f", having caught an out-of-memory error: {refusal.what}"
    return True, reason
