"""Advice on the program's arrays. It names only the user's own lines and variables, never a library's."""

import re
from collections import Counter

from cupool._diagnosis.holders.model import Cause, Holder
from cupool._diagnosis.places import ipython_shell, origin, short_site
from cupool._diagnosis.refusal import Refusal, Work
from cupool._diagnosis.snapshot import Snapshot
from cupool._util.sizes import format_bytes
from cupool._util.text import plural

_TEMPORARIES_SHOWN = 3
_FEWEST_RESULTS = 5  # more than one expression is likely to have alive at once, so something is collecting them
_WORTH_DELETING = 0.05  # of the live bytes


def on_huge_request(refusal: Refusal, work: Work) -> str:
    array = f", for an array with {work.wanted}" if work.wanted else ""
    return (
        f"check the shapes and dtypes in {work.line.call}, or split it into smaller pieces. It asks for "
        f"{format_bytes(refusal.size)}{array}, which is more than the whole device."
    )


def on_waste(now: Snapshot, work: Work, least: float) -> str:
    """Advice on memory that the program hardly means to keep, if one kind of it comes to `least` bytes."""
    gains: Counter[Cause] = Counter()
    for holder in now.holders:
        gains[holder.cause] += _wasted_bytes(holder)
    for cause, gain in gains.most_common(1):
        if gain >= least:
            largest = max((holder for holder in now.holders if holder.cause == cause), key=_wasted_bytes)
            return _remedy(now, work, largest, format_bytes(gain))
    return ""


def _wasted_bytes(holder: Holder) -> int:
    if holder.in_library or holder.cause in (Cause.UNNAMED, Cause.FFT_PLANS):
        return 0
    if holder.cause in (Cause.VARIABLE, Cause.FAILED_LINE):
        return holder.bytes - holder.viewed_bytes if holder.holds_views else 0
    return holder.bytes


def _remedy(now: Snapshot, work: Work, holder: Holder, gain: str) -> str:
    place = work.line.place
    match holder.cause:
        case Cause.FUNCTION_CACHE:
            return (
                f"call `{holder.name}.cache_clear()` before {place}, or give that function a smaller maxsize. "
                f"Its cached results hold {gain}."
            )
        case Cause.KEPT_EXCEPTION:
            return (
                f"keep the text of an error, as with str(error), rather than the error itself. {holder.title} has an "
                f"error whose traceback keeps the variables of the failed functions alive, {gain} in all."
            )
        case Cause.HANDLED_EXCEPTION:
            return (
                f"try again after the `except` block, not inside it as at {work.line.origin}. Until that block ends, "
                f"the first error keeps the variables of the failed attempt alive, {gain} in all."
            )
        case Cause.SAVED_TRACEBACK:
            return f"run {_release_command()} and try again: the traceback of an earlier error kept {gain} alive."
        case Cause.OUTPUT_HISTORY:
            return f"run {_magic('release out')}: IPython keeps the results that cells have shown, which hold {gain}."
        case Cause.FAILED_LINE:
            views, made = f"collect at {_collector(work)}", ""
        case _:
            views, made = f"keep in `{holder.name}`", f" {_where_made(now, work, holder)}"
    return (
        f"call .copy() on the views that you {views}, which would free {gain}. A view, such as x[0], keeps the whole "
        f"of its array alive.{made}"
    )


def _collector(work: Work) -> str:
    return work.line.collector.place if work.line.collector else work.line.origin


def _where_made(now: Snapshot, work: Work, holder: Holder) -> str:
    addresses = set(holder.addresses)
    for block in now.blocks:
        if block.site and block.address in addresses:
            return f"Those arrays come from {origin(block.site, block.callers)}."
    return f"Memory ran out at {work.line.origin}."


def _release_command() -> str:
    """The line that lets go of the saved traceback."""
    if ipython_shell() is None:
        return "`import sys; sys.last_exc = sys.last_value = sys.last_traceback = None`"
    return _magic("release")


def _magic(command: str) -> str:
    loaded = ipython_shell().find_line_magic("cupool")
    return f"`%cupool {command}`" if loaded else f"`%load_ext cupool`, then `%cupool {command}`"


def on_needed_arrays(now: Snapshot, refusal: Refusal, work: Work) -> str:
    """Nothing is plainly wasted, so either some variables must go, or the failed line must do less at once."""
    lacking = refusal.lacking(now)
    inputs = _inputs(now, work)
    temporary_bytes = sum(work.temporaries.values())
    line_bytes = temporary_bytes + sum(inputs.values())
    spare = {holder: holder.bytes - sum(inputs.get(address, 0) for address in holder.addresses) for holder in _own(now)}
    spare_bytes = sum(spare.values())
    other_bytes = now.live_bytes - line_bytes - spare_bytes

    if spare_bytes >= max(lacking, temporary_bytes, _WORTH_DELETING * now.live_bytes):
        largest = max(spare, key=spare.__getitem__)
        advice = f"{_free_some(now, work, lacking)}: del the arrays you are done with, or use smaller batches."
        advice += f" Start here: {largest.summary}."
    elif other_bytes >= max(lacking, line_bytes):
        advice = f"{_free_some(now, work, lacking)}, for example by using smaller batches."
        advice += f" {_on_others(now, refusal)}".rstrip()
    elif work.results and _is_collecting(work, work.results):
        advice = (
            f"keep fewer results at once at {_collector(work)}, or make them smaller. That line already holds "
            f"{work.results.contents}. Use each result before you make the next, or move it to the host with .get()."
        )
    else:
        given = sum(size for address, size in inputs.items() if address not in work.outer_inputs)
        advice = _on_the_call(refusal, work, given)
    return f"{advice} On Dask, use smaller chunks, or fewer threads for each worker." if refusal.on_dask else advice


def _own(now: Snapshot) -> list[Holder]:
    return [holder for holder in now.holders if holder.cause == Cause.VARIABLE and not holder.in_library]


def _inputs(now: Snapshot, work: Work) -> dict[int, int]:
    """Also the arrays that the line reaches by an attribute or a key, as in `self.volume` or `data["flat"]`."""
    inputs = dict(work.inputs)
    for holder in _own(now):
        words = re.findall(r"[^\W\d]\w*", holder.name)
        is_path = not holder.name.isidentifier()
        if is_path and len(holder.addresses) == 1 and words and work.line.mentions(words[-1]):
            inputs[holder.addresses[0]] = holder.bytes
    return inputs


def _free_some(now: Snapshot, work: Work, lacking: int) -> str:
    # When the request is small, making room for it alone would only move the error to the next line.
    amount = "some memory" if lacking < now.live_bytes // 100 else format_bytes(lacking)
    return f"free {amount} before {work.line.place}"


def _on_others(now: Snapshot, refusal: Refusal) -> str:
    """For memory that libraries hold, or that the search could not name."""
    if not any(block.site for block in now.blocks):
        return f"Your own variables do not hold most of the arrays. {refusal.launch.show_sites()}"
    most = now.by_site()[0]
    amount = f"{format_bytes(most.bytes)} in {plural(most.blocks, 'block')}"
    return f"The largest share, {amount}, comes from {short_site(most.site)}."


def _is_collecting(work: Work, results: Holder) -> bool:
    most_of_it = 2 * results.bytes >= sum(work.temporaries.values())
    is_a_loop = work.line.collector is not None or results.arrays >= _FEWEST_RESULTS
    return most_of_it and is_a_loop and not results.in_library


def _on_the_call(refusal: Refusal, work: Work, input_bytes: int) -> str:
    advice = f"split {work.line.call} into smaller pieces, or use a smaller dtype."
    size = format_bytes(refusal.size)
    parts = [f"Its input takes {format_bytes(input_bytes)}."] if input_bytes else []
    if work.temporaries:
        total = format_bytes(sum(work.temporaries.values()))
        parts.append(f"Its own temporary arrays take {total}: {_largest_temporaries(work)}.")
    array = f", for an array with {work.wanted}" if work.wanted else ""
    parts.append(f"It then asked for {size} more{array}." if parts else f"It asked for {size}{array}.")
    return " ".join([advice, *parts])


def _largest_temporaries(work: Work) -> str:
    """Such as "2 arrays of 1.00 GiB each, with shape (8,) and data type int64; 3.00 MiB as a work area"."""
    kinds = Counter(
        (size, f"with {work.layouts[address]}" if address in work.layouts else "as a work area")
        for address, size in work.temporaries.items()
    )
    largest = sorted(kinds.items(), key=lambda kind: -kind[0][0] * kind[1])
    shown = [
        f"{format_bytes(size)} {what}" if count == 1 else f"{count} arrays of {format_bytes(size)} each, {what}"
        for (size, what), count in largest[:_TEMPORARIES_SHOWN]
    ]
    others = sum(count for _, count in largest[_TEMPORARIES_SHOWN:])
    return "; ".join([*shown, f"and {others} more"] if others else shown)
