"""Whether the program of a dry run fits: on a GPU, and on the path that it took with the values that it was given."""

from collections import Counter
from dataclasses import dataclass, field

from cupool._util.sizes import format_bytes
from cupool.cli._run import _refusals, _sentences
from cupool.cli._run._outcome import Outcome, Usage
from cupool.cli._run._refusals import Refusal

_REASONS_SHOWN = 3


@dataclass
class Estimate:
    capacity_bytes: int
    verdict: str = "unknown"
    """Unknown too where `sentence` has an "unless"."""
    sentence: str = ""
    remarks: list[str] = field(default_factory=list)
    reason: str = ""
    fits_on_this_path: bool | None = None
    """None if even that is unknown, as when the program stopped early for another cause."""
    reason_on_this_path: str = ""
    first_read: str | None = None
    first_unknown_size: str | None = None
    unserved_calls: list[dict[str, str]] = field(default_factory=list)
    violations: list[str] = field(default_factory=list)


def estimate(outcome: Outcome, capacity: int) -> Estimate:
    result = Estimate(capacity, first_read=outcome.first("read"), first_unknown_size=outcome.first("unknown_size"))
    result.violations = [note.details[0] for note in outcome.notes if note.kind == "violation"]
    for note in outcome.notes:
        if note.kind == "unserved" and all(call["call"] != note.details[0] for call in result.unserved_calls):
            result.unserved_calls.append({"call": note.details[0], "site": note.details[1]})

    refusals = [*_refusals.find(outcome.notes), *_refusals_with_no_error(outcome)]
    # Of a program's attempts, the last one says what it could not do without.
    fatal = sorted((each for each in refusals if each.is_handled is False), key=lambda each: each.doubt is None)
    if fatal:
        _conclude_failure(result, fatal[-1], outcome)
    elif obstacle := _obstacle(outcome, result, refusals):
        result.reason_on_this_path = obstacle
        result.reason = "; ".join([*_gaps(result), obstacle])
        result.sentence = _sentences.unknown(capacity, result.reason)
    else:
        _conclude_success(result, outcome, refusals)

    if any(usage.several_threads for usage in outcome.processes):
        result.remarks.append("Several threads allocated memory, so their timing on a GPU can change this result.")
    could_compute = not result.unserved_calls and all(note.kind != "gpu_only" for note in outcome.notes)
    if could_compute and result.verdict == "unknown" and (result.first_read or result.first_unknown_size):
        result.remarks.append(
            "--compute runs the kernels on the CPU and gives true values. It may need a smaller input."
        )
    return result


def _conclude_failure(result: Estimate, refusal: Refusal, outcome: Outcome) -> None:
    usage = next((usage for usage in outcome.processes if usage.pid == refusal.pid), outcome.main)
    what = f"in {usage.name}, {refusal.what}" if outcome.children else refusal.what
    result.fits_on_this_path, result.reason_on_this_path = False, what
    result.sentence = _sentences.does_not_fit(result.capacity_bytes, what, refusal.doubt)
    result.remarks += filter(None, [refusal.remark])
    if refusal.doubt:
        result.reason = result.sentence.removesuffix(".")
    else:
        result.verdict, result.reason = "does not fit", what


def _conclude_success(result: Estimate, outcome: Outcome, refusals: list[Refusal]) -> None:
    device, peak = _fullest(outcome)
    bound = outcome.first("upper_bound")
    room = f"{'at least ' if bound else ''}{format_bytes(result.capacity_bytes - peak)} to spare"
    result.fits_on_this_path, result.reason_on_this_path = True, room
    if gaps := _gaps(result):
        result.reason = "; ".join(gaps)
        result.sentence = _sentences.unknown(result.capacity_bytes, result.reason)
        return
    result.sentence = _sentences.fits(result.capacity_bytes, room, result.first_read)
    if result.first_read:
        result.reason = f"{result.first_read} reads a computed value back"
    else:
        result.verdict, result.reason = "fits", room

    peaks = [outcome.peaks_by_device(usage) for usage in outcome.processes]
    if peak > max(each[device] for each in peaks):
        result.remarks.append(f"The processes that share the GPU hold up to {format_bytes(peak)} together.")
    if len(sum(peaks, Counter[int]())) > 1:
        result.remarks.append(f"That is on the fullest device, gpu{device}, which holds up to {format_bytes(peak)}.")
    if host_bytes := sum(usage.peak_host_bytes for usage in outcome.processes):
        result.remarks.append(f"Up to {format_bytes(host_bytes)} of its arrays are in host memory.")
    if bound:
        result.remarks.append(f"The sparse matrix made at {bound} may have fewer entries than the dry run gave it.")
    if refusals:
        result.remarks.append(f"The program caught an out-of-memory error and went on: {refusals[-1].what}.")


def _gaps(estimate: Estimate) -> list[str]:
    """Where the simulator could not do what the program asked."""
    gaps = [f"{call['site']} calls {call['call']}, which needs a real GPU" for call in estimate.unserved_calls]
    gaps += [f"it broke a rule of the driver: {violation}" for violation in estimate.violations]
    if len(gaps) > _REASONS_SHOWN:
        gaps[_REASONS_SHOWN:] = [f"and {len(gaps) - _REASONS_SHOWN} more, which --json lists"]
    return gaps


def _obstacle(outcome: Outcome, result: Estimate, refusals: list[Refusal]) -> str | None:
    """Why the peak cannot be trusted, even on the path taken."""
    unclear = next((refusal for refusal in refusals if refusal.is_handled is None), None)
    peaks = [peak for usage in outcome.processes for peak in outcome.peaks_by_device(usage).values()]
    _, together = _fullest(outcome)
    if result.first_unknown_size:
        return f"a size at {result.first_unknown_size} depends on computed values, so the true peak may be higher"
    if early := outcome.first("early"):
        return f"the program stopped early, with {early}, so the peak covers only part of it"
    if unclear:
        result.remarks.append(unclear.remark)
        return f"a request failed: {unclear.what}"
    if size := outcome.first("unexplained"):
        return f"a request for {format_bytes(int(size))} outside the pool failed, in code that raised no error for it"
    if not all(usage.finished for usage in outcome.processes):
        return "a child process was killed, or is still running"
    if outcome.missing_ranks:
        return "some of its ranks are not counted"
    if not together:
        return "the program allocated no GPU memory"
    if max(peaks) > result.capacity_bytes:
        return f"with managed memory it peaks at {format_bytes(max(peaks))}, so some would move to the host"
    if together > result.capacity_bytes:
        return f"each process has room on a GPU of its own, but their peaks add up to {format_bytes(together)}"
    return None


def _fullest(outcome: Outcome) -> tuple[int, int]:
    """A device and its peak, if the processes that were alive together had all peaked at once."""
    fullest = Counter[int]()
    for group in outcome.concurrent_groups():
        fullest |= sum(map(outcome.peaks_by_device, group), Counter[int]())
    return (fullest.most_common(1) or [(0, 0)])[0]


def _refusals_with_no_error(outcome: Outcome) -> list[Refusal]:
    """Those of other libraries that use cupool, of which only the recorder knows."""
    known = {note.pid for note in outcome.notes if note.kind == "refused"}
    return [
        _first_refusal(usage, outcome) for usage in outcome.processes if usage.first_failure and usage.pid not in known
    ]


def _first_refusal(usage: Usage, outcome: Outcome) -> Refusal:
    failure = usage.first_failure
    assert failure
    notes = [note for note in outcome.notes if note.pid == usage.pid]
    doubt = next((note for note in notes if note.kind in _refusals.DOUBTS and not note.failures), None)
    what = _refusals.describe(failure.bytes, failure.live_bytes, failure.site)
    if any(note.kind == "early" for note in notes):
        return Refusal(usage.pid, what, doubt)
    return Refusal(usage.pid, what, doubt, None, "A dry run cannot tell what became of that library's error.")
