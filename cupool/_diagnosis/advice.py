"""What is most likely to help after a request has been refused."""

import math
import os
from collections import Counter
from dataclasses import dataclass

from cupool._diagnosis import call_sites
from cupool._diagnosis.holders.model import Cause, Holder
from cupool._diagnosis.places import ipython_shell, origin, short_site
from cupool._diagnosis.snapshot import BlockList, Snapshot
from cupool._util.sizes import format_bytes
from cupool._util.text import plural

# About what a context and CuPy's kernels take. Less than this outside the pool is nobody's fault.
_USUAL_OUTSIDE_BYTES = 600 << 20
_FEWEST_STEPS = 5
_OVERFLOW_MARGIN = 1.25
_OVERFLOW_SPARE_BYTES = 256 << 20  # the most that an overflowing pool leaves free on the device
_LARGE_SHARE = 0.25  # of the live bytes


@dataclass(frozen=True)
class Refusal:
    """What a snapshot does not tell about a failed request."""

    size: int
    note: str
    """Why compaction or overflow did not help."""
    restoring: bool
    """The request was `restore`, and `size` is what stays on the host."""
    capturing: bool
    earlier_pool_bytes: int
    """Held by the pools that this one took the place of. They count towards its limit."""
    overflow_budget: int

    def lacking(self, now: Snapshot) -> int:
        return max(self.size - now.available_bytes, 1)


def advise(now: Snapshot, refusal: Refusal) -> str:
    size = refusal.size
    lacking = refusal.lacking(now)
    if refusal.restoring:
        return (
            f"make room on the device, and restore again. Nothing is lost: {format_bytes(now.host_bytes)} stays in "
            "host memory, where it can be used, more slowly."
        )
    if size > now.device_total_bytes and now.backend != "managed":
        return (
            f"check the array's shape and dtype, or work on it in pieces: {format_bytes(size)} is more than the "
            "whole device."
        )
    if now.cached_bytes + now.device_free_bytes >= size and now.cached_bytes and refusal.capturing:
        return "make this array before the graph capture begins: during one, the pool cannot take back busy memory."
    # A leak that is a large part of the memory comes first: any other remedy would only put the error off.
    return (
        _on_waste(now, max(lacking, _LARGE_SHARE * now.live_bytes))
        or _on_the_pool(now, refusal, lacking)
        or _on_waste(now, lacking)
        or _on_arrays(now, size, lacking)
    )


def growth(blocks: BlockList) -> str:
    """A line on the stack that holds most, if every pass through it has left a block behind."""
    sizes: Counter[int] = Counter()
    counts: Counter[int] = Counter()
    for block in blocks:
        sizes[block.site] += block.size
        counts[block.site] += 1
    for stack, size in sizes.most_common():
        if size < _LARGE_SHARE * sizes.total():
            break
        finished_passes = call_sites.passes(stack) - 1  # the last may be the one that failed
        if counts[stack] >= finished_passes >= _FEWEST_STEPS and call_sites.name(stack):
            place = origin(call_sites.name(stack), call_sites.callers(stack))
            return f"Grown in every step, to {format_bytes(size)} in {plural(counts[stack], 'block')}: {place}"
    return ""


def on_overflow(now: Snapshot, refusal: Refusal) -> str:
    """A line with a budget of host memory that would have served the request, if there is one."""
    needed = now.host_bytes + refusal.lacking(now)
    if now.backend != "vmm" or refusal.restoring or needed + _OVERFLOW_SPARE_BYTES <= refusal.overflow_budget:
        return ""
    if needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        return ""
    budget = f"{math.ceil((_OVERFLOW_MARGIN * needed + _OVERFLOW_SPARE_BYTES) / 2**30)}GiB"
    start = "Host memory could take the excess, more slowly"
    if refusal.overflow_budget:
        start = f"The overflow budget of {format_bytes(refusal.overflow_budget)} is too small"
    return (
        f'{start}: cupool.install(overflow="{budget}"), or '
        f"CUPOOL_OVERFLOW={budget}, covers this request. Later ones may need more."
    )


def _on_waste(now: Snapshot, least: float) -> str:
    """Advice on memory that the program hardly means to keep, if one kind of it comes to `least` bytes."""
    gains: Counter[Cause] = Counter()
    for holder in now.holders:
        gains[holder.cause] += _wasted_bytes(holder)
    for cause, gain in gains.most_common(1):
        if gain >= least:
            largest = max((holder for holder in now.holders if holder.cause == cause), key=_wasted_bytes)
            return _remedy(largest, format_bytes(gain))
    return ""


def _wasted_bytes(holder: Holder) -> int:
    if holder.cause == Cause.VARIABLE:
        return holder.bytes - holder.viewed_bytes if holder.holds_views else 0
    return 0 if holder.cause == Cause.UNNAMED else holder.bytes


def _remedy(holder: Holder, gain: str) -> str:
    match holder.cause:
        case Cause.FFT_PLANS:
            return _ON_FFT_PLANS
        case Cause.FUNCTION_CACHE:
            return f"call `{holder.name}.cache_clear()`, or give it a smaller maxsize: cached results hold {gain}."
        case Cause.KEPT_EXCEPTION:
            return (
                f"keep the text of an error, as with str(error), rather than the error: {holder.title} keeps a "
                f"traceback, and so the variables of every function in it, {gain} in all."
            )
        case Cause.HANDLED_EXCEPTION:
            return (
                "try again after the `except` block, not inside it: until that block ends, the first error keeps "
                f"the variables of the failed attempt alive, {gain} in all."
            )
        case Cause.SAVED_TRACEBACK:
            return f"run {_release_command()} and try again: the traceback of an earlier error kept {gain} alive."
        case Cause.OUTPUT_HISTORY:
            return f"run {_magic('release out')}: IPython keeps the results that cells have shown, which hold {gain}."
    return (
        f"call .copy() on the views that you keep in `{holder.name}`, which would free {gain}: a view, such as "
        "x[0], keeps the whole of its array alive."
    )


def _release_command() -> str:
    """The line that lets go of the saved traceback."""
    if ipython_shell() is None:
        return "`import sys; sys.last_exc = sys.last_value = sys.last_traceback = None`"
    return _magic("release")


def _magic(command: str) -> str:
    loaded = ipython_shell().find_line_magic("cupool")
    return f"`%cupool {command}`" if loaded else f"`%load_ext cupool`, then `%cupool {command}`"


_ON_FFT_PLANS = "call cupy.fft.config.get_plan_cache().clear(), or cap that cache with its set_memsize()."


def _on_the_pool(now: Snapshot, refusal: Refusal, lacking: int) -> str:
    """Advice on whatever, other than the program's arrays, would alone make room."""
    if now.compactable_bytes >= lacking and not refusal.capturing:
        return (
            "call pool.compact() while no other thread uses the GPU, and try again: there is enough cached memory, "
            "in the gaps between live arrays."
        )
    if now.fft_plan_bytes >= lacking:
        return _ON_FFT_PLANS
    if now.graph_bytes >= lacking:
        return "drop the CUDA graphs that you no longer launch: each keeps the memory it used while captured."
    needed = now.live_bytes - now.host_bytes + now.graph_bytes + refusal.earlier_pool_bytes + refusal.size
    room = now.held_bytes + refusal.earlier_pool_bytes + now.device_free_bytes
    if now.limit_bytes and now.limit_bytes < needed <= room:
        return (
            f"raise the limit (limit=, set_limit or CUPY_GPU_MEMORY_LIMIT) above {format_bytes(needed)}: "
            "the device has room."
        )
    if now.cached_bytes >= lacking and now.backend == "malloc":
        return "use the vmm backend: there is enough cached memory, in pieces that the malloc backend cannot join."
    if now.outside_bytes - min(_USUAL_OUTSIDE_BYTES, now.device_total_bytes // 10) >= lacking and (
        not now.limit_bytes or needed <= now.limit_bytes
    ):
        return (
            "free the memory held outside the pool: nvidia-smi lists other processes, and another library in this "
            "one may have a cache to empty, as with torch.cuda.empty_cache()."
        )
    if now.cached_bytes >= lacking and now.cached_bytes > now.held_bytes // 10:
        return (
            "copy or drop the small arrays that have outlived their neighbours: there is enough cached memory, "
            "but in chunks that live blocks still occupy in part."
        )
    return ""


def _on_arrays(now: Snapshot, size: int, lacking: int) -> str:
    if now.live_bytes < lacking:
        return f"work on this array in pieces, or in a smaller dtype: {format_bytes(size)} would not fit even alone."
    # When the last straw is small, making room for it alone would only move the error to the next line.
    amount = "less" if lacking < now.live_bytes // 100 else f"{format_bytes(lacking)} less"
    advice = f"hold {amount} at this point: del the arrays you are done with, or use smaller batches."
    largest = now.holders[0] if now.holders else None
    if largest and largest.cause == Cause.VARIABLE and largest.bytes >= now._freed_bytes:
        return f"{advice} Start here: {largest.summary}."
    if not any(block.site for block in now.blocks):
        return f"{advice} `cupool run` names the lines that allocated them."
    most = now.by_site()[0]
    amount = f"{format_bytes(most.bytes)} in {plural(most.blocks, 'block')}"
    return f"{advice} The most, {amount}, comes from {short_site(most.site)}."
